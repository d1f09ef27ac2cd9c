"""Which rows of which base dataset a map-style loader reads, wherever indices show it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    ConcatDataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading import contents
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.memo import ObjectMemo

Positions = NDArray[np.int64]

_MOST_INDICES = 50_000_000
_MOST_LEVELS = 12
_PROBES = 64  # rows that tell one base dataset from another
_FEWEST_CHOSEN = 16  # a custom sampler's shorter list is a setting, such as its buckets' bounds
# By size. A dataset may fill caches and counters as it is read, so it is known by how it first looked.
_IDENTITIES: ObjectMemo[dict[int, str]] = ObjectMemo()


@dataclass(frozen=True)
class Part:
    """Some rows of one base dataset."""

    base: str | None  # equal for two datasets with the same rows. None if the positions only suggest a split
    size: int
    positions: Positions | None  # in reading order. None if no index selects or arranges them


def distinct(positions: Positions) -> Positions:
    ordered = np.sort(positions)
    result: Positions = ordered[np.diff(ordered, prepend=-1) != 0]
    return result


def _as_positions(value: Any) -> Positions | None:
    if not (contents.is_column(value) and type(value) is not dict and 0 < len(value) <= _MOST_INDICES):
        return None
    first = [leaf for _, leaf in contents.leaves(contents.rows_at(value, contents.spaced(len(value), 1)))]
    if len(first) != 1 or type(first[0]) is bool or not isinstance(first[0], (int, np.integer)):
        return None
    try:
        array = np.asarray(value.cpu() if isinstance(value, torch.Tensor) else value)
    except (ValueError, TypeError):  # only its first item was a number
        return None
    is_flat = array.dtype.kind in "iu" and array.size == len(value)
    return array.astype(np.int64).reshape(-1) if is_flat else None


def _as_selection(value: Any) -> Positions | None:
    """`value` if it can be a list of chosen rows. Labels and lengths repeat themselves, and cannot."""
    head = _as_positions(value[:_PROBES]) if type(value) in (list, tuple) else None
    if head is not None and len(distinct(head)) < len(head):
        return None
    positions = _as_positions(value)
    if positions is None or positions.min() < 0 or len(distinct(positions)) < len(positions):
        return None
    return positions


def _counts_up(positions: Positions | None) -> bool:
    return positions is not None and np.array_equal(positions, np.arange(len(positions)))


def _identity(dataset: Any, size: int, columns: list[Any]) -> str:
    """From the columns that tell rows apart. A dataset with none is known by its class and its settings."""

    def first_look() -> str:
        read = [contents.row_digests(column, _PROBES) for column in columns]
        numbering = [digest([position]) for position in contents.spaced(size, _PROBES)]
        telling = [rows for rows in read if 2 * len(set(rows)) > len(rows) and rows != numbering]
        settings = [v for v in getattr(dataset, "__dict__", {}).values() if isinstance(v, contents.SCALARS)]
        return digest([size, telling or [type(dataset).__name__, settings, read]]).hex()

    known = _IDENTITIES.get(dataset, dict)
    return known.get(size) or known.setdefault(size, first_look())


def _through(indices: Positions, positions: Positions | None) -> Positions:
    return indices if positions is None else indices[positions[positions < len(indices)]]


def _concatenated(members: list[Any], positions: Positions | None, level: int) -> Iterator[Part]:
    ends = np.cumsum([len(member) for member in members])
    if positions is None and ends[-1] <= _MOST_INDICES:
        positions = np.arange(ends[-1])
    if positions is None:
        yield from (part for member in members for part in _parts(member, None, level))
        return
    by_member = positions[np.argsort(np.searchsorted(ends, positions, "right"), kind="stable")]
    shares = np.split(by_member, np.searchsorted(np.sort(positions), ends))
    for member, end, share in zip(members, ends, shares, strict=False):
        yield from _parts(member, share - (end - len(member)), level) if len(share) else ()


def _parts(dataset: Any, positions: Positions | None, level: int = 0) -> Iterator[Part]:
    """Follow `positions` down through subsets, concatenations and wrappers."""
    size, level = length_of(dataset), level + 1
    if not size or level > _MOST_LEVELS:
        return
    if isinstance(dataset, Subset):
        indices, inner_size = _as_positions(dataset.indices), length_of(dataset.dataset)
        if indices is not None and inner_size:
            yield from _parts(dataset.dataset, _through(indices % inner_size, positions), level)
        return
    if isinstance(dataset, ConcatDataset) and dataset.cumulative_sizes[-1] == size:
        yield from _concatenated(dataset.datasets, positions, level)
        return
    held = list({id(value): value for _, value in contents.held(dataset)}.values())
    columns = [value for value in held if contents.is_column(value)]
    inner = [value for value in held if not contents.is_column(value) and length_of(value)]
    own = [column for column in columns if len(column) == size]
    chosen = [] if contents.is_column(dataset) else [s for s in map(_as_selection, own) if s is not None]
    # Numbers from 0 beside other columns are more likely the rows' ids than a choice among other rows.
    chosen = [indices for indices in chosen if not (_counts_up(indices) and (len(own) > 1 or not inner))]
    indices = chosen[0] if len(chosen) == 1 else None
    if indices is not None and len(inner) == 1 and indices.max() < len(inner[0]):
        yield from _parts(inner[0], _through(indices, positions), level)
    elif indices is not None and (longer := [c for c in columns if len(c) > max(size, indices.max())]):
        full = max(map(len, longer))
        base = _identity(dataset, full, [column for column in longer if len(column) == full])
        yield Part(base, full, _through(indices, positions))
    elif len(inner) > 1 and size == sum(map(len, inner)):
        yield from _concatenated(inner, positions, level)
    elif inner and all(len(member) == size for member in inner):
        yield from (part for member in inner for part in _parts(member, positions, level))
    else:
        yield Part(_identity(dataset, size, own), size, positions)
        yield from (Part(None, size, indices) for indices in chosen if indices.max() < 100 * size)
        for member in inner:
            # One that repeats or windows a shorter dataset reads all of it. Of a longer one, we cannot tell.
            covers = positions is None and len(member) <= size
            for part in _parts(member, None, level):
                if part.positions is not None:
                    yield part if covers else Part(None, part.size, part.positions)


def _sampled(sampler: Any, size: int) -> tuple[Positions | None, bool]:
    """The positions that a sampler may give, or None for all; and whether that is certain."""
    if contents.is_column(sampler) or isinstance(sampler, SubsetRandomSampler):
        positions = _as_positions(sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler)
        return (None, False) if positions is None else (distinct(positions % size), True)
    if isinstance(sampler, WeightedRandomSampler):
        positions = np.flatnonzero(sampler.weights.cpu().numpy())
        return (positions if len(positions) < size else None), True
    if type(sampler) in (SequentialSampler, RandomSampler, DistributedSampler):
        count = length_of(getattr(sampler, "data_source", getattr(sampler, "dataset", None))) or size
        return (np.arange(count) if count < min(size, _MOST_INDICES) else None), True
    lists = (_as_selection(v) for _, v in contents.held(sampler) if contents.is_column(v) and len(v) < size)
    found = [positions for positions in lists if positions is not None and positions.max() < size]
    positions = distinct(np.concatenate(found)) if found else None
    is_choice = positions is not None and min(_FEWEST_CHOSEN, size // 4) <= len(positions) < size
    return (positions, True) if is_choice else (None, False)


@dataclass(frozen=True)
class Rows:
    """What a loader may read in an epoch. `members` and `order` are fingerprints of all its indices."""

    parts: tuple[Part, ...]
    members: str
    order: str

    @classmethod
    def of(cls, dataset: Any, sampler: Any) -> "Rows":
        size = length_of(dataset)
        positions, is_certain = _sampled(sampler, size) if size else (None, False)
        parts = list(_parts(dataset, positions))
        arranged = [part for part in parts if part.positions is not None]
        members = [distinct(p.positions) for p in arranged if p.positions is not None]
        chosen = [
            rows for rows, p in zip(members, arranged, strict=True) if p.base is None or len(rows) < p.size
        ]
        order = [p.positions for p in arranged if not _counts_up(p.positions)]
        # A sampler that we cannot read may be what splits a whole dataset.
        known = tuple(part for part in parts if part.base and (is_certain or part.positions is not None))
        return cls(known, digest(chosen).hex(), digest(order).hex())
