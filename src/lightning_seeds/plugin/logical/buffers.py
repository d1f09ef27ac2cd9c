"""Makes buffers follow logical rank 0, as DDP's follow rank 0."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_seeds.loading.torch_private import buffers_of, copy_all, ignored_by_ddp, is_saved_buffer
from lightning_seeds.plugin.checks.replicas import is_plain


class _Copy(NamedTuple):
    """The buffers at one moment: for each of their places, the object and its values."""

    held: list[Tensor | None]
    values: list[Tensor | None]
    attributes: dict[int, dict[str, Any]]  # of each owner, by its id


def _is_alike(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


class Buffers:
    """Each turn of a batch starts from the same buffers, and those of the first turn stay."""

    def __init__(self, module: torch.nn.Module) -> None:
        ignored = ignored_by_ddp(module)
        self._places = [
            (owner, name)
            for path, owner in module.named_modules()
            for name, buffer in buffers_of(owner).items()
            if (buffer is None or is_plain(buffer)) and f"{path}.{name}".lstrip(".") not in ignored
        ]
        self._owners = {id(owner): vars(owner) for owner, _ in self._places}
        self._for_hooks: _Copy | None = None  # as the first turn's transfer and start hooks found them
        self._for_step: _Copy | None = None  # as its step found them
        self._first: _Copy | None = None  # as it left them

    def _held(self) -> list[Tensor | None]:
        return [getattr(owner, name, None) for owner, name in self._places]

    def _copy(self) -> _Copy:
        held = self._held()
        values = [None if buffer is None else buffer.detach().clone() for buffer in held]
        return _Copy(held, values, {key: dict(own) for key, own in self._owners.items()})

    def _put_back(self, copy: _Copy) -> None:
        """Writes through `data`, so that a backward which is still to come takes no offence."""
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        reshaped: set[int] = set()
        for (owner, name), now, was, value in zip(self._places, self._held(), *copy[:2], strict=True):
            if now is not was:
                setattr(owner, name, was)
            if not (now is was is None or _is_alike(now, value)):
                reshaped.add(id(owner))
            if was is not None and value is not None and _is_alike(was, value):
                targets.append(was.data)
                sources.append(value)
            elif was is not None and value is not None:
                was.data = value.clone()
        copy_all(targets, sources)
        # A flag such as `initialized`, or the length of a cache, says what its module's buffers hold.
        for key, own in self._owners.items():
            kinds = (bool, int, type(None)) if key in reshaped else (bool,)
            own.update({name: value for name, value in copy.attributes[key].items() if type(value) in kinds})

    def before_hooks(self, micro_batch: int) -> None:
        if not micro_batch:
            self._for_hooks = self._copy()
        elif self._for_hooks:
            self._first = self._first or self._copy()
            self._put_back(self._for_hooks)

    def before_step(self, micro_batch: int) -> None:
        """DDP's broadcast comes here, so all ranks get what rank 0's start hooks have set."""
        if not micro_batch:
            self._for_step = self._copy()
        elif self._for_step:
            self._first = self._first or self._copy()
            self._put_back(self._for_step)

    @contextlib.contextmanager
    def of_first_micro_batch(self) -> Iterator[None]:
        """For a hook that runs once, within a later turn. What it changes stays."""
        own = self._copy()
        self._put_back(self._first or own)
        try:
            yield
        finally:
            self._first = self._copy()
            self._put_back(own)

    def end(self) -> None:
        if self._first:
            self._put_back(self._first)
        self._for_hooks = self._for_step = self._first = None

    def broadcast(self, group: Any, *, caches_too: bool) -> None:
        """From the first device, which plays logical rank 0. A cache is a buffer that is not saved."""
        kinds: dict[object, list[Tensor]] = {}
        for place, buffer in zip(self._places, self._held(), strict=True):
            if buffer is not None and buffer.numel() and (caches_too or is_saved_buffer(*place)):
                kinds.setdefault((buffer.device, buffer.dtype), []).append(buffer.detach())
        for buffers in kinds.values():
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            source = torch.distributed.get_global_rank(group, 0)
            torch.distributed.broadcast(flat.view(torch.uint8), source, group)
            parts = flat.split([buffer.numel() for buffer in buffers])
            copy_all(buffers, [part.view(buffer.shape) for part, buffer in zip(parts, buffers, strict=True)])
