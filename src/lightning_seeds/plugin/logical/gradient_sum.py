"""Adds the logical ranks' gradients in their order, so that the sum has the same bits on any layout.

Each device owns a slice of the sum. After a turn's backward, all send that slice of their gradients to its
owner, who adds them one after the other. At the batch's end each device gets all slices. Every operation acts
on single elements, so it does not matter where the slices are cut.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.torch_private import copy_all

_LARGEST_PIECE = 2**22  # elements that are exchanged at once
_SMALLEST_PIECE = 2**16


class _Span(NamedTuple):
    """A part of one tensor, and where it lies in the buffer that is sent."""

    member: int
    part: slice
    place: Tensor


class _Piece(NamedTuple):
    """What is exchanged at once. Both buffers have a row for each device, and all pieces share them."""

    spans: list[_Span]
    sent: Tensor
    received: Tensor
    sum: Tensor  # of this device's row


def _bytes(tensor: Tensor) -> Tensor:
    """Every backend can move these."""
    return tensor.view(torch.uint8)


def _all_gather(whole: Tensor, part: Tensor, group: Any) -> None:
    """Newer releases of torch have another name for it."""
    gather = getattr(torch.distributed, "all_gather_single", torch.distributed.all_gather_into_tensor)
    gather(whole, part, group)


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


class _Bucket:
    """The weights of one type, read as one vector. It begins with a mark for each that has a gradient."""

    def __init__(self, weights: list[Tensor], group: Any) -> None:
        self._weights, self._group = weights, group
        self._rank: int = group.rank() if group else 0
        devices: int = group.size() if group else 1
        self._strides = [torch.empty_like(weight, device="meta").stride() for weight in weights]
        self._marks = weights[0].new_zeros(len(weights))
        self._is_used: list[bool] = []  # as far as this device knows
        ends = list(itertools.accumulate(tensor.numel() for tensor in (self._marks, *weights)))
        # With two pieces or more, the buffers together are no larger than the gradients.
        width = -(-min(_LARGEST_PIECE, max(ends[-1] // 2 + 1, min(ends[-1], _SMALLEST_PIECE))) // devices)
        self._sum = self._marks.new_zeros(-(-ends[-1] // devices))
        sent = self._marks.new_zeros(width * devices)
        received = torch.empty_like(sent) if group else sent

        def rows(buffer: Tensor, ours: Tensor) -> Tensor:
            return buffer[: len(ours) * devices].view(devices, -1)

        self._pieces = [_Piece([], rows(sent, o), rows(received, o), o) for o in self._sum.split(width)]
        for member, (first, end) in enumerate(itertools.pairwise([0, *ends])):
            start = first
            while start < end:
                number, offset = divmod(start, len(sent))
                count = min(end - start, len(sent) - offset)
                part = slice(start - first, start - first + count)
                self._pieces[number].spans.append(_Span(member, part, sent[offset : offset + count]))
                start += count

    def _gradients(self) -> list[Tensor | None]:
        """As vectors, in an order that is the same on all devices."""
        for weight, strides in zip(self._weights, self._strides, strict=True):
            if weight.grad is not None and weight.grad.is_sparse:
                raise SeedError(
                    "exact_weights=True cannot sum sparse gradients. Pass sparse=False to the layer."
                )
            if weight.grad is not None and weight.grad.stride() != strides:
                weight.grad = torch.empty_like(weight).copy_(weight.grad)
        return [None if weight.grad is None else _in_memory_order(weight.grad) for weight in self._weights]

    def _packed(self) -> Iterable[_Piece]:
        """Each piece in turn, with this device's gradients in its buffer."""
        gradients = self._gradients()
        used = [gradient is not None for gradient in gradients]
        self._is_used = [now or before for now, before in zip(used, self._is_used, strict=True)]
        self._marks[:] = 1 if all(used) else torch.tensor(used)
        members = [self._marks, *gradients]
        for piece in self._pieces:
            pairs = [
                (place, source[part]) for n, part, place in piece.spans if (source := members[n]) is not None
            ]
            if len(pairs) < len(piece.spans):
                piece.sent.zero_()
            copy_all([place for place, _ in pairs], [source for _, source in pairs])
            yield piece

    def clear(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def begin(self) -> None:
        self._is_used = [False] * len(self._weights)
        if all(weight.grad is None for weight in self._weights):
            self._sum.zero_()
        else:  # an accumulation goes on
            for piece in self._packed():
                piece.sum.copy_(piece.sent[self._rank])
            self.clear()

    def add(self, ranks: int) -> None:
        for piece in self._packed():
            piece.sent.div_(ranks)
            if self._group:
                torch.distributed.all_to_all_single(
                    _bytes(piece.received), _bytes(piece.sent), group=self._group
                )
            for row in piece.received:
                piece.sum.add_(row)

    def _target(self, member: int) -> Tensor | None:
        """Where a weight's sum goes. The last turn's gradients are written over, as new memory is slow."""
        weight = self._weights[member - 1]
        if weight.grad is None and self._is_used[member - 1]:
            weight.grad = torch.empty_like(weight)
        return None if weight.grad is None else _in_memory_order(weight.grad)

    def finish(self) -> None:
        for piece in self._pieces:
            if self._group:
                _all_gather(_bytes(piece.sent).view(-1), _bytes(piece.sum), self._group)
            else:
                piece.sent.copy_(piece.sum)
            targets, sources = [], []
            for member, part, place in piece.spans:
                if not member and not all(self._is_used[part]):  # reading them makes a GPU's host wait
                    self._is_used[part] = map(bool, place.tolist())
                elif member and (target := self._target(member)) is not None:
                    targets.append(target[part])
                    sources.append(place)
            copy_all(targets, sources)


class GradientSum:
    """The mean of a batch's gradients over `ranks` logical ranks. All devices must make the same calls."""

    def __init__(self, ranks: int, group: Any) -> None:
        """`group` is that of the devices, or None for one alone."""
        self._ranks, self._group = ranks, group if group and group.size() > 1 else None
        self._trained: set[int] = set()
        self._buckets: list[_Bucket] = []
        self._layout: list[object] = []
        self.is_open = False  # a batch is being summed

    def note(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """Those that need a place in the sum. One that is frozen keeps its place, as only some ranks may."""
        distinct = {id(weight): weight for weight in weights if weight.numel()}
        self._trained.update(key for key, weight in distinct.items() if weight.requires_grad)
        return [weight for key, weight in distinct.items() if key in self._trained]

    @torch.no_grad()
    def begin(self, weights: Iterable[Tensor]) -> None:
        """Before a batch's first backward. The sum starts from the gradients that are there."""
        weights = self.note(weights)
        layout: list[object] = [(id(w), w.device, w.dtype, w.shape, w.stride()) for w in weights]
        if layout != self._layout:
            kinds: dict[object, list[Tensor]] = {}
            for weight in weights:
                kinds.setdefault((weight.device, weight.dtype), []).append(weight)
            self._layout, self._buckets = (
                layout,
                [_Bucket(members, self._group) for members in kinds.values()],
            )
        self.is_open = True
        for bucket in self._buckets:
            bucket.begin()

    @torch.no_grad()
    def add(self, *, is_last: bool) -> None:
        """After each turn's backward."""
        for bucket in self._buckets:
            bucket.add(self._ranks)
            if not is_last:
                bucket.clear()

    @torch.no_grad()
    def finish(self) -> None:
        """Make the sum the weights' gradient. One that no rank has used has none."""
        for bucket in self._buckets if self.is_open else ():
            bucket.finish()
        self.is_open = False
