"""One epoch of one loader: it may start in the middle, and may take several passes over a short loader."""

import itertools
from collections.abc import Generator
from typing import Any

from tqdm.auto import tqdm

from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.readers import Batches, Reader
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.loading.state import Cursor, PassCursor, Tail


def _peeked(batches: Batches) -> Batches | None:
    """`batches` with the first one already fetched, or None if there is none."""
    first = list(itertools.islice(batches, 1))
    return (item for item in itertools.chain(first, batches)) if first else None


class Epoch:
    """Counts an epoch's batches, and keeps a cursor for each of the last `history` of them.

    It starts after `done` batches, through `cursor` if that helps. `cycles` says that the loader is started
    again whenever it runs out, as a short one among several is.
    """

    def __init__(
        self,
        reader: Reader,
        epoch: int,
        done: int = 0,
        cursor: Cursor | None = None,
        *,
        cycles: bool = False,
        history: int = 1,
    ) -> None:
        self._reader, self._epoch, self._cycles, self._history = reader, epoch, cycles, history
        self.count = done
        self.has_begun = self.has_run_out = False
        self._cycle, self._offset = -1, 0
        self._start = (cursor or Cursor()) if done else None  # until the first pass has gone there
        self._resumed: Batches | None = None
        self._recent: dict[int, tuple[int, int, PassCursor | None]] = {}  # cycle, offset and cursor, by count

    def next_pass(self) -> Generator[Any, None, None]:
        """Nothing is read before the first batch is asked for."""
        self.has_begun, self.has_run_out = True, False
        return self._counted()

    def _counted(self) -> Generator[Any, None, None]:
        for batch, within in self._open():
            self.count, self._offset = self.count + 1, self._offset + 1
            self._recent[self.count] = self._cycle, self._offset, within
            self._recent.pop(self.count - self._history, None)
            yield batch
        self.has_run_out = True

    def _open(self) -> Batches | tuple[()]:
        if (start := self._start) is None:
            batches, self._resumed = self._resumed or self._read_from_start(), None
            return batches
        self._start = None
        rest = _peeked(self._skip_to(start) or self._fast_forward())
        self._compare_opening(start)
        if not self._cycle:
            return rest or ()
        # Lightning ends an epoch when each loader has run out once. This one did before the checkpoint, so
        # it runs out now, and its next pass is the rest of the one that was under way.
        self._resumed = rest
        return ()

    def _read_from_start(self) -> Batches:
        self._cycle, self._offset = self._cycle + 1, 0
        return self._reader.read(self._epoch, self._cycle)

    def _skip_to(self, start: Cursor) -> Batches | None:
        """The batches after `start`, if the reader can get there without reading those before."""
        reader, done = self._reader, self.count
        if not reader.can_skip(start.within):
            return None
        if not self._cycles:
            self._cycle, self._offset = 0, done
        elif reader.order is not None and (length := length_of(reader)):
            self._cycle, self._offset = (done - 1) // length, (done - 1) % length + 1
        elif start.cycle is not None and start.offset is not None:
            self._cycle, self._offset = start.cycle, start.offset
        else:
            return None
        self._recent[done] = self._cycle, self._offset, start.within
        return reader.read(self._epoch, self._cycle, self._offset, start.within)

    def _fast_forward(self) -> Batches:
        """Read the batches that were done, and drop them."""
        loader_id, left, within = self._reader.loader_id, self.count, None
        batches = self._read_from_start()
        with tqdm(
            total=left, desc=f"Replaying the {loader_id}", unit="batch", disable=loader_id.rank > 0
        ) as bar:
            while left:
                if (item := next(batches, None)) is not None:
                    if type(item[0]) is Failed:
                        raise item[0].error
                    within, left, self._offset = item[1], left - 1, self._offset + 1
                    bar.update()
                elif self._cycles and self._offset:
                    batches = self._read_from_start()
                else:
                    break
        self._recent[self.count] = self._cycle, self._offset, within
        return batches

    def _compare_opening(self, start: Cursor) -> None:
        opening = self._reader.openings.get((self._epoch, self._cycle))
        if opening and start.opening not in (None, opening):
            self._reader.warn(
                "It began this epoch in another order than before the checkpoint, so the rest of the epoch "
                "repeats some samples and misses others. Let its order depend only on set_epoch and on "
                "generators, and not on earlier passes or on state that training changes."
            )

    def cursor(self, count: int) -> Cursor:
        """What a later `Epoch` needs to go on after batch `count`."""
        if count not in self._recent:
            return self._start if self._start and count == self.count else Cursor()
        cycle, offset, within = self._recent[count]
        return Cursor(cycle, offset, self._reader.openings.get((self._epoch, cycle)), within)

    def tail(self) -> Tail | None:
        """The last batch, if the next epoch depends on where this one has left the loader."""
        if not (self._offset and self._reader.goes_on_after(has_run_out=self.has_run_out)):
            return None
        before = self._recent.get(self.count - 1) if self._offset > 1 else None
        return Tail(self._epoch, self._cycle, self._offset - 1, before[2] if before else None)
