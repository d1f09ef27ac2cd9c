"""Warns of a step that does otherwise when one device takes the turns of several ranks."""

import contextlib
import dis
import functools
import inspect
import re
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_seeds.errors import with_cause
from lightning_seeds.plugin.checks.replicas import checksum, is_plain
from lightning_seeds.plugin.lightning_private import strategies
from lightning_seeds.plugin.patching import Patch, SharedPatch
from lightning_seeds.plugin.resume import attributes

_COLLECTIVES = ("all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce", "all_to_all")
# Their own collectives are for logging, or for a model that is sharded.
_HOSTS = ("torch", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics")
_PASSES_ON = re.compile(r"lightning_seeds\.|.*lightning.*\.(strategies\.|utilities\.distributed)")
_GATHERS = (
    "training_step exchanges tensors with the other ranks ({}). That reaches the devices and not the logical "
    "ranks, so whatever is computed from them, such as a contrastive loss, depends on the number of devices. "
    "For the same run, compute the loss from one rank's batch."
)
_CHANGES = (
    "A training step changes {}, and a device now takes {} turns at each step. So the run depends on the "
    "number of devices. {}"
)
_FROM_GLOBAL_STEP = (
    "Derive a count or a schedule from self.global_step, or let Lightning step the scheduler. If the value "
    "is only logged, all is well."
)
_ONCE = "If that is an update for each step, make it in an on_train_batch_end that does not use the batch."


@functools.lru_cache(maxsize=256)
def _consulted(cls: type) -> set[str]:
    """The attributes that a step's methods may read for more than to add to them."""
    names: set[str] = set()
    for base in cls.__mro__:
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            is_summary = name.startswith("on_") and name != "on_train_batch_start"
            if (
                inspect.isfunction(function)
                and not is_summary
                and base.__module__.split(".")[0] not in _HOSTS
            ):
                steps = list(dis.get_instructions(inspect.unwrap(function)))
                loads, stores = (
                    Counter(step.argval for step in steps if step.opname == kind)
                    for kind in ("LOAD_ATTR", "STORE_ATTR")
                )
                names.update(loads - stores)
    return names


def _counters(trainer: Trainer) -> dict[str, float]:
    """The numbers that a step may advance, and that bear on the run."""
    held = {
        f"{path}.{name}": value
        for path, part in trainer.lightning_module.named_modules(prefix="self")
        for name, value in vars(part).items()
        if name in _consulted(type(part))  # type: ignore[arg-type]
    }
    for optimizer in trainer.optimizers[:1]:
        held["the learning rate"] = optimizer.param_groups[0].get("lr")
    for config in trainer.lr_scheduler_configs[:1]:
        held["the scheduler's count"] = getattr(config.scheduler, "last_epoch", None)
    return {path: float(value) for path, value in held.items() if _is_number(value)}


def _is_number(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.numel() == 1 and not (value.requires_grad or value.is_complex() or value.is_meta)
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _copies_of_weights(trainer: Trainer) -> dict[str, tuple[torch.Size, bytes]]:
    """The shape and a checksum of each tensor that a callback or a helper holds in a weight's shape."""
    module = trainer.lightning_module
    shapes = {weight.shape for weight in module.parameters() if is_plain(weight) and weight.numel() > 1}
    buffers = set(map(id, module.buffers()))
    held = (
        (path, slot.get())
        for name, owner in attributes.owners(trainer).items()
        for path, slot in attributes.slots_in(vars(owner), name, 4)
    )
    return {
        path: (value.shape, checksum(value.data))
        for path, value in held
        if isinstance(value, torch.Tensor) and is_plain(value) and value.shape in shapes
        if id(value) not in buffers
    }


class StepWatch:
    """For one batch. It looks at the last turn, by when a change that needs no repeating has been made."""

    def __init__(self, trainer: Trainer, ranks_per_device: int, warn: Callable[[str], None]) -> None:
        self._trainer, self._ranks_per_device, self._warn = trainer, ranks_per_device, warn
        self._weights: dict[str, tuple[torch.Tensor, bytes]] = {}
        self._at_start = _counters(trainer)
        self._hooks_and_step = contextlib.ExitStack()

    def _see_collective(self, name: str, run: Callable[[], Any], *args: Any) -> Any:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        caller = next(module for module in modules if not _PASSES_ON.match(module))
        if caller.split(".")[0] not in _HOSTS or caller.startswith("torch.distributed.nn") or "self" in name:
            self._warn(with_cause(_GATHERS.format(name), "a collective in a step"))
        return run()

    @contextlib.contextmanager
    def last_micro_batch(self) -> Iterator[None]:
        trainer, module = self._trainer, self._trainer.lightning_module
        between = _counters(trainer)
        named = module.named_parameters() if strategies.keeps_whole_replicas(trainer) else ()
        self._weights = {name: (w, checksum(w.data)) for name, w in named if is_plain(w) and w.numel()}
        with contextlib.ExitStack() as patches:
            see = functools.partial(self._see_collective, "self.all_gather")
            patches.callback(Patch(trainer.strategy, "all_gather", see).undo)
            patches.enter_context(self._hooks_and_step).enter_context(self.repeating())
            for name in filter(functools.partial(hasattr, torch.distributed), _COLLECTIVES):
                see = functools.partial(self._see_collective, name)
                patches.callback(SharedPatch(torch.distributed, name, see).undo)
            yield
        for path, now in _counters(trainer).items():
            was, first = between.get(path, now), self._at_start.get(path, now)
            if first < was < now or first > was > now:
                self._changes(path, _FROM_GLOBAL_STEP)

    @contextlib.contextmanager
    def repeating(self) -> Iterator[None]:
        """Around code that has already run in this batch. Warns if it moves an average of the weights."""
        before = _copies_of_weights(self._trainer)
        yield
        now = _copies_of_weights(self._trainer)
        moved = {now[path][0]: path for path in now if before.get(path, now[path]) != now[path]}
        if len(moved) > 1:  # one shape alone may be that of an output too
            self._changes(min(moved.values()), _ONCE)

    def _changes(self, what: str, fix: str) -> None:
        self._warn(
            with_cause(_CHANGES.format(what, self._ranks_per_device, fix), "a step changes the module")
        )

    def check_weights(self, then_only: Iterable[torch.Tensor] = ()) -> None:
        """Warn of one that has changed within the turn. Only `then_only` are watched from here on."""
        self._hooks_and_step.close()
        for name, (weight, was) in self._weights.items():
            if checksum(weight.data) != was:
                self._changes(f"the weight {name}", _ONCE)
        kept = set(map(id, then_only))
        self._weights = {name: entry for name, entry in self._weights.items() if id(entry[0]) in kept}
