"""Gives a later `fit` in one process draws of its own, and has `predict` follow a seed that torch was given.

Both get the stream `run`, which changes `order`, `augment` and `model` together. Where a call cannot get new
draws although stock Lightning would give it some, it gets a warning.

In stock Lightning a second `fit` differs from the first, since the first has moved torch's generator on, and
equals it if the program has seeded again. We put the generators back after a run, so that history is missing.
In its place a run leaves two marks, neither of which changes a draw:

- One in torch's generator, which any seeding erases. A digest of the generator's state at the next `fit` is
  that run's number, and becomes its `run` stream.
- One in the environment, which only `seed_everything` erases. The first `fit` after that has no `run` stream,
  and neither has a later one that finds torch's generator as that one did.
"""

import os
import random
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import torch
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import Trainer

from lightning_seeds.generators.settings import RUN, Settings
from lightning_seeds.keys.digest import digest
from lightning_seeds.memo import ObjectMemo
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, returns_to_parent
from lightning_seeds.plugin.options import HasOptions, options_of

# `seed_everything` writes "0" or "1" here, and Lightning reads it with `int`. The mark is a leading zero.
_VARIABLE = "PL_SEED_WORKERS"
# These are the low three bytes of the Mersenne Twister's first word, within torch's state. Changing them
# changes no draw: that word is handed out as soon as it is made, and the next refill reads only its top bit.
_UNUSED_BYTES = slice(24, 27)


def current_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def set_state(state: bytes | bytearray) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def state_after(seed: int) -> bytes:
    """The state that torch's generator has right after `manual_seed(seed)`."""
    return torch.Generator().manual_seed(seed).get_state().numpy().tobytes()


def number_of(state: bytes) -> int:
    """The number of a run that finds torch's generator in `state`."""
    return int.from_bytes(digest(state)[:4], "little")


@dataclass(frozen=True)
class Start:
    """How the program has left the generators when it calls the Trainer."""

    state: bytes  # This is the state of torch's generator.
    seed: int  # This is the last seed that torch was given.
    is_first: bool  # No fit has run since `seed_everything`.
    first_number: int | None  # If one has, this is the number of the first.
    others: tuple[Any, Any]  # These are the states of Python's and NumPy's generators.

    # The process keeps `first_number` here from one run to the next.
    latest_first_number: ClassVar[int | None] = None

    @classmethod
    def now(cls) -> "Start":
        is_first = len(os.environ.get(_VARIABLE, "")) < 2
        others = random.getstate(), np.random.get_state(legacy=False)
        return cls(current_state(), torch.initial_seed(), is_first, cls.latest_first_number, others)

    def put_back(self) -> None:
        set_state(self.state)
        random.setstate(self.others[0])
        np.random.set_state(self.others[1])


def before_launch(logical_ranks: int | None) -> Start:
    """Record the global generators, before DDP's launch resets them to the seed.

    Under logical ranks they are then reset here too. One device has no such launch, and the start hooks must
    draw alike on any number of devices.
    """
    start = Start.now()
    if (logical_ranks or 1) > 1:
        reset_seed()
    return start


def take_start(trainer: Trainer) -> Start | None:
    """The `Start` that the callback has recorded for this call of the Trainer. It can be taken once."""
    ours = next((callback for callback in callbacks_of(trainer) if isinstance(callback, HasOptions)), None)
    return vars(ours).pop("_start", None) if ours else None


def leave(in_generator: int | None, first_number: int | None) -> None:
    """Leave each of the two marks, unless its value is None."""
    if in_generator is not None:
        state = bytearray(current_state())
        state[_UNUSED_BYTES] = digest(in_generator)[:3]
        set_state(state)
    if first_number is not None:
        os.environ[_VARIABLE] = f"0{int(os.environ.get(_VARIABLE, 0))}"
        Start.latest_first_number = first_number


