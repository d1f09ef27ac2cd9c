"""What all readers share. A reader makes the requests of a pass, and yields the batches that come back.

It keeps no position, so any pass of any epoch can be read at any time. `MapReader` and `IterableReader` send
their requests to a fetcher, through `Workers`. `SubclassReader` runs the user's own code on top of either.
"""

import contextlib
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader

from lightning_seeds.errors import with_cause
from lightning_seeds.generators.generator_set import Relations, SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.fetcher import Fetcher, FetchResult
from lightning_seeds.loading.inspection.rows import Rows
from lightning_seeds.loading.iterable.rebalancing import Devices
from lightning_seeds.loading.iterable.shuffles import Shard
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.order.indices import FirstBatchDigests, Order
from lightning_seeds.loading.passes import surviving
from lightning_seeds.loading.state.format import Cursor, LoaderState, LogicalWorkers, PassCursor
from lightning_seeds.loading.workers import Processes, Workers

T = TypeVar("T")

_WATCHED_BATCHES = 4

# Each item is a batch or a `Failed`, and the cursor that `Reader.read` needs to go on after it.
Batches = Generator[tuple[Any, PassCursor | None], None, None]
# The same, but with a list of batches: one for each logical rank that the device runs.
DeviceSteps = Generator[tuple[list[Any], PassCursor | None], None, None]


class PassPlan(NamedTuple):
    """Which pass to read, from where, and how the caller will take it."""

    epoch: int
    cycle: int = 0
    skip: int = 0  # The pass starts after this many device steps.
    cursor: PassCursor | None = None  # What the reader yielded at that place.
    # Only the reader of an iterable dataset needs the last two.
    devices: Devices | None = None  # The other devices, if all of them take the pass together.
    dropped: int = 0  # The caller drops this many device steps at the start, so they may come as None.


@dataclass
class DrawLog:
    """Records which generators a loader's batches draw from.

    Watching is slow, so a fetcher does it only if somebody needs the answer, and stops at the first draw.
    """

    settings: Settings
    warn: Callable[[str], None]
    watches_first: bool  # The first few batches are watched.
    watches_all: bool = False
    paths: set[str] = field(default_factory=set)  # See `FetchResult.drawn`.
    _warning_for_globals: str | None = None

    def warn_if_globals_are_drawn(self, text: str) -> None:
        """Warn if one of the first batches draws from a global generator that has no declared scope."""
        self.watches_first, self._warning_for_globals = True, text

    def batches_to_watch(self) -> int:
        if self.watches_all and not self.paths:
            return sys.maxsize
        return _WATCHED_BATCHES if self.watches_first else 0

    def add(self, paths: frozenset[str]) -> None:
        self.paths |= paths
        drawn = [path for path in paths if path.startswith("global.")]
        if self._warning_for_globals and any(self.settings.declaration([path]) is None for path in drawn):
            self.warn(self._warning_for_globals)


