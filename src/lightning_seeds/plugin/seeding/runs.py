"""Gives a later `fit` in one process draws of its own, and has `predict` follow a seed that torch was given.

Both get the stream `run`, which changes `order`, `augment` and `model` together. `marks` explains how the
calls are told apart. Where a call cannot get new draws although stock Lightning would give it some, it gets a
warning.
"""

import os
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import cast

import torch
from lightning.pytorch import Trainer

from lightning_seeds.generators.settings import RUN, Settings
from lightning_seeds.memo import ObjectMemo
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private.trainer import returns_to_parent
from lightning_seeds.plugin.options import options_of, take_start
from lightning_seeds.plugin.seeding import marks
from lightning_seeds.plugin.seeding.marks import Start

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
        self.number = marks.number_of(self._start.state)
        # We choose the stream unless the user has fixed the draws, by a seed or by a `run` stream.
        self._chooses_stream = options is not None and options.seed is None and RUN not in options.streams
        self._continues_training = self._is_fit and trainer.current_epoch > 0
        self._of_latest_fit: int | None = earlier._of_latest_fit if earlier else None
        if self._chooses_stream and self._is_fit:
            self._use(self._of_latest_fit if self._continues_training else self._of_new_fit())
        elif self._chooses_stream and trainer.state.fn == "predict":
            seed = self._start.seed
            is_given = seed != settings.seed and seed < _FROM_ENTROPY
            self._use(marks.number_of(marks.state_after(seed)) if is_given else None)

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
        was = (before.seed, before.state) if reset_to is None else (reset_to, marks.state_after(reset_to))
        seed, state = torch.initial_seed(), marks.current_state()
        # Hooks may seed torch with the seed that it had, which shows only in its state. That is then the
        # state right after seeding or, if the hooks drew too, the one that they left last time.
        as_seeded = marks.state_after(seed), Run._after_seeding_hooks
        if is_seeded := seed != was[0] or (state != was[1] and state in as_seeded):
            Run._after_seeding_hooks = state
        if (given := distributed.gather(self._trainer, seed if is_seeded else None)[0]) is not None:
            self.number = marks.number_of(marks.state_after(given))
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
        marks.leave(in_generator, first_number)
        if returns_to_parent(self._trainer):
            vars(self._trainer.state)["_lightning_seeds"] = marks.MarksForParent(in_generator, first_number)
