"""One epoch of one loader: it may start in the middle, and may take several passes over a short loader."""

import itertools
from collections.abc import Iterator
from typing import Any

from tqdm.auto import tqdm

from lightning_seeds.loading.readers import Batches, Mark, Reader
from lightning_seeds.loading.sequences import length_of


class Pass(Iterator[Any]):
    """An iterator that may be pickled along with a Trainer, and arrives empty."""

    def __init__(self, batches: Iterator[Any]) -> None:
        self._batches = batches

    def __next__(self) -> Any:
        return next(self._batches)

    def __reduce__(self) -> Any:
        return iter, ((),)


def _prefixed(first: tuple[Any, Mark | None], rest: Batches) -> Batches:
    yield first
    yield from rest


def return_to(reader: Reader, tail: dict[str, Any]) -> None:
    """Leave the dataset as an earlier epoch left it, by reading that epoch's last batch again."""
    next(reader.read(tail["epoch"], tail["cycle"], tail["offset"], tail["mark"]), None)


def rehearse(reader: Reader, epoch: int) -> None:
    """Change the dataset as the epochs before this one did, by reading the first batch of each."""
    for earlier in range(reader.site.first_epoch, epoch):
        next(reader.read(earlier, 0), None)


class Epoch:
    """Each `iter` starts the next pass. `done` batches are passed over, through `saved` if that helps."""

    def __init__(
        self,
        reader: Reader,
        epoch: int,
        done: int = 0,
        saved: dict[str, Any] | None = None,
        *,
        cycles: bool = False,
        history: int = 1,
    ) -> None:
        self._reader, self._epoch, self._cycles, self._history = reader, epoch, cycles, history
        self.count = done
        self._cycle, self._offset, self._is_open = -1, 0, False
        self._resume = saved or {} if done else None
        self._resumed: Batches | None = None
        # After each of the last few batches: the pass, the count within it, and the reader's mark.
        self._places: dict[int, tuple[int, int, Mark | None]] = {}

    def __len__(self) -> int:
        return len(self._reader)

    def __reduce__(self) -> Any:
        return list, ()

    def __iter__(self) -> Iterator[Any]:
        if self._resume is not None:
            saved, self._resume = self._resume, None
            self._resumed = self._seek(saved)
            if self._cycle:
                # Whoever cycles this loader must see it run out, and then get a pass that is not empty.
                first = next(self._resumed, None)
                self._resumed = first and _prefixed(first, self._resumed)
                return iter(())
        batches, self._resumed = self._resumed, None
        return Pass(self._counted(self._next_pass() if batches is None else batches))

    def _next_pass(self) -> Batches:
        self._cycle, self._offset = self._cycle + 1, 0
        return self._reader.read(self._epoch, self._cycle)

    def _counted(self, batches: Batches) -> Iterator[Any]:
        for batch, mark in batches:
            self.count, self._offset = self.count + 1, self._offset + 1
            self._places[self.count] = self._cycle, self._offset, mark
            self._places.pop(self.count - self._history, None)
            self._is_open = True
            yield batch
        self._is_open = False

    @property
    def has_begun(self) -> bool:
        return self._cycle >= 0

    def tail(self) -> dict[str, Any] | None:
        """For `return_to`, if the epoch ends within a pass and the dataset may keep its place."""
        if not (self._is_open and self._reader.keeps_place):
            return None
        mark = self._places[self.count - 1][2] if self._offset > 1 else None
        return {"epoch": self._epoch, "cycle": self._cycle, "offset": self._offset - 1, "mark": mark}

    def _seek(self, saved: dict[str, Any]) -> Batches:
        reader, done = self._reader, self.count
        mark, place = saved.get("mark"), None
        if reader.can_skip(mark):
            length = length_of(reader) if reader.order is not None else None
            if not self._cycles:
                place = 0, done
            elif length:
                place = (done - 1) // length, (done - 1) % length + 1
            elif "cycle" in saved:
                place = saved["cycle"], saved["offset"]
        if place is None:
            batches = self._replay(done)
            self._compare(saved)
            return batches
        self._cycle, self._offset = place
        self._places[done] = *place, mark
        return self._checked(reader.read(self._epoch, *place, mark), saved)

    def _checked(self, batches: Batches, saved: dict[str, Any]) -> Batches:
        first = list(itertools.islice(batches, 1))
        self._compare(saved)
        yield from first
        yield from batches

    def _compare(self, saved: dict[str, Any]) -> None:
        opening = self._opening(self._cycle)
        if opening and saved.get("opening") not in (None, opening):
            self._reader.warn(
                "It began this epoch in another order than before the checkpoint, so the rest of the epoch "
                "repeats some samples and misses others. Let its order depend only on set_epoch and on "
                "generators, and not on earlier passes or on state that training changes."
            )

    def _replay(self, done: int) -> Batches:
        site, mark = self._reader.site, None
        batches = self._next_pass()
        with tqdm(total=done, desc=f"Replaying the {site}", unit="batch", disable=site.rank > 0) as bar:
            while done:
                if (item := next(batches, None)) is not None:
                    mark, done, self._offset = item[1], done - 1, self._offset + 1
                    bar.update()
                elif self._cycles and self._offset:
                    batches = self._next_pass()
                else:
                    break
        self._places[self.count] = self._cycle, self._offset, mark
        return batches

    def _opening(self, cycle: int) -> str | None:
        return self._reader.openings.get((self._epoch, cycle))

    def place(self, count: int) -> dict[str, Any]:
        """What a later `Epoch` needs as `saved`, to go on after batch `count`."""
        if count not in self._places:
            return dict(self._resume or {}) if count == self.count else {}
        cycle, offset, mark = self._places[count]
        return {"cycle": cycle, "offset": offset, "opening": self._opening(cycle), "mark": mark}
