"""The hooks at the start and the end of a training batch, where a device runs several logical ranks.

`on_train_batch_start` runs for each micro-batch, since it prepares that micro-batch's step.

`on_train_batch_end` runs once a step, with the batch and the outputs of the device's first logical rank. That
is where code updates a teacher or an average of the weights, which must happen once. A callback or a module
that collects outputs sets `each_micro_batch = True`, and is then called for each.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection

from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.lightning_private import steps
from lightning_seeds.plugin.lightning_private.trainer import package_of
from lightning_seeds.plugin.patching import unpatched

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


class _TensorUse(torch.overrides.TorchFunctionMode):
    """Notes whether any function of torch's is given one of some tensors. It changes no result."""

    def __init__(self, ids: set[int]) -> None:
        super().__init__()
        self._ids, self.is_used = ids, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = (item for arg in args for item in (arg if type(arg) in (list, tuple) else (arg,)))
        self.is_used |= any(id(operand) in self._ids for operand in operands)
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

    def alias(tensor: torch.Tensor) -> torch.Tensor:
        """Another object for the same memory. If it outlives the call, then the hook has kept it."""
        if tensor.requires_grad or type(tensor) is not torch.Tensor:
            return tensor
        aliases.append(weakref.ref(other := tensor.detach()))
        return other

    given = apply_to_collection([result.outputs, result.batch], torch.Tensor, alias, allow_frozen=True)
    ids: set[int] = set()
    apply_to_collection([given, result.attributes], torch.Tensor, lambda t: ids.add(id(t)), allow_frozen=True)
    with _TensorUse(ids) as use:
        call(*given)
    del given
    is_kept = any(reference() is not None for reference in aliases)
    return _MISSES_BATCHES.format(name=name, count=count) if use.is_used or is_kept else None
