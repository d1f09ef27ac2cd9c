"""Reads what a sample, an index or a dataset holds, without fetching anything and in bounded time.

A "column" is a list, array or table that a dataset holds. The digests here serve to compare such things.
Unlike `keys.digest`, they look inside any object, and read only a sample of what is large.
"""

import collections
import itertools
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lightning_seeds.generators.edges import instance_dict, is_inert
from lightning_seeds.generators.registry import adapter_for, package_of
from lightning_seeds.keys.digest import digest, parts
from lightning_seeds.loading.sequences import length_of

SCALARS = (str, int, float, bytes, os.PathLike, type(None))
DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_ARRAYS = (np.ndarray, torch.Tensor)
_SMALL = 16  # items; a larger container is data, and is not searched for columns
_ELEMENTS = 256  # so many evenly spaced elements stand for a large array
_MOST_FIELDS = 64  # a longer list in a row is one value, and not a record with fields
_PATHS = (str, os.PathLike)


def spaced(size: int, most: int) -> range:
    """At most `most` evenly spaced positions below `size`."""
    return range(0, size, max(1, -(-size // most)))


def _attributes(obj: Any) -> dict[str, Any]:
    slots = (name for cls in type(obj).__mro__ for name in getattr(cls, "__slots__", ()))
    return {**{name: getattr(obj, name, None) for name in slots}, **(instance_dict(obj) or {})}


def members_of(value: Any) -> Iterator[tuple[str, Any]]:
    """The labelled items of a container, or the attributes of an object that holds data."""
    if callable(value):
        return iter(())
    members = parts(value.tolist() if isinstance(value, np.ndarray) else value)
    if members is None and not (is_inert(type(value)) or adapter_for(type(value))):
        members = iter(_attributes(value).items())
    return members or iter(())


def _is_large(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return len(value) > _MOST_FIELDS
    return isinstance(shape := getattr(value, "shape", None), tuple) and math.prod(shape) > _SMALL


def leaves(value: Any, path: str = "", depth: int = 4, *, whole: bool = False) -> Iterator[tuple[str, Any]]:
    """The numbers, texts and arrays in `value`, with their paths.

    A small array gives each of its numbers separately, since it may hold a row's id beside its noise. Of a
    large array or list only a sample is given, unless `whole` is set.
    """
    if isinstance(value, SCALARS) or (whole and _is_large(value)):
        yield path, value
    elif isinstance(value, _ARRAYS) and value.dtype != object:
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested):
            return
        flat = value.reshape(-1)
        if len(flat) <= _SMALL:
            yield from ((f"{path}/{number}", item) for number, item in enumerate(flat.tolist()))
        else:
            yield path, flat[:: spaced(len(flat), _ELEMENTS).step]
    elif isinstance(value, (range, slice, np.generic, set, frozenset)):
        yield path, value
    elif isinstance(value, (list, tuple)) and len(value) > _SMALL and isinstance(value[0], (int, float)):
        yield path, value[:: spaced(len(value), _ELEMENTS).step]
    elif depth:
        for key, member in itertools.islice(members_of(value), _ELEMENTS):
            yield from leaves(member, f"{path}/{key}", depth - 1, whole=whole)


def content_digest(value: Any) -> bytes | None:
    """A digest of the `leaves` of `value`, or None if nothing in it can be read."""
    found = [leaf for _, leaf in leaves(value, depth=6)]
    return digest(found) if found else None


def content_hex(value: Any) -> str | None:
    """`content_digest` as text, which is how a checkpoint holds it."""
    return found.hex() if (found := content_digest(value)) else None


def _is_kind(value: Any, package: str, *names: str) -> bool:
    """An `isinstance` that does not import the package, which may not be installed."""
    return any(package_of(cls) == package and cls.__name__ in names for cls in type(value).__mro__)


def is_arrow(value: Any) -> bool:
    return _is_kind(value, "pyarrow", "Table", "RecordBatch", "ChunkedArray", "Array")


def is_pandas(value: Any) -> bool:
    return _is_kind(value, "pandas", "DataFrame", "Series", "Index")


def is_column(value: Any) -> bool:
    """Whether `value` is a sequence whose items can be read without running the user's code."""
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not (value.is_nested or value.is_meta) and value.ndim > 0
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return type(value) in (list, tuple, range, *DICTS) or is_pandas(value) or is_arrow(value)


def is_dataset(value: Any) -> bool:
    """Whether `value` looks like a map-style dataset, which need not derive from torch's class."""
    kind = type(value)
    has_methods = hasattr(kind, "__getitem__") and hasattr(kind, "__len__")
    is_container = isinstance(value, (*SCALARS, Mapping, list, tuple)) or is_inert(kind) or is_column(value)
    return has_methods and not (is_container or callable(value))


def held(obj: Any, path: str = "", depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The columns and the datasets that `obj` holds, with their paths. It also looks into small containers
    and helper objects.
    """
    if is_column(obj):
        yield path, obj
        size = len(obj)
        members = parts(obj) if size <= _SMALL or (type(obj) is list and is_dataset(obj[0])) else None
    else:
        members = iter(_attributes(obj).items())
    for name, value in members or () if depth else ():
        if isinstance(value, SCALARS) or callable(value) or adapter_for(type(value)):
            continue
        if hasattr(type(value), "train_dataloader"):  # a DataModule holds the other splits too
            continue
        if isinstance(value, torch.utils.data.Dataset) or (is_dataset(value) and not _is_storage(value)):
            yield f"{path}.{name}", value
        elif is_column(value) or not is_inert(type(value)):
            yield from held(value, f"{path}.{name}", depth - 1)


def _is_storage(value: Any) -> bool:
    """Whether `value` is a thin wrapper around one Arrow table, as Hugging Face's are. It is then read as
    that table.
    """
    tables = [v for v in _attributes(value).values() if is_arrow(v)]
    return len(tables) == 1 and len(tables[0]) == length_of(value)


def rows_at(column: Any, positions: range) -> list[Any]:
    """The rows of a column at `positions`, which must come from `spaced`."""
    if isinstance(column, dict):
        return list(itertools.islice(column.items(), 0, None, positions.step))
    if is_arrow(column):  # `take` would join all chunks in memory
        return [column.slice(position, 1).to_pylist() for position in positions]
    if is_pandas(column):
        column = column.take(list(positions))
        return list(column.itertuples(index=False) if hasattr(column, "itertuples") else column)
    return list(column[:: positions.step])


def first_leaves(column: Any) -> list[Any]:
    """What the first row holds, which shows the kind of a column."""
    return [leaf for _, leaf in leaves(rows_at(column, spaced(len(column), 1)))]


def row_digests(column: Any, most: int, *, relative: bool = False) -> list[bytes]:
    """A digest for each of at most `most` evenly spaced rows.

    With `relative`, file paths lose the folder that they share, which may differ from node to node.
    """
    rows = [
        [leaf for _, leaf in itertools.islice(leaves(row), _ELEMENTS)]
        for row in rows_at(column, spaced(len(column), most))
    ]
    if relative:
        paths = [
            str(leaf) for row in rows for leaf in row if isinstance(leaf, _PATHS) and os.sep in str(leaf)
        ]
        # Not `commonpath`, which would turn the two slashes of a URL into one.
        folder = os.path.commonprefix(paths).rpartition(os.sep)[0]  # noqa: RUF071
        rows = [[str(v).removeprefix(folder) if isinstance(v, _PATHS) else v for v in row] for row in rows]
    return list(map(digest, rows))
