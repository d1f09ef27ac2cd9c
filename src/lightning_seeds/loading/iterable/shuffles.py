"""Keeps an iterable dataset from losing rows by shuffling differently in each worker, and then sharding.

Shards that are cut from different orders overlap and leave gaps. So a generator that may shuffle is shared by
the workers unless the user says otherwise (`rule_for`). For the other generators, two signs lead to a
warning:

- The same rows come up in two shards (`overlap`). That shows only where some field of a row is not augmented.
- A generator gives many numbers before the first row, and none or far fewer for each of the next rows
  (`WatchedRows`). A shuffle of a few files hides behind an augmentation that uses the same generator.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_seeds.errors import any_member, with_cause
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.generator_set import GeneratorSet, Rule
from lightning_seeds.generators.origins import words_drawn
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.loading.inspection.fields import Row, are_unique
from lightning_seeds.loading.sequences import take

_ALLOWED = ("worker", "rank", "shared", "off")


def rule_for(ref: GeneratorRef, *, is_opaque: bool, reseeded: bool) -> Rule:
    """The stream and the scope of `ref` where none is declared.

    A generator that the dataset holds may shuffle before it shards. Seeding that apart would lose rows, so
    the safe guess is to share it. `reseeded` says that the user's `worker_init_fn` has given it a state of
    its own.
    """
    if ref.is_global and not ref.in_module:
        return Rule("augment", "shared" if is_opaque else "worker", _ALLOWED)
    if ref.in_transform or reseeded:
        return Rule("augment", "worker", _ALLOWED)
    return Rule("order", "shared", _ALLOWED, guessed=True)


def shared_by_guess(refs: Iterable[GeneratorRef], workers: int) -> Iterator[str]:
    """One warning for all the generators whose scope is the safe guess."""
    # If the user seeded it by rank, the only guess left is whether a rank's workers share it.
    guessed = [ref for ref in refs if ref.guessed and (ref.rank is None or workers > 1)]
    if not guessed:
        return
    paths = [ref.path for ref in guessed]
    paths = sorted(set(map(any_member, paths))) if len(paths) > 1 else paths
    now = guessed[0].scope

    def line(scope: str) -> str:
        return f"scopes={dict.fromkeys(paths, scope)}"

    yield (
        f"{' and '.join(paths)} may shuffle this iterable dataset before it shards, so "
        f"{'all ranks and workers' if now == 'shared' else 'the workers of a rank'} share its draws. If that "
        f"is right, declare {line(now)}; if each needs its own, {line('worker')}; if it decides which rows "
        f"are held out, {line('off')}."
    )


def undeclared_apart(generators: GeneratorSet) -> list[GeneratorRef]:
    """The generators that differ between workers only because nobody has declared a scope for them."""
    apart = (ref for ref in generators.refs if ref.scope == "worker")
    return [ref for ref in apart if ref.pattern is None and ref.declared is None]


LATER_ROWS = 64  # The first row is compared with this many of the rows after it.
_FEWEST_LATER_ROWS = 32  # Among fewer, the first row is too often the most augmented one by chance.
_MARGIN = 16  # In 32-bit words. Rejection sampling makes the count for a row vary by a few.


@contextlib.contextmanager
def _recording_initial_seed(reads: list[int]) -> Iterator[None]:
    """Append to `reads` each result of `torch.initial_seed()`.

    `default_rng(torch.initial_seed())` is a common way to shuffle, and it moves no generator that we know.
    Replacing the function while the first row is read is the only way to see it.
    """
    original = torch.initial_seed

    def initial_seed() -> int:
        reads.append(original())
        return reads[-1]

    torch.initial_seed = initial_seed
    try:
        yield
    finally:
        torch.initial_seed = original


def _words(activity: Activity, most: int) -> dict[GeneratorRef, int | None]:
    """How many words each generator that moved has given. None means that it was reseeded."""
    return {ref: words_drawn(ref, *states, most) for ref, states in activity.moved().items()}


class WatchedRows(Iterator[Any]):
    """Iterates `dataset`, and watches the generators in `refs` during its first rows.

    `found` is called with the path of each generator that seems to shuffle, and with words for how it does.
    """

    def __init__(
        self,
        dataset: Iterable[Any],
        refs: list[GeneratorRef],
        found: Callable[[str, str], None],
        *,
        in_worker: bool,
    ) -> None:
        started: list[Iterator[Any]] = []
        self._started, self._watch = started, _watch(dataset, started, refs, found, in_worker)

    def __next__(self) -> Any:
        # The watch ends after a few rows, or at an exception, which the dataset's iterator may survive.
        for row in self._watch:
            return row
        return next(self._started[0] if self._started else iter(()))


def _watch(
    dataset: Iterable[Any],
    started: list[Iterator[Any]],
    refs: list[GeneratorRef],
    found: Callable[[str, str], None],
    in_worker: bool,
) -> Iterator[Any]:
    """Yield the first rows. The dataset's iterator is left in `started` for as long as it has more."""
    ours, reads = torch.initial_seed(), list[int]()
    activity, began = Activity(refs), time.perf_counter()
    # In a worker, torch's initial seed differs from the other workers' without the plugin too.
    with contextlib.nullcontext() if in_worker else _recording_initial_seed(reads):
        started.append(rows := iter(dataset))
        row = list(take(rows, 1))
    if ours in reads and any(ref.path == "global.torch" for ref in refs):
        found("global.torch", "through torch.initial_seed()")
    # No generator can give more words than this in the time that has passed. One that seems to have done so
    # was reseeded by the dataset, and its order is then the dataset's own affair.
    most = min(2**22 + int((time.perf_counter() - began) * 2e8), 2**28)
    at_start = {ref: words for ref, words in _words(activity, most).items() if words}
    later, augmenting = 0, set[GeneratorRef]()
    while row and later < LATER_ROWS and at_start:
        yield from row
        activity = Activity(at_start)
        row = list(take(rows, 1))
        later += len(row)
        for ref, words in _words(activity, max(at_start.values())).items():
            augmenting.add(ref)
            if words is None or at_start[ref] <= 2 * words + _MARGIN:
                del at_start[ref]
    for ref in at_start:
        if later >= (_FEWEST_LATER_ROWS if ref in augmenting else 1):
            found(ref.path, "before its first row")
    if not row:
        started.clear()
    yield from row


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
        places = Counter(item for values in lists for item in enumerate(values))
        in_place = sum(n - 1 for n in places.values())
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
