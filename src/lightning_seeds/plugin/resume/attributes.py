"""The plain attributes of the module, the DataModule and the callbacks, read without running their code."""

import collections
import enum
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_seeds.generators.edges import instance_dict, is_inert
from lightning_seeds.generators.registry import adapter_for
from lightning_seeds.loading.state import stored
from lightning_seeds.plugin.hook_owners import MODULE, has_code, named
from lightning_seeds.plugin.lightning_private.callbacks import is_a, only_reports
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of

DATAMODULE = "DataModule"
SAVING_HOOKS = ("state_dict", "on_save_checkpoint")
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_SMALL = 64  # items of a container that is one value
_MOST = 2048  # items of a container that are looked at


class Slot(NamedTuple):
    """Where a value is kept: in an object's `__dict__`, or in a container that it holds."""

    holder: Any
    key: Any

    def get(self) -> Any:
        return self.holder[self.key]

    def set(self, value: Any) -> None:
        self.holder[self.key] = value


def owners(trainer: Trainer) -> dict[str, Any]:
    """The module, the DataModule, and the callbacks that take part in the run."""
    everyone = {**named(trainer), DATAMODULE: datamodule_of(trainer)}
    return {
        name: owner
        for name, owner in everyone.items()
        if not (owner is None or only_reports(trainer, owner) or is_a(trainer, owner, "Checkpoint"))
    }


def is_small(value: Any) -> bool:
    """Whether a checkpoint can hold it a second time."""
    if type(value) in (list, tuple, dict):
        members = value.values() if type(value) is dict else value
        return len(value) <= _SMALL and all(map(is_small, members)) and stored.is_plain(value)
    return type(value) in (int, float, str) or (type(value) is torch.Tensor and value.numel() == 1)


def slots_in(holder: Any, path: str, depth: int) -> Iterator[tuple[str, Slot]]:
    """Those that hold numbers. With a `depth`, tensors and small containers too, also in helpers."""
    items = holder.items() if isinstance(holder, Mapping) else enumerate(holder)
    for key, value in itertools.islice(items, _MOST):
        name = f"{path}.{key}"
        if type(value) in (int, float):
            yield name, Slot(holder, key)
        elif not depth or key in _OF_ANY_MODULE or isinstance(value, (str, enum.Enum, type)):
            continue
        elif type(value) in (torch.Tensor, collections.deque, set) or is_small(value):
            yield name, Slot(holder, key)
        elif isinstance(value, (dict, list)):
            yield from slots_in(value, name, depth - 1)
        elif isinstance(value, torch.nn.Module):
            tensors = itertools.chain(value.named_parameters(), value.named_buffers())
            yield from ((f"{name}.{n}", Slot({n: tensor}, n)) for n, tensor in tensors)
        elif not (
            callable(value)
            or is_inert(type(value))
            or adapter_for(type(value))
            or hasattr(type(value), "fit_loop")
        ):
            yield from slots_in(instance_dict(value) or {}, name, depth - 1)


def _parts(name: str, owner: Any) -> Iterator[tuple[str, Any]]:
    return owner.named_modules(prefix=MODULE) if name == MODULE else iter([(name, owner)])


def slots(trainer: Trainer, *, with_hooks: tuple[str, ...]) -> dict[str, Slot]:
    """All that a checkpoint may hold of the owners that have code in one of these hooks."""
    return {
        path: slot
        for name, owner in owners(trainer).items()
        # Each module has a `state_dict`, which holds no plain attribute.
        if any(
            has_code(trainer, owner, hook) for hook in with_hooks if (name, hook) != (MODULE, "state_dict")
        )
        for place, part in _parts(name, owner)
        for path, slot in slots_in(vars(part), place, 4)
    }


def _number_slots(trainer: Trainer) -> dict[str, Slot]:
    """The numbers of all owners and submodules, and more of those that may save more."""
    parts = (part for name, owner in owners(trainer).items() for part in _parts(name, owner))
    found = {path: slot for place, part in parts for path, slot in slots_in(vars(part), place, 0)}
    return found | slots(trainer, with_hooks=SAVING_HOOKS)


def numbers(trainer: Trainer) -> dict[str, int | float]:
    values = {path: slot.get() for path, slot in _number_slots(trainer).items()}
    return {path: value for path, value in values.items() if type(value) in (int, float)}


def changed_numbers(trainer: Trainer, before: Mapping[str, int | float]) -> dict[str, int | float]:
    return {path: now for path, now in numbers(trainer).items() if before.get(path) != now}


def set_values(trainer: Trainer, values: Mapping[str, Any]) -> None:
    for path, slot in _number_slots(trainer).items() if values else ():
        if path in values:
            slot.set(values[path])
