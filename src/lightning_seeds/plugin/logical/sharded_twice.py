"""Refuses an iterable dataset that shards itself by rank, under logical ranks.

There `get_worker_info()` counts the workers of all ranks, so sharding by worker already divides the data. A
dataset that also shards by rank would lose rows. To find out, each device reads the start of the same logical
worker under the same seeds. All must get the same rows.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable

from lightning.pytorch import Trainer
from torch.utils.data import ChainDataset, DataLoader

from lightning_seeds.errors import SeedError, printable
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection.contents import leaves, spaced
from lightning_seeds.loading.iterable.reader import IterableReader
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.sequences import unchanged
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.logical.layout import REAL_RANKS

_BATCHES = 2
_MOST_MEMBERS = 8


def _first_rows(reader: IterableReader, epoch: int) -> dict[str, bytes]:
    """A digest of each field of the first batches. An error counts as a field. The real pass raises it."""
    try:
        with contextlib.closing(reader.read_worker(epoch, 0, 0, 0)) as batches:
            first = list(itertools.islice(batches, _BATCHES))
    except Exception as error:
        return {"error": type(error).__name__.encode()}
    return {path: digest(leaf) for path, leaf in leaves(first, depth=6)}


def _sharding_by_rank(reader: IterableReader) -> str:
    """Where the user should look for the sharding by rank. A library's adapter may know the very call."""
    search = reader.search
    calls = [
        text for obj, adapter in search.adapted if adapter.rank_code and (text := adapter.rank_code(obj))
    ]
    classes = dict.fromkeys(type(dataset).__name__ for _, dataset in search.iterables)
    anywhere = f"any use of the rank or the world size in {', '.join(classes)} or a worker_init_fn."
    return "; ".join(dict.fromkeys(calls)) or anywhere


def check(trainer: Trainer, reader: Reader) -> None:
    """Raise a `SeedError` if the dataset shards by rank. All devices call this before the first pass."""
    assert reader.workers
    loader_id = dataclasses.replace(reader.loader_id, rank=0, workers=reader.workers.count)
    probes = [IterableReader(reader.loader, reader.settings, loader_id, unchanged)]
    probes[0].relations = reader.relations
    # The first rows of a chain say nothing of its later members.
    chains = (chain.datasets for _, chain in probes[0].search.iterables if isinstance(chain, ChainDataset))
    later = [member for members in chains if isinstance(members, (list, tuple)) for member in members[1:]]
    for number in spaced(min(distributed.gather(trainer, len(later))), _MOST_MEMBERS):
        member = DataLoader(later[number], None, num_workers=min(1, reader.num_workers))
        probes.append(IterableReader(member, reader.settings, loader_id, unchanged))
    for probe in probes:
        _compare(trainer, probe, reader.warn)


def _compare(trainer: Trainer, probe: IterableReader, warn: Callable[[str], None]) -> None:
    """Compare the devices' first rows, leaving out fields that differ between two reads on one device."""
    loader_id = probe.loader_id
    epoch = probe.settings.varied(loader_id.stage, trainer.current_epoch)
    once = distributed.gather(trainer, _first_rows(probe, epoch))
    if all(theirs == once[0] for theirs in once):
        return
    again = distributed.gather(trainer, _first_rows(probe, epoch))  # A field may hold the time, or the like.
    steady = [
        path
        for path in set().union(*once)
        if all(a.get(path) == b.get(path) for a, b in zip(once, again, strict=True))
    ]
    if any(theirs.get(path) != once[0].get(path) for path in steady for theirs in once):
        raise SeedError(
            printable(
                f"The dataset of the {loader_id} reads other rows on each device, so it shards by rank. With "
                f"logical_ranks={loader_id.world_size}, get_worker_info() counts the workers of all ranks, "
                "so it would be sharded twice and lose rows. Let it shard by get_worker_info() alone, from "
                f"the same list of files on each device. Delete the sharding by rank: "
                f"{_sharding_by_rank(probe)}\n{REAL_RANKS}"
            )
        )
    if len(steady) < len(set().union(*once)):
        warn(
            "It gives other values each time that it is read, so it could not be checked for sharding by "
            "rank, and its batches do not follow the seed. Keep the clock out of its rows, and read from a "
            "source that gives the same rows each time."
        )
