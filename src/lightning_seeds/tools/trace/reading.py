"""Reads a trace step by step, in memory that does not grow with its length.

A later run in a file takes the place of earlier steps. So a file is first skimmed for the lines at which runs
begin, and its steps are then parsed as they are asked for.
"""

import codecs
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn, TypeVar

from lightning_seeds.errors import SeedError
from lightning_seeds.tools.trace.format import (
    TRACE_VERSION,
    Begin,
    End,
    NewerVersion,
    Record,
    Start,
    Step,
    file_of,
    record_of,
)

T = TypeVar("T")
Ranks = list[tuple[Start, Step]]  # This has each rank's record of one step.
_CHUNK_BYTES = 2**16


def aligned(*sources: Iterator[tuple[int, T]]) -> Iterator[tuple[int, list[T | None]]]:
    """Join sources that yield steps in ascending order. A source that lacks a step gives None for it."""
    heads = [next(source, None) for source in sources]
    while numbers := [head[0] for head in heads if head]:
        number = min(numbers)
        row: list[T | None] = [None] * len(heads)
        for place, head in enumerate(heads):
            if head and head[0] == number:
                row[place], heads[place] = head[1], next(sources[place], None)
        yield number, row


def _lines(path: Path) -> Iterator[bytes]:
    """The file is open only while a chunk is read, as a trace may have more files than a process can open."""
    offset = 0
    while True:
        try:
            with path.open("rb") as file:
                file.seek(offset)
                lines = file.readlines(_CHUNK_BYTES)
                if lines and not offset:
                    lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
                offset = file.tell()
        except OSError as error:
            raise SeedError(f"Cannot read the trace {path}: {error}") from None
        yield from lines
        if not (lines and lines[-1].endswith(b"\n")):
            return


class RankFile:
    """One rank's file as it is now. Lines that are appended later are not read."""

    def __init__(self, path: Path) -> None:
        self._path, self._first_line, self._length = path.absolute(), 0, 0
        self.starts: dict[int, Start] = {}  # These are by line. No later run has replaced them.
        self.has_ended = False
        self.last_weights: str | None = None
        has_records = has_damage = False
        for self._length, line in enumerate(_lines(path), 1):
            if line.strip() and b'"batches"' not in line:
                try:
                    if record := record_of(line):
                        has_records = True
                        self._note(record)
                except ValueError:  # `steps` refuses it, unless a new run has replaced it.
                    has_damage = True
                except NewerVersion as version:
                    raise SeedError(
                        f"{path} is a trace of version {version}, and this release reads up to "
                        f"{TRACE_VERSION}. Upgrade lightning-seeds."
                    ) from None
        self.is_trace = has_records or not has_damage

    def _note(self, record: Record) -> None:
        self.has_ended = isinstance(record, End)
        if isinstance(record, End):
            self.last_weights = record.weights or self.last_weights
        elif isinstance(record, Begin) and record.afresh:
            self.starts, self._first_line = {}, self._length
        elif isinstance(record, Start):
            self.starts = {line: start for line, start in self.starts.items() if start.step < record.step}
            self.starts[self._length], self.last_weights = record, None

    def _refuse(self, line: int, cause: str = "") -> NoReturn:
        raise SeedError(
            f"The trace {self._path} is damaged in line {line}{cause}. Record it again."
        ) from None

    def _records(self) -> Iterator[tuple[int, Record]]:
        """A cut line is allowed only at the end, or before another run begins."""
        cut_line = None
        for number, line in itertools.islice(
            enumerate(_lines(self._path), 1), self._first_line, self._length
        ):
            if not line.strip():
                continue
            try:
                record = record_of(line)
            except UnicodeError:
                self._refuse(number, ", which is not UTF-8 text")
            except (ValueError, NewerVersion):
                self._refuse(cut_line or number)
            if record is None:
                cut_line = cut_line or number
            elif cut_line and not isinstance(record, (Start, Begin)):
                self._refuse(cut_line)
            else:
                cut_line = None
                yield number, record

    def steps(self) -> Iterator[tuple[int, tuple[Start, Step]]]:
        """The steps that no later run has replaced. A full pass checks the whole file."""
        start, expected, replaced_from = None, math.inf, math.inf
        for line, record in self._records():
            if isinstance(record, Start):
                start, expected = record, record.step
                later = (other.step for at, other in self.starts.items() if at > line)
                replaced_from = next(later, math.inf)
            elif not isinstance(record, Step):
                expected = math.inf
            elif start is None:
                self._refuse(line, ": it lacks its first line, which has the settings")
            elif record.step < expected:
                self._refuse(line, ": that step is out of order, as when two runs write at once")
            else:
                expected = record.step + 1
                if record.step < replaced_from:
                    yield record.step, (start, record)


class Trace:
    """The steps of a run. `span` and `has_ended` are known after a full pass over `steps`."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        if not os.path.isfile(first := file_of(self.folder, 0)):
            raise SeedError(f"There is no trace in {folder}. Name the folder that TraceCallback was given.")
        self._files = [RankFile(first)]
        count = max((start.ranks for start in self._files[0].starts.values()), default=1)
        for rank in range(1, count):
            if not os.path.isfile(path := file_of(self.folder, rank)):
                raise SeedError(f"The trace has {count} ranks, and {path} is missing. Copy it from its node.")
            self._files.append(RankFile(path))
        self.last_weights = self._files[0].last_weights
        self.span, self.has_ended = "no steps", False

    def steps(self) -> Iterator[tuple[int, Ranks]]:
        """A step counts only if every rank has written it in the same `fit`.

        A rank whose disk was full may have an earlier run's steps where the others have new ones.
        """
        first = last = None
        is_whole = True
        for number, row in aligned(*(file.steps() for file in self._files)):
            if row[0] is None:
                continue
            step, count = row[0][0].step, row[0][0].ranks
            ranks = [rank for rank in row[:count] if rank and rank[0].step == step and rank[0].ranks == count]
            if len(ranks) == count:
                first, last = number if first is None else first, number
                yield number, ranks
            else:
                is_whole = False
        self.span = "no steps" if first is None else f"steps {first} to {last}"
        self.has_ended = is_whole and self._files[0].has_ended
