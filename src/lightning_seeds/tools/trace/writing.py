"""Appends to the files of a trace. It keeps a second run out of them, and gives up if the disk is full."""

import contextlib
import errno
import io
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError, Warner
from lightning_seeds.plugin import distributed
from lightning_seeds.tools.trace.format import Begin, Record, Start, file_of, line_of
from lightning_seeds.tools.trace.reading import RankFile

_LOCKED = weakref.WeakSet[io.FileIO]()


def _close_locked_files() -> None:
    """A forked child shares its parent's locks, and a loader's worker would hold them after a kill."""
    for file in _LOCKED:
        file.close()


if sys.platform != "win32":
    import fcntl

    os.register_at_fork(after_in_child=_close_locked_files)


@contextlib.contextmanager
def _locked(file: io.FileIO) -> Iterator[None]:
    """Lock `file`, if its file system has locks. The system frees the lock when the process dies."""
    with contextlib.ExitStack() as unlock:
        try:
            if sys.platform != "win32":
                _LOCKED.add(file)
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Closing the file would not free the lock while a child has yet to close its copy.
                unlock.enter_context(contextlib.suppress(OSError, ValueError))
                unlock.callback(fcntl.flock, file, fcntl.LOCK_UN)
        except BlockingIOError:
            raise SeedError(
                f"Another run is still recording its trace in {Path(str(file.name)).parent}. Give each run's "
                "TraceCallback a folder of its own."
            ) from None
        except OSError:
            pass
        yield


class Writer:
    """Writes the files of one device. It does not buffer, so a killed process loses no finished step.

    All ranks must create it together. The files stay open until `undo` is closed.
    """

    def __init__(self, trainer: Trainer, folder: Path, ranks: range, undo: contextlib.ExitStack) -> None:
        self._folder, self._undo = folder, undo
        self._files: list[io.FileIO] = []
        self._used: set[io.FileIO] = set()  # These end with an earlier run's last line.
        self._has_stopped = False
        # Every run has a rank 0, so its lock stands for the folder. No other file is made until it is held.
        first, others = (ranks[:1], ranks[1:]) if 0 in ranks else (range(0), ranks)
        # `earlier` has the first line of each fit whose steps the folder holds, until this one writes.
        self.earlier = distributed.on_all_ranks(trainer, lambda: self._open(first))[0]
        distributed.on_all_ranks(trainer, lambda: len(self._open(others)))

    def _open(self, ranks: range) -> list[Start]:
        """Open the files of `ranks`, and return the first lines of the earlier runs that they hold."""
        starts: list[Start] = []
        try:
            for rank in ranks:
                self._folder.mkdir(parents=True, exist_ok=True)
                file = io.FileIO(path := file_of(self._folder, rank), "a")
                self._files.append(file)
                self._undo.callback(self._close, file)
                if file.tell():
                    self._used.add(file)
                    if not (found := RankFile(path)).is_trace:
                        raise SeedError(f"{path} is not a trace. Give TraceCallback another folder.")
                    starts += found.starts.values()
                if not rank:
                    self._undo.enter_context(_locked(file))
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise SeedError(
                    f"TraceCallback cannot write to {self._folder}: {error}. Give it another folder."
                ) from None
            self._stop(error)
        return starts

    def begin(self, *, afresh: bool) -> None:
        """Mark the start of this run in each file that an earlier run has written to."""
        for file in self._used:
            # The earlier run may have died within a line.
            self._append(file, b"\n" + line_of(Begin(afresh)))
            if afresh and self._has_stopped:  # The earlier run's steps would pass for this one's.
                with contextlib.suppress(OSError):
                    file.truncate(0)
        self._used, self.earlier = set(), []

    def write(self, records: Iterable[Record]) -> None:
        """Append a record to each file."""
        self.begin(afresh=False)
        for file, record in zip(self._files, records, strict=False):
            self._append(file, line_of(record))

    def _append(self, file: io.FileIO, data: bytes) -> None:
        try:
            while data and not self._has_stopped:
                data = data[os.write(file.fileno(), data) :]
        except OSError as error:
            self._stop(error)

    def _close(self, file: io.FileIO) -> None:
        try:
            file.close()
        except OSError as error:  # A network file system may report a failed write only now.
            self._stop(error)

    def _stop(self, error: OSError) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            Warner()(
                f"The trace in {self._folder} stops here, as it cannot be written: {error}. Training goes "
                "on, and the steps so far can be compared."
            )
