"""Describes a loader for its saved state, and says how a later loader differs from that.

The settings are compared, and the last batch is read again to see that the data goes on. Usually `Epoch`
comes by that batch on its way to the cursor, and checks it there. `read_again` is for when it does not:
between epochs, and when the batches are cut differently than before.
"""

import itertools
from collections.abc import Callable, Iterator

from torch.utils.data import DataLoader, Subset

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.mapped.reader import MapReader
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import Batches, PassPlan, Reader
from lightning_seeds.loading.sequences import has_own_state, length_of, plain_index
from lightning_seeds.loading.state.fingerprints import OTHER_VALUES, LazyFingerprint, step_of
from lightning_seeds.loading.state.format import BatchFingerprint, Cursor, LoaderState, SubclassCursor


def global_batch_size(reader: Reader) -> int | None:
    """The samples that all ranks together take in one batch, or None if that is not known."""
    order, world_size = reader.order, reader.loader_id.world_size
    if order is not None:
        return order.batch_size * (world_size if order.per_rank else order.world_size)
    batch_size = getattr(reader.loader, "batch_size", None)
    return batch_size * world_size if isinstance(batch_size, int) else None


def describe(reader: Reader, cursor: Cursor) -> LoaderState:
    """The state to save for the loader of `reader`, with `cursor` as its position."""
    loader, order, loader_id = reader.loader, reader.order, reader.loader_id
    dataset = loader.dataset if isinstance(loader, DataLoader) else loader
    per_rank, workers = order is None or order.per_rank, reader.workers
    split = None
    if isinstance(dataset, Subset):
        split = digest(list(map(plain_index, itertools.islice(dataset.indices, 1024)))).hex()
    # Indices that have changed since the loader was built are resampled for each epoch. They are no split,
    # and are not saved.
    now, first = reader.rows(), None if order is None else order.first_rows
    return LoaderState(
        length=None if order is None else length_of(dataset),
        split=split,
        global_batch_size=global_batch_size(reader),
        world_size=loader_id.devices if workers and not reader.is_sharded else loader_id.world_size,
        per_rank=per_rank,
        shuffled=None if order is None else order.shuffled,
        workers=max(1, workers.count) if workers else None,
        cursor=Cursor() if per_rank else cursor,
        own_cursors={str(loader_id.rank): cursor} if per_rank else {},
        members=now.members if now and first and now.members == first.members else None,
        order=now.order if now and first and now.order == first.order else None,
        is_opaque=reader.is_opaque,
        pass_length=None if order is None else order.last_length,
        logical_workers=workers,
        sharded_on=loader_id.devices if reader.is_sharded else None,
        is_consecutive=order is not None and order.is_consecutive,
        ids=reader.ids_digest,
    )


def _has_other_rows(saved: LoaderState, reader: Reader, name: str) -> bool:
    """Whether the digest of `Rows` that `name` selects differs from the saved one.

    Where each rank has rows of its own, only those of rank 0 were saved, so only that rank can tell.
    """
    loader_id, rows, was = reader.loader_id, reader.rows(), getattr(saved, name)
    is_own = saved.per_rank or (reader.order is not None and reader.order.per_rank)
    if not (rows and was) or (is_own and (loader_id.rank or saved.world_size != loader_id.world_size)):
        return False
    return bool(getattr(rows, name) != was)


def data_changes(saved: LoaderState, reader: Reader) -> Iterator[str]:
    """A sentence for each change to the data. No resume may go on after such a change."""
    if saved.per_rank and reader.loader_id.rank:
        return  # The saved length is the first rank's.
    now = describe(reader, Cursor())
    if saved.length != now.length:
        yield (
            f"the dataset of the {reader.loader_id} had length {saved.length} and now has {now.length}. "
            "Use the same data."
        )
    elif saved.split != now.split or _has_other_rows(saved, reader, "members"):
        yield (
            f"the {reader.loader_id} holds another split than before, which could put validation data into "
            "training. Make the split in the setup() of a SeededDataModule, or give it a fixed generator."
        )
    elif saved.ids != now.ids:
        yield (
            f"the samples of the {reader.loader_id} have other ids than before, so they would draw "
            "differently. Use the same sample_ids, and the same data in the same order."
        )


def layout_changes(saved: LoaderState, reader: Reader, *, has_new_batch_size: bool = False) -> Iterator[str]:
    """A sentence for each change that is allowed at the end of an epoch, but not within one.

    `has_new_batch_size` says that gradient accumulation makes up for a change of the global batch size.
    """
    now = describe(reader, Cursor())
    fixed = {} if has_new_batch_size else {"global_batch_size": "global batch size (batch_size times ranks)"}
    fixed |= {"workers": "worker count", "shuffled": "shuffle setting"}
    if saved.per_rank or now.per_rank:
        fixed = {"world_size": "world size", **fixed, "per_rank": "own sharding"}
    for name, words in fixed.items():
        if (was := getattr(saved, name)) != getattr(now, name):
            yield (
                f"it was saved within an epoch, when the {words} of the {reader.loader_id} was {was}. "
                f"It is now {getattr(now, name)}, so samples would be lost or repeated. Change it back "
                "until the epoch ends, or resume from an epoch-end checkpoint."
            )
            return
    if saved.sharded_on and not now.sharded_on:
        yield (
            f"it was saved within an epoch, when the workers of the {reader.loader_id} were sharded among "
            f"logical ranks. Pass SeedCallback(logical_ranks={saved.world_size}), or resume from an "
            "epoch-end checkpoint."
        )
    done = saved.cursor_of(reader.loader_id.rank).offset
    if done and now.pass_length and saved.pass_length == now.pass_length + done and not has_new_batch_size:
        yield (
            f"the sampler of the {reader.loader_id} seems to leave out the {done} batches that were done, "
            "and so does its length, so the epoch would end that much too early. Let its __len__ count the "
            "whole epoch, or let it start from 0: lightning-seeds skips those batches."
        )
    if _has_other_rows(saved, reader, "order"):
        yield (
            f"it was saved within an epoch, when the indices of the {reader.loader_id} were in another "
            "order, so samples would be lost or repeated. Arrange them from a fixed seed, or resume from an "
            "epoch-end checkpoint."
        )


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
        return lambda: reader.read(PassPlan(*where, SubclassCursor(None)))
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
    first, second = (_first(reader.read(PassPlan(epoch=0))) for _ in range(2))
    if first and (second is None or first.summary() != second.summary()):
        reader.on_mismatch(
            f"{type(reader.loader).__name__} goes on in each epoch from where the last one left it, and a "
            "resume starts it afresh. So its batches are not the uninterrupted run's. Give it a state_dict "
            "and a load_state_dict, or use a DataLoader."
        )
