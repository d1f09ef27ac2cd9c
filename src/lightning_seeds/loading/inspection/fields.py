"""Which field of a row says which row it is.

The checks for overlapping shards and leaked rows must recognize a row wherever it turns up, although
augmentation changes most of it each time. They all go by one rule:

    A field names a row if no random draw changes it, and it has more than half as many distinct values as
    there are rows.

An id or a file name passes. A label does not, and nor does an augmented image.
"""

from collections.abc import Collection, Hashable, Iterable, Sequence

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection.contents import leaves
from lightning_seeds.loading.sequences import take

Row = dict[str, bytes]  # a digest of each field, by its path in the row, such as "/image" or "/1/0"

_FIRST_FIELDS = 8


def fields_of(row: object, *, whole: bool = False) -> Row:
    """Split a row into fields, and digest each.

    By default this is cheap enough to run during training: it takes the first few fields, and a sample of
    each large array. With `whole`, it reads them all.
    """
    found = leaves(row, depth=8, whole=True) if whole else take(leaves(row), _FIRST_FIELDS)
    return {path: digest(value) for path, value in found}


def values_of(rows: Iterable[Row], field: str) -> list[bytes | None]:
    """One field of each row, or None where a row lacks it."""
    return [row.get(field) for row in rows]


def steady_fields(first: Sequence[Row], second: Sequence[Row]) -> list[str]:
    """The fields that no draw changes, judged by two passes over the same data with different draws.

    The passes may differ in order, and need not cover quite the same rows. So it is enough that most of a
    field's values come up again.
    """
    values = {field: set(values_of(first, field)) for field in (first[0] if first else ())}
    return [field for field, old in values.items() if 2 * len(old & set(values_of(second, field))) > len(old)]


def tells_rows_apart(values: Collection[Hashable]) -> bool:
    """Whether a field with these values, one for each row, is varied enough to name the rows."""
    return 2 * len(set(values)) > len(values)


def column_names_rows(digests: Sequence[bytes], positions: range) -> bool:
    """The rule for a list or array that a dataset holds, given its `row_digests` at `positions`.

    No draw changes such a column. One that merely counts 0, 1, 2 is left out, since two unrelated datasets
    would both have it.
    """
    numbers = (digest([position]) for position in positions)
    return tells_rows_apart(digests) and any(a != b for a, b in zip(digests, numbers, strict=True))


def are_unique(names: Collection[Hashable], *, duplicates: float = 0) -> bool:
    """Whether no name comes twice, apart from the given share of `duplicates`.

    A check asks this before it takes two equal names for the same row. An age or a price may well tell most
    rows apart, and still match another row's by chance.
    """
    return len(set(names)) >= (1 - duplicates) * len(names)
