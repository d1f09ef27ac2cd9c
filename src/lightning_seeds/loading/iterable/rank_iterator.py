"""Merges the batches of one rank's workers as a stock DataLoader does: one from each, until all end."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_seeds.loading.fetcher import FetchResult
from lightning_seeds.loading.iterable.prefetch_queue import PrefetchQueue
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.state.format import IterableCursor, WorkerCursor


class Item(NamedTuple):
    """One batch of one worker. `batch` is a `Failed` after an error, and None if it was passed over."""

    batch: Any
    size: int = 0  # The number of rows in the batch.
    worker: int = 0
    cursor: WorkerCursor | None = None


class RankIterator:
    """The batches of one rank, with a look ahead for rebalancing.

    Args:
        workers: The numbers that the rank's workers have in `queue`.
        start: Where those workers stand.
        on_answer: This is called with each answer of theirs, in order.
    """

    def __init__(
        self,
        queue: PrefetchQueue,
        workers: range,
        start: IterableCursor,
        on_answer: Callable[[FetchResult], None],
    ) -> None:
        self._queue, self._workers, self._on_answer = queue, workers, on_answer
        # The workers that have not ended, with the next one to be read first.
        self._running = collections.deque(range(len(workers)))
        self._running.rotate(-start.next_worker)
        # The position after the batches that were taken. Peeking does not move it.
        self._cursors, self._next_worker = list(start.workers), start.next_worker
        # For each worker, the items of its latest answer that are still unused. None marks its end.
        self._received = [collections.deque[Item | None]() for _ in workers]
        self._peeked: collections.deque[Item] = collections.deque()
        # The batches that were read from each worker, and those that were taken from all.
        self._counts, self._taken = [0] * len(workers), 0
        self.has_skipped_worker = False  # A worker had ended when its batch was due.

    def will_drop(self, count: int) -> None:
        """Tell the workers that the next `count` batches will be dropped, so they need not send those."""
        if count > 0 and self._running:
            of_ended = sum(self._counts) - sum(self._counts[worker] for worker in self._running)
            for worker in self._workers:
                self._queue.progress[worker].dropped = (self._taken + count - of_ended) // len(self._running)

    def _next_of(self, worker: int) -> Item | None:
        """The worker's next item, or None if it has ended."""
        received = self._received[worker]
        if not received:
            answer = self._queue.take(self._workers[worker])
            if isinstance(answer, Failed):
                return Item(answer)
            self._on_answer(answer)
            report = answer.report
            count = report.skipped if report.ended else report.skipped or 1
            received.extend([Item(answer.batch, report.size, worker, report.cursor)] * count)
            received.extend([None] * report.ended)
        self._counts[worker] += received[0] is not None
        return received.popleft()

    def peek(self, count: int) -> int:
        """Read up to `count` batches ahead, and return how many of them there are."""
        while len(self._peeked) < count and self._running:
            if (item := self._next_of(self._running[0])) is None:
                self._running.popleft()
                self.has_skipped_worker = True
            else:
                self._running.rotate(-1)
                self._peeked.append(item)
        return min(count, len(self._peeked))

    def failure(self) -> Exception | None:
        """The first error among the batches that were peeked at."""
        return next((item.batch.error for item in self._peeked if type(item.batch) is Failed), None)

    def take(self) -> Item:
        """Take the next batch, which `peek` must have found."""
        item = self._peeked.popleft()
        if type(item.batch) is not Failed:
            self._cursors[item.worker], self._next_worker = (
                item.cursor,
                (item.worker + 1) % len(self._workers),
            )
            self._taken += 1
        return item

    def cursor(self) -> IterableCursor:
        return IterableCursor(list(self._cursors), self._next_worker)
