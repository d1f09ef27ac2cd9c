"""The warnings for an iterable that orders its rows with a generator of each worker's own, and then shards.

The shards of different orders overlap and leave gaps. Two things show that, whatever call shuffles: draws at
the start of a pass, which `first_row` finds, and one row that turns up in two shards.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from lightning_seeds.errors import with_cause
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection.contents import leaves
from lightning_seeds.loading.sequences import take

NOTED_ROWS = 2048  # of each shard: enough for two orders of a million rows to have some in common
_MOST_FIELDS = 8
_CAUSE = "an iterable shuffles apart"


def shuffles_apart(path: str, where: str) -> str:
    return with_cause(
        f"The dataset probably shuffles with {path}: it uses that at the start of a pass, {where}, and each "
        f"rank and worker has its own. If it shards after that, rows are lost: declare "
        f"scopes={{{path!r}: 'shared'}}, or give the dataset a generator of its own. If it shards first or "
        f"samples, declare scopes={{{path!r}: 'worker'}}.",
        _CAUSE,
    )


def fields_of(row: Any) -> dict[str, bytes]:
    """A digest for each of a row's first fields. One of them may be its id, which no augmentation changes."""
    return {path: digest(leaf)[:8] for path, leaf in take(leaves(row), _MOST_FIELDS)}


@dataclass
class Shard:
    """The first rows that one worker of one rank has read."""

    fields: dict[str, list[bytes]] = field(default_factory=dict)
    count: int = 0
    ignores_workers: bool = False  # it is a logical worker's, whose dataset has not asked how many there are

    def add(self, rows: list[dict[str, bytes]], *, ignores_workers: bool) -> None:
        self.count += len(rows)
        self.ignores_workers = ignores_workers if rows else self.ignores_workers
        for row in rows:
            for path, value in row.items():
                self.fields.setdefault(path, []).append(value)


def _are_copies(a: Shard, b: Shard) -> bool:
    """Whether a field that changes from row to row is the same in both."""
    pairs = (list(zip(values, b.fields.get(path, ()), strict=False)) for path, values in a.fields.items())
    is_alike = any(len(set(both)) > 1 and all(x == y for x, y in both) for both in pairs)
    return is_alike and a.ignores_workers and b.ignores_workers


def overlap(shards: list[Shard]) -> str | None:
    """A warning's text if rows that are unique within each shard turn up in several."""
    if len(shards) > 1 and _are_copies(*shards[:2]):
        return with_cause(
            "All its logical workers read the same rows, so each row comes several times in an epoch. In "
            "__iter__, take info = get_worker_info() and keep every info.num_workers-th row or file, from "
            "info.id. If it samples on purpose, declare scopes={'global': 'worker'}.",
            _CAUSE,
        )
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
            return with_cause(
                f"{across} of the first {sum(map(len, lists))} rows came up in more than one rank or worker. "
                "If the dataset shuffles and then shards, as many are lost: take its order from "
                "current_seeds('shared') or from a generator of its own. If it samples on purpose, declare "
                "scopes={'global': 'worker'}.",
                _CAUSE,
            )
    return None
