"""Checks that the ranks share a loader's samples as they should, with none lost and none read twice.

Most of these functions exchange values between the ranks, so all ranks must call them.
"""

import itertools
from collections.abc import Hashable

from lightning.pytorch import Trainer
from torch.utils.data import DistributedSampler, SequentialSampler

from lightning_seeds.errors import SeedError, with_cause
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection import copies
from lightning_seeds.loading.inspection.contents import content_digest
from lightning_seeds.loading.iterable import shuffles
from lightning_seeds.loading.order.indices import FIRST_UNITS, Order
from lightning_seeds.loading.order.samplers import shards_itself
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private.trainer import overfits

# Only so many ranks, and so many workers of each, are compared. They show an overlap as well as all would.
_COMPARED_SHARDS = 4


def check_sharding(trainer: Trainer, reader: Reader) -> None:
    """Before a loader's first pass, check that ranks which share one order have the same dataset."""
    order, loader_id = reader.order, reader.loader_id
    if order is None or order.world_size == 1:
        return
    if order.is_sharded:
        sizes = distributed.gather(trainer, (length_of(reader.loader.dataset), length_of(order)))
        if len({size for size, _ in sizes}) > 1 or (loader_id.stage != "predict" and len(set(sizes)) > 1):
            raise SeedError(
                f"The {loader_id} has another dataset or sampler length on each rank ({sizes[:8]}), so "
                "sharding it would lose samples. Give all ranks the same data. If each rank already holds "
                "its own share, pass Trainer(use_distributed_sampler=False)."
            )
        is_training = loader_id.stage == "train" and not overfits(trainer)
        if is_training and loader_id.devices > 1 and order.shuffled is False:
            reader.warn(
                "It has shuffle=False, and is read in order. Without lightning-seeds, Lightning would "
                "shuffle it under DDP. Pass shuffle=True if you relied on that."
            )
    if not order.per_rank and (difference := _difference(trainer, reader)):
        text = (
            f"The ranks' copies of its dataset differ: {difference}. Each rank takes its share by position, "
            "so some rows are read twice and others never. Sort file lists, and make splits from one seed. "
            "If each rank holds its own rows, pass Trainer(use_distributed_sampler=False)."
        )
        reader.warn(with_cause(text, "the ranks' datasets differ"))


def check_batch_order(reader: Reader, earlier: bytes | None, *, is_over: bool) -> bytes | None:
    """Warn if a batch sampler relied on the shuffled sampler that Lightning would have put inside it.

    A batch sampler that gets its indices in order may still shuffle them by itself, so its first batches
    decide. It does not shuffle if they are in order, or if they equal those of the epoch before. This returns
    their digest, which the next epoch's call takes as `earlier`. `is_over` says that the epoch has ended.
    """
    order = reader.order
    if order is None or not order.is_sharded or not (is_over or len(order.first_units) == FIRST_UNITS):
        return None
    inner = getattr(order.sampler, "sampler", None) if order.path == "batch_sampler" else None
    if not isinstance(inner, (SequentialSampler, range, list)) or reader.settings.declaration([order.path]):
        return None
    indices, batches = list(itertools.chain(*order.first_units)), content_digest(order.first_units)
    is_in_order = digest(indices) == digest(list(itertools.islice(inner, len(indices))))
    if is_in_order or batches == earlier:
        reader.warn(
            "Its batch sampler takes the indices in order. Without lightning-seeds, Lightning would give it "
            "a shuffled sampler under DDP. Give it a RandomSampler if you relied on that; if not, declare "
            "scopes={'batch_sampler': 'shared'}."
        )
    return batches


def _columns(reader: Reader) -> dict[str, copies.Column]:
    return reader.inspect(copies.columns_of) or {}


def _difference(trainer: Trainer, reader: Reader) -> str | None:
    """The first way in which another rank's dataset differs from rank 0's."""
    ours = _columns(reader)
    if len(set(distributed.gather(trainer, digest(ours)))) == 1:
        return None
    first, *others = distributed.gather(trainer, ours)
    found = (
        f"on rank {n}, {way}" for n, other in enumerate(others, 1) for way in copies.differences(first, other)
    )
    return next(found, None)


