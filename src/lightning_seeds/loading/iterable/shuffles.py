"""Warns about an iterable dataset that shuffles differently in each worker, and then shards.

Shards that are cut from different orders overlap and leave gaps. Two signs show this, whatever call does the
shuffling: draws at the start of a pass, and the same rows in two shards.
"""

from collections import Counter
from dataclasses import dataclass, field

from lightning_seeds.errors import with_cause
from lightning_seeds.loading.inspection.fields import Row, are_unique

# So many rows of each shard are compared. Two orders of a million rows then have some in common.
COMPARED_ROWS = 2048
_CAUSE = "an iterable shuffles apart"


def shuffles_apart(path: str, where: str) -> str:
    """The warning for a generator that a dataset draws from at the start of a pass."""
    return with_cause(
        f"The dataset probably shuffles with {path}: it uses that at the start of a pass, {where}, and each "
        f"rank and worker has its own. If it shards after that, rows are lost: declare "
        f"scopes={{{path!r}: 'shared'}}, or give the dataset a generator of its own. If it shards first or "
        f"samples, declare scopes={{{path!r}: 'worker'}}.",
        _CAUSE,
    )


@dataclass
class Shard:
    """The first rows that one worker of one rank has read."""

    fields: dict[str, list[bytes]] = field(default_factory=dict)
    count: int = 0
    ignores_workers: bool = False  # it is a logical worker, and the dataset never read `num_workers`

    def add(self, rows: list[Row], *, ignores_workers: bool) -> None:
        self.count += len(rows)
        self.ignores_workers = ignores_workers if rows else self.ignores_workers
        for row in rows:
            for path, value in row.items():
                self.fields.setdefault(path, []).append(value)


def _are_copies(a: Shard, b: Shard) -> bool:
    """Whether two workers that do not shard agree, row by row, in a field that varies."""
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
        if not all(map(are_unique, lists)):
            continue  # the field is a label, or the dataset samples with replacement
        across = sum(map(len, lists)) - len({value for values in lists for value in values})
        # A field that counts each shard's rows repeats across shards too, but always at the same position.
        in_place = sum(
            n - 1 for n in Counter(item for values in lists for item in enumerate(values)).values()
        )
        # If chance had caused so many repeats across the shards, there would be some within a shard too.
        if across - in_place >= 3 * len(lists) and across > 2 * in_place:
            return with_cause(
                f"{across} of the first {sum(map(len, lists))} rows came up in more than one rank or worker. "
                "If the dataset shuffles and then shards, as many are lost: take its order from "
                "current_seeds('shared') or from a generator of its own. If it samples on purpose, declare "
                "scopes={'global': 'worker'}.",
                _CAUSE,
            )
    return None
