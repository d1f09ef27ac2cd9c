"""One pass over a loader: a reader sends requests to a fetcher and yields the batches that come back."""

import contextlib
import itertools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader

from lightning_seeds.errors import with_cause
from lightning_seeds.generators.generator_set import SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.relations import Relations
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.fetcher import Fetcher, FetchResult
from lightning_seeds.loading.inspection.rows import Rows
from lightning_seeds.loading.iterable import shuffles
from lightning_seeds.loading.iterable.rebalancing import Devices
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.order.indices import FirstBatchDigests, Order
from lightning_seeds.loading.order.sharding import Step
from lightning_seeds.loading.passes import surviving
from lightning_seeds.loading.state.format import Cursor, LoaderState, LogicalWorkers, PassCursor
from lightning_seeds.loading.workers import Processes, Workers

T = TypeVar("T")

_WATCHED_BATCHES = 4

# Each batch, or a `Failed`, with what a reader needs besides the count to go on after it.
Batches = Generator[tuple[Any, PassCursor | None], None, None]
# The same, with a batch for each logical rank that the device plays.
DeviceSteps = Generator[tuple[list[Any], PassCursor | None], None, None]


class PassPlan(NamedTuple):
    """What the taker of a pass knows about it. Only an iterable's reader needs that."""

    devices: Devices | None = None  # if all of them take it
    unread: int = 0  # so many rounds at its start are dropped, and may come as None


WHOLE = PassPlan()


class DrawLog:
    """Records which generators a loader's batches draw from.

    Watching is slow, so a fetcher does it only if somebody needs the answer, and stops at the first draw.
    """

    def __init__(self, settings: Settings, warn: Callable[[str], None], *, watches_first: bool) -> None:
        self.paths: set[str] = set()  # See `FetchResult.drawn`.
        self._settings, self._warn = settings, warn
        self._watches_first, self._watches_all = watches_first, False
        self._warning_for_globals: str | None = None

    def watch_all_batches(self) -> None:
        self._watches_all = True

    def warn_if_globals_are_drawn(self, text: str) -> None:
        """Warn if one of the first batches draws from a global generator that has no declared scope."""
        self._watches_first, self._warning_for_globals = True, text

    def batches_to_watch(self) -> int:
        if self._watches_all and not self.paths:
            return sys.maxsize
        return _WATCHED_BATCHES if self._watches_first else 0

    def add(self, paths: frozenset[str]) -> None:
        self.paths |= paths
        drawn = [path for path in paths if path.startswith("global.")]
        if self._warning_for_globals and any(self._settings.declaration([path]) is None for path in drawn):
            self._warn(self._warning_for_globals)


