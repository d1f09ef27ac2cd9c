"""Describes a loader for its saved state, and says how a later loader differs from that."""

import itertools
from collections.abc import Iterator

from torch.utils.data import DataLoader, Subset

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.sequences import length_of, plain_index
from lightning_seeds.loading.state.format import Cursor, LoaderState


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
    now, first = reader.rows(), reader.first_rows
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
                f"It is now {getattr(now, name)}, so samples would be lost or repeated. Go back to {was} "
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
