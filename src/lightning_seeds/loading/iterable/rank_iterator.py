"""Merges the batches of one rank's workers as a stock DataLoader does: one from each, until all end.

`PrefetchQueue` keeps each worker a few batches ahead, and holds its answers until `RankIterator` needs them.
"""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_seeds.loading.fetcher import FetchResult
from lightning_seeds.loading.iterable.fetcher import IterableRequest
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.state.format import IterableCursor, WorkerCursor


@dataclass
class WorkerProgress:
    """How far one worker has got in a pass. The counts are of batches since `cursor`."""

    cursor: WorkerCursor | None
    asked: int = 0  # The batches that it has been sent requests for.
    taken: int = 0
    dropped: int = 0  # The caller will drop this many, so the worker may pass over them.
    has_ended: bool = False
    answers: collections.deque[FetchResult | Failed] = field(default_factory=collections.deque)

    @property
    def count(self) -> int:
        """The batches that have been taken since the start of the pass."""
        return self.taken + (self.cursor.count if self.cursor else 0)


class PrefetchQueue:
    """Makes the requests of a pass, and sorts the answers by worker.

    torch sends request j to process j modulo the number of processes, and a process may run several logical
    workers. Which of them a request is for is decided only when torch asks for it. So a worker whose batches
    are not being taken does not pile them up. If no worker of that process needs a request, it gets an idle
    one.

    Args:
        request: The template for all requests.
        progress: An entry for each worker, in the order in which they will be read.
        depth: A worker is at most this many requests ahead.
        stride: A worker passes over at most this many batches for one request.
    """

    def __init__(
        self,
        request: IterableRequest,
        progress: dict[int, WorkerProgress],
        processes: int,
        *,
        depth: int,
        stride: int,
    ) -> None:
        self.progress, self._request, self._depth, self._stride = progress, request, depth, stride
        self._by_process = [collections.deque[int]() for _ in range(max(1, processes))]
        for worker in progress:
            self._by_process[worker % len(self._by_process)].append(worker)
        self._wanted = next(iter(progress))  # The worker whose answer the caller is waiting for.
        # The worker of each request that has not been answered yet, or None for an idle request.
        self._sent: collections.deque[int | None] = collections.deque()
        # The answers to `requests`, in their order. The reader sets it once the workers run.
        self.incoming: Iterator[FetchResult | Failed]

    def requests(self) -> Iterator[IterableRequest]:
        """An endless supply of requests. Idle ones come first if the pass resumes at a later process."""
        for _ in range(self._wanted % len(self._by_process)):
            yield self._ask(None)
        process = self._wanted
        while True:
            yield self._ask(self._next_of(self._by_process[process % len(self._by_process)]))
            process += 1

    def _next_of(self, workers: collections.deque[int]) -> int | None:
        """Choose one of a process's workers: the wanted one if it has no request, or else the next."""
        wanted = self.progress[self._wanted]
        if wanted.asked == wanted.taken and not wanted.has_ended and self._wanted in workers:
            workers.rotate(-workers.index(self._wanted))
        for _ in range(len(workers)):
            own = self.progress[worker := workers[0]]
            workers.rotate(-1)
            room = self._depth * (self._stride if own.asked <= own.dropped else 1) + (worker == self._wanted)
            if own.asked - own.taken < room and not own.has_ended:
                return worker
        return None

    def _ask(self, worker: int | None) -> IterableRequest:
        self._sent.append(worker)
        if worker is None:
            return self._request._replace(idle=True, worker=-1)
        own = self.progress[worker]
        # The first batch is always sent, because it shows whether the pass begins as it did before.
        if not own.asked:
            own.asked = 1
            return self._request._replace(worker=worker, cursor=own.cursor)
        skip = max(0, min(self._stride, own.dropped - own.asked))
        own.asked += skip or 1
        return self._request._replace(worker=worker, skip=skip)

    def take(self, worker: int) -> FetchResult | Failed:
        """Wait for the worker's next answer. That may stand for several batches that it has passed over."""
        self._wanted, own = worker, self.progress[worker]
        while not own.answers:
            answer = next(self.incoming)
            owner = self._sent.popleft() if self._sent else None
            if not isinstance(answer, Failed):
                owner = None if answer.report.idle else answer.report.worker
            elif owner is None:  # A process has died, or could not start.
                owner = worker
            if owner is not None:
                self.progress[owner].answers.append(answer)
                self.progress[owner].has_ended |= not isinstance(answer, Failed) and answer.report.ended
        answer = own.answers.popleft()
        own.taken += 1 if isinstance(answer, Failed) else answer.report.skipped or 1
        own.asked = max(own.asked, own.taken)
        return answer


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
            self._cursors[item.worker] = item.cursor
            self._next_worker = (item.worker + 1) % len(self._workers)
            self._taken += 1
        return item

    def cursor(self) -> IterableCursor:
        return IterableCursor(list(self._cursors), self._next_worker)
