"""One pass over a loader of an iterable dataset, or over a loader that we can only iterate."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.search import Search
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.fetcher import FetchResult
from lightning_seeds.loading.iterable import first_row, rebalancing, shuffles
from lightning_seeds.loading.iterable.fetcher import IterableFetcher, IterableRequest, Report
from lightning_seeds.loading.iterable.logical_workers import WorkerGroup
from lightning_seeds.loading.iterable.prefetch_queue import PrefetchQueue, Slot
from lightning_seeds.loading.iterable.rank_iterator import RankIterator
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import WHOLE, Batches, PassPlan, Reader
from lightning_seeds.loading.sequences import length_of, unchanged
from lightning_seeds.loading.state.fingerprints import OTHER_VALUES
from lightning_seeds.loading.state.format import (
    Cursor,
    IterableCursor,
    LoaderState,
    LogicalWorkers,
    PassCursor,
    ShardedCursor,
)
from lightning_seeds.loading.state.own_state import has_own_state
from lightning_seeds.loading.workers import Processes

_STRIDE = 32  # batches that a worker passes over in one request


class ShardCheck:
    """Compares the first rows of a device's workers, and warns if their shards overlap.

    One pass that is long enough settles that for the whole run.
    """

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.shards: list[shuffles.Shard] = []
        self._warn, self._is_settled = warn, False

    def start(self, workers: int) -> bool:
        """Begin to collect the rows of a pass. Returns False if there is no need to."""
        if not self._is_settled:
            self.shards = [shuffles.Shard() for _ in range(workers)]
        return not self._is_settled

    def add(self, report: Report, *, is_last: bool) -> bool:
        """Take the rows of `report`, and compare the shards if there are enough. Returns True until then."""
        shard = self.shards[report.worker]
        shard.add(report.rows, ignores_workers=report.ignores_workers)
        # A pass that is cut off after a few rows, as the sanity check's is, shows too little.
        self._is_settled |= is_last or shard.count > first_row.LATER_ROWS
        if not is_last and any(shard.count < shuffles.NOTED_ROWS for shard in self.shards):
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
    """Reads as its logical workers would, with however many processes the loader has."""

    _serials = itertools.count()

    def __init__(
        self,
        loader: Any,
        settings: Settings,
        loader_id: LoaderId,
        warn: Callable[[str], None],
        *,
        is_opaque: bool = False,
    ) -> None:
        super().__init__(loader, settings, loader_id, warn)
        self.torch_loader &= not is_opaque
        self.is_opaque = is_opaque
        self._dataset = loader.dataset if self.torch_loader else loader
        self._has_state = has_own_state(self._dataset)
        self._inherited: LogicalWorkers | None = None
        self._read_ahead: tuple[int, ...] = ()
        self.shard_check = ShardCheck(warn)
        self.remembers = False  # See `Cursor.remembers`.
        self._even_for: int | None = None  # See `Cursor.even_for`.
        if is_opaque and loader_id.workers:
            warn("logical_workers cannot apply to it, as it starts its workers by itself. Use a DataLoader.")

    @functools.cached_property
    def search(self) -> Search:
        """What the dataset is made of. It changes nothing."""
        return Search(self.settings, set(), prepare=False).run({"dataset": self._dataset})

    @property
    def is_elastic(self) -> bool:
        return any(adapter.is_elastic for _, adapter in self.search.adapted)

    @property
    def _is_ours_to_share(self) -> bool:
        return not (self.is_opaque or self.is_elastic)

    @functools.cached_property
    def is_sharded(self) -> bool:  # type: ignore[override]
        return self.loader_id.is_logical and self.loader_id.world_size > 1 and self._is_ours_to_share

    @property
    def undivided(self) -> str | None:
        if self.is_sharded:
            return None
        return "shares itself out among the devices" if self.is_elastic else "is iterated as it is"

    @property
    def workers(self) -> LogicalWorkers:
        if self._inherited:
            return self._inherited
        real, asked = super().processes, self.loader_id.workers
        count = asked if asked and self._is_ours_to_share else max(real.size, self.is_sharded)
        return LogicalWorkers(count, real.are_persistent, real.prefetch)

    def inherit(self, saved: LogicalWorkers, *, is_within_epoch: bool) -> None:
        is_needed = (is_within_epoch or self.is_sharded) and saved.count != self.workers.count
        if (is_needed or saved.is_inherited) and not self.loader_id.workers and self._is_ours_to_share:
            self._inherited = dataclasses.replace(
                saved, count=max(saved.count, self.is_sharded), is_inherited=True
            )

    @property
    def _ranks(self) -> range:
        """Those that have workers of their own on this device."""
        return self.loader_id.ranks if self.is_sharded else self.loader_id.ranks[:1]

    @property
    def processes(self) -> Processes:
        workers, real = self.workers, super().processes.size
        numbers = range(workers.count * len(self._ranks))
        host = (
            WorkerGroup(workers.count, self.is_sharded, numbers)
            if self.is_sharded or real != workers.count
            else None
        )
        count = min(real, len(numbers))
        return Processes(count, workers.is_persistent, workers.prefetch, host if numbers else None)

    @property
    def outlives_pass(self) -> bool:
        return not self.workers.count or self.workers.is_persistent

    def microbatches(self) -> int:
        stage, drops = self.loader_id.stage, self.torch_loader and self.loader.drop_last
        if not (self.is_sharded or (drops and stage == "predict")):
            return len(self.loader)
        rows, size = len(self._dataset), (self.torch_loader and self.loader.batch_size) or 1
        if not self.is_sharded:
            return -(-rows // size)
        ranks = self.loader_id.world_size
        shards = ranks * self.workers.count
        even = ((rows + shard) // shards for shard in range(shards))
        batches = sum(n // size if drops and stage != "predict" else -(-n // size) for n in even)
        return (
            batches // ranks if stage == "train" else -(-batches // ranks)
        ) * self.loader_id.ranks_per_device

    def fetcher(self) -> IterableFetcher:
        loader, bare = self.loader, not self.torch_loader
        return IterableFetcher(
            self._dataset,
            unchanged if bare else loader.collate_fn,
            self.search_context(),
            self.loader_id,
            batch_size=None if bare else loader.batch_size,
            drop_last=not bare and loader.drop_last and self.loader_id.stage != "predict",
            is_opaque=self.is_opaque,
        )

    def _starts(self, cursor: PassCursor | None) -> list[IterableCursor] | None:
        """For each of `_ranks`. None unless `cursor` has all that the devices need."""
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

    @property
    def shards(self) -> list[shuffles.Shard]:
        return self.shard_check.shards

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
        if report.has_strayed:
            self.on_mismatch(OTHER_VALUES)
        self.remembers |= report.changed_itself and self.outlives_pass

    @contextlib.contextmanager
    def _opened(self, inbox: PrefetchQueue, epoch: int, cycle: int, processes: Processes) -> Iterator[None]:
        def prepare(fetcher: IterableFetcher) -> None:
            fetcher.set_epoch(epoch)

        with self._running(inbox.requests(), (epoch, cycle), prepare, processes) as answers:
            inbox.receive = answers.__next__
            yield

    def read(
        self, epoch: int, cycle: int, skip: int = 0, cursor: PassCursor | None = None, plan: PassPlan = WHOLE
    ) -> Batches:
        count, ranks_per_device, processes = max(1, self.workers.count), len(self._ranks), self.processes
        starts = self._starts(cursor) or [IterableCursor([None] * count)] * ranks_per_device
        slots = {
            (worker := (start.turn + later) % count) * ranks_per_device + turn: Slot(start.workers[worker])
            for later in range(count)
            for turn, start in enumerate(starts)
        }
        reported = _Reported(len(slots), checks_shards=not skip and self.shard_check.start(len(slots)))
        on_answer = functools.partial(self._on_answer, reported)
        request = IterableRequest(
            next(self._serials),
            epoch,
            cycle,
            checks_order=reported.checks_shards,
            read_ahead=self._read_ahead if processes.host else (),
        )
        stride = 1 if self.torch_loader and self.loader.timeout else _STRIDE  # a timeout is for one batch
        inbox = PrefetchQueue(request, slots, processes.size, depth=processes.prefetch, stride=stride)
        lanes = {
            rank: RankIterator(inbox, range(turn, len(slots), ranks_per_device), start, on_answer)
            for turn, (rank, start) in enumerate(zip(self._ranks, starts, strict=True))
        }
        device_steps = self._dealt if self.is_sharded else self._own
        is_first = not skip
        try:
            with self._opened(inbox, epoch, cycle, processes):
                for batch in device_steps(lanes, self._numbers(lanes, skip, plan), plan):
                    if type(batch) is Failed:
                        yield batch, None
                        continue
                    if is_first:
                        is_first = False
                        self.first_digests.note(epoch, cycle, batch)
                    yield batch, self._cursor(lanes) if reported.is_stateful else None
        finally:
            self._read_ahead = tuple(slots[worker].count + processes.prefetch for worker in sorted(slots))

    def _cursor(self, lanes: dict[int, RankIterator]) -> PassCursor:
        cursors = {str(rank): lane.cursor() for rank, lane in lanes.items()}
        return ShardedCursor(cursors) if self.is_sharded else cursors[str(self.loader_id.rank)]

    def _numbers(self, lanes: dict[int, RankIterator], first: int, plan: PassPlan) -> Iterator[int]:
        for number in itertools.count(first):
            for lane in lanes.values():
                lane.leave_unread(plan.unread - number)
            yield number

    def _note_gaps(self, lanes: dict[int, RankIterator], number: int) -> None:
        if any(lane.has_gap for lane in lanes.values()):
            known = self._even_for
            self._even_for = number if known is None else min(known, number)

    def _own(self, lanes: dict[int, RankIterator], numbers: Iterator[int], plan: PassPlan) -> Iterator[Any]:
        (lane,) = lanes.values()
        for number in numbers:
            has_more = lane.peek(1)
            self._note_gaps(lanes, number)
            if not has_more:
                return
            yield lane.take().batch

    def _dealt(self, lanes: dict[int, RankIterator], numbers: Iterator[int], plan: PassPlan) -> Iterator[Any]:
        rebalancer = rebalancing.Rebalancer(lanes, plan.devices or rebalancing.Alone())
        is_training, warn = self.loader_id.stage == "train", self.warn if plan.devices else unchanged
        length, batches = length_of(self) if is_training else None, []
        for number in numbers:
            givers = rebalancer.givers(number)
            self._note_gaps(lanes, number)
            if len(givers) < rebalancer.ranks:
                break
            if number == length:
                warn(rebalancing.LONGER_THAN_SAID.format(length))
            yield from (batches := rebalancer.deal(givers))
        if givers and is_training:
            warn(rebalancer.leave(givers))
        elif givers:
            yield from rebalancer.deal_last(
                givers, batches, warn, needs_one=self.loader_id.stage != "predict"
            )

    def read_worker(self, epoch: int, cycle: int, worker: int, first: int) -> Generator[Any, None, None]:
        """One logical worker's batches, from its batch `first`. No other worker is started."""
        workers, stock = self.workers, self.processes
        host = (
            WorkerGroup(workers.count, self.is_sharded, range(worker, worker + 1)) if workers.count else None
        )
        request = IterableRequest(next(self._serials), epoch, cycle)
        inbox = PrefetchQueue(request, {worker: Slot(None)}, 0, depth=1, stride=_STRIDE)
        on_answer = functools.partial(self._on_answer, _Reported(1))
        lane = RankIterator(inbox, range(worker, worker + 1), IterableCursor([None]), on_answer)
        lane.leave_unread(first)
        with self._opened(inbox, epoch, cycle, Processes(min(1, stock.size), False, 1, host)):
            for number in itertools.takewhile(lambda _: lane.peek(1), itertools.count()):
                if type(batch := lane.take().batch) is Failed:
                    raise batch.error
                if number >= first:
                    yield batch
