"""Resumes from state version 1, which releases 0.1.0 and 0.2.0 saved at any point of the loop.

Release 0.2.0 noted between which two listeners of which hook it was. When that hook comes by again, the state
is put back at that very place, and so its checkpoints from inside a step or a validation stay exact.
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
    already_called: list[str] = stored.stored_as("heard")  # the listeners that have had the call
    val_batches: int = optional(0)  # begun in the running validation


@dataclass(frozen=True)
class Older:
    """What version 1 held, and version 2 has no place for."""

    moment: Moment | None = optional()  # in the start hooks, a step or a validation
    has_other_weights: bool = optional(False)  # a validation had swapped in their average
    generators: dict[str, Any] | None = optional()  # by path, as the step left them for its end hooks
    earlier_values: dict[str, Any] | None = optional()  # of attributes, from before the hooks of a stop
    larger_attributes: list[str] | None = optional()  # which those hooks changed too


@dataclass(frozen=True)
class _Parts:
    """The nested parts of version 1, read first so that damage to them gets the usual error."""

    moment: Moment | None = optional()
    step_end: dict[str, Any] | None = optional()
    stop_effects: dict[str, Any] | None = optional()


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """A state of version 1 in the keys of version 2."""
    parts = stored.read(_Parts, state)
    hook, end, stop = (
        parts.moment.hook if parts.moment else "",
        parts.step_end or {},
        parts.stop_effects or {},
    )
    is_end = hook in _END_HOOKS
    is_in_validation = hook.startswith("on_validation") and not is_end
    is_in_hook = is_in_validation or state.get("is_in_step") or hook == "on_train_epoch_start"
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
        # Before backward, the fingerprint does not show whether the forward pass gave the same.
        "gradients": None
        if hook in ("on_before_zero_grad", "on_before_backward")
        else state.get("gradients"),
        "unsafe": next((text for key, text in _UNSAFE.items() if state.get(key)), None),
        "before_stop": {"values": {}, "lost": stop.get("others", [])} if stop else None,
        "older": older,
    }


@contextlib.contextmanager
def at_moment(trainer: Trainer, moment: Moment, action: Callable[[], None]) -> Iterator[None]:
    """Within this, `action` runs when the calls of the moment's hook get past those who had heard it."""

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
    already_called = [hook_owner for name, hook_owner in everyone.items() if name in moment.already_called]
    first = next(iter(everyone.values()))
    with hook_owners.wrapped(
        moment.hook, [(already_called[-1], after) if already_called else (first, before)]
    ):
        yield


def set_generators(refs: list[GeneratorRef], older: Older | None) -> None:
    for ref in refs:
        if older and ref.adapter.set_state and ref.path in (states := older.generators or {}):
            ref.adapter.set_state(ref.obj, move_data_to_device(states[ref.path], "cpu"))
