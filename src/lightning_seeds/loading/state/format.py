"""The dataclasses that make up a loader's saved state. docs/internals/resume.md lists their keys.

Checkpoints of earlier releases must keep opening, so a key never changes, even where its field was renamed. A
key that no field has any more, such as `is_collated_purely`, is ignored.
"""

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

    count: int  # The number of batches that it has given in this pass.
    state: Any  # The dataset's state before the last of those. It is None if that was the first.
    check: str  # Digests of the state after that batch. A resume must arrive at one of them.
    content: str | None = optional()  # A digest of the batch itself, which a resume must give again too.


@dataclass(frozen=True)
class IterableCursor:
    """Where all the workers of a rank stand, and whose batch comes next."""

    workers: list[WorkerCursor | None] = stored_as("bookmarks")
    next_worker: int = stored_as("turn", default=0)

    def __post_init__(self) -> None:
        if self.next_worker >= len(self.workers):
            stored.damaged("turn" if self.workers else "bookmarks", self.next_worker if self.workers else [])


@dataclass(frozen=True)
class ShardedCursor:
    """Where each logical rank of a device stands, if the workers are sharded among logical ranks."""

    ranks: dict[str, IterableCursor]


@dataclass(frozen=True)
class LogicalWorkers:
    """The workers with which each rank reads an iterable dataset."""

    count: int  # If it is 0, the dataset itself is read, in the main process.
    is_persistent: bool
    prefetch: int
    is_inherited: bool = False  # They come from a checkpoint, in place of the loader's own.


@dataclass(frozen=True)
class OwnPosition:
    """What a loader's own `state_dict` gave after a batch of an iterable dataset."""

    state: Any
    before: Any  # The state before that batch, or None if it was the first of a pass.
    check: str  # A digest of the batch, which is read again to test the state.
    suffices: bool  # The state is a real position, and nothing was drawn that it would leave out.


@dataclass(frozen=True)
class SubclassCursor:
    """Where a DataLoader subclass stands. It has a cursor only if it gives one batch for each it takes."""

    inner: IterableCursor | ShardedCursor | None
    own: OwnPosition | None = optional()
    # Its `__iter__` is a generator, whose local variables only a fast-forward brings back.
    needs_fast_forward: bool = optional(False)


PassCursor = IterableCursor | ShardedCursor | SubclassCursor


def _joined(parts: list[PassCursor | None], ranks: int) -> PassCursor | None:
    """Join the devices' cursors into one for all `ranks` logical ranks, or return None if one is missing."""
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
    """Identifies the last batch that one rank was given. `LazyFingerprint` makes `digest` and `sums`."""

    epoch: int
    cycle: int
    offset: int
    rank: int
    digest: str
    sums: list[float]
    # With the indices and their repeat counts, the batch can be fetched under any layout.
    indices: list[Any] | None = optional()
    repeats: list[int] | None = optional()


