"""Works out which rows of which base dataset a map-style loader reads.

It follows the indices of samplers, subsets, concatenations and the user's own wrappers down to the datasets
that have rows of their own. The result shows training rows that leak into validation, and a split that has
changed since a checkpoint.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    ConcatDataset,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection import contents
from lightning_seeds.loading.inspection.fields import column_names_rows, tells_rows_apart
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.memo import ObjectMemo

Positions = NDArray[np.int64]

_MOST_INDICES = 50_000_000
_PROBES = 64  # so many rows are read to tell one base dataset from another
# A dataset may fill caches and counters as it is read, so we keep its first identity for each size.
_IDENTITIES: ObjectMemo[dict[int, str]] = ObjectMemo()


@dataclass(frozen=True)
class Part:
    """Some rows of one base dataset."""

    # Equal for two datasets with the same rows. None if we only suspect that `positions` select rows.
    base: str | None
    size: int  # the number of rows in the base dataset
    positions: Positions | None  # in reading order; None if no index selects or arranges the rows
    is_member: bool = False  # the base dataset is a whole member of a concatenation

    @property
    def count(self) -> int:
        return self.size if self.positions is None else len(self.positions)


def distinct(positions: Positions) -> Positions:
    ordered = np.sort(positions)
    result: Positions = ordered[np.diff(ordered, prepend=-1) != 0]
    return result


def _as_positions(value: Any) -> Positions | None:
    """`value` as an array of indices, or None if it is anything but a flat column of integers."""
    if not contents.is_column(value) or isinstance(value, dict) or not 0 < len(value) <= _MOST_INDICES:
        return None
    first = contents.first_leaves(value)
    if len(first) != 1 or type(first[0]) is bool or not isinstance(first[0], (int, np.integer)):
        return None
    try:
        array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
    except (ValueError, TypeError):  # only its first item was a number
        return None
    is_flat = array.dtype.kind in "iu" and array.size == len(value)
    return array.astype(np.int64).reshape(-1) if is_flat else None


def _counts_up(positions: Positions | None) -> bool:
    return positions is not None and np.array_equal(positions, np.arange(len(positions)))


def _identity(dataset: Any, size: int, columns: list[Any]) -> str:
    """A digest that is equal for two datasets with the same rows, whatever their transforms.

    It comes from the columns that name the rows. A dataset with no such column is identified by its class,
    its settings and whatever else it holds.
    """

    def first_look() -> str:
        read = [(len(column), contents.row_digests(column, _PROBES)) for column in columns]
        probed = contents.spaced(size, _PROBES)
        telling = {digest(rows) for n, rows in read if n == size and column_names_rows(rows, probed)}
        settings = [v for v in getattr(dataset, "__dict__", {}).values() if isinstance(v, contents.SCALARS)]
        return digest([size, telling or [type(dataset).__name__, settings, read]]).hex()

    known = _IDENTITIES.get(dataset, dict)
    return known.get(size) or known.setdefault(size, first_look())


def _own_indices(columns: list[Any]) -> Positions | None:
    """The column that holds indices into something else, as the `indices` of a hand-written subset do.

    It must be the only column that tells the rows apart. If another does too, the dataset has rows of its
    own, and the numbers may be their ids.
    """
    read = ((contents.row_digests(column, _PROBES), column) for column in columns)
    telling = {digest(rows): column for rows, column in read if tells_rows_apart(rows)}
    indices = _as_positions(*telling.values()) if len(telling) == 1 else None
    return indices if indices is not None and indices.min() >= 0 else None


def _through(indices: Positions, positions: Positions | None) -> Positions:
    """Translate positions in a subset into positions in the dataset that it was taken from."""
    return indices if positions is None else indices[positions[positions < len(indices)]]


def _concatenated(members: list[Any], positions: Positions | None, above: frozenset[int]) -> Iterator[Part]:
    if positions is None:
        yield from (
            replace(part, is_member=True) for member in members for part in _parts(member, None, above)
        )
        return
    ends = np.cumsum([len(member) for member in members])
    numbers = np.searchsorted(ends, positions, "right")
    shares = np.split(positions[np.argsort(numbers, kind="stable")], np.cumsum(np.bincount(numbers)))
    for member, end, share in zip(members, ends, shares, strict=False):
        yield from _parts(member, share - (end - len(member)), above) if len(share) else ()


def _parts(dataset: Any, positions: Positions | None, above: frozenset[int] = frozenset()) -> Iterator[Part]:
    """Follow `positions` down through subsets, concatenations and wrappers.

    `above` has the ids of the datasets on the way here, since a dataset may refer back to its owner.
    """
    if id(dataset) not in above:
        yield from _parts_within(dataset, positions, above | {id(dataset)})


def _parts_within(dataset: Any, positions: Positions | None, above: frozenset[int]) -> Iterator[Part]:
    if not (size := length_of(dataset)):
        return
    if isinstance(dataset, Subset):
        indices, inner_size = _as_positions(dataset.indices), length_of(dataset.dataset)
        if indices is not None and inner_size:
            yield from _parts(dataset.dataset, _through(indices % inner_size, positions), above)
    elif isinstance(dataset, ConcatDataset) and dataset.cumulative_sizes[-1] == size:
        yield from _concatenated(dataset.datasets, positions, above)
    else:
        yield from _own_class(dataset, size, positions, above)


def _own_class(dataset: Any, size: int, positions: Positions | None, above: frozenset[int]) -> Iterator[Part]:
    """For a dataset class of the user's, tell from the lengths of what it holds whether it selects from
    another dataset, joins several, wraps one, or has rows of its own.
    """
    held = list({id(value): value for _, value in contents.held(dataset)}.values())
    columns = [value for value in held if contents.is_column(value)]
    inner = [v for v in held if not contents.is_column(v) and id(v) not in above and length_of(v)]
    own = [column for column in columns if len(column) == size]
    indices = None if contents.is_column(dataset) else _own_indices(own)
    reach = size if indices is None else max(size, indices.max())
    full = max(map(len, columns), default=0)
    if indices is not None and len(inner) == 1 and indices.max() < len(inner[0]):
        yield from _parts(inner[0], _through(indices, positions), above)
    elif indices is not None and full > reach and not _counts_up(indices):
        base = _identity(dataset, full, [column for column in columns if len(column) == full])
        yield Part(base, full, _through(indices, positions))
    elif len(inner) > 1 and size == sum(map(len, inner)):
        yield from _concatenated(inner, positions, above)
    elif inner and all(len(member) == size for member in inner):
        yield from (part for member in inner for part in _parts(member, positions, above))
    else:
        yield Part(_identity(dataset, size, columns), size, positions)
        # Its indices may point into a file that it reads, and a DataFrame's index into a larger table.
        tables = (_as_positions(c.index) for c in own if contents.is_pandas(c) and hasattr(c, "iloc"))
        for hint in (indices if len(own) == 1 and reach < 100 * size else None, *tables):
            yield from () if hint is None else (Part(None, size, hint),)
        beside = above.union(map(id, inner))
        for member in inner:
            # A dataset that repeats a shorter one, or cuts it into windows, reads all of it. We cannot tell
            # which rows it reads of a longer one.
            covers = positions is None and len(member) <= size
            for part in _parts_within(member, None, beside):
                if part.positions is not None:
                    yield part if covers else replace(part, base=None)


def _held_choice(sampler: Any, size: int) -> Positions | None:
    """The indices that a sampler of the user's holds, if their number matches its length."""
    lists = (_as_positions(v) for _, v in contents.held(sampler) if contents.is_column(v) and len(v) < size)
    found = [
        p for p in lists if p is not None and 0 <= p.min() <= p.max() < size and len(distinct(p)) == len(p)
    ]
    count = length_of(copy.copy(sampler)) if found else None  # a copy, as some build their order in `__len__`
    if not count:
        return None
    width = getattr(sampler, "batch_size", 1)
    candidates = (distinct(np.concatenate(found)), *found)
    for positions in candidates:
        if len(positions) == count or (type(width) is int and abs(len(positions) - count * width) < width):
            return positions
    return None


