"""Resumes from state version 1, which releases 0.1.0 and 0.2.0 saved at any point of the loop.

Release 0.2.0 recorded which hook was running, and which of its owners had already been called. When the
resumed run gets to that same place again, the checkpoint's state is put back there. That keeps its
checkpoints from inside a step or a validation exact.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device

from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.loading.state import stored
from lightning_seeds.loading.state.stored import optional
from lightning_seeds.plugin import hook_owners

_END_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end")
# Version 1 had a flag for each reason why a resume may be inexact. Version 2 stores the reason as text.
_UNSAFE = {
    "inside_step": "it was saved inside a step that had already changed weights or buffers",
    "is_torn": "it was saved after a training step, and before its schedulers and hooks had finished",
    "cut_short": "it was saved at an interrupt or a signal, in the middle of a hook",
    "loses_gradients": "training_step was accumulating gradients over batches",
}


@dataclass(frozen=True)
class Moment:
    """A point within Lightning's calls of one hook."""

    hook: str
    already_called: list[str] = stored.stored_as("heard")  # These are names of hook owners.
    val_batches: int = optional(0)  # This many batches of the running validation had begun.


@dataclass(frozen=True)
class Older:
    """What version 1 held, and version 2 has no place for."""

    moment: Moment | None = optional()  # This is set for a save in the start hooks, a step or a validation.
    has_other_weights: bool = optional(False)  # A validation had swapped in the averaged weights.
    # These are the states of the model's generators by path, as the step left them for its end hooks.
    generators: dict[str, Any] | None = optional()
    # These are the values that attributes had before the hooks of a stop changed them.
    earlier_values: dict[str, Any] | None = optional()
    larger_attributes: list[str] | None = optional()  # Those hooks changed these too, but no value was kept.


@dataclass(frozen=True)
class _Parts:
    """The nested parts of version 1, read first so that damage to them gets the usual error."""

    moment: Moment | None = optional()
    step_end: dict[str, Any] | None = optional()
    stop_effects: dict[str, Any] | None = optional()


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state of version 1 in the keys of version 2."""
    parts = stored.read(_Parts, state)
    hook = parts.moment.hook if parts.moment else ""
    end, stop = parts.step_end or {}, parts.stop_effects or {}
    is_end = hook in _END_HOOKS
    is_in_validation = hook.startswith("on_validation") and not is_end
    is_in_hook = is_in_validation or state.get("is_in_step") or hook == "on_train_epoch_start"
    # Before backward, the fingerprint of the gradients does not show whether the forward pass gave the same.
    is_before_backward = hook in ("on_before_zero_grad", "on_before_backward")
    older = {
        "moment": state["moment"] if is_in_hook else None,
        "has_other_weights": bool(state.get("has_other_weights") and (is_in_validation or state.get("due"))),
        "generators": end.get("generators"),
        "earlier_values": stop.get("earlier_values"),
        "larger_attributes": stop.get("attributes"),
    }
    return {
        **state,
        "cut": "step" if state.get("is_in_step") else "validation" if is_in_validation else None,
        "hook": hook if is_end else None,
        "outputs": end.get("outputs"),
        "gradients": None if is_before_backward else state.get("gradients"),
        "unsafe": next((text for key, text in _UNSAFE.items() if state.get(key)), None),
        "before_stop": {"values": {}, "lost": stop.get("others", [])} if stop else None,
        "older": older,
    }


@contextlib.contextmanager
def at_moment(trainer: Trainer, moment: Moment, action: Callable[[], None]) -> Iterator[None]:
    """Within this context, call `action` once the moment's hook has reached all of `already_called`."""

    def arrive() -> None:
        begun = trainer.fit_loop.epoch_loop.val_loop.batch_progress.current.ready if trainer.validating else 0
        if begun == moment.val_batches:
            action()

    def before(run: Callable[[], Any], *args: Any) -> Any:
        arrive()
        return run()

    def after(run: Callable[[], Any], *args: Any) -> Any:
        result = run()
        arrive()
        return result

    everyone = hook_owners.named(trainer)
    called = [hook_owner for name, hook_owner in everyone.items() if name in moment.already_called]
    first = next(iter(everyone.values()))
    with hook_owners.wrapped(moment.hook, [(called[-1], after) if called else (first, before)]):
        yield


def set_generators(refs: list[GeneratorRef], older: Older) -> None:
    """Give the generators the states that they had after the step, if the checkpoint holds those."""
    for ref in refs:
        if ref.adapter.set_state and ref.path in (states := older.generators or {}):
            ref.adapter.set_state(ref.obj, move_data_to_device(states[ref.path], "cpu"))
