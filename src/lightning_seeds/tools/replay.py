"""Rebuilds the batch of one step, or one sample, in this process."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lightning.pytorch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import Subset

from lightning_seeds.errors import SeedError, Warner, nearest
from lightning_seeds.generators.settings import Settings, check_scopes
from lightning_seeds.loading.compatibility import global_batch_size
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.map_fetcher import MapRequest
from lightning_seeds.loading.order import Step
from lightning_seeds.loading.readers import MapReader
from lightning_seeds.loading.sequences import length_of, unchanged
from lightning_seeds.plugin.hooks import split_stream
from lightning_seeds.plugin.loaders import DriverFactory
from lightning_seeds.plugin.loops.combined import combine, mode_of, recombine
from lightning_seeds.plugin.mixin import SeededDataMixin
from lightning_seeds.plugin.options import pinned
from lightning_seeds.tools.run_spec import RunSpec
from lightning_seeds.tools.targets import Config, build, read_config


@dataclass(frozen=True)
class Replayed:
    """A batch as the loader gave it, before any batch-transfer hook; or one sample, before collation."""

    epoch: int
    batch_idx: int | None
    indices: Any
    data: Any


def _training_loaders(
    target: Any, config: Config, settings: Settings, epoch: int, *, checked: bool
) -> tuple[Any, Settings]:
    """Build them as a script would after `seed_everything`, and leave this process as it was."""
    environment = {name: os.environ.get(name) for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")}
    try:
        with isolate_rng(include_cuda=False):
            lightning.pytorch.seed_everything(settings.seed, verbose=False)
            datamodule = build(target, config)
            own = check_scopes(getattr(datamodule, "rng_scopes", None))
            settings = dataclasses.replace(settings, scopes={**own, **settings.scopes})
            with pinned(settings, epoch):
                datamodule.prepare_data()
                datamodule.setup("fit")
                with split_stream(settings, datamodule, "loaders", epoch):
                    combined = combine(datamodule.train_dataloader(), "train")
            is_split = any(isinstance(getattr(leaf, "dataset", None), Subset) for leaf in combined.flattened)
            if is_split and not checked and not isinstance(datamodule, SeededDataMixin):
                Warner()(
                    "The DataModule is not seeded, so a random split may differ from the run's. "
                    "Pass a checkpoint, which has the split on record."
                )
            return combined, settings
    except (AttributeError, ValueError, RuntimeError) as error:
        if not any(words in str(error) for words in ("'NoneType' object has no attribute", "process group")):
            raise
        raise SeedError(
            f"The DataModule cannot be replayed, as it needs a Trainer or a process group: {error} "
            "Return a loader with shuffle=True in place of a DistributedSampler: its batches are the same."
        ) from error
    finally:
        for name, value in environment.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _reader(driver: LoaderDriver, spec: RunSpec) -> MapReader:
    """The driver's reader, if its batches can be rebuilt and it is the run's."""
    reader, loader_id = driver.reader, driver.loader_id
    saved = spec.loaders.get(loader_id.name)
    if not isinstance(reader, MapReader):
        cause = "is iterable" if reader.order is None else "has an __iter__ of its own"
        raise SeedError(
            f"The {loader_id} cannot be replayed: it {cause}, so a batch depends on all before it."
        )
    order = reader.order
    if (
        order.per_rank
        or (order.rank, order.world_size) != (loader_id.rank, loader_id.world_size)
        or (saved and saved.per_rank)
    ):
        raise SeedError(
            f"The {loader_id} cannot be replayed: its sampler or dataset does its own sharding, which "
            "depends on the process that it runs in."
        )
    if saved:
        # Data that is reloaded may have changed since.
        changes = [] if spec.step_map.reload_every else list(driver.data_changes(saved))
        if saved.shuffled != order.shuffled:
            changes.append("its order was of another kind, as under overfit_batches.")
        if saved.global_batch_size != global_batch_size(reader):
            changes.append(
                f"its batch size was {(saved.global_batch_size or 0) // loader_id.world_size} on each rank."
            )
        if changes:
            raise SeedError(f"The DataModule is not the checkpoint's: {changes[0]}")
    return reader


def _batch(reader: MapReader, epoch: int, number: int, cycles: bool) -> tuple[Any, Any]:
    cycle, within = divmod(number, len(reader))
    return (None, None) if cycle and not cycles else reader.rebuild(epoch, cycle, within)


def _sample(readers: list[MapReader], loader: str | int | None, epoch: int, step: Step) -> Replayed:
    by_name = {reader.loader_id.name: reader for reader in readers}
    name = next(iter(by_name)) if loader is None and len(readers) == 1 else str(loader)
    if name not in by_name:
        raise SeedError(f"Say which loader holds the sample: one of {list(by_name)}.{nearest(name, by_name)}")
    reader, (index,) = by_name[name], step.indices
    size = length_of(reader.loader.dataset)
    if isinstance(index, int) and size is not None and not 0 <= index < size:
        raise SeedError(f"Index {index} is out of range: the dataset's indices are 0 to {size - 1}.")
    fetcher = reader.fetcher()
    if any(ref.scope == "worker" for generators in fetcher.sets for ref in generators.refs):
        raise SeedError(
            "With the `worker` scope a sample's draws depend on its batch. Replay its step instead."
        )
    fetcher.collate_fn = unchanged
    rows = fetcher.fetch(MapRequest(epoch, 0, 0, step)).batch
    return Replayed(epoch, None, step.indices, rows if reader.loader.batch_sampler is None else rows[0])


def replay(
    datamodule: Any = None,
    *,
    step: int | None = None,
    rank: int = 0,
    epoch: int | None = None,
    index: Any = None,
    repeat: int = 0,
    loader: str | int | None = None,
    checkpoint: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    config: str | os.PathLike[str] | None = None,
    seed: int | str | None = None,
    world_size: int | None = None,
    accumulate_grad_batches: int | None = None,
    limit_train_batches: float | None = None,
    streams: Mapping[str, int] | None = None,
    scopes: Mapping[str, str] | None = None,
) -> list[Replayed]:
    """Rebuild what one rank was fed at a training step, loading no other sample.

    The list has an entry for each batch that the step accumulated. With `epoch` and `index` in place of
    `step`, it holds that one sample. `step` is the logger's, which starts at 0.

        [batch] = replay(MRIData(), checkpoint="last.ckpt", step=48_213, rank=5)

    Args:
        datamodule: A DataModule, its class or factory, a loader, or "file.py:name".
        repeat: For an index that came up more than once in the epoch, which time, from 0.
        loader: For a sample of one of several loaders, that loader's key or position.
        checkpoint: Any checkpoint of the run. It gives the seed and the layout; without one, pass
            `seed` and whichever of the arguments after it the run had set.
        config: A LightningCLI file, for the DataModule and, without a checkpoint, the seed and layout.
    """
    if (step is None) == (epoch is None) or (epoch is None) != (index is None):
        raise SeedError("Pass either step, or both epoch and index.")
    for name, value in {"step": step, "rank": rank, "epoch": epoch, "repeat": repeat}.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 0):
            raise SeedError(f"{name} {value!r} is out of range. Pass a whole number from 0.")
    file = read_config(config)
    arguments = {
        "seed": seed,
        "world_size": world_size,
        "accumulate_grad_batches": accumulate_grad_batches,
        "limit_train_batches": limit_train_batches,
        "streams": streams,
        "scopes": scopes,
    }
    given = {name: value for name, value in arguments.items() if value is not None}
    if checkpoint is not None and given:
        raise SeedError("The checkpoint gives the seed and the layout. Pass either it or those.")
    spec = RunSpec.from_arguments(file, given) if checkpoint is None else RunSpec.from_checkpoint(checkpoint)
    size, every = spec.step_map.world_size, spec.step_map.reload_every
    if rank >= size:
        raise SeedError(f"Rank {rank} is out of range: the run has {size} data-parallel ranks.")

    @functools.cache
    def built_at(first: int) -> tuple[Any, list[MapReader]]:
        combined, settings = _training_loaders(
            datamodule, file, spec.settings, first, checked=bool(spec.loaders)
        )
        factory = DriverFactory(
            combined, settings, LoaderId("train", "", rank, size, first_epoch=first), Warner()
        )
        drivers = itertools.starmap(factory.driver, enumerate(combined.flattened))
        return combined, [_reader(driver, spec) for driver in drivers]

    def loaders_of(epoch: int) -> tuple[Any, list[MapReader]]:
        return built_at(epoch // every * every if every else 0)

    if step is None:
        assert epoch is not None
        return [_sample(loaders_of(epoch)[1], loader, epoch, Step([index], [repeat]))]
    step_map = spec.step_map
    if checkpoint is None:
        combined, readers = loaders_of(0)
        step_map = spec.step_map_for([length_of(reader) for reader in readers], mode_of(combined))
    epoch, numbers = step_map.batches_of(step)
    combined, readers = loaders_of(epoch)
    result, cycles = [], mode_of(combined) == "max_size_cycle"
    for number in numbers:
        indices, data = zip(*(_batch(reader, epoch, number, cycles) for reader in readers), strict=True)
        shaped = (recombine(combined, list(leaves)).iterables for leaves in (indices, data))
        result.append(Replayed(epoch, number, *shaped))
    return result
