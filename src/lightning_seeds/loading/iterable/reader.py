"""Reads a pass over an iterable dataset, or over a loader that we can only iterate.

The dataset shards itself by `get_worker_info()`, so its batches depend on the number of workers. That is why
the reader works with logical workers, whose number stays fixed whatever processes run them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.search import Search
from lightning_seeds.loading.fetcher import FetchResult
from lightning_seeds.loading.iterable import rebalancing, shuffles
from lightning_seeds.loading.iterable.fetcher import IterableFetcher, IterableRequest, Report
from lightning_seeds.loading.iterable.logical_workers import WorkerGroup
from lightning_seeds.loading.iterable.rank_iterator import PrefetchQueue, RankIterator, WorkerProgress
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import Batches, PassPlan, Reader
from lightning_seeds.loading.sequences import has_own_state, length_of, unchanged
from lightning_seeds.loading.state.fingerprints import OTHER_VALUES
from lightning_seeds.loading.state.format import (
    Cursor,
    IterableCursor,
    LoaderState,
    LogicalWorkers,
    PassCursor,
    ShardedCursor,
)
from lightning_seeds.loading.workers import Processes

_STRIDE = 32  # In a fast-forward, a worker passes over this many batches for one request.


class ShardCheck:
    """Compares the first rows of a device's workers, and warns if their shards overlap.

    One pass that is long enough settles that for the whole run.
    """

    def __init__(self, shards: list[shuffles.Shard], warn: Callable[[str], None]) -> None:
        self.shards = shards  # It is the reader's list, and is changed in place.
        self._warn, self._is_settled = warn, False

    def start(self, workers: int) -> bool:
        """Begin to collect the rows of a pass. Returns False if there is no need to."""
        if not self._is_settled:
            self.shards[:] = [shuffles.Shard() for _ in range(workers)]
        return not self._is_settled

    def add(self, report: Report, *, is_last: bool) -> bool:
        """Take the rows of `report`, and compare the shards if there are enough. Returns True until then."""
        shard = self.shards[report.worker]
        shard.add(report.rows, ignores_workers=report.ignores_workers)
        # A pass that is cut off after a few rows, as the sanity check's is, shows too little.
        self._is_settled |= is_last or shard.count > shuffles.LATER_ROWS
        if not is_last and any(shard.count < shuffles.COMPARED_ROWS for shard in self.shards):
            return True
        if text := shuffles.overlap(self.shards):
            self._warn(text)
        return False


@dataclasses.dataclass
class _Reported:
    """What the workers of one pass have reported so far."""

    running: int  # The number of workers that have not ended.
    checks_shards: bool = False  # Their rows still go to the `ShardCheck`.
    is_stateful: bool = False
    # For a generator's path and a state that the `worker_init_fn` gave it, the first worker that had it.
    first_worker_with: dict[tuple[str, bytes | None], int] = dataclasses.field(default_factory=dict)


class IterableReader(Reader):
    """Gives the batches that the logical workers would, with however many processes the loader has."""

    _serials = itertools.count()  # See `IterableRequest.serial`.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._dataset = self.loader.dataset if self.torch_loader else self.loader
        self._has_state = has_own_state(self._dataset)
        self._inherited: LogicalWorkers | None = None  # A checkpoint's, in place of the loader's own.
        self._read_ahead: tuple[int, ...] = ()  # See `IterableRequest.read_ahead`.
        self.shard_check = ShardCheck(self.shards, self.warn)
        self.remembers = False  # See `Cursor.remembers`.
        self._even_for: int | None = None  # See `Cursor.even_for`.
        if self.is_opaque and self.loader_id.workers:
            self.warn(
                "logical_workers cannot apply to it, as it starts its workers by itself. Use a DataLoader."
            )

    @functools.cached_property
    def search(self) -> Search:
        """The objects that the dataset is made of. This search changes none of them."""
        return Search(self.settings, set(), prepare=False).run({"dataset": self._dataset})

    @property
    def is_elastic(self) -> bool:
        return any(adapter.is_elastic for _, adapter in self.search.adapted)

    @property
    def _can_have_logical_workers(self) -> bool:
        return not (self.is_opaque or self.is_elastic)

    @functools.cached_property
    def is_sharded(self) -> bool:  # type: ignore[override]
        return self.loader_id.is_logical and self.loader_id.world_size > 1 and self._can_have_logical_workers

    @property
    def workers(self) -> LogicalWorkers:
        if self._inherited:
            return self._inherited
        real, asked = super().processes, self.loader_id.workers
        count = asked if asked and self._can_have_logical_workers else max(real.size, self.is_sharded)
        return LogicalWorkers(count, real.are_persistent, real.prefetch)

    def inherit(self, saved: LogicalWorkers, *, is_within_epoch: bool) -> None:
        is_needed = (is_within_epoch or self.is_sharded) and saved.count != self.workers.count
        is_wanted = (is_needed or saved.is_inherited) and not self.loader_id.workers
        if is_wanted and self._can_have_logical_workers:
            count = max(saved.count, self.is_sharded)
            self._inherited = dataclasses.replace(saved, count=count, is_inherited=True)

    @property
    def _ranks(self) -> range:
        """The ranks that have workers of their own on this device."""
        return self.loader_id.ranks if self.is_sharded else self.loader_id.ranks[:1]

    @property
    def processes(self) -> Processes:
        workers, real = self.workers, super().processes.size
        numbers = range(workers.count * len(self._ranks))
        needs_group = numbers and (self.is_sharded or real != workers.count)
        group = WorkerGroup(workers.count, self.is_sharded, numbers) if needs_group else None
        return Processes(min(real, len(numbers)), workers.is_persistent, workers.prefetch, group)

    def microbatches(self) -> int:
        stage, drops = self.loader_id.stage, self.torch_loader and self.loader.drop_last
        if not (self.is_sharded or (drops and stage == "predict")):
            return len(self.loader)
        rows, size = len(self._dataset), (self.torch_loader and self.loader.batch_size) or 1
        if not self.is_sharded:
            return -(-rows // size)
        # `__len__` counts the rows of all ranks. We assume that the dataset shards them evenly.
        ranks = self.loader_id.world_size
        shards = ranks * self.workers.count
        sizes = ((rows + shard) // shards for shard in range(shards))
        batches = sum(n // size if drops and stage != "predict" else -(-n // size) for n in sizes)
        steps = batches // ranks if stage == "train" else -(-batches // ranks)
        return steps * self.loader_id.ranks_per_device

    def fetcher(self) -> IterableFetcher:
        loader, is_bare = self.loader, not self.torch_loader
        return IterableFetcher(
            self._dataset,
            unchanged if is_bare else loader.collate_fn,
            self.search_context(),
            self.loader_id,
            batch_size=None if is_bare else loader.batch_size,
            drop_last=not is_bare and loader.drop_last and self.loader_id.stage != "predict",
            is_opaque=self.is_opaque,
        )

    def _starts(self, cursor: PassCursor | None) -> list[IterableCursor] | None:
        """The cursor of each rank in `_ranks`, or None if `cursor` lacks one or is for other workers."""
        starts: list[IterableCursor] = []
        if self.is_sharded and isinstance(cursor, ShardedCursor):
            starts = [cursor.ranks[str(rank)] for rank in self._ranks if str(rank) in cursor.ranks]
        elif not self.is_sharded and isinstance(cursor, IterableCursor):
            starts = [cursor]
        fits = [len(start.workers) == max(1, self.workers.count) for start in starts]
        return starts if sum(fits) == len(self._ranks) else None

    def can_skip(self, cursor: PassCursor | None) -> bool:
        return self._has_state and self._starts(cursor) is not None

    def goes_on_after(self, *, has_run_out: bool) -> bool:
        # An opaque loader's state may also hold its count of epochs, which we cannot set.
        return self._has_state and self.outlives_pass and (self.is_opaque or not has_run_out)

    def complete(self, cursor: Cursor) -> Cursor:
        return dataclasses.replace(cursor, remembers=self.remembers, even_for=self._even_for)

    def restore(self, saved: LoaderState) -> None:
        self._even_for = saved.even_for()

    def _on_answer(self, reported: _Reported, result: FetchResult) -> None:
        """Act on what a worker says about one request."""
        report: Report = result.report
        self.receive(result)
        reported.running -= report.ended
        reported.is_stateful = report.is_stateful
        if reported.checks_shards:
            reported.checks_shards = self.shard_check.add(report, is_last=not reported.running)
        for path, state in report.reseeded.items():
            if reported.first_worker_with.setdefault((path, state), report.worker) != report.worker:
                raise SeedError(
                    f"The worker_init_fn of the {self.loader_id} gives {path} the same state in each "
                    f"worker. If the dataset shuffles with it and then shards, declare "
                    f"scopes={{{path!r}: 'shared'}}. If not, declare scopes={{{path!r}: 'worker'}}."
                )
        if report.gave_other_batch:
            self.on_mismatch(OTHER_VALUES)
        self.remembers |= report.changed_itself and self.outlives_pass

    def read(self, plan: PassPlan) -> Batches:
        epoch, cycle, skip = plan.epoch, plan.cycle, plan.skip
        count, ranks_per_device, processes = max(1, self.workers.count), len(self._ranks), self.processes
        starts = self._starts(plan.cursor) or [IterableCursor([None] * count)] * ranks_per_device
        # The workers are numbered as in `WorkerGroup`, and listed in the order in which they will be read.
        progress = {}
        for later in range(count):
            for micro_batch, start in enumerate(starts):
                worker = (start.next_worker + later) % count
                progress[worker * ranks_per_device + micro_batch] = WorkerProgress(start.workers[worker])
        reported = _Reported(len(progress), checks_shards=not skip and self.shard_check.start(len(progress)))
        on_answer = functools.partial(self._on_answer, reported)
        request = IterableRequest(next(self._serials), epoch, cycle, checks_order=reported.checks_shards)
        if processes.group:
            request = request._replace(read_ahead=self._read_ahead)
        # The loader's timeout is meant for a single batch.
        stride = 1 if self.torch_loader and self.loader.timeout else _STRIDE
        queue = PrefetchQueue(request, progress, processes.size, depth=processes.prefetch, stride=stride)
        iterators = {
            rank: RankIterator(queue, range(micro_batch, len(progress), ranks_per_device), start, on_answer)
            for micro_batch, (rank, start) in enumerate(zip(self._ranks, starts, strict=True))
        }
        batches_of = self._rebalanced_batches if self.is_sharded else self._unsharded_batches
        is_first = not skip
        try:
            with self._fetching(queue.requests(), (epoch, cycle), processes) as queue.incoming:
                for batch in batches_of(iterators, self._step_numbers(iterators, plan), plan):
                    if type(batch) is Failed:
                        yield batch, None
                        continue
                    if is_first:
                        is_first = False
                        self.first_digests.record(epoch, cycle, batch)
                    yield batch, self._cursor(iterators) if reported.is_stateful else None
        finally:
            self._read_ahead = tuple(progress[n].count + processes.prefetch for n in sorted(progress))

    def _cursor(self, iterators: dict[int, RankIterator]) -> PassCursor:
        cursors = {str(rank): iterator.cursor() for rank, iterator in iterators.items()}
        return ShardedCursor(cursors) if self.is_sharded else cursors[str(self.loader_id.rank)]

    def _step_numbers(self, iterators: dict[int, RankIterator], plan: PassPlan) -> Iterator[int]:
        """Count the device steps. Before each, tell the ranks how many batches are still to be dropped."""
        for number in itertools.count(plan.skip):
            for iterator in iterators.values():
                iterator.will_drop(plan.dropped - number)
            yield number

    def _record_ended_workers(self, iterators: dict[int, RankIterator], number: int) -> None:
        """Keep the earliest step at which a worker had run out. See `Cursor.even_for`."""
        if any(iterator.has_skipped_worker for iterator in iterators.values()):
            known = self._even_for
            self._even_for = number if known is None else min(known, number)

    def _unsharded_batches(
        self, iterators: dict[int, RankIterator], numbers: Iterator[int], plan: PassPlan
    ) -> Iterator[Any]:
        """The batches of a device that has only one set of workers."""
        (iterator,) = iterators.values()
        for number in numbers:
            has_more = iterator.peek(1)
            self._record_ended_workers(iterators, number)
            if not has_more:
                return
            yield iterator.take().batch

    def _rebalanced_batches(
        self, iterators: dict[int, RankIterator], numbers: Iterator[int], plan: PassPlan
    ) -> Iterator[Any]:
        """The batches of this device's logical ranks, one device step after another."""
        rebalancer = rebalancing.Rebalancer(iterators, plan.devices or rebalancing.Alone())
        is_training, warn = self.loader_id.stage == "train", self.warn if plan.devices else unchanged
        length, batches = length_of(self) if is_training else None, []
        for number in numbers:
            sources = rebalancer.sources(number)
            self._record_ended_workers(iterators, number)
            if len(sources) < rebalancer.ranks:
                break
            if number == length:
                warn(rebalancing.LONGER_THAN_SAID.format(length))
            yield from (batches := rebalancer.take_step(sources))
        if sources and is_training:
            warn(rebalancer.drop_step(sources))
        elif sources:
            needs_one = self.loader_id.stage != "predict"
            yield from rebalancer.take_last_step(sources, batches, warn, needs_one=needs_one)

    def read_worker(self, epoch: int, cycle: int, worker: int, first: int) -> Generator[Any, None, None]:
        """One logical worker's batches, from its batch `first` on. No other worker is started."""
        count, only = self.workers.count, range(worker, worker + 1)
        group = WorkerGroup(count, self.is_sharded, only) if count else None
        request = IterableRequest(next(self._serials), epoch, cycle)
        queue = PrefetchQueue(request, {worker: WorkerProgress(None)}, 0, depth=1, stride=_STRIDE)
        on_answer = functools.partial(self._on_answer, _Reported(1))
        iterator = RankIterator(queue, only, IterableCursor([None]), on_answer)
        iterator.will_drop(first)
        processes = Processes(min(1, self.num_workers), False, 1, group)
        with self._fetching(queue.requests(), (epoch, cycle), processes) as queue.incoming:
            for number in itertools.takewhile(lambda _: iterator.peek(1), itertools.count()):
                if type(batch := iterator.take().batch) is Failed:
                    raise batch.error
                if number >= first:
                    yield batch
