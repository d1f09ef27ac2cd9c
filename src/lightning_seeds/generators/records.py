"""Shows quickly that a large container holds only data, so that the search need not enter it.

A dataset may hold a million records. The search takes about 10 µs for each object, and runs before each pass.
This module reads a whole level of nesting in one call of `gc.get_referents`, which is many times faster.
Where it cannot be sure, it answers that the container may hold more than data.
"""

import collections
import dataclasses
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

SMALL = 64  # a container of data with more items than this is searched once, and is not watched
PROBES = 256  # the size of the sample that is read of a huge container
# Data may also be split over many small containers. These three say what counts as such.
_ALIKE = 8  # the least number of items, all of one class, in the outermost container
_LONGEST = 20_000  # the most items in any one container
_MANY = 5000  # the least number of containers and records in all
# A scan gives up beyond these.
_MOST_VALUES = 2_000_000
_MOST_LEVELS = 12
_CONTAINERS = (dict, *SEQUENCES)
_BASES = (object, *_CONTAINERS, collections.OrderedDict, collections.defaultdict)
_IS_WRITTEN_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE, among a class's `__flags__`
_VALUES = frozenset({int, float, bool, str, bytes, type(None), torch.Tensor, np.ndarray})


def size_of(obj: Any) -> int | None:
    """The length of `edges.contents(obj)`, or None if it is no container.

    It touches no item. In a forked worker, that would make the system copy the item's page of memory.
    """
    if type(obj) is np.ndarray:
        return obj.size if obj.dtype == object else None
    if not issubclass(type(obj), _CONTAINERS):
        return None
    return next(base.__len__(obj) for base in _CONTAINERS if issubclass(type(obj), base))


@functools.cache
def _collector_sees_all() -> bool:
    """Whether this interpreter's garbage collector reports all that containers and instances hold.

    CPython's does, but it promises that only for objects that may be part of a cycle. If this fails, no
    container is taken for plain data, and the search visits each record.
    """

    @dataclasses.dataclass
    class Record:
        held: object

    @dataclasses.dataclass(slots=True)
    class SlottedRecord:
        held: object

    held = object()
    for holder in (Record(held), SlottedRecord(held), {"held": held}, *(kind([held]) for kind in SEQUENCES)):
        first = gc.get_referents(holder)
        second = gc.get_referents(*(value for value in first if type(value) is dict))  # an instance's dict
        if not any(value is held for value in first + second):
            return False
    return bool(Record.__flags__ & ~dict.__flags__ & _IS_WRITTEN_IN_PYTHON)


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
    """Yields the number of containers and records at each level of nesting.

    It ends with a None if it meets something that is not plain data, or a container over `longest` items.
    """
    level, nested = [items], set[Any]([type(items)])
    for _ in range(_MOST_LEVELS if _collector_sees_all() else 0):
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
    """Whether `rows` are only numbers, text and arrays, or lists, tuples and dicts of those."""
    for _ in range(_MOST_LEVELS):
        kinds = set(map(type, rows))
        nested = {kind for kind in kinds - _VALUES if not issubclass(kind, np.generic)}
        if not (nested and nested <= {list, tuple, dict}):
            return not nested
        if not _collector_sees_all():
            break
        rows = gc.get_referents(*(rows if kinds == nested else [row for row in rows if type(row) in nested]))
    return False


def probes(items: Any) -> list[Any]:
    """A sample of evenly spaced items."""
    stride = max(1, len(items) // PROBES)
    if isinstance(items, (list, tuple)):
        return [*items[::stride], items[-1]]
    return list(itertools.islice(items.values() if isinstance(items, dict) else items, 0, None, stride))