@dataclass(frozen=True)
class Cursor:
    """What a loader needs to go on, besides its epoch and the count of batches done."""

    cycle: int | None = optional()  # The number of the pass within the epoch.
    offset: int | None = optional()  # The batches that are done in that pass.
    # A digest of how that pass began.
    first_digest: str | None = optional(key="opening", written_with="cycle")
    within: PassCursor | None = optional(key="mark", written_with="cycle")  # What the reader needs to skip.
    previous_position: PreviousPosition | None = optional(key="tail")
    remembers: bool = optional(False)  # Starting a pass changes the dataset, as a shuffle in place does.
    keeps_iterator: bool = optional(False)  # The loader reads on from one iterator in each epoch.
    # Release 0.1.0 saved none of the following.
    fingerprint: BatchFingerprint | None = optional(key="witness")
    sampler_numbers: dict[str, int] | None = optional()  # See `SamplerRunner.first_numbers`.
    # In every pass so far, no worker ran out before this many batches, so replay knows which worker gave each
    # of them. It is None if none has run out yet.
    even_for: int | None = optional()
    # It covers `within` and `previous_position`. They hold the user's own state, which we cannot validate.
    checksum: str | None = optional(key="seal")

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
    """One loader's cursor, and the facts about its data and layout that the cursor depends on."""

    length: int | None
    split: str | None  # A digest of a Subset's first indices.
    global_batch_size: int | None
    world_size: int
    per_rank: bool  # Each rank reads a sequence of its own.
    shuffled: bool | None  # It is None if only the sampler knows the order.
    workers: int | None  # Only an iterable dataset has them.
    cursor: Cursor = stored_as("place")
    # If `per_rank`, each rank's cursor is here, and `cursor` is empty.
    own_cursors: dict[str, Cursor] = stored_as("own_places")
    # Release 0.1.0 saved none of the following.
    # This and `order` are as in `Rows`. Each is None if it has changed during the run.
    members: str | None = optional()
    order: str | None = optional()
    is_opaque: bool | None = optional()  # The loader was iterated as it is.
    pass_length: int | None = optional()  # A custom sampler's length, in batches.
    logical_workers: LogicalWorkers | None = optional()  # Only an iterable dataset has them.
    # The number of devices, if those workers were sharded among logical ranks.
    sharded_on: int | None = optional(key="dealt_on")
    # As in `Order`. Up to release 0.2.0, every sampler's indices were interleaved.
    is_consecutive: bool = optional(False)
    ids: str | None = optional()  # Under `sample_ids`, a digest of a few ids.

    def __post_init__(self) -> None:
        for cursor in (self.cursor, *self.own_cursors.values()):
            cursor.verify_checksum()

    def cursor_of(self, rank: int) -> Cursor:
        """The cursor that `rank` resumes from. If none was saved, it is empty, which means a fast-forward."""
        own, everyone = self.own_cursors.get(str(rank)), list(self.own_cursors.values())
        if not (self.sharded_on and everyone):
            return own or self.cursor
        # The logical ranks may be on other devices now, and all devices must either skip or fast-forward. So
        # each gets the cursors of all ranks.
        first = everyone[0]
        earlier = [cursor.previous_position.within for cursor in everyone if cursor.previous_position]
        previous = _joined(earlier, self.world_size)
        return Cursor(
            first.cycle,
            first.offset,
            own.first_digest if own else None,
            _joined([cursor.within for cursor in everyone], self.world_size),
            first.previous_position and dataclasses.replace(first.previous_position, within=previous),
            any(cursor.remembers for cursor in everyone),
            first.keeps_iterator,
            own.fingerprint if own else None,
        )

    def even_for(self) -> int | None:
        """The least `Cursor.even_for` of all ranks, or 0 if it was not saved for each of them."""
        if not self.logical_workers or len(self.own_cursors) != (self.sharded_on or self.world_size):
            return 0
        return min((c.even_for for c in self.own_cursors.values() if c.even_for is not None), default=None)

    def workers_then(self) -> LogicalWorkers | None:
        """The logical workers of the run that saved this state.

        Release 0.1.0 saved only their count. A dataset that went on across epochs shows that they were
        persistent.
        """
        if self.logical_workers or not self.workers:
            return self.logical_workers
        has_gone_on = any(
            cursor.remembers or cursor.previous_position for cursor in self.own_cursors.values()
        )
        return LogicalWorkers(self.workers, has_gone_on, 2)


@dataclass(frozen=True)
class _Version:
    """The part of a state that is read first, since a newer format may have none of the other keys."""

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
    sample_ids: str | None = optional()  # See `Settings.stored_ids`.

    @classmethod
    def of(cls, settings: Settings, epoch: int, batches: int, loaders: dict[str, LoaderState]) -> DataState:
        chosen = settings.seed, dict(settings.streams), dict(settings.scopes)
        return cls(STATE_VERSION, STREAM_VERSION, *chosen, epoch, batches, loaders, settings.stored_ids)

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
        """A sentence for each way in which `settings` would give other draws than the saved ones."""
        if self.seed != settings.seed:
            yield (
                f"it was made with seed {self.seed}, and this run has seed {settings.seed}, whose split "
                f"could put validation data into training. Use seed_everything({self.seed})."
            )
        if self.streams != dict(settings.streams):
            ours = dict(settings.streams)
            yield f"it was made with other streams than {ours}. Pass streams={self.streams}."
        if self.sample_ids != settings.stored_ids:
            yield (
                f"its sample_ids was {self.sample_ids!r}, and this run's is {settings.stored_ids!r}, so the "
                "samples would draw differently. Pass the sample_ids that it was made with."
            )
