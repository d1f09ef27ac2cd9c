"""Takes the fingerprint of a batch, so that a resume can read that batch again and see if it is the same.

This one check of the outcome finds any dataset, collate function or loader whose memory a resume has lost.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lightning_seeds.errors import with_cause
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection.contents import SCALARS, members_of
from lightning_seeds.loading.order.sharding import Step
from lightning_seeds.loading.state.format import BatchFingerprint

_ELEMENTS = 2048  # This many elements of an array stand for all of it.
_LEAVES = 512  # At most this many values of a batch are looked at.
_MEMBERS = 64  # At most this many members of a container are looked at.
# Each float may be off by this many roundings, as the last bits of a result depend on the thread count and on
# the CPU.
_ROUNDINGS = 8

# Where a batch lies: its epoch, cycle, offset and rank. The first batch of a pass has the offset 1.
Place = tuple[int, int, int, int]

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# The two warnings have one cause, so a run gives only the first of them.
_CAUSE = "the data does not continue"
OTHER_VALUES = with_cause(
    "The last batch before the checkpoint came out differently when it was read again, so this run's data "
    "may not be the uninterrupted run's. Most often the dataset, collate function or loader remembers what "
    "it has read, as a mosaic buffer or a patch queue does: let a sample depend on its index alone. "
    "Otherwise the data, a transform, or a setting that training changes is not what it was: restore it.",
    _CAUSE,
)
OTHER_ORDER = with_cause(
    "It began this epoch in another order than before the checkpoint, so the rest of the epoch repeats some "
    "samples and misses others. Let its order depend only on set_epoch and on generators, and not on earlier "
    "passes or on state that training changes.",
    _CAUSE,
)


def _stride(size: int) -> int:
    """A stride for sampling `size` elements. It is coprime to `size`, so it cannot stay in one column."""
    return next(n for n in itertools.count(max(1, -(-size // _ELEMENTS))) if math.gcd(n, size) == 1)


def _sampled(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """A flat copy of evenly spaced elements of `tensor`, which has `size` of them."""
    if size <= _ELEMENTS:
        return tensor.flatten().clone()
    if tensor.is_contiguous():
        return tensor.reshape(-1)[:: _stride(size)].clone()
    # Flattening would copy the whole tensor. `take` does not, but it lacks some types, so the elements are
    # viewed as integers.
    like = _INTEGERS.get(tensor.element_size(), tensor.dtype)
    positions = torch.arange(0, size, _stride(size), device=tensor.device)
    return tensor.resolve_conj().view(like).take(positions).view(tensor.dtype)


def _copied_leaves(value: Any, depth: int) -> Iterator[Any]:
    """The shapes, scalars and sampled arrays in `value`, down to `depth` levels of containers."""
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_meta or value.is_quantized):
            value, size = value.detach() if value.requires_grad else value, value.numel()
            value = value if type(value) is torch.Tensor else value.as_subclass(torch.Tensor)
            yield tuple(value.shape)
            yield _sampled(value, size)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject and value.dtype.kind != "T":
        yield value.shape
        yield np.asarray(value).flat[:: _stride(value.size)]
    elif isinstance(value, (*SCALARS, np.generic)):
        yield value
    elif depth:
        yield len(value) if isinstance(value, (list, tuple, dict)) else None
        members = list(itertools.islice(members_of(value), _MEMBERS))
        # Its keys may come from a set, in another order in each process.
        if isinstance(value, Mapping):
            members.sort(key=lambda member: member[0])
        for _, member in members:
            yield from _copied_leaves(member, depth - 1)


def _sum(leaf: Any) -> tuple[float, float] | None:
    """For an array of floats, a sum that depends on their order, and by how much rounding may move it."""
    if isinstance(leaf, np.ndarray) and leaf.dtype in (np.float32, np.float64):
        leaf = torch.from_numpy(leaf)
    if not (isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.float32, torch.float64)):
        return None
    values = leaf.reshape(-1).cpu().double().nan_to_num(0, 0, 0)
    terms = values * (2 + torch.arange(len(values), dtype=values.dtype, device="cpu").sin())
    # Rounding errors have random signs, so they add up as a norm does.
    return terms.sum().item(), terms.norm().item() * _ROUNDINGS * max(torch.finfo(leaf.dtype).eps, 1e-12)


class LazyFingerprint:
    """A copy of a little of each part of a batch, from which a fingerprint can be made later.

    It is taken of every training batch, before the model can change that. So it is quick, and waits for no
    GPU.
    """

    def __init__(self, batch: Any) -> None:
        self._leaves: list[Any] = []
        # A batch can hold anything, and looking at it must not end a run.
        with contextlib.suppress(Exception):
            self._leaves.extend(itertools.islice(_copied_leaves(batch, 6), _LEAVES))

    def summary(self) -> tuple[str, list[tuple[float, float]]]:
        """A digest of what must be equal, and a `_sum` of each array of floats. Neither holds the data."""
        sums = list(map(_sum, self._leaves))
        exact = [leaf for leaf, total in zip(self._leaves, sums, strict=True) if total is None]
        return digest(exact).hex(), [total for total in sums if total]

    def shows(self, fingerprint: BatchFingerprint) -> bool:
        """Whether this is the batch that `fingerprint` was taken of. Its sums may differ by rounding."""
        exact, sums = self.summary()
        if exact != fingerprint.digest or len(sums) != len(fingerprint.sums):
            return False
        pairs = zip(sums, fingerprint.sums, strict=True)
        return not any(abs(total - theirs) > slack for (total, slack), theirs in pairs)

    def finished(self, place: Place, step: Step | None) -> BatchFingerprint:
        """The fingerprint for a checkpoint. `step` has the batch's indices, if the loader has any."""
        exact, sums = self.summary()
        indices = _storable(step.indices) if step else None
        repeats = step.repeats if step and indices is not None else None
        return BatchFingerprint(*place, exact, [total for total, _ in sums], indices, repeats)


def _storable(index: Any) -> Any:
    """`index` in plain values, or None if a dataset could tell those from it."""
    if type(index) in (list, tuple):
        members = type(index)(map(_storable, index))
        return None if None in members else members
    if isinstance(index, np.integer):
        return int(index)
    return index if type(index) in (int, str, float, bool) else None


def step_of(fingerprint: BatchFingerprint | None) -> Step | None:
    """The indices of the fingerprint's batch, if they were saved."""
    if fingerprint is None or fingerprint.indices is None or fingerprint.repeats is None:
        return None
    return Step(fingerprint.indices, fingerprint.repeats)