def _sampled(sampler: Any, size: int) -> tuple[Positions | None, bool]:
    """The positions that a sampler may give, or None for all; and whether that is certain."""
    if isinstance(sampler, WeightedRandomSampler):
        weighted = np.flatnonzero(sampler.weights.cpu().numpy())
        return (weighted if len(weighted) < size else None), True
    if type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
        count = length_of(getattr(sampler, "data_source", getattr(sampler, "dataset", None))) or size
        return (np.arange(count) if count < min(size, _MOST_INDICES) else None), True
    if isinstance(sampler, SubsetRandomSampler):
        positions = _as_positions(sampler.indices)
    elif contents.is_column(sampler):
        is_batched = len(sampler) and contents.is_column(next(iter(sampler)))
        positions = _as_positions([index for batch in sampler for index in batch] if is_batched else sampler)
    elif isinstance(inner := getattr(sampler, "__dict__", {}).get("sampler"), Sampler):
        return _sampled(inner, size)
    else:
        positions = _held_choice(sampler, size)
    return (None, False) if positions is None else (distinct(positions % size), True)


@dataclass(frozen=True)
class Rows:
    """The rows that a loader may read in an epoch.

    `members` is a digest of which indices select them, and `order` of their sequence. Checkpoints store
    `members`, so the way it is computed must not change.
    """

    parts: tuple[Part, ...]
    members: str
    order: str

    @classmethod
    def of(cls, dataset: Any, sampler: Any) -> "Rows":
        size = length_of(dataset)
        positions, is_certain = _sampled(sampler, size) if size else (None, False)
        parts = list(_parts(dataset, positions))
        members, order = [], []
        for part in parts:
            if part.positions is not None and not (
                len(part.positions) == part.size and _counts_up(part.positions)
            ):
                rows = distinct(part.positions)
                members += [rows] if len(rows) != part.size or not _counts_up(rows) else []
                order.append(part.positions)
        # A sampler that we cannot read may be what splits a whole dataset.
        known = tuple(part for part in parts if part.base and (is_certain or part.positions is not None))
        return cls(known, digest(members).hex(), digest(order).hex())
