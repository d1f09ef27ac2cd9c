"""One pass over a loader of an iterable dataset, or over a loader that we can only iterate."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading import first_row, shuffles
from lightning_seeds.loading.iterable_fetcher import IterableFetcher, IterableRequest, Report, has_own_state
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.readers import Batches, Reader
from lightning_seeds.loading.sequences import unchanged
from lightning_seeds.loading.state import IterableCursor, PassCursor
from lightning_seeds.loading.witness import OTHER_VALUES


class IterableReader(Reader):
    """Takes the workers' batches in turn until all have ended, as a stock DataLoader does."""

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
        self.is_opaque, self._order_is_checked = is_opaque, False
        self._has_state = has_own_state(loader.dataset if self.torch_loader else loader)

    def microbatches(self) -> int:
        if self.loader_id.stage == "predict" and self.torch_loader and self.loader.drop_last:
            return -(-len(self.loader.dataset) // int(self.loader.batch_size))
        return len(self.loader)

    def fetcher(self) -> IterableFetcher:
        loader, bare = self.loader, not self.torch_loader
        return IterableFetcher(
            loader if bare else loader.dataset,
            unchanged if bare else loader.collate_fn,
            self.search_context(),
            self.loader_id,
            batch_size=None if bare else loader.batch_size,
            drop_last=not bare and loader.drop_last and self.loader_id.stage != "predict",
            is_opaque=self.is_opaque,
        )

    def can_skip(self, cursor: PassCursor | None) -> bool:
        is_whole = isinstance(cursor, IterableCursor) and len(cursor.workers) == max(1, self.num_workers)
        return is_whole and self._has_state

    def goes_on_after(self, *, has_run_out: bool) -> bool:
        # An opaque loader's state may also hold its count of epochs, which we cannot set.
        return self._has_state and self.outlives_pass and (self.is_opaque or not has_run_out)

    def _check_order(self, report: Report, *, is_last: bool) -> bool:
        """Compare the workers' first rows, once there are enough. Returns whether to go on collecting."""
        shards = self.observed.shards
        shards[report.worker].add(report.rows)
        # A pass that is cut after a few rows, as the sanity check's is, shows too little.
        self._order_is_checked |= is_last or shards[report.worker].count > first_row.LATER_ROWS
        is_done = is_last or all(shard.count >= shuffles.NOTED_ROWS for shard in shards.values())
        if is_done and (text := shuffles.overlap(list(shards.values()))):
            self.warn(text)
        return not is_done

    def _requests(
        self, epoch: int, cycle: int, start: IterableCursor, checks_order: bool
    ) -> Iterator[IterableRequest]:
        """Request j goes to worker j modulo their number, so those before `start.turn` get an idle one."""
        request = IterableRequest(next(self._serials), epoch, cycle, checks_order=checks_order)
        in_turn = start.workers[start.turn :] + start.workers[: start.turn]
        yield from itertools.repeat(request._replace(idle=True), start.turn)
        yield from (request._replace(cursor=cursor) for cursor in in_turn)
        yield from itertools.repeat(request)

    def _refuse_equal_workers(self, report: Report, first_with: dict[tuple[str, bytes | None], int]) -> None:
        for path, state in report.reseeded.items():
            if first_with.setdefault((path, state), report.worker) != report.worker:
                raise SeedError(
                    f"The worker_init_fn of the {self.loader_id} gives {path} the same state in each "
                    f"worker. If the dataset shuffles with it and then shards, declare "
                    f"scopes={{{path!r}: 'shared'}}. If not, declare scopes={{{path!r}: 'worker'}}."
                )

    def read(self, epoch: int, cycle: int, skip: int = 0, cursor: PassCursor | None = None) -> Batches:
        count = max(1, self.num_workers)
        start = cursor if isinstance(cursor, IterableCursor) else IterableCursor([None] * count)
        workers, running, is_first = list(start.workers), set(range(count)), not skip
        first_with: dict[tuple[str, bytes | None], int] = {}
        if checks_order := not skip and not self._order_is_checked:
            self.observed.shards = {worker: shuffles.Shard() for worker in running}
        requests = self._requests(epoch, cycle, start, checks_order)
        with self._running(requests, (epoch, cycle), lambda fetcher: fetcher.set_epoch(epoch)) as results:
            for result in results:
                if type(result) is Failed:
                    yield result, None
                    continue
                self._receive(result)
                batch, report = result.batch, result.report
                if checks_order:
                    checks_order = self._check_order(
                        report, is_last=report.ended and running == {report.worker}
                    )
                self._refuse_equal_workers(report, first_with)
                if report.has_strayed:
                    self.observed.doubt(OTHER_VALUES)
                self.observed.remembers |= report.changed_itself and self.outlives_pass
                running -= {report.worker} if report.ended else set()
                if not running:
                    return
                if report.ended or report.idle:
                    continue
                if is_first:
                    is_first = False
                    self.openings.note(epoch, cycle, batch)
                workers[report.worker] = report.cursor
                yield batch, report.cursor and IterableCursor(list(workers), (report.worker + 1) % count)
