"""What a checkpoint holds of a run besides its weights: to see it change, and to put it back."""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection

from lightning_seeds.loading.contents import spaced
from lightning_seeds.loading.torch_private import is_batch_norm, is_saved_buffer, writes_to
from lightning_seeds.loading.witness import Excerpt
from lightning_seeds.plugin import attributes
from lightning_seeds.plugin.attributes import DATAMODULE, Slot, owners
from lightning_seeds.plugin.loops.trainer import datamodule_of
from lightning_seeds.plugin.replicas import checksum, is_plain

_SAMPLED = 48  # tensors of a model
_SMALL = 1024  # elements


def fingerprint(value: Any) -> str:
    """Quick at any size, and to be compared within one process or one kind of machine."""
    return repr(Excerpt(value).summary())


def sampled(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    """Some that stand for all."""
    given = [tensor for tensor in tensors if tensor is not None]
    return list(filter(is_plain, [*(given[n] for n in spaced(len(given), _SAMPLED)), *given[-1:]]))


def weights_fingerprint(module: torch.nn.Module) -> str:
    return fingerprint(sampled(module.parameters()))


def _print_of(value: Any) -> object:
    """Sees a change anywhere in a tensor, also one through `.data`."""
    if not isinstance(value, torch.Tensor):
        return fingerprint(
            list(value)
            if isinstance(value, collections.deque)
            else len(value)
            if isinstance(value, set)
            else value
        )
    if is_plain(value):
        return checksum(value.data) if value.numel() else None
    return None if value.is_inference() or torch.nn.parameter.is_lazy(value) else writes_to(value)


def _prints_of(tensors: Iterable[torch.Tensor]) -> list[object]:
    """Small ones are read together, since a model may have thousands."""
    prints: list[object] = []
    small: dict[object, list[torch.Tensor]] = {}
    for tensor in tensors:
        if is_plain(tensor) and 0 < tensor.numel() <= _SMALL:
            small.setdefault((tensor.device, tensor.dtype), []).append(tensor.data.reshape(-1))
        else:
            prints.append(_print_of(tensor))
    return prints + [checksum(torch.cat(parts)) for parts in small.values()]


def _slot_prints(trainer: Trainer) -> dict[str, object]:
    return {path: _print_of(slot.get()) for path, slot in attributes.slots(trainer, savers_only=True).items()}


def copied(state: Any) -> Any:
    """`deepcopy` refuses a tensor that is part of a graph."""
    return copy.deepcopy(apply_to_collection(state, torch.Tensor, torch.Tensor.detach, allow_frozen=True))


def optimizer_settings(trainer: Trainer) -> list[dict[str, Any]]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return [{key: value for key, value in group.items() if key != "params"} for group in groups]


def saved_buffers(module: torch.nn.Module, *, norms: bool | None = None) -> dict[str, torch.Tensor]:
    """`norms` asks for BatchNorm's statistics alone, or for the others. No training step reads the former."""
    return {
        f"{path}.{name}": buffer
        for path, owner in module.named_modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if is_saved_buffer(owner, name) and norms in (None, is_batch_norm(owner))
        if not torch.nn.parameter.is_lazy(buffer)
    }


class _Part(NamedTuple):
    """One thing that a checkpoint holds."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


class Restored:
    """Sees what a checkpoint has really put into the callbacks, the DataModule and the module's attributes.

    Only that may be put back later. A callback that applies its state at some later hook shows an empty one
    until then, and an attribute that no checkpoint holds is what the hooks run again for.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._states: dict[str, str] = {}
        self.paths: set[str] = set()  # of the attributes that it has set

    def watch(self, restore: Callable[[], None], *, has_checkpoint: bool) -> None:
        before = _slot_prints(self._trainer) if has_checkpoint else {}
        restore()
        after = _slot_prints(self._trainer) if has_checkpoint else {}
        self.paths = {path for path, now in after.items() if before.get(path) != now}

    def note(self, checkpoint: Mapping[str, Any]) -> None:
        states = {**checkpoint["callbacks"]}
        states[DATAMODULE] = checkpoint.get(type(datamodule_of(self._trainer)).__qualname__)
        self._states = {name: fingerprint(states[name]) for name in owners(self._trainer) if states.get(name)}

    def settle(self) -> None:
        """Keep those whose state is the checkpoint's by now."""
        found = owners(self._trainer)
        self._states = {
            n: was for n, was in self._states.items() if fingerprint(found[n].state_dict()) == was
        }

    def parts(self) -> Iterator[tuple[str, _Part]]:
        trainer = self._trainer
        with_state = {name: owner for name, owner in owners(trainer).items() if name in self._states}
        for name, owner in with_state.items():
            yield f"the state of {name}", _Part(owner.state_dict, owner.load_state_dict)
        for path, slot in attributes.slots(trainer).items() if self.paths else ():
            is_covered = path.startswith(tuple(f"{name}." for name in with_state))
            if path in self.paths and not (is_covered or isinstance(slot.get(), (set, collections.deque))):
                yield path, _Part(functools.partial(_value_at, slot), functools.partial(_put_at, slot))


def _value_at(slot: Slot) -> Any:
    with contextlib.suppress(LookupError):
        return slot.get()


def _put_at(slot: Slot, value: Any) -> None:
    """A value that has gone was only waiting to be applied."""
    now = _value_at(slot)
    if isinstance(now, torch.Tensor) and now.shape == value.shape:
        now.data.copy_(value)
    elif now is not None:
        slot.set(value)


def _trainer_parts(trainer: Trainer) -> Iterator[tuple[str, _Part]]:
    def put_settings(settings: list[dict[str, Any]]) -> None:
        groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
        for group, setting in zip(groups, settings, strict=False):
            group.update(setting)

    yield "the optimizer's settings", _Part(lambda: optimizer_settings(trainer), put_settings)
    for number, config in enumerate(trainer.lr_scheduler_configs):
        yield f"scheduler {number}", _Part(config.scheduler.state_dict, config.scheduler.load_state_dict)
    for path, owner in trainer.lightning_module.named_modules():
        if type(owner).get_extra_state is not torch.nn.Module.get_extra_state:
            yield (
                f"the extra state of {path or 'the module'}",
                _Part(owner.get_extra_state, owner.set_extra_state),
            )


class Snapshot:
    """A copy of that state. Weights are too large to copy."""

    def __init__(self, trainer: Trainer, restored: Restored) -> None:
        self._trainer, self._module = trainer, trainer.lightning_module
        self._weights = weights_fingerprint(self._module)
        self._parts = dict((*_trainer_parts(trainer), *restored.parts()))
        self._values = {name: copied(part.get()) for name, part in self._parts.items()}
        self._buffers = {name: buffer.clone() for name, buffer in saved_buffers(self._module).items()}

    def _moved_parts(self) -> list[str]:
        now = ((name, part.get()) for name, part in self._parts.items())
        return [
            name
            for name, value in now
            if value is not None and fingerprint(value) != fingerprint(self._values[name])
        ]

    def _comparable(
        self, buffers: dict[str, torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        for name, buffer in buffers.items():
            if (was := self._buffers.get(name)) is not None and was.shape == buffer.shape:
                yield name, buffer, was

    def moved(self) -> list[str]:
        """What has changed, and may bear on a step."""
        buffers = self._comparable(saved_buffers(self._module, norms=False))
        changed = [
            f"the buffer {n.lstrip('.')}" for n, now, was in buffers if fingerprint(now) != fingerprint(was)
        ]
        return self._moved_parts() + changed

    def put_back(self) -> list[str]:
        """Returns what would not go back. Buffers stay while a validation has swapped other weights in."""
        is_swapped = self._trainer.validating and weights_fingerprint(self._module) != self._weights
        for _, buffer, was in () if is_swapped else self._comparable(saved_buffers(self._module)):
            buffer.data.copy_(was)  # autograd would refuse a backward that follows a plain `copy_`
        for name in (moved := self._moved_parts()):
            self._parts[name].put(copied(self._values[name]))
        return self._moved_parts() if moved else []


def fingerprints(trainer: Trainer) -> dict[str, object]:
    """Of all that a checkpoint may hold, by part. Taking them runs none of the user's code."""
    module, schedulers = (
        trainer.lightning_module,
        (config.scheduler for config in trainer.lr_scheduler_configs),
    )
    return {
        "weights": _prints_of(module.parameters()),
        "buffers": _prints_of(saved_buffers(module).values()),
        "the optimizer's settings": fingerprint(optimizer_settings(trainer)),
        "a scheduler": repr([[v for v in vars(s).values() if type(v) in (int, float)] for s in schedulers]),
        **_slot_prints(trainer),
    }
