"""Quick looks at containers that are too large to walk item by item."""

import collections
import enum
import functools
import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_seeds.generators.edges import SEQUENCES, has_class_state, is_inert
from lightning_seeds.generators.registry import adapter_for

SMALL = 64  # items; a larger container of data is searched once and not watched
PROBES = 256
_ALIKE = 8  # items of one class, which make a collection and not a few settings
_LONGEST = 20_000
_MANY = 5000  # objects in small containers, which are then taken for data too
_MOST_VALUES = 2_000_000
_MOST_LEVELS = 12
_CONTAINERS = (dict, *SEQUENCES)
_BASES = (object, *_CONTAINERS, collections.OrderedDict, collections.defaultdict)
_IS_WRITTEN_IN_PYTHON = 1 << 9  # among a class's flags
_VALUES = frozenset({int, float, bool, str, bytes, type(None), torch.Tensor, np.ndarray})


def size_of(obj: Any) -> int | None:
    """The length of `edges.contents(obj)`, without touching an item. That would copy a forked page."""
    if type(obj) is np.ndarray:
        return obj.size if obj.dtype == object else None
    if not issubclass(type(obj), _CONTAINERS):
        return None
    return next(base.__len__(obj) for base in _CONTAINERS if issubclass(type(obj), base))


@functools.lru_cache(maxsize=4096)
def _only_holds(cls: type) -> bool:
    """Whether a search would find nothing in an instance but through the references that it holds."""
    if issubclass(cls, (Dataset, DataLoader, types.FunctionType, functools.partial)) or has_class_state(cls):
        return False
    return all(
        base in _BASES or base is types.SimpleNamespace or base.__flags__ & _IS_WRITTEN_IN_PYTHON
        for base in cls.__mro__
    )


def _levels(items: Any, longest: int) -> Iterator[int | None]:
    """The number of containers and records at each level of nesting, and then None unless that was all.

    It reads a whole level at a time, in C.
    """
    level, nested = [items], set[Any]([type(items)])
    for _ in range(_MOST_LEVELS):
        sized = nested.intersection(_BASES[1:])
        sizes = [len(value) for value in level if type(value) in sized] if sized else [0]
        if sum(sizes) > _MOST_VALUES or max(sizes) > longest:
            break
        level = gc.get_referents(*level)
        classes = list(map(type, level))
        kinds = set(classes)
        if np.ndarray in kinds and any(type(v) is np.ndarray and v.dtype == object for v in level):
            break
        nested = {kind for kind in kinds if not (issubclass(kind, (np.ndarray, enum.Enum)) or is_inert(kind))}
        if not nested:
            return
        if any(adapter_for(kind) or not _only_holds(kind) for kind in nested):
            break
        level = list(itertools.compress(level, map(nested.__contains__, classes)))
        if len(level) > _MOST_VALUES:
            break
        yield len(level)
    yield None


def is_plain_data(items: Any) -> bool:
    """Whether `items` provably holds only numbers, text, arrays, and containers and records of those."""
    return None not in _levels(items, _MOST_VALUES)


def are_many_nested(items: Any) -> bool:
    """Whether it is plain data of very many records, though none of its containers is very large."""
    kinds = set(map(type, items.values() if isinstance(items, dict) else items))
    if len(items) < _ALIKE or len(kinds) > 1:
        return False
    counts = list(_levels(items, _LONGEST))
    return None not in counts and sum(filter(None, counts)) > _MANY


def are_values(rows: list[Any]) -> bool:
    """Whether they are numbers, text and arrays, also in built-in containers. No code of theirs can run."""
    for _ in range(_MOST_LEVELS):
        kinds = set(map(type, rows))
        nested = {kind for kind in kinds - _VALUES if not issubclass(kind, np.generic)}
        if not (nested and nested <= {list, tuple, dict}):
            return not nested
        rows = gc.get_referents(*(rows if kinds == nested else [row for row in rows if type(row) in nested]))
    return False


def probes(items: Any) -> list[Any]:
    """Evenly spaced items."""
    stride = max(1, len(items) // PROBES)
    if isinstance(items, (list, tuple)):
        return [*items[::stride], items[-1]]
    return list(itertools.islice(items.values() if isinstance(items, dict) else items, 0, None, stride))
