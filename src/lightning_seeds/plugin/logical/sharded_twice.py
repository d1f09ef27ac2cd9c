"""Refuses a stream that shards by rank, where its workers are dealt to the ranks as well.

Each device reads the start of the same logical worker, under the same seeds. They must get the same rows.
"""

import contextlib
import dataclasses
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import ChainDataset, DataLoader

from lightning_seeds.errors import SeedError, printable
from lightning_seeds.generators.registry import adapter_for, package_of
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection.contents import leaves, spaced
from lightning_seeds.loading.iterable.reader import IterableReader
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.sequences import unchanged
from lightning_seeds.plugin import distributed

_BATCHES = 2
_MOST_LINES = 4
_MOST_MEMBERS = 8
_OF_RANKS = re.compile(r"(?<![a-z])(rank|world_size|num_replicas)(?![a-z])", re.IGNORECASE)
_NO_CODE = re.compile(r"""\s*(#|def |class |"{3}|'{3})""")


def _first_rows(reader: IterableReader, epoch: int) -> dict[str, bytes]:
    """A digest for each field. An error counts as one, and the real pass will raise it."""
    try:
        with contextlib.closing(reader.read_worker(epoch, 0, 0, 0)) as batches:
            first = list(itertools.islice(batches, _BATCHES))
    except Exception as error:
        return {"error": type(error).__name__.encode()}
    return {path: digest(leaf) for path, leaf in leaves(first, depth=6)}


def _lines(code: Any) -> Iterator[str]:
    with contextlib.suppress(OSError, TypeError):
        lines, first = inspect.getsourcelines(code)
        for number, line in enumerate(lines, first):
            if _OF_RANKS.search(line.partition("#")[0]) and not _NO_CODE.match(line):
                yield f"{inspect.getsourcefile(code)}:{number}: {line.strip()}"


def _rank_code(reader: IterableReader) -> list[str]:
    search = reader.search
    named = [
        text for obj, adapter in search.adapted if adapter.rank_code and (text := adapter.rank_code(obj))
    ]
    classes = [
        cls
        for _, dataset in search.iterables
        for cls in type(dataset).__mro__
        if not adapter_for(cls) and package_of(cls) not in ("torch", "typing", "builtins", "collections")
    ]
    init = getattr(reader.loader, "worker_init_fn", None)
    init = getattr(init, "func", init)
    own = [] if getattr(init, "__name__", "") == "pl_worker_init_function" else [init]
    lines = [line for code in (*classes, *own) for line in _lines(code)]
    return list(dict.fromkeys(named or lines))[:_MOST_LINES]


def check(trainer: Trainer, reader: Reader) -> None:
    """Before the loader's first pass, on all devices."""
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
    loader_id = probe.loader_id
    epoch = probe.settings.varied(loader_id.stage, trainer.current_epoch)
    once = distributed.gather(trainer, _first_rows(probe, epoch))
    if all(theirs == once[0] for theirs in once):
        return
    again = distributed.gather(trainer, _first_rows(probe, epoch))  # a field may hold the time
    steady = [
        path
        for path in set().union(*once)
        if all(a.get(path) == b.get(path) for a, b in zip(once, again, strict=True))
    ]
    if any(theirs.get(path) != once[0].get(path) for path in steady for theirs in once):
        where = (
            "".join(f"\n  {line}" for line in _rank_code(probe)) or " any use of the rank or the world size."
        )
        raise SeedError(
            printable(
                f"The dataset of the {loader_id} reads other rows on each device, so it shards by rank. With "
                f"logical_ranks={loader_id.world_size}, get_worker_info() counts the workers of all ranks, "
                "so it would be sharded twice and lose rows. Let it shard by get_worker_info() alone, from "
                f"the same list of files on each device. Delete the sharding by rank:{where}"
            )
        )
    if len(steady) < len(set().union(*once)):
        warn(
            "It gives other values each time that it is read, so it could not be checked for sharding by "
            "rank, and its batches do not follow the seed. Look for the clock, or a source that moves on."
        )
