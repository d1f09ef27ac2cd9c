"""Watches for an iterable that orders its rows with a generator of each worker's own, and then shards.

The shards of different orders overlap and leave gaps. Two things show that, whatever call shuffles:
draws that come before the first row and not with the later ones, and one row that turns up in two shards.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_seeds.errors import note
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.sources import Source
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.contents import leaves
from lightning_seeds.loading.sequences import take

COMPARED_ROWS = 64  # whose draws are compared with those before the first
_FEWEST_ROWS = 8  # with fewer, an augmentation may just happen to apply to the first alone
NOTED_ROWS = 2048  # of each shard: enough for two orders of a million rows to have some in common
_MOST_FIELDS = 8
_CAUSE = "an iterable shuffles apart"


def _shuffles_apart(path: str) -> str:
    return note(
        f"The dataset probably shuffles with {path}: it uses that at the start of a pass, and each rank and "
        f"worker has its own. If it shards after that, rows are lost: declare scopes={{{path!r}: 'shared'}}, "
        "or give the dataset a generator of its own. If it shards first or samples, declare "
        f"scopes={{{path!r}: 'worker'}}.",
        _CAUSE,
    )


@contextlib.contextmanager
def _noting_initial_seed(reads: list[int]) -> Iterator[None]:
    """`torch.initial_seed()` moves no state, yet it may seed a local generator."""
    original = torch.initial_seed

    def initial_seed() -> int:
        reads.append(original())
        return reads[-1]

    torch.initial_seed = initial_seed
    try:
        yield
    finally:
        torch.initial_seed = original


def _stands_out(first: int, later: list[int]) -> bool:
    """Whether the first row took more words than rows do. Rejection sampling makes their number vary."""
    return first > (later[0] if len(set(later)) == 1 else 2 * max(later) + 16)


def watched_rows(
    dataset: Iterable[Any], sources: list[Source], say: Callable[[str], None], *, in_worker: bool
) -> Iterator[Any]:
    """The rows of `dataset`. It warns through `say` if one of `sources` draws mostly before the first."""
    ours = torch.initial_seed()
    activity, began, reads = Activity(sources), time.perf_counter(), list[int]()
    # In a worker, torch's seed is that worker's own without us too.
    with contextlib.nullcontext() if in_worker else _noting_initial_seed(reads):
        rows = iter(dataset)
        first = list(take(rows, 1))
    # No generator gives more words than this in that time, so a longer search would be in vain.
    at_start = activity.drawn(most=min(2**22 + int((time.perf_counter() - began) * 2e8), 2**28))
    if ours in reads and any(source.path == "global.torch" for source in sources):
        say(_shuffles_apart("global.torch"))
    later: dict[Source, list[int]] = {source: [] for source in at_start}
    yield from first
    for _ in range(COMPARED_ROWS):
        activity = Activity(later)  # anew, since a collate function may have drawn in between
        if not later or not (row := list(take(rows, 1))):
            break
        drawn = activity.drawn()
        for source, counts in list(later.items()):
            counts.append(drawn.get(source, 0))
            if not _stands_out(at_start[source], counts):
                del later[source]
        yield from row
    for source, counts in later.items():
        if counts and (len(counts) >= _FEWEST_ROWS or not any(counts)):
            say(_shuffles_apart(source.path))
    while row := list(take(rows, 1)):
        yield from row


def fields_of(row: Any) -> dict[str, bytes]:
    """A digest for each of a row's first fields. One of them may be its id, which no augmentation changes."""
    return {path: digest(leaf)[:8] for path, leaf in take(leaves(row), _MOST_FIELDS)}


@dataclass
class Shard:
    """The first rows that one worker of one rank has read."""

    fields: dict[str, list[bytes]] = field(default_factory=dict)
    count: int = 0

    def add(self, rows: list[dict[str, bytes]]) -> None:
        self.count += len(rows)
        for row in rows:
            for path, value in row.items():
                self.fields.setdefault(path, []).append(value)


def overlap(shards: list[Shard]) -> str | None:
    """A warning's text if rows that are unique within each shard turn up in several, in different orders."""
    for path in {path for shard in shards for path in shard.fields}:
        lists = [shard.fields[path] for shard in shards if path in shard.fields]
        if any(len(set(values)) < len(values) for values in lists):
            continue  # a label, or a sample with replacement
        across = sum(map(len, lists)) - len({value for values in lists for value in values})
        in_place = sum(
            n - 1 for n in Counter(item for values in lists for item in enumerate(values)).values()
        )
        # By chance, so many repeats across shards would come with some within one.
        if across - in_place >= 3 * len(lists) and across > 2 * in_place:
            return note(
                f"{across} of the first {sum(map(len, lists))} rows came up in more than one rank or worker. "
                "If the dataset shuffles and then shards, as many are lost: take its order from "
                "current_seeds('shared') or from a generator of its own. If it samples on purpose, declare "
                "scopes={'global': 'worker'}.",
                _CAUSE,
            )
    return None
