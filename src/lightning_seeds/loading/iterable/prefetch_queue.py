"""Keeps each worker a few batches ahead, and gives its answers when they are wanted."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from lightning_seeds.loading.fetcher import FetchResult
from lightning_seeds.loading.iterable.fetcher import IterableRequest
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.state.format import WorkerCursor


@dataclass
class Slot:
    """One worker's part of a pass."""

    cursor: WorkerCursor | None
    asked: int = 0  # batches, since the cursor
    taken: int = 0
    unread: int = 0  # the batches before this one will be dropped
    has_ended: bool = False
    answers: collections.deque[FetchResult | Failed] = field(default_factory=collections.deque)

    @property
    def count(self) -> int:
        """The batches of the pass that have been taken."""
        return self.taken + (self.cursor.count if self.cursor else 0)


class PrefetchQueue:
    """torch sends request j to process j modulo their number. Which of that process's workers it is for is
    decided only then, so that one whose batches are not being taken does not pile them up.
    """

    def __init__(
        self, request: IterableRequest, slots: dict[int, Slot], processes: int, *, depth: int, stride: int
    ) -> None:
        """`slots` is by worker, in the order in which they will be wanted. A worker is at most `depth`
        requests ahead, and passes over `stride` batches in one.
        """
        self.slots, self._request, self._depth, self._stride = slots, request, depth, stride
        self._hosted = [collections.deque[int]() for _ in range(max(1, processes))]
        for worker in slots:
            self._hosted[worker % len(self._hosted)].append(worker)
        self._wanted = next(iter(slots))
        self._sent: collections.deque[int | None] = collections.deque()
        self.receive: Callable[[], FetchResult | Failed]

    def requests(self) -> Iterator[IterableRequest]:
        for _ in range(self._wanted % len(self._hosted)):
            yield self._ask(None)
        process = self._wanted
        while True:
            yield self._ask(self._next_of(self._hosted[process % len(self._hosted)]))
            process += 1

    def _next_of(self, hosted: collections.deque[int]) -> int | None:
        wanted = self.slots[self._wanted]
        if wanted.asked == wanted.taken and not wanted.has_ended and self._wanted in hosted:
            hosted.rotate(-hosted.index(self._wanted))
        for _ in range(len(hosted)):
            slot = self.slots[worker := hosted[0]]
            hosted.rotate(-1)
            room = self._depth * (self._stride if slot.asked <= slot.unread else 1) + (worker == self._wanted)
            if slot.asked - slot.taken < room and not slot.has_ended:
                return worker
        return None

    def _ask(self, worker: int | None) -> IterableRequest:
        self._sent.append(worker)
        if worker is None:
            return self._request._replace(idle=True, worker=-1)
        slot = self.slots[worker]
        if not slot.asked:  # the first batch shows whether the pass begins as it did before
            slot.asked = 1
            return self._request._replace(worker=worker, cursor=slot.cursor)
        skip = max(0, min(self._stride, slot.unread - slot.asked))
        slot.asked += skip or 1
        return self._request._replace(worker=worker, skip=skip)

    def take(self, worker: int) -> FetchResult | Failed:
        """Its next answer. That may stand for several batches that it has passed over."""
        self._wanted, slot = worker, self.slots[worker]
        while not slot.answers:
            answer = self.receive()
            owner = self._sent.popleft() if self._sent else None
            if not isinstance(answer, Failed):
                owner = None if answer.report.idle else answer.report.worker
            elif owner is None:  # a process has died, or could not start
                owner = worker
            if owner is not None:
                self.slots[owner].answers.append(answer)
                self.slots[owner].has_ended |= not isinstance(answer, Failed) and answer.report.ended
        answer = slot.answers.popleft()
        slot.taken += 1 if isinstance(answer, Failed) else answer.report.skipped or 1
        slot.asked = max(slot.asked, slot.taken)
        return answer
