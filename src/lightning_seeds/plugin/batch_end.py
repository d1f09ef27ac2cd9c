"""Finishes `on_train_batch_end` after a resume. ModelCheckpoint saves before the module's call."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device

from lightning_seeds.errors import note
from lightning_seeds.loading.torch_private import writes_to
from lightning_seeds.plugin import listeners, saved_state
from lightning_seeds.plugin.loops import moments
from lightning_seeds.plugin.loops.moments import Moment
from lightning_seeds.plugin.patches import Around

HOOK = "on_train_batch_end"
_FIRST_STEPS = 8  # are watched, and then each power of two


class _Absent:
    """In place of a batch that was not read again."""

    def _refuse(self, *args: Any) -> Any:
        raise LookupError("the batch is not at hand")

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse


class BatchEnd:
    """Sees whose hook changes the run. Only those are called at a resume: most just log what a step did."""

    def __init__(self, trainer: Trainer, warn: Callable[[str], None]) -> None:
        self._trainer, self._warn = trainer, warn
        self.changers: set[str] = set()
        self._steps = 0
        self._watched: set[str] = set()
        self._patches = contextlib.ExitStack()
        self._has_saved = self._knows_earlier_steps = False

    def resume(self, changers: list[str] | None) -> None:
        self.changers, self._knows_earlier_steps = set(changers or ()), changers is not None

    def _state(self) -> object:
        trainer, module = self._trainer, self._trainer.lightning_module
        own = {path: n for path, n in saved_state.numbers(trainer).items() if path.startswith(moments.MODULE)}
        writes = [
            writes_to(tensor)
            for tensor in (*module.parameters(), *module.buffers())
            if not tensor.is_inference()
        ]
        return saved_state.fingerprints(trainer), repr(own), writes

    def _observe(self, name: str, run: Callable[[], Any], *args: Any) -> Any:
        before, has_saved = self._state(), self._has_saved
        result = run()
        if self._state() != before:
            self.changers.add(name)
            if has_saved:
                text = (
                    f"{name}.{HOOK} has changed the run for the first time, just after a checkpoint was "
                    f"saved at step {self._trainer.global_step}. A resume from that one misses the change. "
                    "Later checkpoints are exact."
                )
                self._warn(note(text, f"{name} changes the run"))
        return result

    def _watch(self, names: Iterable[str]) -> None:
        named = moments.listeners(self._trainer)
        new = [name for name in names if name not in self.changers | self._watched]
        arounds: list[tuple[Any, Around]] = [(named[n], functools.partial(self._observe, n)) for n in new]
        self._patches.enter_context(listeners.wrapped(HOOK, arounds))
        self._watched.update(new)

    def begin_step(self) -> None:
        self._steps = steps = self._steps + 1
        if steps <= _FIRST_STEPS or steps & (steps - 1) == 0:
            self._watch(listeners.acting(self._trainer, HOOK, savers=False))

    def end_step(self) -> None:
        if self._watched:
            self._patches.close()
            self._watched, self._has_saved = set(), False

    def to_finish(self, moment: Moment) -> list[str]:
        """For a checkpoint that is being saved at `moment`: whom a resume must call."""
        due = listeners.still_due(self._trainer, moment, savers=False)
        # This early, one that has been idle so far may only be waiting for the first optimizer step.
        if self._trainer.global_step <= 1 or (self._steps <= 1 and not self._knows_earlier_steps):
            return due
        if not self._trainer.interrupted:
            self._watch(due)
            self._has_saved = bool(self._watched)
        return [name for name in due if name in self.changers]

    def finish(self, due: list[str], outputs: Any, batch: list[Any], number: int) -> None:
        """`batch` holds the step's batch, if that was read again."""
        trainer = self._trainer
        with listeners.finishing(trainer, HOOK, due, self._warn, onlookers=False):
            outputs = move_data_to_device(outputs, trainer.strategy.root_device)
            moments.call_hook(
                trainer, HOOK, outputs, moments.on_device(trainer, batch[0]) if batch else _Absent(), number
            )