class MarksForParent:
    """Carries the marks to the parent process of `ddp_spawn` or `ddp_fork`.

    The program goes on in the parent, where no hook of ours runs. Lightning sends `trainer.state` back there,
    so this object travels in it, and leaves the marks as it is unpickled.
    """

    def __init__(self, in_generator: int | None, first_number: int | None) -> None:
        self._marks = in_generator, first_number

    def __reduce__(self) -> Any:
        return leave, self._marks

    # Lightning copies the state before it sends it, which must not leave the marks yet.
    def __deepcopy__(self, memo: object) -> "MarksForParent":
        return self


_FROM_ENTROPY = 2**40  # A seed of torch's above this is taken to come from the system, not the user.
_THREADS = (
    "Another fit is running in a thread of this process. Both draw from the same global generators, so "
    "neither can be repeated. Run each in a process of its own, or one after the other."
)
_REPEATED_PREDICT = (
    "This predict drew the same random numbers as an earlier one of this model, so passes for Monte Carlo "
    "dropout or test-time augmentation are all equal. Use one SeedCallback(vary_predict=True) for all passes."
)
_REPEATED_FIT = (
    "This fit has the same order, augmentations and dropout as an earlier one of this model, because "
)
_WITH_A_SEED = (
    "SeedCallback was given its seed. For new ones in each fit, leave the seed to seed_everything, or pass "
    "streams={'run': n} with another n each time."
)
_WITH_THE_MIXIN = "a seeded DataModule alone cannot tell one fit from the next. Add SeedCallback()."

# For each module, this maps the seeds that its runs drew from to the numbers of those runs.
_DRAWN: ObjectMemo[dict[Hashable, list[int]]] = ObjectMemo()
_FITTING: dict[int, threading.Thread] = {}  # This has the thread of each running `fit`, by its `Run`'s id.


