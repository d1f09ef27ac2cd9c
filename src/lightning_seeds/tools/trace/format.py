"""A trace on disk: a file for each rank, with a JSON object on each line. docs/trace.md gives the format."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_seeds.loading.state import stored
from lightning_seeds.loading.state.stored import optional

TRACE_VERSION = 1
# These follow a generator's path in `Batch.draws`, for draws before and after the forward pass.
IN_TRANSFER, IN_UPDATE = " in a transfer hook", " in the update"
_LARGEST = 2**62  # No step, epoch or batch has a number this high.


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
    run: str | None = optional()  # names the run across resumes; release 0.2.0 wrote none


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


def line_of(record: Record) -> bytes:
    return json.dumps(stored.write(record), separators=(",", ":")).encode() + b"\n"


class NewerVersion(Exception):
    """A line is of a later version of the format. The argument is that version."""


def record_of(line: bytes) -> Record | None:
    """The record on a line, or None if a kill or a full disk may have cut it. Damage raises a ValueError."""
    text = line.decode()
    try:
        entry = json.loads(text)
    except (ValueError, RecursionError):
        _require(text.startswith("{"))
        return None
    _require(isinstance(entry, dict))
    if isinstance(version := entry.get("trace"), int) and version > TRACE_VERSION:
        raise NewerVersion(version)
    kind: Any = Start if version else End if "end" in entry else Begin if "afresh" in entry else Step
    record: Record = stored.read(kind, entry)
    _check(record)
    return record


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _check(record: Record) -> None:
    """Raise a ValueError for values that have the right type, but that no run records."""
    if isinstance(record, Start):
        _require(record.data_rank < record.ranks)
        _require(isinstance(record.settings.get("datamodule") or "", str))
        for value in record.settings.values():
            members = value.values() if isinstance(value, dict) else [value]
            _require(not any(isinstance(member, (list, dict)) for member in members))
    elif isinstance(record, Step):
        _require(record.step < _LARGEST and record.epoch < _LARGEST)
        for batch in record.batches:
            _require(batch.number < _LARGEST)
            for loss in batch.losses:
                float(loss)
            for part in batch.parts.values():
                if part.indices:
                    _require(set(map(type, part.indices)) <= {int, str})
                    _require(not part.data or part.data.samples.count(" ") + 1 == len(part.indices))
