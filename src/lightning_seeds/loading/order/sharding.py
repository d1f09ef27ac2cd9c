"""Shards the units of one order among the ranks, a step at a time. indices.py says what a unit is."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.sequences import position_of

_TOO_FEW = (
    "pad_eval=False needs a sample for each rank's last batch, and there are too few, so {count} counted "
    "twice. Use a larger batch_size, fewer ranks or more samples."
)

# Which units of a step a rank takes. Consecutive ones need a step that divides evenly among the ranks.
Share = Literal["whole batch", "consecutive", "interleaved"]


class Step(NamedTuple):
    """One rank's batch, as indices."""

    indices: list[Any]
    repeats: list[int]  # How often each index has come up before in this pass. It goes into the key.
    others: tuple["Step", ...] = ()  # The batches of the other logical ranks that this device runs.

    def each(self) -> tuple["Step", ...]:
        """One step for each micro-batch."""
        return self, *self.others


def joined(steps: list[Step]) -> Step:
    """Make one device step from the steps of a device's ranks: the first, with the rest as its `others`."""
    return steps[0]._replace(others=tuple(steps[1:])) if len(steps) > 1 else steps[0]


class RepeatCounter:
    """Called with an index, it returns how often it has been called with that index before.

    Positions in the dataset take four bytes each. Any other kind of index is counted by its digest.
    """

    def __init__(self, size: int) -> None:
        self._size = size if size < 2**31 else 0
        self._counts = np.zeros(self._size, dtype=np.uint32).data
        self._others: Counter[bytes] = Counter()

    def __call__(self, index: Any) -> int:
        position = position_of(index, self._size)
        counts: Any = self._others if position is None else self._counts
        key = digest(index) if position is None else position
        before: int = counts[key]
        counts[key] = before + 1
        return before


def shard_units(
    units: list[Any], counter: RepeatCounter, ranks: range, size: int, share: Share
) -> list[Step]:
    """Share `units` among `size` ranks, and return the steps of `ranks`. The last may get none."""
    ranks = range(ranks.start, min(ranks.stop, len(units)), ranks.step)
    if share == "whole batch":
        steps = [Step(batch, [counter(index) for index in batch]) for batch in units]
        return [steps[rank] for rank in ranks]
    repeats, count = [counter(index) for index in units], len(units) // size
    parts = (
        slice(rank * count, (rank + 1) * count) if share == "consecutive" else slice(rank, None, size)
        for rank in ranks
    )
    return [Step(units[part], repeats[part]) for part in parts]


def split_last_batches(
    device_steps: Iterator[list[Step]], size: int, counter: RepeatCounter, warn: Callable[[str], None]
) -> Iterator[list[Step]]:
    """`device_steps`, but with a batch for each of the `size` ranks in the last one too.

    The missing batches are made by halving the largest ones of the last two steps. A sample is repeated only
    if there is nothing left to halve.
    """
    held: list[Step] = []  # The latest full step, and what has come after it.
    for steps in device_steps:
        if len(steps) == size and held:
            yield held
            held = []
        held += steps
    padded = 0
    while len(held) % size:
        place = max(reversed(range(len(held))), key=lambda n: len(held[n].indices))
        indices, repeats, _ = held[place]
        if half := len(indices) // 2:
            held[place] = Step(indices[:-half], repeats[:-half])
            held.append(Step(indices[-half:], repeats[-half:]))
        else:
            again, padded = held[padded].indices, padded + 1
            held.append(Step(again, [counter(index) for index in again]))
    if padded:
        warn(_TOO_FEW.format(count="1 is" if padded == 1 else f"{padded} are"))
    yield from (held[first : first + size] for first in range(0, len(held), size))
