"""Adds the logical ranks' gradients in their order, so that the sum has the same bits on any layout.

Each device owns a slice of the sum. After a turn's backward, all send that slice of their gradients to its
owner, who adds them one after the other. At the batch's end each device gets all slices. Every operation acts
on single elements, so it does not matter where the slices are cut.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.torch_private import copy_all

_PIECE = 2**22  # elements that are exchanged at once, which bounds the memory for it
_ALIGNMENT = 128  # elements. A GPU's reductions, such as the norm for clipping, round by a tensor's address


def _rounded_up(count: int, step: int) -> int:
    return -(-count // step) * step


class _Bucket:
    """The weights of one type, laid out in one vector. It ends in a mark for each that has a gradient."""

    def __init__(self, weights: list[Tensor], group: Any) -> None:
        self._weights, self._group = weights, group
        self._rank: int = group.rank() if group else 0
        self._devices: int = group.size() if group else 1
        self._starts = [0, *itertools.accumulate(_rounded_up(w.numel(), _ALIGNMENT) for w in weights)]
        self._size = _rounded_up(self._starts[-1] + len(weights), self._devices)
        self._strides = [torch.empty_like(weight, device="meta").stride() for weight in weights]
        self._is_used = [False] * len(weights)  # as far as this device knows
        self._sum = weights[0].new_zeros(self._size // self._devices)
        if any(weight.grad is not None for weight in weights):  # an accumulation goes on
            for piece, ours in self._pieces(self._take_gradients()):
                ours.copy_(piece[self._rank])

    def _views(self, vector: Tensor) -> list[Tensor]:
        layout = zip(self._weights, self._strides, self._starts, strict=False)
        return [vector.as_strided(weight.shape, strides, start) for weight, strides, start in layout]

    def _marks(self, vector: Tensor) -> Tensor:
        return vector[self._starts[-1] :][: len(self._weights)]

    def _pieces(self, vector: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece of `vector`, with a row for each device, and the part of our sum that our row is of."""
        width = _PIECE // self._devices
        for piece, ours in zip(vector.split(width * self._devices), self._sum.split(width), strict=True):
            yield piece.view(self._devices, -1), ours

    def _take_gradients(self) -> Tensor:
        vector, gradients = self._sum.new_zeros(self._size), [weight.grad for weight in self._weights]
        if any(gradient is not None and gradient.is_sparse for gradient in gradients):
            raise SeedError("exact_weights=True cannot sum sparse gradients. Pass sparse=False to the layer.")
        used = [gradient is not None for gradient in gradients]
        copy_all(*(list(itertools.compress(each, used)) for each in (self._views(vector), gradients)))
        self._marks(vector)[:] = 1 if all(used) else torch.tensor(used)
        self._is_used = [now or before for now, before in zip(used, self._is_used, strict=True)]
        for weight in self._weights:
            weight.grad = None
        return vector

    def add(self, ranks: int) -> None:
        for piece, ours in self._pieces(self._take_gradients().div_(ranks)):
            theirs = torch.empty_like(piece) if self._group else piece
            if self._group:
                torch.distributed.all_to_all_single(_bytes(theirs), _bytes(piece), group=self._group)
            for row in theirs:
                ours.add_(row)

    def finish(self) -> None:
        vector = self._sum.new_empty(self._size) if self._group else self._sum
        for piece, ours in self._pieces(vector) if self._group else ():
            torch.distributed.all_gather(list(_bytes(piece)), _bytes(ours), self._group)
        # Reading the marks makes a GPU's host wait.
        used = self._is_used if all(self._is_used) else self._marks(vector).tolist()
        for weight, view in itertools.compress(zip(self._weights, self._views(vector), strict=True), used):
            weight.grad = view


def _bytes(tensor: Tensor) -> Tensor:
    """Every backend can move these."""
    return tensor.view(torch.uint8)


class GradientSum:
    """The mean of a batch's gradients over `ranks` logical ranks. All devices must make the same calls."""

    def __init__(self, ranks: int, group: Any) -> None:
        """`group` is that of the devices, or None for one alone."""
        self._ranks, self._group = ranks, group if group and group.size() > 1 else None
        self._trained: set[int] = set()
        self._buckets: list[_Bucket] | None = None  # while a batch is being summed

    def note(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """Those that need a place in the sum. One that is frozen keeps its place, as only some ranks may."""
        distinct = {id(weight): weight for weight in weights}
        self._trained.update(key for key, weight in distinct.items() if weight.requires_grad)
        return [weight for key, weight in distinct.items() if key in self._trained]

    @property
    def is_open(self) -> bool:
        return self._buckets is not None

    @torch.no_grad()
    def begin(self, weights: Iterable[Tensor]) -> None:
        """Before a batch's first backward. The sum starts from the gradients that are there."""
        kinds: dict[object, list[Tensor]] = {}
        for weight in self.note(weights):
            kinds.setdefault((weight.device, weight.dtype), []).append(weight)
        self._buckets = [_Bucket(members, self._group) for members in kinds.values()]

    @torch.no_grad()
    def add(self) -> None:
        """After each backward. It takes the gradients away."""
        for bucket in self._buckets or ():
            bucket.add(self._ranks)

    @torch.no_grad()
    def finish(self) -> None:
        """Make the sum the weights' gradient. One that no rank has used has none."""
        buckets, self._buckets = self._buckets, None
        for bucket in buckets or ():
            bucket.finish()
