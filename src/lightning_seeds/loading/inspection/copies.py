"""Checks that the ranks' copies of a dataset hold the same rows in the same order.

Sharding by index is right only if index 7 is the same row on every rank. An unsorted file listing or an
unseeded shuffle breaks that. So each rank digests the lists and arrays that its dataset holds, and the
digests are compared.
"""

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

_MOST_ROWS = 100_000  # the budget for all columns of one dataset together
_FEWEST_ROWS = 64  # each column gets at least so many, however many columns there are
_COSTLY_ROWS = 2_000  # the limit for a column whose rows are arrays, or may have to be read from disk
_FEW = 4  # a list with no more items than this is taken for a setting
_FILE = re.compile(r"\w[/\\]\w|\w\.\w{1,8}$")


class Column(NamedTuple):
    """Digests of one list, array or table that a dataset holds."""

    in_order: bytes
    in_any_order: bytes
    size: int
    has_row_per_sample: bool
    has_paths: bool
    may_be_auxiliary: bool  # it could be a lookup table, a cache or noise, which may differ by rank


# A dataset may fill caches as it is read, and each rank fills its own. So we keep its first digests.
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
        is_auxiliary = is_dict or (isinstance(column, (np.ndarray, torch.Tensor)) and not has_paths)
        in_order, in_any_order = digest(b"".join(rows)), digest(b"".join(sorted(rows)))
        result[path] = Column(in_order, in_any_order, len(column), is_rows, has_paths, is_auxiliary)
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
    # If the dataset lists a file for each sample, that list decides its rows, and its arrays do not matter.
    lists_files = any(c.has_row_per_sample and c.has_paths and not c.may_be_auxiliary for c in own.values())
    yield from ((path + name, c) for name, c in own.items() if not (lists_files and c.may_be_auxiliary))
    for name, member in inner:
        yield from _columns(member, path + name, share, seen)


def columns_of(dataset: Any) -> dict[str, Column]:
    """The digests of each column that `dataset` or a dataset within it holds, by path."""
    return dict(_columns(dataset, "dataset", _MOST_ROWS, set()))


def differences(ours: dict[str, Column], theirs: dict[str, Column]) -> Iterator[str]:
    """Describe each column in which two ranks differ in a way that changes their rows.

    A list that holds neither the samples nor files may well differ by rank on purpose. It is reported only if
    it is long and has the same items in another order.
    """
    for path, column in ours.items():
        if (other := theirs.get(path, column)) == column or other.size != column.size:
            continue
        decides_rows = column.has_row_per_sample or (column.has_paths and column.size > _FEW)
        if other.in_any_order != column.in_any_order:
            yield from [f"{path} holds other rows, or holds them in another order"] if decides_rows else ()
        elif decides_rows or column.has_paths or column.size > _FEW:
            yield f"{path} is in another order"