class Reader(ABC):
    """Reads any pass of one loader, and keeps no position."""

    order: Order | None = None  # of a map-style loader
    is_opaque = False  # we cannot do the loader's work, and iterate it as it is
    is_sharded = False  # an iterable's workers are dealt to the logical ranks

    def __init__(
        self, loader: Any, settings: Settings, loader_id: LoaderId, warn: Callable[[str], None]
    ) -> None:
        self.loader, self.settings, self.loader_id, self.warn = loader, settings, loader_id, warn
        self.relations = Relations()
        self.on_mismatch = warn  # This is called with each sign that a resume does not continue the data.
        self.draws = DrawLog(settings, warn, watches_first=loader_id.stage == "predict")
        self.torch_loader = isinstance(loader, DataLoader)  # and we do its work, from its settings
        self.first_digests = FirstBatchDigests()
        self._known_data: set[tuple[str, int]] = set()
        self._persistent: Workers | None = None

    @abstractmethod
    def microbatches(self) -> int:
        """The batches of a pass, for all the logical ranks that this device plays."""

    def __len__(self) -> int:
        """As Lightning counts: training takes a round at a time, and evaluation a batch."""
        return self.microbatches() // (
            self.loader_id.ranks_per_device if self.loader_id.stage == "train" else 1
        )

    @abstractmethod
    def fetcher(self) -> Fetcher:
        """A fetcher for the dataset as it is now."""

    @abstractmethod
    def read(
        self, epoch: int, cycle: int, skip: int = 0, cursor: PassCursor | None = None, plan: PassPlan = WHOLE
    ) -> Batches:
        """The batches after the first `skip` rounds, where `cursor` stands."""

    def device_steps(
        self, epoch: int, cycle: int, skip: int = 0, cursor: PassCursor | None = None, plan: PassPlan = WHOLE
    ) -> DeviceSteps:
        batches, ranks_per_device = (
            self.read(epoch, cycle, skip, cursor, plan),
            self.loader_id.ranks_per_device,
        )
        is_training = self.loader_id.stage == "train"
        # Lightning takes these one by one, and whether there is another may depend on the step before.
        size = 1 if self.is_sharded and not is_training else ranks_per_device
        while taken := list(itertools.islice(batches, size)):
            if len(taken) < size and is_training and self.is_elastic:
                self.warn(
                    f"Its last batches were left, as they are too few for a step of {ranks_per_device}."
                )
                return
            yield [batch for batch, _ in taken], taken[-1][1]

    @property
    def undivided(self) -> str | None:
        """Why a device's share of this loader cannot be divided among logical ranks, if it cannot."""
        if self.order is not None and self.order.world_size != self.loader_id.world_size:
            return "is shared out by code of its own, or not at all, as under use_distributed_sampler=False"
        return None

    @property
    def is_elastic(self) -> bool:
        """Whether it is an iterable that its library shares out among any ranks and workers."""
        return False

    @property
    def workers(self) -> LogicalWorkers | None:
        """Those that an iterable is read by, whatever processes run them."""
        return None

    def inherit(self, saved: LogicalWorkers, *, is_within_epoch: bool) -> None:  # noqa: B027
        """Go on with the workers of a saved state, if the batches would change otherwise."""

    def can_skip(self, cursor: PassCursor | None) -> bool:
        """Whether `read` can start in the middle, given `cursor`."""
        return self.order is not None

    def goes_on_after(self, *, has_run_out: bool) -> bool:
        """Whether a later pass depends on where an earlier one stopped."""
        return False

    def note_epoch_end(self) -> None:  # noqa: B027 - most readers have nothing to note
        """Called once an epoch's passes have been closed."""

    @property
    def processes(self) -> Processes:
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
        return not self.num_workers or self.processes.are_persistent

    @property
    def may_remember_passes(self) -> bool:
        return self.outlives_pass

    def fetching_refs(self) -> list[GeneratorRef]:
        """The generators of the dataset and the collate function, and the global ones."""
        return [ref for generators in self.fetcher().sets for ref in generators.listed]

    def own_refs(self) -> list[GeneratorRef]:
        """Those that decide this rank's rows and their order, and all else that the ranks share."""
        if self.order is None:
            return [ref for ref in self.fetching_refs() if ref.scope == "shared"]
        return [] if self.order.is_sharded else self.order.runner.generators.listed

    def inventory(self) -> tuple[list[GeneratorRef], list[str]]:
        """The generators found, and every path that a pattern may name."""
        fetcher = self.fetcher()
        sets = list(fetcher.sets)
        self._say(fetcher.search_context.take_warnings())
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
        """The rows that a map-style loader may read now."""
        return None

    @property
    def first_rows(self) -> Rows | None:
        """The first result of `rows`. A dataset that is resampled for each epoch has others later."""
        return None

    @property
    def last_step(self) -> Step | None:
        """The indices of a map-style loader's latest device step."""
        return None

    @property
    def predicted_indices(self) -> list[list[Any]]:
        """The indices of each batch of the latest pass of `predict`, which its writers ask for."""
        return []

    @property
    def shards(self) -> list[shuffles.Shard]:
        """The first rows that each worker of an iterable dataset has read."""
        return []

    @abstractmethod
    def complete(self, cursor: Cursor) -> Cursor:
        """Add to `cursor` what the passes so far have shown about the loader, for a checkpoint."""

    def restore(self, saved: LoaderState) -> None:  # noqa: B027 - most readers have nothing to take over
        """Take over what `complete` recorded in an earlier run, if the passes to come cannot show it."""

    def inspect(self, look: Callable[[Any], T]) -> T | None:
        """`look(dataset)`. A dataset can hold anything, and a check on it must not end a run."""
        try:
            return look(self.loader.dataset)
        except Exception as error:
            text = f"Its split and its ranks' copies are not checked: its dataset raised {error!r}."
            self.warn(with_cause(text, "the dataset cannot be inspected"))
            return None

    def search_context(self) -> SearchContext:
        return SearchContext(
            self.settings,
            self._known_data,
            relations=self.relations,
            ranks=self.loader_id.world_size,
        )

    def _say(self, warnings: list[str]) -> None:
        for text in warnings:
            self.warn(text)

    def receive(self, result: FetchResult) -> None:
        self._say(result.warnings)
        if result.drawn:
            self.draws.add(result.drawn)

    @contextlib.contextmanager
    def _running(
        self,
        requests: Iterator[Any],
        first: tuple[int, int],
        prepare: Callable[[Any], None],
        processes: Processes,
    ) -> Iterator[Iterator[Any]]:
        """Each request's `FetchResult` or `Failed`. A second pass at the same time gets its own workers."""
        kept = self._persistent if processes.are_persistent else None
        workers = kept if kept and not kept.busy else None
        fetcher = workers.fetcher if workers else self.fetcher()
        prepare(fetcher)
        fetcher.batches_to_watch = self.draws.batches_to_watch()
        self._say(fetcher.search_context.take_warnings())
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
