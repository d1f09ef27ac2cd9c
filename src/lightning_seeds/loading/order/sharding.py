"""Deals the units of one order out to the ranks, a round at a time. A round has one batch for each rank."""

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

# What a rank takes of a round. Consecutive indices need a round that divides evenly among the ranks.
Share = Literal["whole batch", "consecutive", "interleaved"]


class Step(NamedTuple):
    """One rank's batch, as indices."""

    indices: list[Any]
    repeats: list[int]  # how often each index has come up before in this pass
    others: tuple["Step", ...] = ()  # those of the further logical ranks that the same device plays

    def each(self) -> tuple["Step", ...]:
        return self, *self.others


def joined(steps: list[Step]) -> Step:
    """One device's steps of a round, as the first of them."""
    return steps[0]._replace(others=tuple(steps[1:])) if len(steps) > 1 else steps[0]


class Tally:
    """Counts indices, in four bytes each while they are positions in the dataset."""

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


def shard_units(units: list[Any], tally: Tally, ranks: range, size: int, share: Share) -> list[Step]:
    """The steps of `ranks`, among `size` in all. The last of them get none if the units run out."""
    ranks = range(ranks.start, min(ranks.stop, len(units)), ranks.step)
    if share == "whole batch":
        steps = [Step(batch, [tally(index) for index in batch]) for batch in units]
        return [steps[rank] for rank in ranks]
    repeats, count = [tally(index) for index in units], len(units) // size
    parts = (
        slice(rank * count, (rank + 1) * count) if share == "consecutive" else slice(rank, None, size)
        for rank in ranks
    )
    return [Step(units[part], repeats[part]) for part in parts]


def evened(
    device_steps: Iterator[list[Step]], size: int, tally: Tally, warn: Callable[[str], None]
) -> Iterator[list[Step]]:
    """`device_steps`, with a batch for all `size` ranks in the last too. It adds no sample if it can.

    The missing steps are halves of the largest ones in the last two rounds.
    """
    previous_position: list[Step] = []
    for steps in device_steps:
        if len(steps) == size and previous_position:
            yield previous_position
            previous_position = []
        previous_position += steps
    padded = 0
    while len(previous_position) % size:
        place = max(reversed(range(len(previous_position))), key=lambda n: len(previous_position[n].indices))
        indices, repeats, _ = previous_position[place]
        if half := len(indices) // 2:
            previous_position[place] = Step(indices[:-half], repeats[:-half])
            previous_position.append(Step(indices[-half:], repeats[-half:]))
        else:
            again, padded = previous_position[padded].indices, padded + 1
            previous_position.append(Step(again, [tally(index) for index in again]))
    if padded:
        warn(_TOO_FEW.format(count="1 is" if padded == 1 else f"{padded} are"))
    yield from (previous_position[first : first + size] for first in range(0, len(previous_position), size))
