"""What a checkpoint holds of a run besides its weights: to see it change, and to put it back."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection

from lightning_seeds.loading.contents import spaced
from lightning_seeds.loading.torch_private import is_batch_norm, is_saved_buffer
from lightning_seeds.loading.witness import Excerpt
from lightning_seeds.plugin.loops.callbacks import is_a, is_onlooker
from lightning_seeds.plugin.loops.moments import MODULE, listeners
from lightning_seeds.plugin.loops.trainer import datamodule_of

DATAMODULE = "DataModule"
_SAMPLED = 48  # tensors of a model


def fingerprint(value: Any) -> str:
    """Quick at any size, and to be compared within one process or one kind of machine."""
    return repr(Excerpt(value).summary())


def is_plain(tensor: torch.Tensor) -> bool:
    """A subclass as its data, such as a DTensor, is sharded or quantised in a way of its own."""
    is_made = not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)
    return is_made and type(tensor.data) is torch.Tensor and tensor.layout == torch.strided


def sampled(tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    """Some that stand for all."""
    plain = [tensor for tensor in tensors if tensor is not None and is_plain(tensor)]
    return [*(plain[n] for n in spaced(len(plain), _SAMPLED)), *plain[-1:]]


def weights_fingerprint(module: torch.nn.Module) -> str:
    return fingerprint(sampled(module.parameters()))


def owners(trainer: Trainer) -> dict[str, Any]:
    """The module, the DataModule, and the callbacks that take part in the run."""
    named = {**listeners(trainer), DATAMODULE: datamodule_of(trainer)}
    return {
        name: owner
        for name, owner in named.items()
        if not (owner is None or is_onlooker(trainer, owner) or is_a(trainer, owner, "Checkpoint"))
    }


def _holders(trainer: Trainer, *, is_deep: bool) -> dict[str, Any]:
    inner = trainer.lightning_module.named_modules(prefix=MODULE) if is_deep else ()
    return {**dict(inner), **owners(trainer)}


def numbers(trainer: Trainer, *, is_deep: bool = False) -> dict[str, int | float]:
    """The attributes that are plain numbers, of the `owners` and, if `is_deep`, of all submodules."""
    return {
        f"{name}.{attribute}": value
        for name, holder in _holders(trainer, is_deep=is_deep).items()
        for attribute, value in vars(holder).items()
        if type(value) in (int, float)
    }


def changed_numbers(trainer: Trainer, before: Mapping[str, int | float]) -> dict[str, int | float]:
    return {path: now for path, now in numbers(trainer, is_deep=True).items() if before.get(path) != now}


def set_numbers(trainer: Trainer, values: Mapping[str, int | float]) -> None:
    found = _holders(trainer, is_deep=True) if values else {}
    for path, value in values.items():
        name, _, attribute = path.rpartition(".")
        vars(found[name])[attribute] = value


def own_states(trainer: Trainer) -> dict[str, Any]:
    """The `state_dict` of each callback and of the DataModule that has one, not copied."""
    holders = {name: o for name, o in owners(trainer).items() if o is not trainer.lightning_module}
    return {name: state for name, owner in holders.items() if (state := owner.state_dict())}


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
        self.numbers: set[str] = set()

    def watch(self, restore: Callable[[], None]) -> None:
        before = numbers(self._trainer)
        restore()
        self.numbers = {path for path, value in numbers(self._trainer).items() if before.get(path) != value}

    def note(self, checkpoint: Mapping[str, Any]) -> None:
        states = {**checkpoint["callbacks"]}
        states[DATAMODULE] = checkpoint.get(type(datamodule_of(self._trainer)).__qualname__)
        self._states = {name: fingerprint(states[name]) for name in owners(self._trainer) if states.get(name)}

    def settle(self) -> None:
        """Keep those whose state is the checkpoint's by now."""
        now = own_states(self._trainer)
        self._states = {name: was for name, was in self._states.items() if fingerprint(now.get(name)) == was}

    def parts(self) -> Iterator[tuple[str, _Part]]:
        trainer = self._trainer
        for name, owner in owners(trainer).items():
            if name in self._states:
                yield f"the state of {name}", _Part(owner.state_dict, owner.load_state_dict)
        for path in sorted(self.numbers):
            yield path, self._number(path)

    def _number(self, path: str) -> _Part:
        trainer = self._trainer
        return _Part(lambda: numbers(trainer).get(path), lambda value: set_numbers(trainer, {path: value}))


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
        return [
            n for n, part in self._parts.items() if fingerprint(part.get()) != fingerprint(self._values[n])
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


def fingerprints(trainer: Trainer) -> dict[str, str]:
    """Of all that a checkpoint holds, weights too, by a name for each part."""
    module = trainer.lightning_module
    states = {name: part.get() for name, part in _trainer_parts(trainer)} | own_states(trainer)
    buffers = list(saved_buffers(module).values())
    # A counter is too small to be among the sampled ones.
    states["buffers"] = sampled(buffers), sampled([b for b in buffers if b.numel() == 1])
    result = {name: fingerprint(state) for name, state in states.items()}
    return {**result, "weights": weights_fingerprint(module)}
