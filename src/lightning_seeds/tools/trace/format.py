"""A trace on disk: a file for each rank, with a JSON object on each line. See docs/internals/tools.md."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import Any

from lightning_seeds.loading.state import stored
from lightning_seeds.loading.state.stored import optional

TRACE_VERSION = 1
# These follow a generator's path in `Batch.draws`, for draws before and after the forward pass.
IN_TRANSFER, IN_UPDATE = " in a transfer hook", " in the update"
_PLAIN = {NoneType, bool, int, float, str}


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
    run: str | None = optional()  # This names the run across resumes. Release 0.2.0 wrote none.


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
        if text.startswith("{"):
            return None
        raise ValueError from None
    try:
        if "trace" in entry:
            return _start(entry)
        if "end" in entry:
            return stored.read(End, entry)
        return stored.read(Begin, entry) if "afresh" in entry else _step(entry)
    except (LookupError, TypeError, AttributeError):
        raise ValueError from None


def _start(entry: Any) -> Start:
    if _count(entry["trace"]) > TRACE_VERSION:
        raise NewerVersion(entry["trace"])
    start = stored.read(Start, entry)
    for value in start.settings.values():
        _holding(value if isinstance(value, dict) else {"": value}, dict, _PLAIN)
    if start.data_rank >= start.ranks or not isinstance(start.settings.get("datamodule") or "", str):
        raise ValueError
    return start


# Steps are read by hand, since `stored.read` takes ten times as long and a trace may have millions.
def _step(entry: Any) -> Step:
    if not isinstance(weights := entry.get("weights"), (str, NoneType)):
        raise ValueError
    batches = list(map(_batch, _holding(entry["batches"], list, {dict})))
    return Step(_count(entry["step"]), _count(entry["epoch"]), batches, weights)


def _batch(entry: Any) -> Batch:
    for loss in _holding(entry["losses"], list, {str}):
        float(loss)
    parts = {name: _part(part) for name, part in entry["parts"].items()}
    return Batch(_count(entry["number"]), parts, _holding(entry["draws"], dict, {str}), entry["losses"])


def _part(entry: Any) -> Part:
    if (indices := entry.get("indices")) is not None:
        _holding(indices, list, {int, str})
    if (data := entry.get("data")) is None:
        return Part(indices)
    count = len(data["samples"].split())
    if indices and len(indices) != count:
        raise ValueError
    sums = _holding(data["fields"], dict, {int}), _holding(data["whole"], dict, {int})
    names = _holding(data["labels"], list, {str}), _holding(data["unread"], list, {str})
    return Part(indices, Data(data["samples"], *sums, *names))


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**62:
        raise ValueError
    return value


def _holding(value: Any, container: type, kinds: set[type]) -> Any:
    """Return `value` if it is that kind of `container`, and each of its members is of one of the `kinds`."""
    members = value.values() if container is dict else value
    if type(value) is not container or not kinds.issuperset(map(type, members)):
        raise ValueError
    return value
