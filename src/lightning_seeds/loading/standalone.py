"""`seed_loader`, which seeds a loader without a Trainer."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from lightning_seeds.errors import SeedError, check_count, nearest
from lightning_seeds.generators.edges import instance_dict
from lightning_seeds.generators.modules import MODULES
from lightning_seeds.generators.settings import (
    SampleIds,
    Settings,
    check_sample_ids,
    check_scopes,
    check_streams,
    refuse_unmatched,
)
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.loading.loader import (
    SeededLoader,
    explicit_driver,
    process_layout,
    seeded_loader,
    unwrap,
)
from lightning_seeds.loading.loader_id import STAGES, LoaderId


def _poses_as_loader(obj: object) -> bool:
    """Whether it wraps a DataLoader and has copied all of that one's attributes, as Fabric's wrapper does."""
    own = {} if isinstance(obj, DataLoader) else instance_dict(obj) or {}
    return any(isinstance(held, DataLoader) and vars(held).keys() <= own.keys() for held in own.values())


def seed_loader(
    loader: Iterable[Any],
    seed: int | str,
    *,
    streams: Mapping[str, int] | None = None,
    scopes: Mapping[str, str] | None = None,
    sample_ids: SampleIds | None = None,
    stage: str = "train",
    name: str | int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    shard: bool = True,
    logical_workers: int | None = None,
) -> SeededLoader:
    """Seed a loader for plain PyTorch or Fabric. It yields the batches that a Trainer with this seed would.

    The result shards itself, so call this after the process group has started. Give each of several loaders
    its own `name`, or they repeat each other's draws.

        loader = seed_loader(DataLoader(dataset, batch_size=8, shuffle=True), 42)
        for epoch in range(10):
            loader.set_epoch(epoch)
            for batch in loader: ...

    Args:
        streams: As for `SeedCallback`.
        scopes: As for `SeedCallback`.
        sample_ids: As for `SeedCallback`.
        stage: "train", "val", "test" or "predict". Only "train" varies with the epoch.
        name: The loader's position or key among those of its stage.
        rank: The data-parallel rank. Pass it with `world_size`; by default both come from torch.distributed.
        shard: False if the dataset already holds only this rank's samples.
        logical_workers: As for `SeedCallback`.
    """
    chosen = check_seed(seed), check_streams(streams), check_scopes(scopes)
    settings = Settings(*chosen, sample_ids=check_sample_ids(sample_ids))
    if stage not in STAGES:
        raise SeedError(f"Unknown stage {stage!r}.{nearest(stage, STAGES)} Use one of {', '.join(STAGES)}.")
    is_before_launch = False
    if rank is None and world_size is None:
        rank, world_size = process_layout()
        is_before_launch = world_size == 1
    if not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
        raise SeedError(
            f"rank is {rank!r} and world_size {world_size!r}. Pass both, with 0 <= rank < world_size."
        )
    if not isinstance(loader, Iterable):
        raise SeedError(f"seed_loader got a {type(loader).__name__}. Wrap the dataset in a DataLoader first.")
    if _poses_as_loader(loader):
        raise SeedError(
            f"seed_loader got a {type(loader).__name__}, which wraps the DataLoader. Seed first, and wrap "
            "the result: fabric.setup_dataloaders(seed_loader(loader, seed))."
        )
    if logical_workers is not None:
        check_count("logical_workers", logical_workers, 1)
    MODULES.refresh()
    loader_id = LoaderId(stage, str(name), rank, world_size, shard, workers=logical_workers)
    driver = explicit_driver(unwrap(loader), settings, replace(loader_id, is_before_launch=is_before_launch))
    if settings.unmatched(()):
        paths = driver.reader.inventory()[1]
        refuse_unmatched(settings.unmatched(paths), paths)
    return seeded_loader(driver)
