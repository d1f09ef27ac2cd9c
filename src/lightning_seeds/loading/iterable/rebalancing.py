"""Makes each round of a stream that is dealt to logical ranks, whose shards may differ in length.

A rank that has run out takes a batch from one that has not. Who gives to whom depends on the logical ranks
alone, so all devices work it out alike, and any number of devices gives the same rounds.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from lightning_seeds.errors import with_cause
from lightning_seeds.loading.iterable.rank_iterator import RankIterator

LONGER_THAN_SAID = (
    "Its shards give more than the {} steps that the dataset's length makes, and Lightning stops there, so "
    "rows were left. Let __len__ count the rows of all ranks, or remove it."
)
_PADDED = (
    "Its batches do not come out even on the devices, and one with a step less would leave the others "
    "waiting. So a batch counts twice. Give each device a batch at least, and exchange values at the "
    "epoch's end and not in each step."
)


class Devices(Protocol):
    """The devices that take a pass together. All must make the same calls, but for `must_keep_step`."""

    count: int

    def share(self, numbers: Mapping[int, int], failure: Exception | None = None) -> Mapping[int, int]:
        """The number of each logical rank, given those of our own. A failure on one device raises on all."""

    def move(self, value: Any, source: int, destination: int) -> Any:
        """Bring `value` from the device that plays `source` to the one that plays `destination`."""

    def must_keep_step(self) -> bool:
        """Whether a device that takes one step less than another would leave that one waiting."""


class Alone:
    """For a device that plays all ranks, and for a pass that a hook takes on one device."""

    count = 1

    def share(self, numbers: Mapping[int, int], failure: Exception | None = None) -> Mapping[int, int]:
        if failure:
            raise failure
        return numbers

    def move(self, value: Any, source: int, destination: int) -> Any:
        return value

    def must_keep_step(self) -> bool:
        return False


class Rebalancer:
    """`lanes` are those of this device, by logical rank."""

    def __init__(self, lanes: Mapping[int, RankIterator], devices: Devices) -> None:
        self._lanes, self._devices = lanes, devices
        self.ranks = len(lanes) * devices.count

    def _peek(self, counts: Mapping[int, int]) -> Mapping[int, int]:
        own = {rank: lane.peek(counts[rank]) for rank, lane in self._lanes.items() if rank in counts}
        failure = next(filter(None, (lane.failure() for lane in self._lanes.values())), None)
        return self._devices.share(own, failure)

    def givers(self, number: int) -> dict[int, int]:
        """For each rank, whose batch it gets in round `number`. If there are too few, the first ranks do."""
        has = self._peek(dict.fromkeys(self._lanes, 1))
        ranks, givers = sorted(has), {rank: rank for rank in sorted(has) if has[rank]}
        able, takers = list(givers), [rank for rank in reversed(ranks) if not has[rank]]
        first = number * len(takers) % max(1, len(able))  # they give in turn, from round to round
        able, given = able[first:] + able[:first], dict.fromkeys(able, 1)
        while takers and able:
            each = -(-len(takers) // len(able))
            asked = {rank: given[rank] + each for rank in able[: len(takers)]}
            has = self._peek(asked)
            for rank in [*asked] * each:
                if takers and has[rank] > given[rank]:
                    givers[takers.pop()] = rank
                    given[rank] += 1
            able = [rank for rank in able if rank not in asked or has[rank] == asked[rank]]
        return dict(zip(ranks, sorted(givers.values()), strict=False)) if takers else givers

    def deal(self, givers: Mapping[int, int]) -> list[Any]:
        """The batches of this device's ranks."""
        batches = {}
        for destination, source in givers.items():
            batch = self._lanes[source].take().batch if source in self._lanes else None
            if (source in self._lanes) != (destination in self._lanes):
                batch = self._devices.move(batch, source, destination)
            if destination in self._lanes:
                batches[destination] = batch
        return [batches[rank] for rank in sorted(batches)]

    def leave(self, givers: Mapping[int, int]) -> str:
        """Drop a round that is not full. Returns a warning's text."""
        rows = dict.fromkeys(self._lanes, 0)
        for source in filter(self._lanes.__contains__, givers.values()):
            rows[source] += self._lanes[source].take().size
        count = sum(self._devices.share(rows).values())
        return with_cause(
            f"{count} rows were left at the end of the epoch: they make {len(givers)} batches, and a step "
            f"takes one for each of the {self.ranks} logical ranks. If the dataset shuffles, other rows are "
            "left in each epoch.",
            "rows were left",
        )

    def deal_last(
        self, givers: Mapping[int, int], before: list[Any], warn: Callable[[str], None], *, needs_one: bool
    ) -> Iterator[Any]:
        """For evaluation, a round that is not full. `before` is this device's part of the round before.

        A device that would leave another waiting takes a batch a second time. `needs_one`: it would do so if
        it had no batch at all.
        """
        batches, devices = self.deal(givers), self._devices
        empty = range(len(givers), devices.count) if needs_one and not before else range(0)
        for destination in empty:
            if 0 in self._lanes:
                devices.move(batches[0], 0, destination)
            elif destination in self._lanes:
                batches = [devices.move(None, 0, destination)]
        missing = -(-len(givers) // devices.count) - len(batches)
        spare = copy.deepcopy([*before, *batches][-1:] * missing)  # a step may change its batch
        yield from batches
        if empty or (len(givers) % devices.count and devices.must_keep_step()):
            warn(_PADDED)
            yield from spare
