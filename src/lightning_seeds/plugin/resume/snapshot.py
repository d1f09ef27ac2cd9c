"""Copies and compares the state of a run, to see what has changed and to put it back.

The state is what a checkpoint holds, divided into named parts: each weight and buffer, the optimizers'
settings, each scheduler, each callback's `state_dict`, and the attributes that `on_save_checkpoint` may save.
"""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning_utilities import apply_to_collection

from lightning_seeds.loading.inspection.contents import spaced
from lightning_seeds.loading.state.fingerprints import LazyFingerprint
from lightning_seeds.loading.torch_private import is_batch_norm, is_saved_buffer, writes_to
from lightning_seeds.patching import without_patches
from lightning_seeds.plugin.checks.replicas import checksum, is_plain
from lightning_seeds.plugin.hook_owners import MODULE, has_code
from lightning_seeds.plugin.resume import attributes

# A part's name begins with its kind, and reads well in a warning. The name of an attribute is just its path.
# Checkpoints store these names, so they must keep their spelling.
WEIGHT, BUFFER, STATISTIC, STATE = "the weight ", "the buffer ", "the running statistic ", "the state of "
OPTIMIZER, SCHEDULER, EXTRA = "the optimizer's settings", "scheduler ", "the extra state of "
KINDS = (WEIGHT, BUFFER, STATISTIC, STATE, OPTIMIZER, SCHEDULER, EXTRA)
_MOST_BYTES = 2**30  # A snapshot copies at most this much of weights and buffers to the CPU.
_SAMPLED = 48  # `of_gradients` looks at this many gradients.

# A filter chooses parts by their names.
Filter = Callable[[str], bool]


def fingerprint(value: Any) -> object:
    """A small value that changes when `value` does.

    For a plain tensor it is a checksum, which sees a change to any element, even one made through `.data`.
    Other large values are only sampled. A sharded or otherwise special tensor gives its count of in-place
    writes.
    """
    if not isinstance(value, torch.Tensor):
        value = list(value) if isinstance(value, collections.deque) else value
        return len(value) if isinstance(value, set) else repr(LazyFingerprint(value).summary())
    if is_plain(value):
        return checksum(value.data) if value.numel() else None
    return None if value.is_inference() or torch.nn.parameter.is_lazy(value) else writes_to(value)


def of_gradients(module: torch.nn.Module) -> str:
    """A fingerprint of a sample of the gradients. It is comparable only on the same kind of machine."""
    given = [weight.grad for weight in module.parameters() if weight.grad is not None]
    return str(
        fingerprint([*filter(is_plain, [*(given[n] for n in spaced(len(given), _SAMPLED)), *given[-1:]])])
    )


def copied(state: Any) -> Any:
    """A deep copy whose tensors are on the CPU, as those of a loaded checkpoint are."""
    memo: dict[int, Any] = {}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        memo[id(tensor)] = tensor.detach().to("cpu", copy=True)
        return tensor

    apply_to_collection(state, torch.Tensor, move, allow_frozen=True)
    return copy.deepcopy(state, memo)


class _Part(NamedTuple):
    """One thing that a checkpoint holds."""

    get: Callable[[], Any]
    put: Callable[[Any], object]


def _variable(get: Callable[[], Any], assign: Callable[[Any], object]) -> _Part:
    """The part for a weight, a buffer or an attribute. A tensor is put back in place if its shape allows."""

    def put(value: Any) -> None:
        now = get()
        if isinstance(now, torch.Tensor) and now.shape == value.shape:
            now.data.copy_(value)  # Autograd would refuse a backward pass after a plain `copy_`.
        elif not isinstance(now, torch.nn.Parameter):
            assign(value.to(now.device) if isinstance(now, torch.Tensor) else value)

    return _Part(get, put)


def _of_module(module: torch.nn.Module) -> Iterator[tuple[str, _Part]]:
    for path, owner in module.named_modules():
        kinds = {name: WEIGHT for name, _ in owner.named_parameters(recurse=False)}
        saved = (name for name, _ in owner.named_buffers(recurse=False) if is_saved_buffer(owner, name))
        kinds |= dict.fromkeys(saved, STATISTIC if is_batch_norm(owner) else BUFFER)
        for name, kind in kinds.items():
            part = _variable(functools.partial(getattr, owner, name), functools.partial(setattr, owner, name))
            yield kind + f"{path}.{name}".lstrip("."), part
        if type(owner).get_extra_state is not torch.nn.Module.get_extra_state:
            yield EXTRA + (path or MODULE), _Part(owner.get_extra_state, owner.set_extra_state)


