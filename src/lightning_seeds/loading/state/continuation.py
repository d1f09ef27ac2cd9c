"""Checks that a resumed loader continues the checkpoint's data, by reading its last batch again.

Usually `Epoch` comes by that batch on its way to the cursor, and checks it there. This module is for when it
does not: between epochs, and when the batches are cut differently than before.
"""

from collections.abc import Callable

from lightning_seeds.loading.mapped.reader import MapReader
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import Batches, Reader
from lightning_seeds.loading.state.compatibility import global_batch_size
from lightning_seeds.loading.state.fingerprints import OTHER_VALUES, LazyFingerprint, step_of
from lightning_seeds.loading.state.format import BatchFingerprint, LoaderState, SubclassCursor
from lightning_seeds.loading.state.own_state import has_own_state


def has_same_batches(saved: LoaderState, reader: Reader) -> bool:
    """Whether the samples are cut into batches and sharded as they were when `saved` was made."""
    is_consecutive = reader.order is not None and reader.order.is_consecutive
    now = global_batch_size(reader), reader.loader_id.world_size, is_consecutive
    return (saved.global_batch_size, saved.world_size, saved.is_consecutive) == now


def is_restored_by_user(reader: Reader) -> bool:
    """Whether a batch that is read again would move a state that the user may just have loaded."""
    return reader.order is not None and not reader.num_workers and has_own_state(reader.loader.dataset)


def _way_to_read(
    saved: LoaderState, fingerprint: BatchFingerprint, reader: Reader
) -> Callable[[], Batches] | None:
    """A function that reads the fingerprint's batch without running a sampler of the user's, or None."""
    order, where = reader.order, (fingerprint.epoch, fingerprint.cycle, fingerprint.offset - 1)
    if order is None or ((saved.per_rank or order.per_rank) and not has_same_batches(saved, reader)):
        return None
    if isinstance(reader, MapReader):
        step = step_of(fingerprint)
        return step and (lambda: reader.read_steps(*where, iter([step])))
    if order.shuffled is not None and order.shuffled == saved.shuffled and has_same_batches(saved, reader):
        return lambda: reader.read(*where, SubclassCursor(None))
    return None


def _first(batches: Batches) -> LazyFingerprint | None:
    """The fingerprint of the first of `batches`, which are then closed."""
    batch, _ = next(batches, (None, None))
    lazy_fingerprint = None if batch is None or type(batch) is Failed else LazyFingerprint(batch)
    batches.close()
    return lazy_fingerprint


def read_again(
    saved: LoaderState, fingerprint: BatchFingerprint, reader: Reader, *, may_be_changed: bool
) -> None:
    """Read the fingerprint's batch outside any pass, and report it if it differs.

    All ranks read it, since a collate function may wait for the others. `may_be_changed` says that other
    values alone prove nothing, as when hooks set the dataset up for each epoch. The batch is then read twice,
    and a difference between those two readings shows that the dataset remembers.
    """
    if (read := _way_to_read(saved, fingerprint, reader)) is None:
        return
    try:
        first = _first(read())
        is_same = first is None or first.shows(fingerprint)
        # All ranks must read equally often. They may stop after one reading only if they all read the same
        # batch, and so know each other's result.
        is_shared = reader.loader_id.world_size == 1 or (isinstance(reader, MapReader) and not saved.per_rank)
        if may_be_changed and first and not (is_same and is_shared):
            second = _first(read())
            is_same |= second is None or first.summary() == second.summary()
    finally:
        # Persistent workers must copy the dataset after the epoch's hooks have run, and not now.
        reader.close()
    if not is_same and fingerprint.rank == reader.loader_id.rank:
        reader.on_mismatch(OTHER_VALUES)


def start_twice(reader: Reader) -> None:
    """Start the same pass of an opaque loader twice, and report it if the first batches differ."""
    first, second = (_first(reader.read(0, 0)) for _ in range(2))
    if first and (second is None or first.summary() != second.summary()):
        reader.on_mismatch(
            f"{type(reader.loader).__name__} goes on in each epoch from where the last one left it, and a "
            "resume starts it afresh. So its batches are not the uninterrupted run's. Give it a state_dict "
            "and a load_state_dict, or use a DataLoader."
        )
