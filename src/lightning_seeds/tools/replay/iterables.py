"""Rebuilds batches of an iterable dataset. They have no indices, so it is read from its start up to them."""

import contextlib
import dataclasses
import itertools
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.iterable.reader import IterableReader
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import PassPlan
from lightning_seeds.tools.replay.run_spec import RunSpec


def rebuild(
    reader: IterableReader, spec: RunSpec, epoch: int, numbers: range, *, is_even: bool
) -> tuple[list[Any], int]:
    """One rank's batches with these numbers, or fewer if the pass ends before them, and how many batches the
    epoch was seen to have.

    `is_even` says that no worker ran out before them; a checkpoint may say so too. The workers have then
    taken strict turns, so only those that made these batches need to be read.
    """
    saved = spec.loaders.get(reader.loader_id.name)
    even_for = saved.even_for() if saved and (epoch, numbers.stop) <= spec.reached else 0
    # Some datasets do not start again in each epoch, but go on from where the last one stopped.
    cursors = saved.own_cursors.values() if saved else ()
    goes_on = any(cursor.remembers or cursor.previous_position for cursor in cursors)
    if saved and (workers := saved.workers_then()):
        reader.inherit(workers, is_within_epoch=True)
    if (spec.trainer or {}).get("limit_train_batches"):  # the epochs may have ended before the dataset did
        goes_on |= reader.goes_on_after(has_run_out=False)
    _refuse_if(goes_on or reader.remembers, reader, epoch)
    batches, length = [], numbers.stop
    if is_even or even_for is None or numbers.stop <= even_for:
        batches = _of_own_workers(reader, epoch, numbers)
    if len(batches) < len(numbers):
        batches, length = _of_all_workers(reader, epoch, numbers)
    _refuse_if(reader.remembers, reader, epoch)  # reading it may have shown that only now
    return batches, length


def _refuse_if(goes_on: bool, reader: IterableReader, epoch: int) -> None:
    if epoch and goes_on:
        raise SeedError(
            f"The {reader.loader_id} cannot be replayed after its first epoch: its dataset goes on "
            "from where the epoch before has left it. Let it take the epoch from set_epoch."
        )


def _of_own_workers(reader: IterableReader, epoch: int, numbers: range) -> list[Any]:
    count, found = max(1, reader.workers.count), dict[int, Any]()
    for start in numbers[:count]:
        first, worker = divmod(start, count)
        with contextlib.closing(reader.read_worker(epoch, 0, worker, first)) as own:
            found.update(zip(range(start, numbers.stop, count), own, strict=False))
    return [found[number] for number in numbers if number in found]


def _of_all_workers(own: IterableReader, epoch: int, numbers: range) -> tuple[list[Any], int]:
    """Read every worker of every rank, since a rank whose workers ran out took batches from others."""
    loader_id = dataclasses.replace(own.loader_id, rank=0, ranks_per_device=own.loader_id.world_size)
    reader = IterableReader(own.loader, own.settings, loader_id, own.warn)
    reader.relations, reader.shard_check = own.relations, own.shard_check
    reader.inherit(own.workers, is_within_epoch=True)
    device_steps = reader.device_steps(PassPlan(epoch, dropped=numbers.start))
    batches, length = [], 0
    with contextlib.closing(reader), contextlib.closing(device_steps):
        for length, (of_ranks, _) in enumerate(itertools.islice(device_steps, numbers.stop), 1):
            if type(batch := of_ranks[own.loader_id.rank]) is Failed:
                raise batch.error
            if length > numbers.start:
                batches.append(batch)
    _refuse_if(reader.remembers, own, epoch)
    return batches, length