@dataclass(eq=False)
class Reader(ABC):
    """Reads any pass of one loader. It also answers what the checks and the checkpoint ask about it."""

    loader: Any
    settings: Settings
    loader_id: LoaderId
    warn: Callable[[str], None]
    is_opaque: bool = False  # We cannot do the loader's work, and iterate it as it is.

    order: Order | None = field(default=None, init=False)  # Only a map-style loader has one.
    is_sharded = False  # The workers of an iterable dataset are sharded among the logical ranks.

    def __post_init__(self) -> None:
        self.relations = Relations()
        self.on_mismatch = self.warn  # It is called with each sign that a resume does not continue the data.
        self.draws = DrawLog(self.settings, self.warn, watches_first=self.loader_id.stage == "predict")
        # Whether it is a DataLoader whose work we do, by its settings.
        self.torch_loader = isinstance(self.loader, DataLoader) and not self.is_opaque
        self.first_digests = FirstBatchDigests()
        self.ids_digest: str | None = None  # Under `sample_ids`, this is `Ids.digest` of the new loader.
        self.shards: list[Shard] = []  # The first rows that each worker of an iterable dataset has read.
        self._known_data: set[tuple[str, int]] = set()  # See `SearchContext`.
        self._persistent: Workers | None = None

    @abstractmethod
    def microbatches(self) -> int:
        """The number of batches in a pass, for all the logical ranks that this device runs."""

    def __len__(self) -> int:
        """The length as Lightning counts it: in device steps for training, and in batches for evaluation."""
        is_training = self.loader_id.stage == "train"
        return self.microbatches() // (self.loader_id.ranks_per_device if is_training else 1)

    @abstractmethod
    def fetcher(self) -> Fetcher:
        """A fetcher for the dataset as it is now."""

    @abstractmethod
    def read(self, plan: PassPlan) -> Batches:
        """The batches of one pass."""

    def device_steps(self, plan: PassPlan) -> DeviceSteps:
        """As `read`, but with the batches grouped into device steps."""
        batches, ranks_per_device = self.read(plan), self.loader_id.ranks_per_device
        is_training = self.loader_id.stage == "train"
        # Lightning takes evaluation batches one by one. For a sharded iterable dataset, whether there is
        # another may depend on the step before, so we must not read ahead.
        size = 1 if self.is_sharded and not is_training else ranks_per_device
        while taken := list(itertools.islice(batches, size)):
            if len(taken) < size and is_training and self.is_elastic:
                self.warn(
                    f"Its last batches were left out, as a step takes {size} on each device. If the dataset "
                    "shuffles, you need do nothing. If not, make its number of batches a multiple of "
                    "logical_ranks."
                )
                return
            yield [batch for batch, _ in taken], taken[-1][1]

    @property
    def undivided(self) -> str | None:
        """Why a device's share of this loader cannot be divided among logical ranks, if it cannot."""
        if self.order is None and not self.is_sharded:
            return "shards itself among the devices" if self.is_elastic else "is iterated without sharding"
        if self.order is not None and self.order.world_size != self.loader_id.world_size:
            return "is sharded by code of its own, or not at all, as under use_distributed_sampler=False"
        return None

    @property
    def is_elastic(self) -> bool:
        """Whether it is an iterable dataset that its library shards among any number of ranks and workers."""
        return False

    @property
    def workers(self) -> LogicalWorkers | None:
        """The logical workers that read an iterable dataset, whatever processes run them."""
        return None

    def inherit(self, saved: LogicalWorkers, *, is_within_epoch: bool) -> None:  # noqa: B027
        """Go on with the logical workers of a saved state, if the batches would change otherwise."""

    def can_skip(self, cursor: PassCursor | None) -> bool:
        """Whether `read` can start in the middle, given `cursor`."""
        return self.order is not None

    def goes_on_after(self, *, has_run_out: bool) -> bool:
        """Whether a later pass depends on where an earlier one stopped."""
        return False

    def on_epoch_end(self) -> None:  # noqa: B027 - most readers have nothing to do
        """This is called once an epoch's passes have been closed."""

    @property
    def processes(self) -> Processes:
        """The worker processes that a pass runs in."""
        loader = self.loader
        if not (self.torch_loader and loader.num_workers):
            return Processes()
        return Processes(loader.num_workers, bool(loader.persistent_workers), loader.prefetch_factor or 2)

    @property
    def num_workers(self) -> int:
        return self.processes.size

    @property
    def outlives_pass(self) -> bool:
        """Whether the next pass reads the same copy of the dataset as this one."""
        if workers := self.workers:
            return not workers.count or workers.is_persistent
        return not self.num_workers or self.processes.are_persistent

    @property
    def may_remember_passes(self) -> bool:
        """Whether code that runs in one pass can leave something behind for the next."""
        return self.outlives_pass

    def fetching_refs(self) -> list[GeneratorRef]:
        """The generators of the dataset and the collate function, and the global ones."""
        return [ref for generators in self.fetcher().sets for ref in generators.listed]

    def own_refs(self) -> list[GeneratorRef]:
        """The generators that decide this rank's rows and their order, and any others that ranks share."""
        if self.order is None:
            return [ref for ref in self.fetching_refs() if ref.scope == "shared"]
        return [] if self.order.is_sharded else self.order.runner.generators.listed

    def inventory(self) -> tuple[list[GeneratorRef], list[str]]:
        """The generators found, and every path that a pattern may name."""
        fetcher = self.fetcher()
        sets = list(fetcher.sets)
        self._warn_all(fetcher.search_context.take_warnings())
        refs = [ref for generators in sets for ref in generators.listed]
        paths = [path for generators in sets for path in generators.paths()]
        if self.order is not None:
            self.order.runner.search()
            generators = self.order.runner.generators
            paths += [self.order.path, *generators.paths()]
            known = {id(ref.obj) for ref in refs}
            if self.order.shuffled is None:
                refs += [ref for ref in generators.listed if id(ref.obj) not in known]
        return refs, paths

    def rows(self) -> Rows | None:
        """The rows that a map-style loader may read now. They are looked up once in each pass."""
        if (order := self.order) is None:
            return None
        if order.rows is None:
            order.rows = self.inspect(lambda dataset: Rows.of(dataset, order.sampler))
            order.first_rows = order.first_rows or order.rows
        return order.rows

    @abstractmethod
    def complete(self, cursor: Cursor) -> Cursor:
        """Add to `cursor` what the passes so far have shown about the loader, for a checkpoint."""

    def restore(self, saved: LoaderState) -> None:  # noqa: B027 - most readers have nothing to take over
        """Take over what `complete` recorded in an earlier run, if the passes to come cannot show it."""

    def inspect(self, look: Callable[[Any], T]) -> T | None:
        """Return `look(dataset)`, or warn if that raises. A check on a dataset must never end a run."""
        try:
            return look(self.loader.dataset)
        except Exception as error:
            text = (
                f"Its split and its ranks' copies are not checked: its dataset raised {error!r} when it was "
                "inspected. Seeding is not affected. Fix that exception to get the checks."
            )
            self.warn(with_cause(text, "the dataset cannot be inspected"))
            return None

    def search_context(self) -> SearchContext:
        ranks = self.loader_id.world_size
        return SearchContext(self.settings, self._known_data, relations=self.relations, ranks=ranks)

    def _warn_all(self, warnings: list[str]) -> None:
        for text in warnings:
            self.warn(text)

    def receive(self, result: FetchResult) -> None:
        """Pass on the warnings and the draws that a fetcher has sent along with a batch."""
        self._warn_all(result.warnings)
        if result.drawn:
            self.draws.add(result.drawn)

    @contextlib.contextmanager
    def _fetching(
        self, requests: Iterator[Any], first: tuple[int, int], processes: Processes
    ) -> Iterator[Iterator[Any]]:
        """Send `requests` to a fetcher, and give an iterator with a `FetchResult` or a `Failed` for each.

        Persistent workers are used again, unless another pass is using them at the same time. `first` is the
        epoch and the cycle of this pass, from which new workers are seeded.
        """
        kept = self._persistent if processes.are_persistent else None
        workers = kept if kept and not kept.busy else None
        fetcher = workers.fetcher if workers else self.fetcher()
        fetcher.set_epoch(first[0])
        fetcher.batches_to_watch = self.draws.batches_to_watch()
        self._warn_all(fetcher.search_context.take_warnings())
        workers = workers or Workers(self.loader if self.torch_loader else None, fetcher, first, processes)
        if self._persistent is None and processes.are_persistent:
            self._persistent = workers
        workers.busy = True
        try:
            yield surviving(workers.run(requests))
        finally:
            workers.busy = False
            if workers is not self._persistent:
                workers.close()

    def close(self) -> None:
        if self._persistent:
            self._persistent.close()
        self._persistent = None
