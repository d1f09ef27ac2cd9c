"""The plain attributes of the module, the DataModule and the callbacks, read without running their code.

A `state_dict` may wait for the other ranks, or fail before some hook has run, so only a resume calls those.
"""

import collections
import enum
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from lightning_seeds.generators.edges import instance_dict, is_inert
from lightning_seeds.generators.registry import adapter_for
from lightning_seeds.loading import stored
from lightning_seeds.plugin.listeners import has_code
from lightning_seeds.plugin.loops.callbacks import is_a, is_onlooker
from lightning_seeds.plugin.loops.moments import MODULE, listeners
from lightning_seeds.plugin.loops.trainer import datamodule_of

DATAMODULE = "DataModule"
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
    named = {**listeners(trainer), DATAMODULE: datamodule_of(trainer)}
    return {
        name: owner
        for name, owner in named.items()
        if not (owner is None or is_onlooker(trainer, owner) or is_a(trainer, owner, "Checkpoint"))
    }


def saves_own_state(trainer: Trainer, owner: Any) -> bool:
    """Whether it puts more into a checkpoint than weights and buffers."""
    own = "get_extra_state" if owner is trainer.lightning_module else "state_dict"
    return has_code(trainer, owner, own) or has_code(trainer, owner, "on_save_checkpoint")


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


def slots(trainer: Trainer, *, savers_only: bool = False) -> dict[str, Slot]:
    """The numbers of all owners and submodules, and more of those that may save more."""
    found: dict[str, Slot] = {}
    for name, owner in owners(trainer).items():
        is_saver = saves_own_state(trainer, owner)
        if savers_only and not is_saver:
            continue
        parts = owner.named_modules(prefix=MODULE) if name == MODULE else [(name, owner)]
        for path, part in parts:
            found.update(slots_in(vars(part), path, 4 * is_saver))
    return found


def numbers(trainer: Trainer) -> dict[str, int | float]:
    return {path: value for path, slot in slots(trainer).items() if type(value := slot.get()) in (int, float)}


def changed_numbers(trainer: Trainer, before: Mapping[str, int | float]) -> dict[str, int | float]:
    return {path: now for path, now in numbers(trainer).items() if before.get(path) != now}


def set_values(trainer: Trainer, values: Mapping[str, Any]) -> None:
    for path, slot in slots(trainer).items() if values else ():
        if path in values:
            slot.set(values[path])
