"""One epoch of one loader. It counts the batches, and remembers where the loader stood after the last few.

After a resume, an epoch starts in the middle. It gets there by skipping if the reader can, and by a
fast-forward otherwise. On the way it reads the checkpoint's last batch again, to see that it is the same.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from lightning_seeds.loading.iterable.rebalancing import Devices
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import DeviceSteps, PassPlan, Reader
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.loading.state.fingerprints import OTHER_ORDER, OTHER_VALUES, LazyFingerprint
from lightning_seeds.loading.state.format import (
    BatchFingerprint,
    Cursor,
    PassCursor,
    PreviousPosition,
    SubclassCursor,
)


class _Done(NamedTuple):
    """Where the loader stood after a batch. `offset` counts the batches of the pass, this one included."""

    cycle: int
    offset: int
    within: PassCursor | None
    # For a training batch, this makes its fingerprint. That work waits until a checkpoint needs it.
    fingerprint: Callable[[], BatchFingerprint] | None = None


def place_after(done: int, length: int | None) -> tuple[int, int]:
    """The cycle and the offset after `done` batches. `length` is that of a loader which cycles."""
    return ((done - 1) // length, (done - 1) % length + 1) if length else (0, done)


def _started(batches: DeviceSteps) -> DeviceSteps | None:
    """`batches` with the first one already fetched, or None if there is none."""
    first = list(itertools.islice(batches, 1))
    return (item for item in itertools.chain(first, batches)) if first else None


class Epoch:
    """Counts an epoch's batches, and keeps a cursor for each of the last `history` of them.

    Where a device runs several logical ranks, the counts are of device steps, and the fingerprint is that of
    a step's first micro-batch.

    Args:
        done: The epoch starts after this many batches.
        cursor: What a checkpoint saved there. It may allow a skip, and it holds the batch's fingerprint.
        cycles: The loader is started again whenever it runs out, as a short one among several is.
        history: Lightning reads ahead, so a checkpoint may ask for a batch before the latest.
        devices: The other devices, if all of them take this epoch together.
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
        self._devices, self.count = devices, done
        self.has_begun = self.has_run_out = False
        self._cycle, self._offset = -1, 0
        # The place to resume at. It is None once the first pass has gone there.
        self._start = (cursor or Cursor()) if done else None
        self._rest_of_pass: DeviceSteps | None = None  # See `_open`.
        self._after_skip: DeviceSteps | None = None  # The batches after `_start`, once `seek` has found them.
        self._recent: dict[int, _Done] = {}  # The key is the value of `count` after that batch.
        # This is compared with its batch when that is read again.
        self._expected = cursor.fingerprint if cursor else None
        self.last_read_again: list[Any] = []  # The batch before `_start`, if `seek` has read it.

    def next_pass(self) -> Generator[Any, None, None]:
        """The batches of the next pass. Nothing is read before the first one is asked for."""
        self.has_begun, self.has_run_out = True, False
        return self._counted()

    def _counted(self) -> Generator[Any, None, None]:
        for batches, within in self._open():
            self.count, self._offset = self.count + 1, self._offset + 1
            self._record(batches[0], within)
            self._recent.pop(self.count - self._history, None)
            yield from batches
        self.has_run_out = True

    def _record(self, batch: Any, within: PassCursor | None) -> None:
        """Remember the latest batch. If it is the checkpoint's last one, compare it with the fingerprint."""
        reader, order, expected = self._reader, self._reader.order, self._expected
        place, seen, fingerprint = (self._epoch, self._cycle, self._offset, reader.loader_id.rank), None, None
        if reader.loader_id.stage == "train" and type(batch) is not Failed:
            seen = LazyFingerprint(batch)
            fingerprint = functools.partial(seen.finished, place, None if order is None else order.last_step)
        self._recent[self.count] = _Done(self._cycle, self._offset, within, fingerprint)
        if expected and (expected.epoch, expected.cycle, expected.offset, expected.rank) == place:
            self._expected = None
            # A sampler that resumed by itself does not give that batch again. Without its saved indices,
            # `Order` has put another batch in its place.
            is_stand_in = order is not None and order.has_resumed_itself and not expected.indices
            if not (is_stand_in or (seen and seen.shows(expected))):
                reader.on_mismatch(OTHER_VALUES)

    def seek(self) -> None:
        """Go to the place to resume at now, if the reader can skip there. If not, the first pass does."""
        if self._start is not None and self._after_skip is None:
            self._after_skip = self._skip_to(self._start)

    def _open(self) -> DeviceSteps | tuple[()]:
        """The device steps of the next pass. The first pass after a resume starts in the middle."""
        if (start := self._start) is None:
            batches, self._rest_of_pass = self._rest_of_pass or self._read_from_start(), None
            return batches
        self.seek()
        after_skip, self._start, self._after_skip, self.last_read_again = self._after_skip, None, None, []
        rest = _started(after_skip or self._fast_forward(start))
        self._compare_first_digest(start)
        if not self._cycle:
            return rest or ()
        # Lightning ends an epoch when each loader has run out once. This one did before the checkpoint, so
        # it runs out now, and its next pass is the rest of the one that was under way.
        self._rest_of_pass = rest
        return ()

    def _read(self, skip: int, within: PassCursor | None, dropped: int = 0) -> DeviceSteps:
        plan = PassPlan(self._epoch, self._cycle, skip, within, self._devices, dropped)
        return self._reader.device_steps(plan)

    def _read_from_start(self, dropped: int = 0) -> DeviceSteps:
        self._cycle, self._offset = self._cycle + 1, 0
        return self._read(0, None, dropped)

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
        if reader.order is None or self._expected is None:
            # There is nothing to check here. The workers of an iterable dataset check their own cursors.
            return self._read(self._offset, start.within)
        # The last batch is read again as a check. A worker's first batch cannot show that the worker
        # remembers earlier ones, so until some worker has given two, the pass is read from its start.
        first = self._offset - 1 if self._offset > reader.num_workers else 0
        batches = self._read(first, start.within)
        for (batch, *_), within in itertools.islice(batches, self._offset - first - 1, self._offset - first):
            self._record(batch, within)
            self.last_read_again = [] if type(batch) is Failed else [batch]
        return batches

    def _fast_forward(self, start: Cursor) -> DeviceSteps:
        """Read the batches that were done and drop them. An iterable dataset's workers send only the last."""
        loader_id, left = self._reader.loader_id, self.count
        last: tuple[Any, PassCursor | None] = None, None
        batches = self._read_from_start(left - 1)
        disable = loader_id.rank > 0 or None  # With None, tqdm shows the bar only on a terminal.
        with tqdm(total=left, desc=f"Replaying the {loader_id}", unit="batch", disable=disable) as bar:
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
        self._record(*last)
        if left and self._expected:  # The loader has run out before the checkpoint's batch.
            self._reader.on_mismatch(OTHER_VALUES)
        return batches

    def _compare_first_digest(self, start: Cursor) -> None:
        """Report it if the pass over an iterable dataset began with another batch than before the checkpoint.

        For a sampler, `Order` makes this comparison, because it decides from the result what to skip.
        """
        first_digest = self._reader.first_digests.get((self._epoch, self._cycle))
        if self._reader.order is None and first_digest and start.first_digest not in (None, first_digest):
            self._reader.on_mismatch(OTHER_ORDER)

    def cursor(self, count: int) -> Cursor:
        """What a later `Epoch` needs to go on after batch `count`."""
        if self._start and count == self.count:
            fingerprint = self._fingerprint(count) or self._start.fingerprint
            return dataclasses.replace(self._start, fingerprint=fingerprint)
        if count not in self._recent:
            return Cursor()
        cycle, offset, within, _ = self._recent[count]
        first_digest = self._reader.first_digests.get((self._epoch, cycle))
        return Cursor(cycle, offset, first_digest, within, fingerprint=self._fingerprint(count))

    def left_behind(self) -> Cursor:
        """What a later epoch needs to know of this one's latest batch."""
        return Cursor(previous_position=self._previous_position(), fingerprint=self._last_fingerprint())

    def _last_fingerprint(self) -> BatchFingerprint | None:
        """The fingerprint of the latest batch, if a later epoch may depend on it and can read it again."""
        done, reader = self._recent.get(self.count), self._reader
        if done is None or reader.order is None or not reader.may_remember_passes:
            return None
        if not (isinstance(done.within, SubclassCursor) or reader.can_skip(done.within)):
            return None
        return self._fingerprint(self.count)

    def _fingerprint(self, count: int) -> BatchFingerprint | None:
        """The fingerprint of batch `count`, if that is a recent training batch."""
        done = self._recent.get(count)
        return done.fingerprint() if done and done.fingerprint else None

    def _previous_position(self) -> PreviousPosition | None:
        """The position of the last batch, if the next epoch goes on from where this one left the loader."""
        if not (self._offset and self._reader.goes_on_after(has_run_out=self.has_run_out)):
            return None
        before = self._recent.get(self.count - 1) if self._offset > 1 else None
        return PreviousPosition(self._epoch, self._cycle, self._offset - 1, before.within if before else None)
