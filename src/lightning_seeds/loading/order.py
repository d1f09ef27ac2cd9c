"""Which dataset indices each rank gets at each step.

One process would draw one sequence of units: indices, or whole batches from a custom batch sampler.
Rank r of W takes every W-th unit from the r-th on, so a step holds the same units for any W.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_seeds.generators.bank import Bank, Rule, Survey
from lightning_seeds.generators.place import Place
from lightning_seeds.generators.registry import package_of
from lightning_seeds.generators.settings import Settings
from lightning_seeds.generators.sources import Reseeder, Swap
from lightning_seeds.keys.digest import digest
from lightning_seeds.keys.shuffle import Shuffle
from lightning_seeds.loading.site import Site

_CHUNK = 4096  # positions shuffled at once


class Step(NamedTuple):
    indices: list[Any]
    repeats: list[int]  # how often each index has come up before in this pass


def length_of(obj: Any) -> int | None:
    try:
        return len(obj)
    except (TypeError, NotImplementedError):
        return None


def take(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    """Like `islice`, but it never calls `iter`, which restarts an object that is its own iterator."""
    for _ in range(count):
        try:
            item = next(iterator)
        except StopIteration:
            return
        yield item


def _is_stock(obj: object, cls: type) -> bool:
    """Whether `obj` is exactly torch's class, or torchdata's copy of it."""
    return type(obj) is cls or (package_of(type(obj)), type(obj).__name__) == ("torchdata", cls.__name__)


def _shards_itself(sampler: Any) -> bool:
    for _ in range(8):
        if isinstance(sampler, DistributedSampler):
            return True
        state = {name.lstrip("_"): value for name, value in getattr(sampler, "__dict__", {}).items()}
        sizes = (state.get(name) for name in ("num_replicas", "world_size", "num_processes"))
        if {"rank", "global_rank", "process_index"} & set(state) and any(
            isinstance(size, int) and size > 1 for size in sizes
        ):
            return True
        sampler = state.get("sampler", state.get("batch_sampler"))
    return False


class _Tally:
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


def position_of(index: Any, size: int) -> int | None:
    """`index` as a position in a dataset of `size` items, or None if it is some other kind of key."""
    if getattr(index, "ndim", None) == 0:
        index = index.item()
    return index if type(index) is int and 0 <= index < size else None


class Order:
    def __init__(self, loader: DataLoader[Any], settings: Settings, site: Site) -> None:
        self._loader, self._settings, self._site = loader, settings, site
        batches: Any = loader.batch_sampler
        predicting = site.stage == "predict"
        self._whole_batches = batches is not None and not _is_stock(batches, BatchSampler)
        self.batch_size, self._drop_last = 1, False
        self.sampler: Any = loader.sampler
        if self._whole_batches:
            self.sampler = batches
            if predicting and vars(batches).get("drop_last"):
                self.sampler = copy.copy(batches)
                self.sampler.drop_last = False
        elif batches is not None:
            self.sampler, self.batch_size = batches.sampler, batches.batch_size
            self._drop_last = batches.drop_last and not predicting
        self.path = "batch_sampler" if self._whole_batches else "sampler"

        sampler = self.sampler
        self.rank, self.world_size, self._pad, self._trim = 0, 1, not predicting, False
        self.shuffled: bool | None = None  # None: only the sampler itself knows its order
        if type(sampler) is DistributedSampler:
            self.rank, self.world_size = sampler.rank, sampler.num_replicas
            self.shuffled, self._pad, self._trim = bool(sampler.shuffle), True, sampler.drop_last
        else:
            if site.shard and not _shards_itself(sampler):
                self.rank, self.world_size = site.rank, site.world_size
            if type(sampler) is SequentialSampler:
                self.shuffled = False
            elif _is_stock(sampler, RandomSampler) and not sampler.replacement:
                self.shuffled = True if len(sampler) == len(sampler.data_source) else None
        # Each rank has a sequence of its own, in which an index may mean anything.
        self.per_rank = self.world_size < site.world_size
        # We, and not the sampler, share the samples out between ranks.
        self.is_dealt = self.world_size > 1 and type(sampler) is not DistributedSampler
        self.openings: dict[tuple[int, int], str] = {}  # a digest of the first step of recent passes
        self._barren: set[tuple[str, int]] = set()

    def _units(self) -> int:
        sized: Any = self.sampler.dataset if type(self.sampler) is DistributedSampler else self.sampler
        return len(sized)

    def _share(self, units: int) -> int:
        """How many of `units` this rank takes."""
        if self._drop_last:
            return units // (self.world_size * self.batch_size) * self.batch_size
        if self._trim:
            return units // self.world_size
        return -(-units // self.world_size) if self._pad else len(range(self.rank, units, self.world_size))

    def __len__(self) -> int:
        return -(-self._share(self._units()) // self.batch_size)

    def survey(self) -> tuple[Survey, Bank]:
        """The generators that decide the order."""
        survey = Survey(self._settings, self._barren)
        allowed = ("shared", "off") if self.world_size > 1 else ("shared", "rank", "off")
        stock = type(self.sampler).__module__.startswith("torch.utils.data")
        return survey, Bank(
            survey,
            {self.path: self.sampler},
            lambda found: Rule("order", "shared", allowed),
            globals_as=f"{self.path}.global",
            skip_data=stock and not self._whole_batches,
        )

    def steps(self, epoch: int, cycle: int, skip: int, warn: Callable[[str], None]) -> Iterator[Step]:
        """This rank's steps of one pass, after the first `skip`."""
        if self.shuffled is None:
            return itertools.islice(self._drawn(epoch, cycle, warn), skip, None)
        return self._computed(epoch, cycle, skip)

    def _computed(self, epoch: int, cycle: int, skip: int) -> Iterator[Step]:
        units, size = self._units(), self.batch_size
        tree = self._settings.root("order", ["sampler"]).child(
            "shuffle", *self._site.key("shared", epoch, cycle)
        )
        shuffle = Shuffle(units, tree) if self.shuffled else None
        share, chunk = self._share(units), max(1, _CHUNK // size) * size
        for start in range(skip * size, share, chunk):
            mine = np.arange(start, min(start + chunk, share), dtype=np.uint64)
            # Padding wraps round to the start of the pass, so its lap is its repeat count.
            laps, positions = np.divmod(
                mine * np.uint64(self.world_size) + np.uint64(self.rank), np.uint64(units)
            )
            indices, repeats = (shuffle.at(positions) if shuffle else positions).tolist(), laps.tolist()
            for first in range(0, len(indices), size):
                yield Step(indices[first : first + size], repeats[first : first + size])

    def _drawn(self, epoch: int, cycle: int, warn: Callable[[str], None]) -> Iterator[Step]:
        tally = _Tally(length_of(self._loader.dataset) or 0)
        world, head = self.world_size, list[Any]()
        for units in self._global_steps(epoch, cycle, warn):
            if self._drop_last and len(units) < self.batch_size * world:
                return
            if not head:
                head = units[:world]
                self.openings = dict(
                    [*list(self.openings.items())[-3:], ((epoch, cycle), digest(units).hex())]
                )
            if self._pad:
                units += itertools.islice(itertools.cycle(head), -len(units) % world)
            if self._whole_batches:
                steps = [Step(batch, [tally(index) for index in batch]) for batch in units]
                yield from steps[self.rank :: world]
            else:
                repeats = [tally(index) for index in units]
                if self.rank < len(units):
                    yield Step(units[self.rank :: world], repeats[self.rank :: world])

    def _global_steps(self, epoch: int, cycle: int, warn: Callable[[str], None]) -> Iterator[list[Any]]:
        """Run the user's sampler, a step of all ranks at a time, on generators that nothing else moves."""
        survey, bank = self.survey()
        for note in survey.take_notes():
            warn(note)
        swap = Swap(lambda: bank.sources)
        current = self._settings.root("order").child("current")
        place = Place(
            "a sampler",
            ("shared", "rank"),
            lambda scope: current.child(scope, *self._site.key(scope, epoch, cycle)),
        )
        width = self.batch_size * self.world_size
        ahead = width * max(1, len(bank.sources) // 8)  # many generators make a swap slow
        with swap, place:
            seeds = Reseeder(bank.sources, lambda source: self._site.key(source.scope, epoch, cycle))
            seeds.apply()
            inner = getattr(self.sampler, "sampler", None)
            for sampler in (inner, self.sampler):
                if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                    set_epoch(epoch)
            units: Iterator[Any] = iter(self.sampler)
        while True:
            with swap, place:
                drawn = list(map(list, take(units, ahead)) if self._whole_batches else take(units, ahead))
            yield from (drawn[first : first + width] for first in range(0, len(drawn), width))
            if len(drawn) < ahead:
                return