def check_first_batches(trainer: Trainer, readers: list[Reader], epoch: int) -> None:
    """After an epoch's first step, check that a sampler of the user's began alike on all ranks.

    We shard such a sampler by running it on each rank and taking a share, which needs the same order
    everywhere.
    """
    for reader in readers:
        order, loader_id = reader.order, reader.loader_id
        if order is None or order.shuffled is not None or not order.is_sharded:
            continue
        # The first digest treats all custom objects as equal, so a difference in it is certain. The second
        # looks inside them, where a mere cache may differ, so it gives only a warning.
        ours = reader.first_digests.get((epoch, 0)), content_digest(order.first_units[: order.world_size])
        first_digests, contents = map(set, zip(*distributed.gather(trainer, ours), strict=True))
        if None in first_digests or len(first_digests) == len(contents) == 1:
            continue
        text = (
            "gives each rank another order, so sharding it would lose samples. If it shards itself, pass "
            "Trainer(use_distributed_sampler=False). If not, let it draw from a generator that it holds, or "
            "from current_seeds()."
        )
        if len(first_digests) > 1:
            raise SeedError(f"The sampler of the {loader_id} {text}")
        reader.warn(f"Its sampler {text}")


def _own_order(order: Order, *, is_over: bool) -> Hashable | None:
    """A value that is equal on two ranks that read the same indices. None if it is too early to tell."""
    if type(order.sampler) is DistributedSampler:
        return order.rank, order.world_size
    if order.shuffled is None and (is_over or len(order.first_units) == FIRST_UNITS):
        return content_digest(order.first_units)
    return None


def check_peers(trainer: Trainer, reader: Reader, *, is_over: bool) -> None:
    """Warn if a sampler of the user's gives two ranks the same rows.

    Those ranks get different augmentations and dropout, which is wrong if they are model-parallel peers.
    """
    order = reader.order
    if order is None or not order.per_rank or reader.settings.declaration([order.path]):
        return
    everyone = distributed.gather(trainer, (reader.loader_id.rank, _own_order(order, is_over=is_over)))
    first_with = {key: rank for rank, key in reversed(everyone)}
    peers = [(first_with[key], rank) for rank, key in everyone if key is not None and first_with[key] != rank]
    if not peers:
        return
    datasets = dict(distributed.gather(trainer, (reader.loader_id.rank, digest(_columns(reader)))))
    if datasets[peers[0][0]] != datasets[peers[0][1]]:
        return
    own = f"If each should read its own, declare scopes={{{order.path!r}: 'rank'}}. "
    text = (
        f"Its sampler gives ranks {peers[0][0]} and {peers[0][1]} the same indices, and each draws its own "
        f"augmentations and dropout for them. If that is meant, declare scopes={{{order.path!r}: 'shared'}}. "
        f"{own if order.shuffled is None else ''}If they are model-parallel peers and must draw alike, let "
        "the strategy's distributed_sampler_kwargs give the data-parallel rank and size."
    )
    reader.warn(with_cause(text, f"peers by {order.path}"))


def check_own_rows(trainer: Trainer, reader: Reader) -> None:
    """Warn if ranks that should each hold their own rows hold the same ones.

    It is called if a data hook has made a generator with no seed. Without the plugin that differs by rank,
    and the user may have relied on it. With the plugin it gets one seed on all ranks.
    """
    order, loader_id = reader.order, reader.loader_id
    if (
        loader_id.devices == 1
        or reader.is_sharded
        or (order is not None and (not order.per_rank or shards_itself(order.sampler)))
    ):
        return
    if order is None:
        ours: Hashable = next(iter(reader.first_digests.values()), None)
    else:
        columns = {path: column for path, column in _columns(reader).items() if column.has_row_per_sample}
        ours = digest(columns) if columns else None
    if set(distributed.gather(trainer, ours)) == {ours} != {None}:
        reader.warn(
            "All ranks read the same rows, and a hook that built them made a generator with no seed. In "
            "setup() and the dataloader hooks, that gets one seed on all ranks, as a split needs. For rows "
            "of each rank's own, seed it by rank: current_seeds().child(trainer.global_rank).numpy()."
        )


def check_shards(trainer: Trainer, reader: Reader) -> None:
    """Warn if the ranks' shards of an iterable dataset overlap."""
    if reader.order is not None or reader.loader_id.world_size == 1:
        return
    rank, shards = reader.loader_id.rank, reader.shards
    everyone = dict(
        distributed.gather(trainer, (rank, shards[:_COMPARED_SHARDS] if rank < _COMPARED_SHARDS else []))
    )
    if text := shuffles.overlap(list(itertools.chain(*everyone.values()))):
        reader.warn(text)