def _state_of(owner: Any) -> Any:
    return without_patches(owner.state_dict())


def _parts(trainer: Trainer) -> Iterator[tuple[str, _Part]]:
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = _Part(
        lambda: [{key: value for key, value in group.items() if key != "params"} for group in groups],
        lambda values: [group.update(value) for group, value in zip(groups, values, strict=False)],
    )
    yield from _of_module(trainer.lightning_module)
    yield OPTIMIZER, settings
    for number, config in enumerate(trainer.lr_scheduler_configs):
        yield f"{SCHEDULER}{number}", _Part(config.scheduler.state_dict, config.scheduler.load_state_dict)
    for name, owner in attributes.owners(trainer).items():
        if name != MODULE and has_code(trainer, owner, "state_dict"):
            yield STATE + name, _Part(functools.partial(_state_of, owner), owner.load_state_dict)
    # Calling `on_save_checkpoint` could write files or wait for other ranks, so its owner's attributes stand
    # in for what it would save.
    for path, slot in attributes.slots(trainer, with_hooks=("on_save_checkpoint",)).items():
        yield path, _variable(slot.get, slot.set)


def _values(trainer: Trainer, has: Filter | None) -> Iterator[tuple[str, Any]]:
    for name, part in _parts(trainer):
        if has is None or has(name):
            with contextlib.suppress(Exception):  # A `state_dict` may fail until some hook has run.
                yield name, part.get()


def fingerprints(trainer: Trainer, has: Filter | None = None) -> dict[str, object]:
    """The fingerprint of each part that `has` accepts, or of every part."""
    return {name: fingerprint(value) for name, value in _values(trainer, has)}


def differing(before: Mapping[str, object], now: Mapping[str, object]) -> list[str]:
    """The names whose fingerprints differ, or that only one side has."""
    return [name for name in {**before, **now} if before.get(name) != now.get(name)]


def changed_since(trainer: Trainer, before: Mapping[str, object]) -> list[str]:
    """The names of the parts that the rest of a hook has changed since a save.

    Attributes that are new or that are lists do not count. Modules collect their outputs in lists and clear
    them in such hooks, and seldom save them.
    """
    now = fingerprints(trainer)
    slots = attributes.slots(trainer, with_hooks=("on_save_checkpoint",))
    lasting = {path for path, slot in slots.items() if path in before and type(slot.get()) is not list}
    return [name for name in differing(before, now) if name in lasting or name.startswith(KINDS)]


def put(trainer: Trainer, values: Mapping[str, Any]) -> list[str]:
    """Give the parts these values. Returns the names of those that did not take them."""
    for name, part in list(_parts(trainer)) if values else ():
        if name in values:
            part.put(copied(values[name]))
    now = fingerprints(trainer, values.__contains__)
    return [name for name, value in values.items() if name not in now or now[name] != fingerprint(value)]


class Snapshot:
    """A copy of the parts whose names `has` accepts.

    Of a very large model, some weights get only a fingerprint. A change to them is seen, but cannot be
    undone.
    """

    def __init__(self, trainer: Trainer, has: Filter | None = None) -> None:
        self._trainer, self._has, room = trainer, has, _MOST_BYTES
        self.fingerprints: dict[str, object] = {}
        self.values: dict[str, Any] = {}
        for name, value in sorted(_values(trainer, has), key=lambda item: item[0].startswith(WEIGHT)):
            self.fingerprints[name] = fingerprint(value)
            if isinstance(value, torch.Tensor):
                if not is_plain(value) or value.nbytes > room:
                    continue
                room -= value.nbytes
            with contextlib.suppress(Exception):  # A state that cannot be copied has only its fingerprint.
                self.values[name] = copied(value)

    def leave_tensors(self) -> None:
        """Drop the copied tensors, so that `put_back` leaves them as they are."""
        for name in [name for name, value in self.values.items() if isinstance(value, torch.Tensor)]:
            del self.values[name], self.fingerprints[name]

    def changed(self) -> list[str]:
        return differing(self.fingerprints, fingerprints(self._trainer, self._has))

    def put_back(self) -> list[str]:
        """Undo all changes, and return the names of the parts where that failed. New parts are left alone."""
        changed = [name for name in self.changed() if name in self.fingerprints]
        failed = put(self._trainer, {name: self.values[name] for name in changed if name in self.values})
        return failed + [name for name in changed if name not in self.values]
