"""Notices an iterable dataset that draws at the start of a pass, which is how a shuffle looks from outside.

If each worker shuffles with a generator of its own and then takes its share, rows are lost. Comparing the
shards shows that only where some field of a row is not augmented (see `shuffles.overlap`). So this module
looks for a second sign, in one shard: a generator that gives many numbers before the first row, and none or
far fewer for each of the next rows. A shuffle of a few files hides behind an augmentation that uses the same
generator, and is left to the comparison of the shards.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.origins import words_drawn
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.loading.sequences import take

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
