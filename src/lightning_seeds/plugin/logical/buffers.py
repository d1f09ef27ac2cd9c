"""Makes buffers follow logical rank 0, as DDP's follow rank 0."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_seeds.loading.torch_private import copy_all, ignored_by_ddp
from lightning_seeds.plugin.replicas import is_plain


class _Copy(NamedTuple):
    """The buffers at one moment: for each of their places, the object and its values."""

    held: list[Tensor | None]
    values: list[Tensor | None]
    flags: list[bool]


def _is_alike(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


class Buffers:
    """Each turn of a batch starts from the same buffers, and those of the first turn stay."""

    def __init__(self, module: torch.nn.Module) -> None:
        ignored = ignored_by_ddp(module)
        self._places = [
            (owner, name)
            for path, owner in module.named_modules()
            for name, buffer in owner.named_buffers(recurse=False)
            if is_plain(buffer) and f"{path}.{name}".lstrip(".") not in ignored
        ]
        # A flag such as `initialized` says what its module's buffers hold, so it goes back with them.
        owners = {id(owner): vars(owner) for owner, _ in self._places}.values()
        self._flags = [(own, name) for own in owners for name, value in own.items() if type(value) is bool]
        self._start: _Copy | None = None
        self._first: _Copy | None = None

    def _held(self) -> list[Tensor | None]:
        return [getattr(owner, name, None) for owner, name in self._places]

    def _copy(self) -> _Copy:
        held = self._held()
        values = [None if buffer is None else buffer.detach().clone() for buffer in held]
        return _Copy(held, values, [own[name] for own, name in self._flags])

    def _put_back(self, copy: _Copy) -> None:
        """One that has changed its shape is a cache that has grown, and stays."""
        targets: list[Any] = []
        sources: list[Any] = []
        for (owner, name), now, was, value in zip(self._places, self._held(), *copy[:2], strict=True):
            if _is_alike(now, value) and _is_alike(was, value):
                if now is not was:
                    setattr(owner, name, was)
                targets.append(was)
                sources.append(value)
        copy_all(targets, sources)
        for (own, name), flag in zip(self._flags, copy.flags, strict=True):
            own[name] = flag

    def begin(self) -> None:
        self._start, self._first = self._copy(), None

    def next_turn(self) -> None:
        assert self._start
        self._first = self._first or self._copy()
        self._put_back(self._start)

    def end(self) -> None:
        if self._first:
            self._put_back(self._first)
        self._start = self._first = None

    def broadcast(self, group: Any) -> None:
        """From the first device, which plays logical rank 0."""
        kinds: dict[object, list[Tensor]] = {}
        for buffer in self._held():
            if buffer is not None:
                kinds.setdefault((buffer.device, buffer.dtype), []).append(buffer.detach())
        for buffers in kinds.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            source = torch.distributed.get_global_rank(group, 0)
            torch.distributed.broadcast(flat.view(torch.uint8), source, group)
            parts = flat.split([buffer.numel() for buffer in buffers])
            copy_all(buffers, [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)])
