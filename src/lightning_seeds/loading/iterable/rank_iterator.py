"""One rank's batches: those of its workers in turn until all have ended, as a stock DataLoader gives them."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_seeds.loading.fetcher import FetchResult
from lightning_seeds.loading.iterable.prefetch_queue import PrefetchQueue
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.state.format import IterableCursor, WorkerCursor


class Item(NamedTuple):
    """A batch, or a `Failed`, or None for one that was passed over."""

    batch: Any
    size: int = 0  # its rows
    worker: int = 0
    cursor: WorkerCursor | None = None


class RankIterator:
    """`workers` are the rank's numbers in `inbox`, and `hear` gets each of their answers in turn."""

    def __init__(
        self, inbox: PrefetchQueue, workers: range, start: IterableCursor, hear: Callable[[FetchResult], None]
    ) -> None:
        self._inbox, self._workers, self._hear = inbox, workers, hear
        self._running = collections.deque(range(len(workers)))  # the next to be read comes first
        self._running.rotate(-start.turn)
        self._cursors, self._turn = list(start.workers), start.turn  # after the batches that were taken
        self._in_hand = [collections.deque[Item | None]() for _ in workers]  # None marks a worker's end
        self._ahead: collections.deque[Item] = collections.deque()
        self._counts, self._taken = [0] * len(workers), 0  # read from each worker, and taken from all
        self.has_gap = False  # a worker has ended, and was passed over in its turn

    def leave_unread(self, count: int) -> None:
        """The next `count` batches will be dropped."""
        if count > 0 and self._running:
            of_ended = sum(self._counts) - sum(self._counts[worker] for worker in self._running)
            for worker in self._workers:
                self._inbox.slots[worker].unread = (self._taken + count - of_ended) // len(self._running)

    def _next_of(self, worker: int) -> Item | None:
        in_hand = self._in_hand[worker]
        if not in_hand:
            answer = self._inbox.take(self._workers[worker])
            if isinstance(answer, Failed):
                return Item(answer)
            self._hear(answer)
            report = answer.report
            count = report.skipped if report.ended else report.skipped or 1
            in_hand.extend([Item(answer.batch, report.size, worker, report.cursor)] * count)
            in_hand.extend([None] * report.ended)
        self._counts[worker] += in_hand[0] is not None
        return in_hand.popleft()

    def peek(self, count: int) -> int:
        """How many of the next `count` batches there are."""
        while len(self._ahead) < count and self._running:
            if (item := self._next_of(self._running[0])) is None:
                self._running.popleft()
                self.has_gap = True
            else:
                self._running.rotate(-1)
                self._ahead.append(item)
        return min(count, len(self._ahead))

    def failure(self) -> Exception | None:
        """The first among the batches that were peeked at."""
        return next((item.batch.error for item in self._ahead if type(item.batch) is Failed), None)

    def take(self) -> Item:
        """A batch that `peek` has shown."""
        item = self._ahead.popleft()
        if type(item.batch) is not Failed:
            self._cursors[item.worker], self._turn = item.cursor, (item.worker + 1) % len(self._workers)
            self._taken += 1
        return item

    def cursor(self) -> IterableCursor:
        return IterableCursor(list(self._cursors), self._turn)
