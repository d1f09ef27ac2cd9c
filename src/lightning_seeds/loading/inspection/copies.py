"""Whether the ranks' copies of a dataset hold the same rows in the same order."""

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection import contents
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.memo import ObjectMemo

_MOST_ROWS = 100_000  # that are read of one dataset's columns, all told
_FEWEST_ROWS = 64
_COSTLY_ROWS = 2_000  # of a column whose rows are arrays, or may have to be read from disk
_FEW = 4  # a list of no more items is taken for a setting
_FILE = re.compile(r"\w[/\\]\w|\w\.\w{1,8}$")


class Column(NamedTuple):
    """Digests of one list, array or table that a dataset holds."""

    in_order: bytes
    in_any_order: bytes
    size: int
    has_a_row_a_sample: bool
    has_paths: bool
    may_be_aside: bool  # a lookup table, a cache or some noise, if another column names the samples


# A dataset may fill caches as it is read, each rank its own, so it is known by how it first looked.
_FIRST_LOOKS: ObjectMemo[dict[str, Column]] = ObjectMemo()


def _own_columns(dataset: Any, columns: list[tuple[str, Any]], most: int) -> dict[str, Column]:
    result, size = {}, length_of(dataset)
    for path, column in columns:
        first, is_rows, is_dict = contents.first_leaves(column), len(column) == size, isinstance(column, dict)
        if is_dict and not is_rows:  # the order in which it was filled cannot matter
            continue
        is_cheap = all(isinstance(leaf, contents.SCALARS) for leaf in first) and not contents.is_arrow(column)
        rows = contents.row_digests(column, most if is_cheap else min(most, _COSTLY_ROWS), relative=True)
        has_paths = any(
            isinstance(leaf, os.PathLike) or (isinstance(leaf, str) and _FILE.search(leaf)) for leaf in first
        )
        is_aside = is_dict or (isinstance(column, (np.ndarray, torch.Tensor)) and not has_paths)
        in_order, in_any_order = digest(b"".join(rows)), digest(b"".join(sorted(rows)))
        result[path] = Column(in_order, in_any_order, len(column), is_rows, has_paths, is_aside)
    return result


def _columns(dataset: Any, path: str, most: int, seen: set[int]) -> Iterator[tuple[str, Column]]:
    if id(dataset) in seen:
        return
    seen.add(id(dataset))
    held = list(contents.held(dataset))
    columns = [(name, value) for name, value in held if contents.is_column(value) and len(value) > 1]
    inner = [(name, value) for name, value in held if not contents.is_column(value)]
    share = max(_FEWEST_ROWS, most // max(1, len(columns) + len(inner)))
    own = _FIRST_LOOKS.get(dataset, lambda: _own_columns(dataset, columns, share))
    is_named = any(c.has_a_row_a_sample and c.has_paths and not c.may_be_aside for c in own.values())
    yield from ((path + name, c) for name, c in own.items() if not (is_named and c.may_be_aside))
    for name, member in inner:
        yield from _columns(member, path + name, share, seen)


def columns_of(dataset: Any) -> dict[str, Column]:
    """By path, for `dataset` and the datasets that it holds."""
    return dict(_columns(dataset, "dataset", _MOST_ROWS, set()))


def differences(ours: dict[str, Column], theirs: dict[str, Column]) -> Iterator[str]:
    """A list that holds neither the samples nor files may well be a rank's own, unless it is long and only
    its order differs.
    """
    for path, column in ours.items():
        if (other := theirs.get(path, column)) == column or other.size != column.size:
            continue
        decides_rows = column.has_a_row_a_sample or (column.has_paths and column.size > _FEW)
        if other.in_any_order != column.in_any_order:
            yield from [f"{path} holds other rows, or holds them in another order"] if decides_rows else ()
        elif decides_rows or column.has_paths or column.size > _FEW:
            yield f"{path} is in another order"
