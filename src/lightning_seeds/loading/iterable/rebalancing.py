"""Makes the device steps of an iterable dataset under logical ranks, whose shards may differ in length.

Each step needs a batch for every logical rank. A rank whose shard has run out, the destination, gets one from
a rank that has more, the source. The choice depends only on the logical ranks, so all devices work it out
alike, and any number of devices gives the same steps.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from lightning_seeds.errors import with_cause
from lightning_seeds.loading.iterable.rank_iterator import RankIterator

LONGER_THAN_SAID = (
    "Its shards give more than the {} steps that the dataset's length makes, and Lightning stops there, so "
    "the remaining rows were left out. Let __len__ count the rows of all ranks, or remove it."
)
_PADDED = (
    "Its batches do not come out even on the devices, so a batch counts twice: a device with one step fewer "
    "would leave the others waiting. Give each device at least one batch, and sync metrics at the epoch's "
    "end and not in each step."
)


class Devices(Protocol):
    """The devices that take a pass together, for which the plugin has an implementation.

    `share` and `move` communicate, so the devices must all follow the same sequence of calls.
    """

    count: int

    def share(self, numbers: Mapping[int, int], failure: Exception | None = None) -> Mapping[int, int]:
        """Gather a number for each logical rank from all devices. One device's failure is raised on all."""

    def move(self, value: Any, source: int, destination: int) -> Any:
        """Bring `value` from the device that runs rank `source` to the one that runs `destination`."""

    def must_keep_step(self) -> bool:
        """Whether a device that takes one step less than another would leave that one waiting."""


class Alone:
    """The `Devices` of a device that runs all ranks, or of a pass that a hook takes on one device."""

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
    """Takes one device step after another from `iterators`, which are this device's, by logical rank."""

    def __init__(self, iterators: Mapping[int, RankIterator], devices: Devices) -> None:
        self._iterators, self._devices = iterators, devices
        self.ranks = len(iterators) * devices.count

    def _peek(self, counts: Mapping[int, int]) -> Mapping[int, int]:
        """For each rank in `counts`, on any device, how many of that many further batches it has."""
        own = {
            rank: iterator.peek(counts[rank]) for rank, iterator in self._iterators.items() if rank in counts
        }
        failure = next(filter(None, (iterator.failure() for iterator in self._iterators.values())), None)
        return self._devices.share(own, failure)

    def sources(self, number: int) -> dict[int, int]:
        """For each rank, the rank whose batch it gets in step `number`.

        If too few batches are left for all ranks, the first ranks get them and the others are left out.
        """
        available = self._peek(dict.fromkeys(self._iterators, 1))
        ranks, sources = sorted(available), {rank: rank for rank in sorted(available) if available[rank]}
        candidates, destinations = list(sources), [rank for rank in reversed(ranks) if not available[rank]]
        # From step to step the sources take turns, so that their shards shrink evenly.
        first = number * len(destinations) % max(1, len(candidates))
        candidates, given = candidates[first:] + candidates[:first], dict.fromkeys(candidates, 1)
        # Ask the candidates for as few further batches as could suffice, and repeat with those that had them.
        while destinations and candidates:
            each = -(-len(destinations) // len(candidates))
            asked = {rank: given[rank] + each for rank in candidates[: len(destinations)]}
            available = self._peek(asked)
            for rank in [*asked] * each:
                if destinations and available[rank] > given[rank]:
                    sources[destinations.pop()] = rank
                    given[rank] += 1
            candidates = [rank for rank in candidates if rank not in asked or available[rank] == asked[rank]]
        return dict(zip(ranks, sorted(sources.values()), strict=False)) if destinations else sources

    def take_step(self, sources: Mapping[int, int]) -> list[Any]:
        """Take the batches that `sources` names, move them between devices, and return this device's."""
        batches = {}
        for destination, source in sources.items():
            batch = self._iterators[source].take().batch if source in self._iterators else None
            if (source in self._iterators) != (destination in self._iterators):
                batch = self._devices.move(batch, source, destination)
            if destination in self._iterators:
                batches[destination] = batch
        return [batches[rank] for rank in sorted(batches)]

    def drop_step(self, sources: Mapping[int, int]) -> str:
        """Drop a training step that lacks a batch for some rank, and return the text of a warning."""
        rows = dict.fromkeys(self._iterators, 0)
        for source in filter(self._iterators.__contains__, sources.values()):
            rows[source] += self._iterators[source].take().size
        count = sum(self._devices.share(rows).values())
        return with_cause(
            f"{count} rows were left at the end of the epoch: they make {len(sources)} batches, and a step "
            f"takes one for each of the {self.ranks} logical ranks. If the dataset shuffles, other rows are "
            "left in each epoch, and you need do nothing. If not, make its number of batches a multiple of "
            f"{self.ranks}.",
            "rows were left",
        )

    def take_last_step(
        self, sources: Mapping[int, int], before: list[Any], warn: Callable[[str], None], *, needs_one: bool
    ) -> Iterator[Any]:
        """Yield this device's part of an evaluation step that lacks a batch for some rank.

        A device that would otherwise leave another one waiting evaluates a batch a second time.

        Args:
            before: This device's batches of the step before.
            needs_one: A device with no batch in the whole pass would leave the others waiting.
        """
        batches, devices = self.take_step(sources), self._devices
        empty = range(len(sources), devices.count) if needs_one and not before else range(0)
        for destination in empty:
            if 0 in self._iterators:
                devices.move(batches[0], 0, destination)
            elif destination in self._iterators:
                batches = [devices.move(None, 0, destination)]
        missing = -(-len(sources) // devices.count) - len(batches)
        # The model may change a batch in place, so it is copied first.
        spare = copy.deepcopy([*before, *batches][-1:] * missing)
        yield from batches
        if empty or (len(sources) % devices.count and devices.must_keep_step()):
            warn(_PADDED)
            yield from spare