class Run:
    """Decides the `run` stream of one call of a Trainer. All ranks must make the same calls.

    It writes the stream into `settings`, which all parts of a session share. A checkpoint or a start hook may
    still change it, and `changed` is then called. `number` is a digest of torch's generator at the start of
    the call.
    """

    _after_seeding_hooks = b""  # This is torch's state after the latest start hooks that gave it a seed.

    def __init__(
        self, trainer: Trainer, settings: Settings, earlier: "Run | None", changed: Callable[[], None]
    ) -> None:
        """`earlier` is the same Trainer's previous call."""
        self._trainer, self._settings, self._changed = trainer, settings, changed
        self._options = options = options_of(trainer)
        self._is_fit, start = trainer.state.fn == "fit", take_start(trainer)
        # Without a callback, no code of ours has run before the launch.
        self._own_start = start or Start.now()
        is_parallel = trainer.distributed_sampler_kwargs is not None
        is_reset = start and options and (is_parallel or (options.logical_ranks or 1) > 1)
        # This is the seed to which DDP's launch, or `before_launch`, has reset the global generators.
        self._reset_to = int(text) if is_reset and (text := os.environ.get("PL_GLOBAL_SEED")) else None
        self._start = distributed.gather(trainer, self._own_start)[0]
        self.number = number_of(self._start.state)
        # We choose the stream unless the user has fixed the draws, by a seed or by a `run` stream.
        self._chooses_stream = options is not None and options.seed is None and RUN not in options.streams
        self._continues_training = self._is_fit and trainer.current_epoch > 0
        self._of_latest_fit: int | None = earlier._of_latest_fit if earlier else None
        if self._chooses_stream and self._is_fit:
            self._use(self._of_latest_fit if self._continues_training else self._of_new_fit())
        elif self._chooses_stream and trainer.state.fn == "predict":
            seed = self._start.seed
            is_given = seed != settings.seed and seed < _FROM_ENTROPY
            self._use(number_of(state_after(seed)) if is_given else None)

    def _of_new_fit(self) -> int | None:
        """The stream of a `fit` that starts afresh. The first has none, nor has one seeded as it was."""
        return None if self._start.is_first or self.number == self._start.first_number else self.number

    def _use(self, run: int | None) -> None:
        """Make `run` the `run` stream, or remove that stream if it is None."""
        streams = cast(dict[str, int], self._settings.streams)
        self._of_latest_fit = run if self._is_fit else self._of_latest_fit
        if streams.pop(RUN, None) != run:
            self._changed()
        if run is not None:
            streams[RUN] = run

    def resume(self, run: int | None) -> None:
        """Go on with the `run` stream that a checkpoint has saved."""
        self._continues_training = True
        if self._options and RUN not in self._options.streams:
            self._use(run)

    def follow_start_hooks(self) -> None:
        """If `on_fit_start` has seeded torch, let that seed decide the draws, as in stock Lightning."""
        if self._continues_training:
            return
        before, reset_to = self._own_start, self._reset_to
        was = (before.seed, before.state) if reset_to is None else (reset_to, state_after(reset_to))
        seed, state = torch.initial_seed(), current_state()
        # Hooks may seed torch with the seed that it had, which shows only in its state. That is then the
        # state right after seeding or, if the hooks drew too, the one that they left last time.
        as_seeded = state_after(seed), Run._after_seeding_hooks
        if is_seeded := seed != was[0] or (state != was[1] and state in as_seeded):
            Run._after_seeding_hooks = state
        if (given := distributed.gather(self._trainer, seed if is_seeded else None)[0]) is not None:
            self.number = number_of(state_after(given))
            if self._chooses_stream:
                self._use(self._of_new_fit())

    def begin_fit(self) -> Iterator[str]:
        """Record that a `fit` begins, and yield the warnings about its relation to other fits."""
        thread = _FITTING[id(self)] = threading.current_thread()
        if any(other is not thread and other.is_alive() for other in list(_FITTING.values())):
            yield _THREADS
        is_fixed = not (self._chooses_stream or self._trainer.current_epoch or self._trainer.global_step)
        earlier = self._record_draws("train", 0) if is_fixed else []
        if len(earlier) == 1:  # Only the second of such fits gets the warning.
            if self._options is not None:
                yield _REPEATED_FIT + _WITH_A_SEED
            elif self.number not in earlier:
                yield _REPEATED_FIT + _WITH_THE_MIXIN

    def repeated_predict(self) -> str | None:
        """A warning if this `predict` has repeated an earlier one's draws, where stock Lightning would not.

        Two calls with the same number follow equal seeds of torch's, so the program wants them equal.
        """
        earlier = self._record_draws("predict", self._trainer.current_epoch)
        return _REPEATED_PREDICT if earlier and self.number not in earlier else None

    def _record_draws(self, stage: str, epoch: int) -> list[int]:
        """Record what this run draws from. Returns the numbers of the module's earlier runs with the same."""
        settings = self._settings
        draws = stage, settings.seed, frozenset(settings.streams.items()), settings.varied(stage, epoch)
        numbers = _DRAWN.get(self._trainer.lightning_module, dict).setdefault(draws, [])
        numbers.append(self.number)
        return numbers[:-1]

    def end(self, *, has_run: bool) -> None:
        """Leave the marks by which the next call is told from this one.

        `has_run` is False for the Tuner's calls, which must not change the draws of the training that
        follows.
        """
        _FITTING.pop(id(self), None)
        start, options = self._start, self._options
        if torch.initial_seed() == self._reset_to:
            # Undo the reset at the launch, or the next model would get the first one's weights.
            start.put_back()
        is_counted = has_run and self._is_fit and options is not None and options.seed is None
        # A process that begins by resuming a later run must go on to the same runs as the one that saved it.
        mark = self._settings.streams.get(RUN, 0) if is_counted and start.is_first else self.number
        in_generator = mark if has_run and self._trainer.state.fn in ("fit", "predict") else None
        first_number = (self.number if is_counted else None) if start.is_first else start.first_number
        leave(in_generator, first_number)
        if returns_to_parent(self._trainer):
            vars(self._trainer.state)["_lightning_seeds"] = MarksForParent(in_generator, first_number)
