"""Gives a later `fit` in one process draws of its own, and has `predict` follow a seed that torch was given.

Both get the stream `run`, which moves `order`, `augment` and `model` together. `marks` explains how the calls
are told apart.
"""

import os
import threading
from collections.abc import Callable, Iterator
from typing import cast

import torch
from lightning.pytorch import Trainer

from lightning_seeds.generators.settings import RUN, Settings
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private.trainer import returns_to_parent
from lightning_seeds.plugin.options import options_of, take_start
from lightning_seeds.plugin.seeding import marks, repeats
from lightning_seeds.plugin.seeding.marks import Start

_FROM_ENTROPY = 2**40  # a larger seed of torch's was given by the system
_THREADS = (
    "Another fit is running in a thread of this process. Both draw from the same global generators, so "
    "neither can be repeated. Run each in a process of its own, or one after the other."
)
_FITTING: dict[int, threading.Thread] = {}


class Run:
    """The place of one call of a Trainer among those of its process. All ranks make the same calls.

    It writes the `run` stream into `settings`, which all parts of a session share. A checkpoint or a start
    hook may still change it, and `changed` is then called.
    """

    _after_seeding_hooks = b""  # torch's state after the latest start hooks that gave it a seed

    def __init__(
        self, trainer: Trainer, settings: Settings, earlier: "Run | None", changed: Callable[[], None]
    ) -> None:
        """`earlier` is the same Trainer's previous call."""
        self._trainer, self._settings, self._changed = trainer, settings, changed
        self._options = options = options_of(trainer)
        self._is_fit, start = trainer.state.fn == "fit", take_start(trainer)
        self._own_start = start or Start.now()  # without a callback, nothing of ours runs before the launch
        is_parallel = trainer.distributed_sampler_kwargs is not None
        is_reset = start and options and (is_parallel or (options.logical_ranks or 1) > 1)
        self._reset_to = int(text) if is_reset and (text := os.environ.get("PL_GLOBAL_SEED")) else None
        self._start = distributed.gather(trainer, self._own_start)[0]
        self.number = marks.number_of(self._start.state)
        self._is_ours = options is not None and options.seed is None and RUN not in options.streams
        self._goes_on = self._is_fit and trainer.current_epoch > 0
        self._of_latest_fit: int | None = earlier._of_latest_fit if earlier else None
        if self._is_ours and self._is_fit:
            self._use(self._of_latest_fit if self._goes_on else self._of_new_fit())
        elif self._is_ours and trainer.state.fn == "predict":
            seed = self._start.seed
            is_given = seed != settings.seed and seed < _FROM_ENTROPY
            self._use(marks.number_of(marks.state_after(seed)) if is_given else None)

    def _of_new_fit(self) -> int | None:
        return None if self._start.is_first or self.number == self._start.first_number else self.number

    def _use(self, run: int | None) -> None:
        streams = cast(dict[str, int], self._settings.streams)
        self._of_latest_fit = run if self._is_fit else self._of_latest_fit
        if streams.pop(RUN, None) != run:
            self._changed()
        if run is not None:
            streams[RUN] = run

    def resume(self, run: int | None) -> None:
        """Go on with the stream of a checkpoint."""
        self._goes_on = True
        if self._options and RUN not in self._options.streams:
            self._use(run)

    def follow_start_hooks(self) -> None:
        """After `on_fit_start`. A seed that the hooks have given torch decides the run, as in stock."""
        if self._goes_on:
            return
        before, reset_to = self._own_start, self._reset_to
        was = (before.seed, before.state) if reset_to is None else (reset_to, marks.state_after(reset_to))
        seed, state = torch.initial_seed(), marks.current_state()
        as_seeded = marks.state_after(seed), Run._after_seeding_hooks  # they may draw after their seed
        if is_seeded := seed != was[0] or (state != was[1] and state in as_seeded):
            Run._after_seeding_hooks = state
        if (given := distributed.gather(self._trainer, seed if is_seeded else None)[0]) is not None:
            self.number = marks.number_of(marks.state_after(given))
            if self._is_ours:
                self._use(self._of_new_fit())

    def begin_fit(self) -> Iterator[str]:
        """The warnings about other fits."""
        thread = _FITTING[id(self)] = threading.current_thread()
        if any(other is not thread and other.is_alive() for other in list(_FITTING.values())):
            yield _THREADS
        module, has_callback = self._trainer.lightning_module, self._options is not None
        is_fixed = not (self._is_ours or self._trainer.current_epoch or self._trainer.global_step)
        if is_fixed and (text := repeats.of_fit(module, self._settings, self.number, has_callback)):
            yield text

    def end(self, *, has_run: bool) -> None:
        """`has_run` is False for the Tuner's calls, which leave training's draws as they were."""
        _FITTING.pop(id(self), None)
        start, options = self._start, self._options
        if torch.initial_seed() == self._reset_to:
            start.put_back()  # or the next model would get the first one's weights
        is_counted = has_run and self._is_fit and options is not None and options.seed is None
        # A process that begins by resuming a later run must go on to the same runs as the one that saved it.
        mark = self._settings.streams.get(RUN, 0) if is_counted and start.is_first else self.number
        in_generator = mark if has_run and self._trainer.state.fn in ("fit", "predict") else None
        first_number = (self.number if is_counted else None) if start.is_first else start.first_number
        marks.leave(in_generator, first_number)
        if returns_to_parent(self._trainer):
            vars(self._trainer.state)["_lightning_seeds"] = marks.MarksForParent(in_generator, first_number)
