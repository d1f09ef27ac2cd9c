"""One epoch of one loader: it may start in the middle, and may take several passes over a short loader."""

import dataclasses
import itertools
from collections.abc import Generator
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from lightning_seeds.loading.iterable.rebalancing import Devices
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import DeviceSteps, PassPlan, Reader
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.loading.state.fingerprints import (
    OTHER_ORDER,
    OTHER_VALUES,
    LazyFingerprint,
    Place,
    Seen,
    place_of,
)
from lightning_seeds.loading.state.format import (
    BatchFingerprint,
    Cursor,
    PassCursor,
    PreviousPosition,
    SubclassCursor,
)


class _Done(NamedTuple):
    """Where the loader stood after a batch."""

    cycle: int
    offset: int
    within: PassCursor | None
    seen: Seen | None = None


def place_after(done: int, length: int | None) -> tuple[int, int]:
    """The cycle and the offset after `done` batches. `length` is that of a loader which cycles."""
    return ((done - 1) // length, (done - 1) % length + 1) if length else (0, done)


def _peeked(batches: DeviceSteps) -> DeviceSteps | None:
    """`batches` with the first one already fetched, or None if there is none."""
    first = list(itertools.islice(batches, 1))
    return (item for item in itertools.chain(first, batches)) if first else None


class Epoch:
    """Counts an epoch's batches, and keeps a cursor for each of the last `history` of them.

    It starts after `done` batches, through `cursor` if that helps. `cycles` says that the loader is started
    again whenever it runs out, as a short one among several is. Where a device plays several logical
    ranks, the counts are those of one of them, and so is the witness. `devices` is given if they all take
    this epoch.
    """

    def __init__(
        self,
        reader: Reader,
        epoch: int,
        done: int = 0,
        cursor: Cursor | None = None,
        *,
        cycles: bool = False,
        history: int = 2,
        devices: Devices | None = None,
    ) -> None:
        self._reader, self._epoch, self._cycles, self._history = reader, epoch, cycles, history
        self._plan, self.count = PassPlan(devices), done
        self.has_begun = self.has_run_out = False
        self._cycle, self._offset = -1, 0
        self._start = (cursor or Cursor()) if done else None  # until the first pass has gone there
        self._resumed: DeviceSteps | None = None
        self._sought: DeviceSteps | None = None  # the batches after `_start`, once `seek` has found them
        self._recent: dict[int, _Done] = {}  # by count
        self._expected = cursor.fingerprint if cursor else None  # compared when its batch comes by
        self.last_read_again: list[Any] = []  # the batch before `_start`, if `seek` has read it

    def next_pass(self) -> Generator[Any, None, None]:
        """Nothing is read before the first batch is asked for."""
        self.has_begun, self.has_run_out = True, False
        return self._counted()

    def _counted(self) -> Generator[Any, None, None]:
        for batches, within in self._open():
            self.count, self._offset = self.count + 1, self._offset + 1
            self._note(batches[0], within)
            self._recent.pop(self.count - self._history, None)
            yield from batches
        self.has_run_out = True

    def _note(self, batch: Any, within: PassCursor | None) -> None:
        reader, seen = self._reader, None
        place, expected = Place(self._epoch, self._cycle, self._offset), self._expected
        if reader.loader_id.stage == "train" and type(batch) is not Failed:
            seen = Seen(place, reader.loader_id.rank, LazyFingerprint(batch), reader.last_step)
        self._recent[self.count] = _Done(self._cycle, self._offset, within, seen)
        if expected and (place_of(expected), expected.rank) == (place, reader.loader_id.rank):
            self._expected = None
            is_stand_in = (
                reader.order is not None and reader.order.has_resumed_itself and not expected.indices
            )
            if not (is_stand_in or (seen and seen.lazy_fingerprint.shows(expected))):
                reader.on_mismatch(OTHER_VALUES)

    def seek(self) -> None:
        """Go to the start now, if the reader can skip there. The first pass does it otherwise."""
        if self._start is not None and self._sought is None:
            self._sought = self._skip_to(self._start)

    def _open(self) -> DeviceSteps | tuple[()]:
        if (start := self._start) is None:
            batches, self._resumed = self._resumed or self._read_from_start(), None
            return batches
        self.seek()
        sought, self._start, self._sought, self.last_read_again = self._sought, None, None, []
        rest = _peeked(sought or self._fast_forward(start))
        self._compare_first_digest(start)
        if not self._cycle:
            return rest or ()
        # Lightning ends an epoch when each loader has run out once. This one did before the checkpoint, so
        # it runs out now, and its next pass is the rest of the one that was under way.
        self._resumed = rest
        return ()

    def _read_from_start(self, unread: int = 0) -> DeviceSteps:
        self._cycle, self._offset = self._cycle + 1, 0
        plan = self._plan._replace(unread=unread)
        return self._reader.device_steps(self._epoch, self._cycle, plan=plan)

    def _skip_to(self, start: Cursor) -> DeviceSteps | None:
        """The batches after `start`, if the reader can get there without reading those before."""
        reader, done = self._reader, self.count
        if not reader.can_skip(start.within):
            return None
        if not self._cycles:
            self._cycle, self._offset = 0, done
        elif reader.order is not None and (length := length_of(reader)):
            self._cycle, self._offset = place_after(done, length)
        elif start.cycle is not None and start.offset is not None:
            self._cycle, self._offset = start.cycle, start.offset
        else:
            return None
        self._recent[done] = _Done(self._cycle, self._offset, start.within)
        if reader.order is None or self._expected is None:  # an iterable's workers check their own cursors
            return reader.device_steps(self._epoch, self._cycle, self._offset, start.within, self._plan)
        # A worker's first batch cannot show that it remembers. Until one has given two, all are read again.
        first = self._offset - 1 if self._offset > reader.num_workers else 0
        batches = reader.device_steps(self._epoch, self._cycle, first, start.within)
        for (batch, *_), within in itertools.islice(batches, self._offset - first - 1, self._offset - first):
            self._note(batch, within)
            self.last_read_again = [] if type(batch) is Failed else [batch]
        return batches

    def _fast_forward(self, start: Cursor) -> DeviceSteps:
        """Read the batches that were done, and drop them. An iterable's workers send only the last."""
        loader_id, left = self._reader.loader_id, self.count
        last: tuple[Any, PassCursor | None] = None, None
        batches = self._read_from_start(left - 1)
        with tqdm(
            total=left, desc=f"Replaying the {loader_id}", unit="batch", disable=loader_id.rank > 0
        ) as bar:
            while left:
                if (item := next(batches, None)) is not None:
                    for batch in item[0]:
                        if type(batch) is Failed:
                            raise batch.error
                    last, left, self._offset = (item[0][0], item[1]), left - 1, self._offset + 1
                    bar.update()
                elif self._cycles and self._offset:
                    batches = self._read_from_start(left - 1)
                else:
                    break
        self._compare_first_digest(start)
        self._note(*last)
        if left and self._expected:  # it has run out before the checkpoint's batch
            self._reader.on_mismatch(OTHER_VALUES)
        return batches

    def _compare_first_digest(self, start: Cursor) -> None:
        """An iterable's. `Order` compares a sampler's, since it decides there what to skip."""
        first_digest = self._reader.first_digests.get((self._epoch, self._cycle))
        if self._reader.order is None and first_digest and start.first_digest not in (None, first_digest):
            self._reader.on_mismatch(OTHER_ORDER)

    def cursor(self, count: int) -> Cursor:
        """What a later `Epoch` needs to go on after batch `count`."""
        if self._start and count == self.count:
            return dataclasses.replace(
                self._start, fingerprint=self.fingerprint(count) or self._start.fingerprint
            )
        if count not in self._recent:
            return Cursor()
        cycle, offset, within, _ = self._recent[count]
        first_digest = self._reader.first_digests.get((self._epoch, cycle))
        return Cursor(cycle, offset, first_digest, within, fingerprint=self.fingerprint(count))

    def last_fingerprint(self) -> BatchFingerprint | None:
        """Of the latest batch, if a later epoch can read that one again and may depend on it."""
        done, reader = self._recent.get(self.count), self._reader
        if done is None or reader.order is None or not reader.may_remember_passes:
            return None
        if not (isinstance(done.within, SubclassCursor) or reader.can_skip(done.within)):
            return None
        return self.fingerprint(self.count)

    def fingerprint(self, count: int) -> BatchFingerprint | None:
        seen = self._recent[count].seen if count in self._recent else None
        return seen.fingerprint() if seen else None

    def previous_position(self) -> PreviousPosition | None:
        """The last batch, if the next epoch depends on where this one has left the loader."""
        if not (self._offset and self._reader.goes_on_after(has_run_out=self.has_run_out)):
            return None
        before = self._recent.get(self.count - 1) if self._offset > 1 else None
        return PreviousPosition(self._epoch, self._cycle, self._offset - 1, before.within if before else None)
