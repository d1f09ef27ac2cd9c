"""Tells which row a sample is, from the parts of it that no augmentation touches."""

from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from lightning_seeds.keys.digest import digest
from lightning_seeds.tools.audit.records import Row, Run

_MOST_NUMBERS = 200_000


class Seen(NamedTuple):
    """The rows that a run has read of one loader."""

    rows: list[Row]
    leaves: frozenset[str]  # the parts that tell them apart
    numbering: frozenset[str]  # of those, the ones that only count the rows from 0
    is_whole: bool
    is_stream: bool

    def identities(self, leaves: Iterable[str]) -> set[tuple[bytes | None, ...]]:
        order = sorted(leaves)
        return {tuple(map(row.get, order)) for row in self.rows}


def is_unique(values: Collection[Hashable]) -> bool:
    """Nearly, as data has duplicates. An age or a price repeats more, and matches another row's by chance."""
    return len(set(values)) >= 0.9 * len(values)


def rows_in(run: Run, loader: str, epoch: int | None = None) -> list[Row]:
    fetches = (fetch for fetch in run.fetches if fetch.loader == loader and epoch in (None, fetch.lane.epoch))
    plain = [row for rank in run.ranks for row in rank.loaders[loader].rows]
    return plain or [row for fetch in fetches for row in fetch.rows]


def _values(rows: list[Row], leaf: str) -> set[bytes | None]:
    return {row.get(leaf) for row in rows}


def _steady(reference: Run, loader: str, first: list[Row]) -> set[str]:
    """The parts that stay when the draws change."""
    log, leaves = reference.ranks[0].loaders[loader], set(first[0] if first else ())
    if log.members and log.members.samples:
        return {leaf for leaf in leaves if leaf not in log.members.drawn}
    if not any(fetch.draws for fetch in reference.fetches if fetch.loader == loader):
        return leaves
    second = rows_in(reference, loader, 1)
    return {
        leaf
        for leaf in leaves
        if 2 * len(_values(first, leaf) & _values(second, leaf)) > len(_values(first, leaf))
    }


def seen(run: Run, reference: Run, loader: str) -> Seen:
    """`reference` shows what a row is known by."""
    first, log = rows_in(reference, loader, 0), reference.ranks[0].loaders[loader]
    kinds = len({tuple(row.values()) for row in first})
    leaves = {leaf for leaf in _steady(reference, loader, first) if 2 * len(_values(first, leaf)) > kinds}
    count = min(_MOST_NUMBERS, log.length or len(first))
    numbers = {digest(kind(number)) for number in range(count) for kind in (int, float)} if leaves else set()
    numbering = {leaf for leaf in leaves if _values(first, leaf) <= numbers}
    distinct = {tuple(row.values()): tuple(map(row.get, sorted(leaves))) for row in first}
    repeats = log.indices is not None and not is_unique([index for batch in log.indices for index in batch])
    leaves = leaves if repeats or is_unique(distinct.values()) else set()
    is_whole = all(rank.loaders[loader].ended for rank in run.ranks)
    return Seen(
        rows_in(run, loader),
        frozenset(leaves),
        frozenset(numbering & leaves),
        is_whole,
        log.kind == "iterable",
    )
