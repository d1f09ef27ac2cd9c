"""Checks across ranks that a loader's samples are shared out as its kind promises."""

from collections.abc import Callable
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.readers import Reader
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.plugin import ranks


def check_lengths(trainer: Any, reader: Reader, warn: Callable[[str], None]) -> None:
    order, site = reader.order, reader.site
    if order is None or not order.is_dealt:
        return
    sizes = ranks.gather(trainer, (length_of(reader.loader.dataset), length_of(order)))
    if len({size for size, _ in sizes}) > 1 or (site.stage != "predict" and len(set(sizes)) > 1):
        raise SeedError(
            f"The {site} has another dataset or sampler length on each rank ({sizes[:8]}), so dealing it "
            "out would lose samples. If each rank already holds its own share, pass "
            "Trainer(use_distributed_sampler=False)."
        )
    if site.stage == "train" and order.shuffled is False and not trainer.overfit_batches:
        warn(
            f"The {site} has shuffle=False, and is read in order. Without lightning-seeds, Lightning "
            "would shuffle it under DDP. Pass shuffle=True if you relied on that."
        )


def check_openings(trainer: Any, readers: list[Reader], epoch: int) -> None:
    """Compare the first step that each rank's sampler gave. Call it after the epoch's first step."""
    for reader in readers:
        order, site = reader.order, reader.site
        if order is None or order.shuffled is not None or site.world_size == 1:
            continue
        openings = ranks.gather(trainer, reader.openings.get((epoch, 0)))
        if None in openings:
            continue
        if order.is_dealt and len(set(openings)) > 1:
            raise SeedError(
                f"The sampler of the {site} gives each rank another order, so dealing it out would lose "
                "samples. If it shards itself, pass Trainer(use_distributed_sampler=False). If not, let it "
                "draw from a generator that it holds, or from current_seeds()."
            )
        undeclared = reader.settings.declaration([order.path]) is None
        if order.per_rank and len(set(openings)) == 1 and undeclared and site.stage == "train":
            reader.warn(
                "Its sampler gives all ranks the same indices. If each should draw its own, declare "
                f"scopes={{{order.path!r}: 'rank'}}; if not, scopes={{{order.path!r}: 'shared'}}."
            )
