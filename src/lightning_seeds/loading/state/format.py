"""The saved state of loaders. docs/resume.md lists its keys."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.digest import digest
from lightning_seeds.keys.tree import STREAM_VERSION
from lightning_seeds.loading.state import stored
from lightning_seeds.loading.state.stored import optional, stored_as

STATE_VERSION = 2


@dataclass(frozen=True)
class WorkerCursor:
    """Where one worker stands in an iterable dataset that has a `state_dict`."""

    count: int  # of the batches that it has given in this pass
    state: Any  # the dataset's, from before the last of those. None if that was the first
    check: str  # digests of what came of that batch, one of which it must give again
    content: str | None = optional()  # a digest of the batch itself, which it must give too


@dataclass(frozen=True)
class IterableCursor:
    """Where all workers stand, and whose batch comes next."""

    workers: list[WorkerCursor | None] = stored_as("bookmarks")
    turn: int = 0

    def __post_init__(self) -> None:
        if self.turn >= len(self.workers):
            stored.damaged("turn" if self.workers else "bookmarks", self.turn if self.workers else [])


@dataclass(frozen=True)
class ShardedCursor:
    """The same for each logical rank of a device, where the workers are dealt to those."""

    ranks: dict[str, IterableCursor]


@dataclass(frozen=True)
class LogicalWorkers:
    """The workers that each rank reads an iterable with."""

    count: int  # with none, the dataset itself is read, in the main process
    is_persistent: bool
    prefetch: int
    is_inherited: bool = False  # from a checkpoint, in place of the loader's own


@dataclass(frozen=True)
class OwnPosition:
    """The `state_dict` of an iterable's loader, after a batch."""

    state: Any
    before: Any  # the state before that batch, or None if it was a pass's first
    check: str  # a digest of the batch, which is read again to test the state
    suffices: bool  # the state is a real position, and nothing has been drawn that it would leave out


@dataclass(frozen=True)
class SubclassCursor:
    """Where a DataLoader subclass stands that gives one batch for each that it takes."""

    inner: IterableCursor | ShardedCursor | None
    own: OwnPosition | None = optional()
    # Its `__iter__` is a generator, whose local variables only a fast-forward brings back.
    needs_fast_forward: bool = optional(False)


PassCursor = IterableCursor | ShardedCursor | SubclassCursor


def _joined(parts: list[PassCursor | None], ranks: int) -> PassCursor | None:
    """One cursor for all `ranks` from those of the devices. None if a rank's is missing."""
    if outer := [part for part in parts if isinstance(part, SubclassCursor)]:
        inner = _joined([part.inner for part in outer], ranks)
        needs_fast_forward = any(part.needs_fast_forward for part in outer)
        return SubclassCursor(inner, None, needs_fast_forward) if isinstance(inner, ShardedCursor) else None
    found = {
        rank: own for part in parts if isinstance(part, ShardedCursor) for rank, own in part.ranks.items()
    }
    return ShardedCursor(found) if len(found) == ranks else None


@dataclass(frozen=True)
class PreviousPosition:
    """The last batch of an earlier epoch, for a dataset that goes on from there in the next."""

    epoch: int
    cycle: int
    offset: int
    within: PassCursor | None = stored_as("mark")


@dataclass(frozen=True)
class BatchFingerprint:
    """The last batch that one rank was given. See `fingerprint.LazyFingerprint` for `digest` and `sums`."""

    epoch: int
    cycle: int
    offset: int
    rank: int
    digest: str
    sums: list[float]
    indices: list[Any] | None = optional()  # with these two it can be fetched under any layout
    repeats: list[int] | None = optional()


@dataclass(frozen=True)
class Cursor:
    """What a loader needs to go on, besides its epoch and the count of batches done."""

    cycle: int | None = optional()  # the pass within the epoch
    offset: int | None = optional()  # the batches done in that pass
    first_digest: str | None = optional(
        key="opening", written_with="cycle"
    )  # a digest of how that pass began
    within: PassCursor | None = optional(key="mark", written_with="cycle")
    previous_position: PreviousPosition | None = optional(key="tail")
    remembers: bool = optional(False)  # starting a pass changes the dataset, as an in-place shuffle does
    keeps_iterator: bool = optional(False)  # the loader reads on from one iterator in each epoch
    # Release 0.1.0 saved none of the following.
    fingerprint: BatchFingerprint | None = optional(key="witness")
    sampler_numbers: dict[str, int] | None = optional()  # see `SamplerRunner.first_numbers`
    even_for: int | None = optional()  # no pass so far had a worker end before so many batches
    checksum: str | None = optional(
        key="seal"
    )  # of `within` and `previous_position`, since only their owner knows a state's keys

    def __post_init__(self) -> None:
        if (self.cycle is None) != (self.offset is None):
            stored.damaged("cycle" if self.cycle is None else "offset")

    def _digest(self) -> str | None:
        held = [self.within, self.previous_position]
        return digest(stored.write(held)).hex() if any(held) else None

    def with_checksum(self) -> Cursor:
        return dataclasses.replace(self, checksum=self._digest())

    def verify_checksum(self) -> None:
        if self.checksum not in (None, self._digest()):
            stored.damaged("mark", stored.write(self.within or self.previous_position))


