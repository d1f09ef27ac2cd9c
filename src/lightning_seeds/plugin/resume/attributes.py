"""Reads and sets the plain attributes of the module, the DataModule and the callbacks.

Users keep counters and schedules in attributes, and save them in `on_save_checkpoint`. We cannot call that
hook to see what it would save, because it may write files or wait for other ranks. So the attributes are read
directly, in a way that runs none of their owner's code. Each is known by a path such as
"LightningModule.teacher.momentum".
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
from lightning_seeds.loading.state import stored
from lightning_seeds.plugin.hook_owners import MODULE, has_code, named
from lightning_seeds.plugin.lightning_private.callbacks import is_a, only_reports
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of

DATAMODULE = "DataModule"
SAVING_HOOKS = ("state_dict", "on_save_checkpoint")
_OF_ANY_MODULE = frozenset(vars(torch.nn.Module()))
_SMALL = 64  # A container of up to this many plain items is treated as one value.
_MOST = 2048  # Only this many items of any container are looked at.


class Slot(NamedTuple):
    """Where a value is kept: in an object's `__dict__`, or in a container that it holds."""

    holder: Any
    key: Any

    def get(self) -> Any:
        return self.holder[self.key]

    def set(self, value: Any) -> None:
        self.holder[self.key] = value


def owners(trainer: Trainer) -> dict[str, Any]:
    """The module, the DataModule and the callbacks by name, except callbacks that only report or save."""
    everyone = {**named(trainer), DATAMODULE: datamodule_of(trainer)}
    return {
        name: owner
        for name, owner in everyone.items()
        if not (owner is None or only_reports(trainer, owner) or is_a(trainer, owner, "Checkpoint"))
    }


def is_small(value: Any) -> bool:
    """Whether `value` is plain and small enough that a checkpoint can hold a second copy of it."""
    if type(value) in (list, tuple, dict):
        members = value.values() if type(value) is dict else value
        return len(value) <= _SMALL and all(map(is_small, members)) and stored.is_plain(value)
    return type(value) in (int, float, str) or (type(value) is torch.Tensor and value.numel() == 1)


def slots_in(holder: Any, path: str, depth: int) -> Iterator[tuple[str, Slot]]:
    """The path and the slot of each number in the dict or list `holder`.

    With a `depth` above zero it also yields tensors and small containers, and searches that many levels into
    larger containers and helper objects. It does not enter functions, random generators or a Trainer.
    """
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
    """The owner itself and, if it is the LightningModule, its submodules, each with its path."""
    return owner.named_modules(prefix=MODULE) if name == MODULE else iter([(name, owner)])


def slots(trainer: Trainer, *, with_hooks: tuple[str, ...]) -> dict[str, Slot]:
    """The slots of every value that an owner may save, for the owners that implement one of `with_hooks`."""
    return {
        path: slot
        for name, owner in owners(trainer).items()
        # Every torch module has a `state_dict`, but that one saves no plain attribute, so it does not count.
        if any(
            has_code(trainer, owner, hook) for hook in with_hooks if (name, hook) != (MODULE, "state_dict")
        )
        for place, part in _parts(name, owner)
        for path, slot in slots_in(vars(part), place, 4)
    }


def _number_slots(trainer: Trainer) -> dict[str, Slot]:
    """The slots of all owners' own numbers, and the deeper slots of the owners that have a saving hook."""
    parts = (part for name, owner in owners(trainer).items() for part in _parts(name, owner))
    found = {path: slot for place, part in parts for path, slot in slots_in(vars(part), place, 0)}
    return found | slots(trainer, with_hooks=SAVING_HOOKS)


def numbers(trainer: Trainer) -> dict[str, int | float]:
    """The current value of each attribute that is a number, by path."""
    values = {path: slot.get() for path, slot in _number_slots(trainer).items()}
    return {path: value for path, value in values.items() if type(value) in (int, float)}


def changed_numbers(trainer: Trainer, before: Mapping[str, int | float]) -> dict[str, int | float]:
    """The numbers that differ from `before`, which is an earlier result of `numbers`."""
    return {path: now for path, now in numbers(trainer).items() if before.get(path) != now}


def set_values(trainer: Trainer, values: Mapping[str, Any]) -> None:
    """Set attributes by path. A path that no longer exists is ignored."""
    for path, slot in _number_slots(trainer).items() if values else ():
        if path in values:
            slot.set(values[path])
