"""The hooks at the start and the end of a training batch, where a device runs several logical ranks.

`on_train_batch_start` runs for each micro-batch, since it prepares that micro-batch's step.

`on_train_batch_end` runs once a step, with the batch and the outputs of the device's first logical rank. That
is where code updates a teacher or an average of the weights, which must happen once. A callback or a module
that collects outputs sets `each_micro_batch = True`, and is then called for each.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_seeds.patching import unpatched
from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.lightning_private import steps
from lightning_seeds.plugin.lightning_private.trainer import package_of

START, ZERO_GRAD, END = "on_train_batch_start", "on_before_zero_grad", "on_train_batch_end"

_MISSES_BATCHES = (
    "{name}.on_train_batch_end uses its batch or its outputs. Under logical_ranks it runs once a step, and "
    "so sees one of this device's {count} micro-batches. To get each, set each_micro_batch = True on that "
    "class or object. If once a step is right, as for an update of weights, set each_micro_batch = False."
)


def _is_lightnings(trainer: Trainer, owner: object, hook: str) -> bool:
    return str(getattr(unpatched(owner, hook), "__module__", "")).startswith(f"{package_of(trainer)}.")


def _choice(owner: object) -> bool | None:
    """Whether the user has asked for a call for each micro-batch. None if they have not said."""
    return getattr(owner, "each_micro_batch", None)


def end_hook_owners(trainer: Trainer) -> dict[str, Any]:
    """By name, the callbacks and the module whose `on_train_batch_end` may look at a micro-batch."""
    acting = hook_owners.acting(trainer, END)
    return {
        name: owner
        for name, owner in hook_owners.named(trainer).items()
        if _choice(owner) or (name in acting and not _is_lightnings(trainer, owner, END))
    }


def wants_each(owner: object) -> bool:
    return bool(_choice(owner))


def lightnings_start_hooks(trainer: Trainer) -> list[Any]:
    """Lightning's own callbacks only log and count at a batch's start, so they are called once a step."""
    return [
        owner
        for owner in hook_owners.named(trainer).values()
        if hook_owners.has_code(trainer, owner, START) and _is_lightnings(trainer, owner, START)
    ]


class StepResult(NamedTuple):
    """What one micro-batch leaves for `on_train_batch_end`."""

    outputs: dict[str, Any]
    batch: Any
    attributes: dict[str, Any]  # The step has set these on the module, as by `self.last_logits = logits`.


@contextlib.contextmanager
def showing(trainer: Trainer, result: StepResult, last: StepResult) -> Iterator[None]:
    """Make the module look as the step of `result` left it, although the step of `last` has run since."""
    steps.log_for(trainer, result.batch)
    own = vars(trainer.lightning_module)
    shown = {
        name: value
        for name, value in result.attributes.items()
        if name in last.attributes and own.get(name) is last.attributes[name]
    }
    own.update(shown)
    try:
        yield
    finally:  # A value that the hook has replaced stays.
        own.update({name: last.attributes[name] for name, value in shown.items() if own.get(name) is value})


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, field.name, None) for field in dataclasses.fields(value)])


def _with_aliases(value: Any, aliases: list[weakref.ref[torch.Tensor]]) -> Any:
    """A copy of `value` in which each tensor is another object for the same memory, listed in `aliases`.

    If one of them outlives the hook's call, then the hook has kept it. Only plain containers are copied,
    because a class of the user's may not survive being rebuilt.
    """
    if type(value) is torch.Tensor and not (value.requires_grad and value.is_leaf):  # An alias has no `grad`.
        aliases.append(weakref.ref(alias := value.view_as(value) if value.requires_grad else value.detach()))
        return alias
    if type(value) is dict:
        return {key: _with_aliases(item, aliases) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_aliases(item, aliases) for item in value)
    return value


class _TensorUse(torch.overrides.TorchFunctionMode):
    """Records whether any function of torch's is given one of some tensors. It changes no result."""

    def __init__(self, ids: set[int]) -> None:
        super().__init__()
        self._ids, self.is_used = ids, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_used |= any(id(tensor) in self._ids for tensor in _tensors_in([args, kwargs]))
        return function(*args, **(kwargs or {}))


def call_and_check(
    name: str, owner: object, call: Callable[[Any, Any], None], result: StepResult, count: int
) -> str | None:
    """Make the one call of a step, and return a warning if the hook has read or kept a tensor of the batch.

    This only decides whether to warn. The hook is called once either way.
    """
    if _choice(owner) is not None:
        call(result.outputs, result.batch)
        return None
    aliases: list[weakref.ref[torch.Tensor]] = []
    outputs, batch = _with_aliases([result.outputs, result.batch], aliases)
    as_given = dict(outputs)
    with _TensorUse(set(map(id, _tensors_in([outputs, batch, result.attributes])))) as use:
        call(outputs, batch)
    # A hook may add to the outputs for the hooks after it, and has then added to our copy.
    for key in outputs:
        if key not in as_given or outputs[key] is not as_given[key]:
            result.outputs[key] = outputs[key]
    del outputs, batch, as_given
    is_kept = any(reference() is not None for reference in aliases)
    return _MISSES_BATCHES.format(name=name, count=count) if use.is_used or is_kept else None