@dataclass(frozen=True)
class LoaderState:
    """One loader's data and layout, which must stay for its cursor to mean the same, and that cursor."""

    length: int | None
    split: str | None  # a digest of a Subset's first indices
    global_batch_size: int | None
    world_size: int
    per_rank: bool  # each rank reads a sequence of its own
    shuffled: bool | None  # None: only its sampler knows the order
    workers: int | None  # of an iterable
    cursor: Cursor = stored_as("place")
    own_cursors: dict[str, Cursor] = stored_as("own_places")  # by rank, in place of `cursor` if `per_rank`
    # Release 0.1.0 saved none of the following.
    members: str | None = optional()  # as in `Rows`. None if the indices have changed during the run
    order: str | None = optional()
    is_opaque: bool | None = optional()  # it was iterated as it is, since we cannot do its work
    pass_length: int | None = optional()  # in batches, of a custom sampler
    logical_workers: LogicalWorkers | None = optional()  # of an iterable
    sharded_on: int | None = optional(
        key="dealt_on"
    )  # the number of devices, if those workers are dealt to logical ranks
    # As in `Order`. Up to release 0.2.0, every sampler's indices were interleaved.
    is_consecutive: bool = optional(False)

    def __post_init__(self) -> None:
        for cursor in (self.cursor, *self.own_cursors.values()):
            cursor.verify_checksum()

    def cursor_of(self, rank: int) -> Cursor:
        """A rank that has none is fast-forwarded."""
        own, everyone = self.own_cursors.get(str(rank)), list(self.own_cursors.values())
        if not (self.sharded_on and everyone):
            return own or self.cursor
        # The devices may have changed, and must all take the same way.
        first = everyone[0]
        tails = _joined(
            [cursor.previous_position.within for cursor in everyone if cursor.previous_position],
            self.world_size,
        )
        return Cursor(
            first.cycle,
            first.offset,
            own.first_digest if own else None,
            _joined([cursor.within for cursor in everyone], self.world_size),
            first.previous_position and dataclasses.replace(first.previous_position, within=tails),
            any(cursor.remembers for cursor in everyone),
            first.keeps_iterator,
            own.fingerprint if own else None,
        )

    def even_for(self) -> int | None:
        """That of all ranks. It is 0 where it is not on record."""
        if not self.logical_workers or len(self.own_cursors) != (self.sharded_on or self.world_size):
            return 0
        return min((c.even_for for c in self.own_cursors.values() if c.even_for is not None), default=None)

    def workers_then(self) -> LogicalWorkers | None:
        """Release 0.1.0 saved their count alone. A dataset that went on shows that they were persistent."""
        if self.logical_workers or not self.workers:
            return self.logical_workers
        has_gone_on = any(
            cursor.remembers or cursor.previous_position for cursor in self.own_cursors.values()
        )
        return LogicalWorkers(self.workers, has_gone_on, 2)


@dataclass(frozen=True)
class _Version:
    """Read before all else, since a newer format may have none of the other keys."""

    version: int
    stream_version: int = optional(0)


@dataclass(frozen=True)
class DataState:
    """The settings, and the position of each training loader."""

    version: int
    stream_version: int
    seed: int
    streams: dict[str, int]
    scopes: dict[str, str]
    epoch: int
    batches: int
    loaders: dict[str, LoaderState]

    @classmethod
    def of(cls, settings: Settings, epoch: int, batches: int, loaders: dict[str, LoaderState]) -> DataState:
        streams, scopes = dict(settings.streams), dict(settings.scopes)
        return cls(STATE_VERSION, STREAM_VERSION, settings.seed, streams, scopes, epoch, batches, loaders)

    @classmethod
    def read(cls, state: object) -> DataState:
        formats = stored.read(_Version, state)
        for name, known in (("version", STATE_VERSION), ("stream_version", STREAM_VERSION)):
            if (saved := getattr(formats, name)) > known:
                raise SeedError(
                    f"The state was saved by a newer lightning-seeds: its {name} is {saved}, "
                    f"and this release reads up to {known}. Upgrade lightning-seeds."
                )
        return stored.read(cls, state)

    def seed_changes(self, settings: Settings) -> Iterator[str]:
        if self.seed != settings.seed:
            yield (
                f"it was made with seed {self.seed}, and this run has seed {settings.seed}, whose split "
                f"could put validation data into training. Use seed_everything({self.seed})."
            )
        if self.streams != dict(settings.streams):
            ours = dict(settings.streams)
            yield f"it was made with other streams than {ours}. Pass streams={self.streams}."
