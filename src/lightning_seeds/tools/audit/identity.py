"""Recognizes the rows that a run has read, so that two loaders or two runs can be compared by their rows."""

from collections.abc import Iterable
from typing import NamedTuple

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection import fields
from lightning_seeds.loading.inspection.fields import Row, values_of
from lightning_seeds.tools.audit.records import Run

DUPLICATES = 0.1  # real data has duplicates, so this share of the rows may have another row's name
_MOST_NUMBERS = 200_000


class RowsRead(NamedTuple):
    """The rows that a run has read from one loader."""

    rows: list[Row]
    naming: frozenset[str]  # the fields that name them
    numbering: frozenset[str]  # those naming fields that only count the rows from 0
    is_whole: bool  # the loader was read to its end
    is_iterable: bool

    def names(self, by: Iterable[str]) -> set[tuple[bytes | None, ...]]:
        order = sorted(by)
        return {tuple(map(row.get, order)) for row in self.rows}


def _steady(reference: Run, loader: str, first: list[Row]) -> list[str]:
    """The fields that no draw changes, from the best evidence that the reference run has."""
    contents, every_field = reference.loaders[loader].contents, list(first[0] if first else ())
    if contents and contents.samples:
        return [field for field in every_field if field not in contents.drawn]
    if not any(fetch.draws for fetch in reference.fetches if fetch.loader == loader):
        return every_field
    return fields.steady_fields(first, reference.rows(loader, 1))


def _naming(reference: Run, loader: str, first: list[Row]) -> list[str]:
    distinct = list({tuple(row.values()): row for row in first}.values())
    naming = [f for f in _steady(reference, loader, first) if fields.tells_rows_apart(values_of(distinct, f))]
    # A sampler that draws with replacement repeats names, through no fault of the fields.
    indices = [index for batch in reference.loaders[loader].indices or () for index in batch]
    if not fields.are_unique(indices, duplicates=DUPLICATES):
        return naming
    names = [tuple(map(row.get, naming)) for row in distinct]
    return naming if fields.are_unique(names, duplicates=DUPLICATES) else []


def rows_read(run: Run, reference: Run, loader: str) -> RowsRead:
    """The rows of `run`. The `reference` shows which fields name them."""
    first, log = reference.rows(loader, 0), reference.loaders[loader]
    naming = _naming(reference, loader, first)
    count = min(_MOST_NUMBERS, log.length or len(first)) if naming else 0
    numbers = {digest(kind(number)) for number in range(count) for kind in (int, float)}
    return RowsRead(
        run.rows(loader),
        frozenset(naming),
        frozenset(field for field in naming if numbers.issuperset(values_of(first, field))),
        is_whole=run.has_ended(loader),
        is_iterable=log.kind == "iterable",
    )
