"""A trace on disk: a file for each rank, with a JSON object on each line. docs/trace.md gives the format."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.state import stored
from lightning_seeds.loading.state.stored import optional

TRACE_VERSION = 1
# These follow a generator's path in `Batch.draws`, for draws before and after the forward pass.
IN_TRANSFER, IN_UPDATE = " in a transfer hook", " in the update"


@dataclass(frozen=True)
class Data:
    """Digests of what one loader gave."""

    samples: str  # a checksum for each sample, with spaces between them
    fields: dict[str, int]  # for each field, a sum over the samples, so that several batches can be added up
    whole: dict[str, int]  # the fields that hold no row for each sample
    labels: list[str]  # the fields that vary between samples and hold no floats, as ids and classes do
    unread: list[str] = field(default_factory=list)  # types that cannot be digested, and so count as equal


@dataclass(frozen=True)
class Part:
    """One loader's part of a batch."""

    indices: list[Any] | None = optional()
    data: Data | None = optional()


@dataclass(frozen=True)
class Batch:
    """One call of `training_step`."""

    number: int
    parts: dict[str, Part]  # by loader
    draws: dict[str, str]  # a digest of the states of each generator that was drawn from, by its path
    losses: list[str]  # one for each backward, as text, since JSON has no NaN


@dataclass(frozen=True)
class Start:
    """A process's first step in a `fit`. It takes the place of any earlier record from that step on."""

    trace: int  # the format's version
    step: int
    ranks: int
    data_rank: int
    weights: str  # before that step
    settings: dict[str, Any]


@dataclass(frozen=True)
class Step:
    """One optimizer step of one rank."""

    step: int
    epoch: int
    batches: list[Batch]
    weights: str | None = optional()  # after the step

    @property
    def has_data(self) -> bool:
        """Whether the samples' values were digested, which `data_every` may have skipped."""
        return all(part.data for batch in self.batches for part in batch.parts.values())


@dataclass(frozen=True)
class End:
    """`fit` has come to its end."""

    end: bool = True
    weights: str | None = optional()


@dataclass(frozen=True)
class Begin:
    """Another `fit` has begun in this file. One that starts `afresh` takes the place of all before it."""

    afresh: bool


Record = Start | Step | End | Begin


def file_of(folder: Path, rank: int) -> Path:
    return folder / f"rank{rank}.jsonl"


class Writer:
    """Appends to one rank's file. It does not buffer, so a killed process loses no finished step."""

    def __init__(self, folder: Path, rank: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = file_of(folder, rank).open("ab", buffering=0)
        self.goes_on = self._file.tell() > 0
        self._lead = b"\n" * self.goes_on  # an earlier process may have died within a line

    def write(self, record: Record) -> None:
        self._file.write(
            self._lead + json.dumps(stored.write(record), separators=(",", ":")).encode() + b"\n"
        )
        self._lead = b""

    def close(self) -> None:
        self._file.close()


@dataclass
class RankTrace:
    """The steps of one file, without those that a later run in the same file has replaced."""

    steps: dict[int, tuple[Start, Step]] = field(default_factory=dict)
    has_ended: bool = False
    last_weights: str | None = None


def _records(path: Path) -> Iterator[Record]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise SeedError(f"Cannot read the trace {path} as UTF-8 text: {error}") from None
    # A killed process may leave half a line. That is allowed only at the end, or before another run begins.
    cut_line = None
    for number, line in enumerate(lines, 1):
        try:
            entry = json.loads(line) if line.strip() else {}
        except ValueError:
            entry, cut_line = {} if line.startswith("{") else None, cut_line or number
        if entry == {}:
            continue
        version = entry.get("trace") if isinstance(entry, dict) else None
        if isinstance(version, int) and version > TRACE_VERSION:
            raise SeedError(
                f"{path} is a trace of version {version}, and this release reads up to {TRACE_VERSION}. "
                "Upgrade lightning-seeds."
            )
        try:
            keys = entry if isinstance(entry, dict) else ()
            kind: Any = Start if version else End if "end" in keys else Begin if "afresh" in keys else Step
            record = None if cut_line and kind not in (Start, Begin) else stored.read(kind, entry)
        except SeedError:
            record = None
        if record is None:
            raise SeedError(f"The trace {path} is damaged in line {cut_line or number}. Record it again.")
        cut_line = None
        yield record


def _read_rank(path: Path) -> RankTrace:
    result, start = RankTrace(), None
    for record in _records(path):
        result.has_ended = isinstance(record, End)
        if isinstance(record, End):
            result.last_weights = record.weights or result.last_weights
        elif isinstance(record, Begin) and record.afresh:
            result.steps = {}
        elif isinstance(record, Start):
            result.last_weights = None
            start = record
            result.steps = {number: entry for number, entry in result.steps.items() if number < record.step}
        elif isinstance(record, Step):
            if start is None:
                raise SeedError(
                    f"The trace {path} lacks its first line, which has the settings. Record it again."
                )
            result.steps[record.step] = start, record
    return result


@dataclass(frozen=True)
class Trace:
    """The steps of a run. A step counts only if every rank has written it."""

    folder: Path
    steps: dict[int, list[tuple[Start, Step]]]  # for each step, the record of each rank
    has_ended: bool
    last_weights: str | None

    @property
    def span(self) -> str:
        return f"steps {min(self.steps)} to {max(self.steps)}" if self.steps else "no steps"

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Trace":
        folder = Path(folder)
        if not file_of(folder, 0).is_file():
            raise SeedError(f"There is no trace in {folder}. Name the folder that TraceCallback was given.")
        first = _read_rank(file_of(folder, 0))
        count = max((start.ranks for start, _ in first.steps.values()), default=1)
        for path in (file_of(folder, rank) for rank in range(1, count)):
            if not path.is_file():
                raise SeedError(f"The trace has {count} ranks, and {path} is missing. Copy it from its node.")
        ranks = [first, *(_read_rank(file_of(folder, rank)) for rank in range(1, count))]
        steps = {
            number: [rank.steps[number] for rank in ranks[: start.ranks]]
            for number, (start, _) in sorted(first.steps.items())
            if all(number in rank.steps for rank in ranks[: start.ranks])
        }
        return cls(folder, steps, first.has_ended and len(steps) == len(first.steps), first.last_weights)
