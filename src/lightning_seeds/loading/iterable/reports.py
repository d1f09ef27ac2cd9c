"""Acts on what an iterable's workers say in a pass: checks their shards, and notes what a resume needs."""

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.fetcher import FetchResult
from lightning_seeds.loading.iterable import first_row, shuffles
from lightning_seeds.loading.iterable.messages import Report
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.state.fingerprints import OTHER_VALUES


class Reports:
    """For a pass with `workers` of them on this device."""

    def __init__(self, reader: Reader, workers: int, *, is_from_start: bool = False) -> None:
        self._reader, self._observed, self._running = reader, reader.observed, workers
        self._first_with: dict[tuple[str, bytes | None], int] = {}
        self.is_stateful = False
        self.checks_order = is_from_start and not self._observed.order_is_checked
        if self.checks_order:
            self._observed.shards = {worker: shuffles.Shard() for worker in range(workers)}

    def hear(self, result: FetchResult) -> None:
        report, observed = result.report, self._observed
        self._reader.receive(result)
        self._running -= report.ended
        self.is_stateful = report.is_stateful
        if self.checks_order:
            self._check_order(report)
        self._refuse_equal_workers(report)
        if report.has_strayed:
            observed.on_mismatch(OTHER_VALUES)
        observed.remembers |= report.changed_itself and self._reader.outlives_pass
        observed.collating_matters |= report.collating_matters

    def _check_order(self, report: Report) -> None:
        """Compare the workers' first rows, once there are enough."""
        shards, is_last = self._observed.shards, not self._running
        shards[report.worker].add(report.rows, ignores_workers=report.ignores_workers)
        # A pass that is cut after a few rows, as the sanity check's is, shows too little.
        self._observed.order_is_checked |= is_last or shards[report.worker].count > first_row.LATER_ROWS
        if is_last or all(shard.count >= shuffles.NOTED_ROWS for shard in shards.values()):
            self.checks_order = False
            if text := shuffles.overlap(list(shards.values())):
                self._reader.warn(text)

    def _refuse_equal_workers(self, report: Report) -> None:
        for path, state in report.reseeded.items():
            if self._first_with.setdefault((path, state), report.worker) != report.worker:
                raise SeedError(
                    f"The worker_init_fn of the {self._reader.loader_id} gives {path} the same state in each "
                    f"worker. If the dataset shuffles with it and then shards, declare "
                    f"scopes={{{path!r}: 'shared'}}. If not, declare scopes={{{path!r}: 'worker'}}."
                )
