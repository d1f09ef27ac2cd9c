"""Keeps a model's buffers, such as BatchNorm's statistics, as they would be on real ranks.

Under DDP each rank starts a step with rank 0's buffers, and only rank 0's changes last. A device that runs
several logical ranks would instead update them once for each micro-batch.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_seeds.loading.torch_private import buffers_of, copy_all, ignored_by_ddp, is_saved_buffer
from lightning_seeds.plugin.checks.replicas import is_plain


class _Copy(NamedTuple):
    """The buffers at one moment. `held` has the tensor objects, and `values` copies of their contents."""

    held: list[Tensor | None]
    values: list[Tensor | None]
    attributes: dict[int, dict[str, Any]]  # This has the attributes of each module with buffers, by its id.


def _is_alike(a: Tensor | None, b: Tensor | None) -> bool:
    return a is not None and b is not None and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


class Buffers:
    """Starts each micro-batch of a step from the same buffers, and keeps the first one's changes."""

    def __init__(self, module: torch.nn.Module) -> None:
        ignored = ignored_by_ddp(module)
        self._places = [
            (owner, name)
            for path, owner in module.named_modules()
            for name, buffer in buffers_of(owner).items()
            if (buffer is None or is_plain(buffer)) and f"{path}.{name}".lstrip(".") not in ignored
        ]
        self._owners = {id(owner): vars(owner) for owner, _ in self._places}
        # These are the buffers as the first micro-batch found them at each point, and as it left them.
        self._found: dict[str, _Copy] = {}
        self._first: _Copy | None = None

    def _held(self) -> list[Tensor | None]:
        return [getattr(owner, name, None) for owner, name in self._places]

    def _copy(self) -> _Copy:
        held = self._held()
        values = [None if buffer is None else buffer.detach().clone() for buffer in held]
        return _Copy(held, values, {key: dict(own) for key, own in self._owners.items()})

    def _put_back(self, copy: _Copy) -> None:
        """Restore a copy. It writes through `data`, or autograd would refuse a backward still to come."""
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
        # A flag such as `initialized`, or the length of a cache, describes what its module's buffers hold. It
        # must go back with them.
        for key, own in self._owners.items():
            kinds = (bool, int, type(None)) if key in reshaped else (bool,)
            own.update({name: value for name, value in copy.attributes[key].items() if type(value) in kinds})

    def before(self, point: Literal["hooks", "step"], micro_batch: int) -> None:
        """Give a micro-batch the buffers that the first one found at the same point.

        That point is before the transfer and start hooks, or before the step. DDP broadcasts between the two,
        so the steps of all real ranks get what rank 0's start hooks have set.
        """
        if not micro_batch:
            self._found[point] = self._copy()
        elif point in self._found:
            self._first = self._first or self._copy()
            self._put_back(self._found[point])

    @contextlib.contextmanager
    def of_first_micro_batch(self) -> Iterator[None]:
        """Show the first micro-batch's buffers to a hook that runs during a later one. Its changes stay."""
        own = self._copy()
        self._put_back(self._first or own)
        try:
            yield
        finally:
            self._first = self._copy()
            self._put_back(own)

    def end(self) -> None:
        """End the step with the buffers that the first micro-batch has left."""
        if self._first:
            self._put_back(self._first)
        self._found, self._first = {}, None

    def broadcast(self, group: ProcessGroup, *, caches_too: bool) -> None:
        """Send the buffers of the first device, which runs logical rank 0, to the others.

        Buffers that a checkpoint does not hold are sent only with `caches_too`.
        """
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
