"""Whether the ranks' copies of a dataset hold the same rows in the same order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading import contents
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.memo import ObjectMemo

_MOST_ROWS = 100_000  # that are read of one dataset's columns, all told
_FEWEST_ROWS = 64
_COSTLY_ROWS = 2_000  # of a column whose rows are arrays, or may have to be read from disk
_MOST_LEVELS = 12


class Column(NamedTuple):
    """Digests of one list, array or table that a dataset holds."""

    in_order: bytes
    in_any_order: bytes
    has_a_row_a_sample: bool


# A dataset may fill caches as it is read, each rank its own, so it is known by how it first looked.
_FIRST_LOOKS: ObjectMemo[dict[str, Column]] = ObjectMemo()


def _own_columns(dataset: Any, columns: list[tuple[str, Any]], most: int) -> dict[str, Column]:
    result, size = {}, length_of(dataset)
    for path, column in columns:
        first = contents.rows_at(column, contents.spaced(len(column), 1))
        is_cheap = all(isinstance(leaf, contents.SCALARS) for _, leaf in contents.leaves(first))
        is_cheap &= not type(column).__module__.startswith("pyarrow")
        rows = contents.row_digests(column, most if is_cheap else min(most, _COSTLY_ROWS), relative=True)
        is_rows = len(column) == size
        # The order in which a dict was filled matters only if it holds the samples.
        if is_rows or type(column) is not dict:
            result[path] = Column(digest(b"".join(rows)), digest(b"".join(sorted(rows))), is_rows)
    return result


def columns_of(
    dataset: Any, path: str = "dataset", most: int = _MOST_ROWS, level: int = 0
) -> dict[str, Column]:
    """By path, for `dataset` and the datasets that it holds."""
    held = list(contents.held(dataset))
    columns = [(name, value) for name, value in held if contents.is_column(value) and len(value) > 1]
    inner = [(name, value) for name, value in held if not contents.is_column(value)]
    share = max(_FEWEST_ROWS, most // max(1, len(columns) + len(inner)))
    own = _FIRST_LOOKS.get(dataset, lambda: _own_columns(dataset, columns, share))
    result = {path + name: column for name, column in own.items()}
    for name, member in inner if level < _MOST_LEVELS else ():
        result.update(columns_of(member, path + name, share, level + 1))
    return result


def differences(ours: dict[str, Column], theirs: dict[str, Column]) -> Iterator[str]:
    """A list of another length than the dataset may well be a rank's own, unless only its order differs."""
    for path, column in ours.items():
        if (other := theirs.get(path, column)) == column:
            continue
        if other.in_any_order == column.in_any_order:
            yield f"{path} is in another order"
        elif column.has_a_row_a_sample and other.has_a_row_a_sample:
            yield f"{path} holds other rows, or holds them in another order"
