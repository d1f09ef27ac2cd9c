"""Finishes `on_train_batch_end` after a resume. ModelCheckpoint saves before the module's call."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection

from lightning_seeds.errors import note
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.reseeding import Saved
from lightning_seeds.loading import stored
from lightning_seeds.plugin import attributes, listeners, saved_state
from lightning_seeds.plugin.loops import moments
from lightning_seeds.plugin.loops.moments import Moment
from lightning_seeds.plugin.patches import Around

HOOK = "on_train_batch_end"
_FIRST_STEPS = 8  # are watched, and then each power of two
_SMALL = 65536  # elements of an output that is worth saving

# What a listener was seen to change: numbers that no checkpoint holds, or saved state in some or all calls.
Effect = Literal["nothing", "numbers", "sometimes", "always"]


@dataclass(frozen=True)
class StepEnd:
    """What the rest of the hook needs of the step."""

    outputs: Any
    generators: dict[str, Any]  # by path, those states that are plain values


def _small(outputs: Any) -> Any:
    """A step's outputs, as far as they are small and plain."""
    if isinstance(outputs, dict):
        return {
            key: part
            for key, value in outputs.items()
            if type(key) is str and (part := _small(value)) is not None
        }
    sizes: list[int] = []
    apply_to_collection(outputs, torch.Tensor, lambda tensor: sizes.append(tensor.numel()), allow_frozen=True)
    if not stored.is_plain(outputs) or sum(sizes) > _SMALL:
        return None
    return apply_to_collection(outputs, torch.Tensor, lambda tensor: tensor.detach().cpu().clone())


class _Absent:
    """In place of a batch that was not read again."""

    def _refuse(self, *args: Any) -> Any:
        raise LookupError("the batch is not at hand")

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse


class BatchEnd:
    """Sees whose hook changes the run. Only those are called at a resume: most just log what a step did."""

    def __init__(
        self, trainer: Trainer, generators: Callable[[], list[GeneratorRef]], warn: Callable[[str], None]
    ) -> None:
        self._trainer, self._generators, self._warn = trainer, generators, warn
        self.effects: dict[str, Effect] = {}
        self._steps = 0
        self._watched: set[str] = set()
        self._left_out: set[str] = set()  # of a checkpoint that this step has saved
        self._patches = contextlib.ExitStack()

    def changes_state(self, name: str | None) -> bool:
        return self.effects.get(name or "") in ("sometimes", "always")

    def _effect_of(self, run: Callable[[], Any]) -> Effect:
        state, numbers = saved_state.fingerprints(self._trainer), attributes.numbers(self._trainer)
        run()
        if saved_state.fingerprints(self._trainer) != state:
            return "always"
        changed = attributes.changed_numbers(self._trainer, numbers)
        return "numbers" if any(path.startswith(moments.MODULE) for path in changed) else "nothing"

    def _note(self, name: str, now: Effect) -> None:
        was = self.effects.get(name, now)
        is_saved = self.changes_state(name) or now == "always"
        self.effects[name] = was if was == now else "sometimes" if is_saved else "numbers"

    def _observe(self, name: str, run: Callable[[], Any], *args: Any) -> None:
        self._note(name, effect := self._effect_of(run))
        if effect == "always" and name in self._left_out:
            text = (
                f"{name}.{HOOK} has changed saved state for the first time, just after a checkpoint was "
                f"saved at step {self._trainer.global_step}. A resume from that one misses the change. For "
                "an exact resume, use a later one."
            )
            self._warn(note(text, f"{name} changes the run"))

    def _watch(self, names: Iterable[str]) -> None:
        named, new = moments.listeners(self._trainer), [name for name in names if name not in self._watched]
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
            self._watched, self._left_out = set(), set()

    def to_finish(self, moment: Moment) -> list[str]:
        """For a checkpoint that is being saved at `moment`: whom a resume must call."""
        due = listeners.still_due(self._trainer, moment, savers=False)
        # This early, one that has been idle so far may only be waiting for the first optimizer step.
        is_early = self._trainer.global_step <= 1
        chosen = [name for name in due if is_early or self.effects.get(name) != "nothing"]
        if self._steps and not self._trainer.interrupted:
            self._left_out = set(due) - set(chosen)
            self._watch(self._left_out)
        return chosen

    def step_end(self) -> StepEnd:
        states = (
            (ref.path, ref.adapter.get_state(ref.obj)) for ref in self._generators() if ref.adapter.get_state
        )
        return StepEnd(
            _small(moments.outputs_of_step(self._trainer)),
            {path: state for path, state in states if stored.is_plain(state)},
        )

    def _finish_one(self, name: str, unsaved: list[GeneratorRef], run: Callable[[], Any], *args: Any) -> None:
        activity, expected, why = Activity(unsaved), self.effects.get(name), None
        try:
            effect = self._effect_of(run)
        except Exception as error:
            why = f"raised {error!r}" if expected != "numbers" else None
        else:
            self.effects.setdefault(name, effect)
            if expected == "always" and effect != "always":
                why = "changed nothing, as it lacks what the step left for it"
            elif effect == "always" and (drawn := list(activity.moved())):
                why = f"drew other numbers from {drawn[0].path}"
        if why:
            self._warn(listeners.unfinished(name, HOOK, why))

    def finish(self, due: list[str], end: StepEnd, batch: list[Any], number: int) -> None:
        """`batch` holds the step's batch, if that was read again."""
        trainer, refs = self._trainer, self._generators()
        unsaved = [ref for ref in refs if ref.path not in end.generators]
        arounds: list[tuple[Any, Around]] = [
            (listener, functools.partial(self._finish_one, name, unsaved) if name in due else listeners.mute)
            for name, listener in moments.listeners(trainer).items()
        ]
        with Saved(refs), listeners.wrapped(HOOK, arounds):
            given = moments.on_device(trainer, batch[0]) if batch else _Absent()
            for ref in refs:
                if ref.adapter.set_state and ref.path in end.generators:
                    ref.adapter.set_state(ref.obj, move_data_to_device(end.generators[ref.path], "cpu"))
            moments.call_hook(
                trainer, HOOK, move_data_to_device(end.outputs, trainer.strategy.root_device), given, number
            )
