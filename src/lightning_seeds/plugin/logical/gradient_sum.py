"""Adds the logical ranks' gradients in their order, so that the sum has the same bits on any layout.

Floating-point addition depends on its order, and DDP's order depends on the number of devices. With
`exact_weights`, this takes the place of DDP's reduction.

Each device owns a slice of the sum. After a micro-batch's backward, all devices send that slice of their
gradients to its owner, which adds them one after the other. At the step's end each device gets all slices.
Every operation acts on single elements, so it does not matter where the slices are cut.

Each device's part takes an addition of its own. `sum`, `cumsum` or `index_add_` would add all parts in one
launch, but torch promises neither their order nor the precision of their partial sums.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.torch_private import copy_all

_SMALLEST_PIECE = 2**16  # These three are numbers of elements. See `_row_width`.
_USUAL_PIECE = 2**22
_EFFICIENT_ROW = 2**19


class _Span(NamedTuple):
    """A part of one tensor, and its `place` in the buffer that is sent.

    `member` is 0 for the bucket's marks, and n + 1 for the gradient of its weight n.
    """

    member: int
    part: slice
    place: Tensor


class _Piece(NamedTuple):
    """The part of a bucket that is exchanged at once.

    `sent` and `received` have a row for each device. All pieces of a bucket share the memory of these two.
    """

    spans: list[_Span]
    sent: Tensor
    received: Tensor
    sum: Tensor  # This is the running sum of the row that this device owns.


def _row_width(elements: int, devices: int) -> int:
    """How many of a bucket's elements each device gets in one exchange. It has no effect on the bits.

    A small model is cut in two, so that the two buffers together are no larger than its gradients. On many
    devices the rows of a usual piece are so short that launching an addition takes longer than running it.
    There the pieces grow, up to a sixteenth of the gradients.
    """
    usual = min(_USUAL_PIECE, max(elements // 2 + 1, min(elements, _SMALLEST_PIECE)))
    grown = min(_EFFICIENT_ROW * devices, elements // 16)
    return -(-max(usual, grown) // devices)


def _bytes(tensor: Tensor) -> Tensor:
    """The tensor as bytes, which every backend can send, whatever types it supports."""
    return tensor.view(torch.uint8)


def _all_gather(whole: Tensor, part: Tensor, group: ProcessGroup | None) -> None:
    """Call `all_gather_into_tensor`, by the name that the installed torch has for it."""
    gather = getattr(torch.distributed, "all_gather_single", torch.distributed.all_gather_into_tensor)
    gather(whole, part, group)


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


class _Bucket:
    """Sums the gradients of all weights with one dtype and device, read as one long vector.

    The vector begins with a mark for each weight, which is 1 if it has a gradient. The marks are summed with
    the rest, and so tell each device which weights any rank has used. An unused weight must keep `grad =
    None`, so that the optimizer skips it.
    """

    def __init__(self, weights: list[Tensor], group: ProcessGroup | None) -> None:
        self._weights, self._group = weights, group
        self._rank: int = group.rank() if group else 0
        devices: int = group.size() if group else 1
        self._strides = [torch.empty_like(weight, device="meta").stride() for weight in weights]
        self._marks = weights[0].new_zeros(len(weights))
        # For each weight, this says whether the device knows of a gradient for it.
        self._is_used: list[bool] = []
        ends = list(itertools.accumulate(tensor.numel() for tensor in (self._marks, *weights)))
        width = _row_width(ends[-1], devices)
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
        """Each weight's gradient as a vector, with its elements in the same order on all devices."""
        for weight, strides in zip(self._weights, self._strides, strict=True):
            if weight.grad is not None and weight.grad.is_sparse:
                raise SeedError(
                    "exact_weights=True cannot sum sparse gradients. Pass sparse=False to the layer."
                )
            if weight.grad is not None and weight.grad.stride() != strides:
                weight.grad = torch.empty_like(weight).copy_(weight.grad)
        return [None if weight.grad is None else _in_memory_order(weight.grad) for weight in self._weights]

    def _packed(self) -> Iterable[_Piece]:
        """Yield each piece, after copying this device's gradients into its `sent` buffer."""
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

    def _clear(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def begin(self) -> None:
        """Start the sum at zero, or at the gradients that the weights already have."""
        self._is_used = [False] * len(self._weights)
        if all(weight.grad is None for weight in self._weights):
            self._sum.zero_()
        else:  # Earlier batches of an accumulation have left gradients, which are equal on all devices.
            for piece in self._packed():
                piece.sum.copy_(piece.sent[self._rank])
            self._clear()

    def add(self, ranks: int) -> None:
        """Add one micro-batch's gradients from each device to the sum, in the order of the devices."""
        for piece in self._packed():
            piece.sent.div_(ranks)
            if self._group:
                torch.distributed.all_to_all_single(
                    _bytes(piece.received), _bytes(piece.sent), group=self._group
                )
            for row in piece.received:
                piece.sum.add_(row)
        self._clear()

    def _target(self, member: int) -> Tensor | None:
        """The tensor that a weight's sum is written to, or None if no rank has used the weight.

        It is not the last micro-batch's gradient, whose memory a CUDA graph would write to again.
        """
        weight = self._weights[member - 1]
        if weight.grad is None and self._is_used[member - 1]:
            weight.grad = torch.empty_like(weight)
        return None if weight.grad is None else _in_memory_order(weight.grad)

    def finish(self) -> None:
        """Collect all slices of the sum, and write them to the weights' gradients."""
        for piece in self._pieces:
            if self._group:
                _all_gather(_bytes(piece.sent).view(-1), _bytes(piece.sum), self._group)
            else:
                piece.sent.copy_(piece.sum)
            targets, sources = [], []
            for member, part, place in piece.spans:
                # Reading the marks makes the CPU wait for the GPU, so it is done only if they can tell
                # something new.
                if not member and not all(self._is_used[part]):
                    self._is_used[part] = map(bool, place.tolist())
                elif member and (target := self._target(member)) is not None:
                    targets.append(target[part])
                    sources.append(place)
            copy_all(targets, sources)


class GradientSum:
    """The mean of a batch's gradients over `ranks` logical ranks. All devices must make the same calls."""

    def __init__(self, ranks: int, group: ProcessGroup | None) -> None:
        """`group` is the process group of the devices, or None on a single device."""
        self._ranks, self._group = ranks, group if group and group.size() > 1 else None
        self._trained: set[int] = set()
        self._buckets: list[_Bucket] = []
        self._layout: list[object] = []
        self.is_open = False  # This is True from `begin` until `finish`.

    def register(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """Record which weights are trainable now, and return all that have ever been.

        A weight that is frozen later keeps its place in the sum. Only some ranks may have frozen it, and all
        must agree on the places.
        """
        distinct = {id(weight): weight for weight in weights if weight.numel()}
        self._trained.update(key for key, weight in distinct.items() if weight.requires_grad)
        return [weight for key, weight in distinct.items() if key in self._trained]

    @torch.no_grad()
    def begin(self, weights: Iterable[Tensor]) -> None:
        """Call this before a step's first backward. The sum starts from the gradients that are there."""
        weights = self.register(weights)
        layout: list[object] = [(id(w), w.device, w.dtype, w.shape, w.stride()) for w in weights]
        if layout != self._layout:
            kinds: dict[object, list[Tensor]] = {}
            for weight in weights:
                kinds.setdefault((weight.device, weight.dtype), []).append(weight)
            self._buckets = [_Bucket(members, self._group) for members in kinds.values()]
            self._layout = layout
        self.is_open = True
        for bucket in self._buckets:
            bucket.begin()

    @torch.no_grad()
    def add(self) -> None:
        """Call this after each micro-batch's backward. It takes the gradients off the weights."""
        for bucket in self._buckets:
            bucket.add(self._ranks)

    @torch.no_grad()
    def finish(self) -> None:
        """Make the sum the weights' gradient. A weight that no rank has used gets none."""
        for bucket in self._buckets if self.is_open else ():
            bucket.finish()
        self.is_open = False
