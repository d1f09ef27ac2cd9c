"""Tests that a resumed loader continues the checkpoint's data, where `Epoch` cannot do so on its way."""

from collections.abc import Callable

from lightning_seeds.loading.mapped.reader import MapReader
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import Batches, Reader
from lightning_seeds.loading.state.compatibility import global_batch_size
from lightning_seeds.loading.state.fingerprints import OTHER_VALUES, LazyFingerprint, step_of
from lightning_seeds.loading.state.format import BatchFingerprint, LoaderState, SubclassCursor
from lightning_seeds.loading.state.own_state import has_own_state


def has_same_batches(saved: LoaderState, reader: Reader) -> bool:
    """Whether the samples are cut into batches and dealt out as they were."""
    is_consecutive = reader.order is not None and reader.order.is_consecutive
    now = global_batch_size(reader), reader.loader_id.world_size, is_consecutive
    return (saved.global_batch_size, saved.world_size, saved.is_consecutive) == now


def is_restored_by_user(reader: Reader) -> bool:
    """Whether a batch that is read again would move a state that the user may just have loaded."""
    return reader.order is not None and not reader.num_workers and has_own_state(reader.loader.dataset)


def _way_back(
    saved: LoaderState, fingerprint: BatchFingerprint, reader: Reader
) -> Callable[[], Batches] | None:
    """How to read the witness's batch without running a sampler of the user's, if there is a way."""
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
    batch, _ = next(batches, (None, None))
    lazy_fingerprint = None if batch is None or type(batch) is Failed else LazyFingerprint(batch)
    batches.close()
    return lazy_fingerprint


def read_again(
    saved: LoaderState, fingerprint: BatchFingerprint, reader: Reader, *, may_be_changed: bool
) -> None:
    """Read the witness's batch apart from any pass, and report if it differs. All ranks read it, since a
    collate function may wait for the others.

    `may_be_changed`: hooks may set the dataset up for each epoch, so other values alone prove nothing. It
    remembers, though, if a second reading differs from the first.
    """
    if (read := _way_back(saved, fingerprint, reader)) is None:
        return
    try:
        first = _first(read())
        is_same = first is None or first.shows(fingerprint)
        # The ranks must read equally often. They know each other's verdict only if they read one batch.
        is_shared = reader.loader_id.world_size == 1 or (isinstance(reader, MapReader) and not saved.per_rank)
        if may_be_changed and first and not (is_same and is_shared):
            second = _first(read())
            is_same |= second is None or first.summary() == second.summary()
    finally:
        reader.close()  # persistent workers must copy the dataset after the epoch's hooks
    if not is_same and fingerprint.rank == reader.loader_id.rank:
        reader.on_mismatch(OTHER_VALUES)


def start_twice(reader: Reader) -> None:
    """For a loader that we can only iterate: report it if a pass depends on the passes before it."""
    first, second = (_first(reader.read(0, 0)) for _ in range(2))
    if first and (second is None or first.summary() != second.summary()):
        reader.on_mismatch(
            f"{type(reader.loader).__name__} goes on in each epoch from where the last one left it, and a "
            "resume starts it afresh. So its batches are not the uninterrupted run's. Give it a state_dict "
            "and a load_state_dict, or use a DataLoader."
        )
