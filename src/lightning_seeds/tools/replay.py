"""Rebuilds the batch of one step, or one sample, in this process."""

import dataclasses
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lightning.pytorch
import torch
from lightning.pytorch.utilities.seed import isolate_rng

from lightning_seeds.errors import SeedError, Warner, nearest
from lightning_seeds.generators.settings import Settings, check_scopes, check_streams
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.loading import state as stored
from lightning_seeds.loading.loader import unwrap, wrap
from lightning_seeds.loading.map_fetcher import Ticket
from lightning_seeds.loading.order import Step
from lightning_seeds.loading.readers import MapReader
from lightning_seeds.loading.sequences import length_of, unchanged
from lightning_seeds.loading.site import Site
from lightning_seeds.plugin.hooks import split_stream
from lightning_seeds.plugin.host import combine, leaf_names, mode_of, recombine
from lightning_seeds.plugin.options import pinned
from lightning_seeds.plugin.resume import STATE_KEY
from lightning_seeds.plugin.schedule import Schedule
from lightning_seeds.tools.targets import Config, build, read_config


@dataclass(frozen=True)
class Replayed:
    """A batch as the loader gave it, before any batch-transfer hook; or one sample, before collation."""

    epoch: int
    batch_idx: int | None
    indices: Any
    data: Any


def _read_state(checkpoint: Any) -> Mapping[str, Any]:
    if not isinstance(checkpoint, Mapping):
        try:
            checkpoint = torch.load(checkpoint, map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, LookupError, pickle.UnpicklingError) as error:
            raise SeedError(
                f"Cannot read the checkpoint {checkpoint} with weights_only=True: "
                f"{str(error).splitlines()[:1]}. Check the path. If you trust the file, load it yourself "
                "and pass the dict to replay()."
            ) from None
    state: Mapping[str, Any] | None = checkpoint.get("callbacks", {}).get(STATE_KEY)
    if state is None:
        raise SeedError("The checkpoint was made without SeedCallback, so its batches cannot be rebuilt.")
    stored.check_format(state)
    return state


def _training_loaders(target: Any, config: Config, settings: Settings, epoch: int) -> tuple[Any, Settings]:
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
                    return combine(datamodule.train_dataloader(), "train"), settings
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


def _reader(loader: Any, settings: Settings, site: Site, saved: Mapping[str, Any] | None) -> MapReader:
    reader = wrap(unwrap(loader), settings, site, Warner())._reader
    if not isinstance(reader, MapReader):
        cause = "is iterable" if reader.order is None else "has an __iter__ of its own"
        raise SeedError(f"The {site} cannot be replayed: it {cause}, so a batch depends on all before it.")
    order = reader.order
    if (
        order.per_rank
        or (order.rank, order.world_size) != (site.rank, site.world_size)
        or (saved and saved["per_rank"])
    ):
        raise SeedError(
            f"The {site} cannot be replayed: its sampler or dataset does its own sharding, which depends on "
            "the process that it runs in."
        )
    if saved:
        changes = list(stored.data_changes(saved, reader))
        if saved["global_batch_size"] != stored.describe(reader)["global_batch_size"]:
            changes.append(
                f"its batch size was {saved['global_batch_size'] // site.world_size} on each rank."
            )
        if changes:
            raise SeedError(f"The DataModule is not the checkpoint's: {changes[0]}")
    return reader


def _batch(reader: MapReader, epoch: int, number: int, cycles: bool) -> tuple[Any, Any]:
    cycle, within = divmod(number, len(reader))
    if cycle and not cycles:
        return None, None
    step = next(reader.order.steps(epoch, cycle, within, reader.warn))
    return step.indices, reader.fetcher().fetch(Ticket(epoch, cycle, within, step)).batch


def _sample(readers: list[MapReader], loader: str | int | None, epoch: int, step: Step) -> Replayed:
    by_name = {reader.site.name: reader for reader in readers}
    name = next(iter(by_name)) if loader is None and len(readers) == 1 else str(loader)
    if name not in by_name:
        raise SeedError(f"Say which loader holds the sample: one of {list(by_name)}.{nearest(name, by_name)}")
    reader, (index,) = by_name[name], step.indices
    size = length_of(reader.loader.dataset)
    if isinstance(index, int) and size is not None and not 0 <= index < size:
        raise SeedError(f"Index {index} is out of range: the dataset's indices are 0 to {size - 1}.")
    fetcher = reader.fetcher()
    if any(source.scope == "worker" for bank in fetcher.banks for source in bank.sources):
        raise SeedError(
            "With the `worker` scope a sample's draws depend on its batch. Replay its step instead."
        )
    fetcher.collate_fn = unchanged
    rows = fetcher.fetch(Ticket(epoch, 0, 0, step)).batch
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
    schedule, saved, given = (
        None,
        {},
        (seed, world_size, accumulate_grad_batches, limit_train_batches, streams, scopes),
    )
    if checkpoint is not None:
        if any(value is not None for value in given):
            raise SeedError("The checkpoint gives the seed and the layout. Pass either it or those.")
        state = _read_state(checkpoint)
        if (schedule := Schedule.from_state(state)) is None:
            raise SeedError(
                "The checkpoint was saved before the first batch. Use a later one, or pass the seed."
            )
        settings, saved = Settings(state["seed"], state["streams"], state["scopes"]), state["loaders"]
        world_size = schedule.world_size
    else:
        callback = file.callback or {}
        seed = next((s for s in (seed, callback.get("seed"), file.seed) if s is not None), None)
        if seed is None:
            raise SeedError("No seed is given. Pass the run's checkpoint, config or seed.")
        streams, scopes = streams or callback.get("streams"), scopes or callback.get("scopes")
        settings = Settings(check_seed(seed), check_streams(streams), check_scopes(scopes))
        world_size = file.world_size() if world_size is None else world_size
    if not rank < world_size:
        raise SeedError(f"Rank {rank} is out of range: the run has {world_size} data-parallel ranks.")

    every = schedule.reload_every if schedule else file.trainer.get("reload_dataloaders_every_n_epochs") or 0
    if schedule and step is not None:
        epoch = schedule.batches_of(step)[0]

    def readers_at(epoch: int) -> tuple[Any, list[MapReader]]:
        built = epoch // every * every if every else 0
        combined, full = _training_loaders(datamodule, file, settings, built)
        entries = {} if every else saved  # reloaded data may have changed since
        sites = [Site("train", name, rank, world_size, first_epoch=built) for name in leaf_names(combined)]
        pairs = zip(combined.flattened, sites, strict=True)
        return combined, [_reader(leaf, full, site, entries.get(site.name)) for leaf, site in pairs]

    combined, readers = readers_at(epoch or 0)
    if step is None:
        assert epoch is not None
        return [_sample(readers, loader, epoch, Step([index], [repeat]))]
    mode = mode_of(combined)
    if schedule is None:
        limit = (
            file.trainer.get("limit_train_batches") if limit_train_batches is None else limit_train_batches
        )
        lengths = [_limited(length_of(reader), limit) for reader in readers]
        accumulate = accumulate_grad_batches or file.trainer.get("accumulate_grad_batches") or 1
        schedule = Schedule(world_size, accumulate, (min if mode == "min_size" else max)(lengths), [])
    epoch, numbers = schedule.batches_of(step)
    if every and checkpoint is None:
        combined, readers = readers_at(epoch)
    result = []
    for number in numbers:
        indices, data = zip(
            *(_batch(r, epoch, number, mode == "max_size_cycle") for r in readers), strict=True
        )
        shaped = (recombine(combined, list(leaves)).iterables for leaves in (indices, data))
        result.append(Replayed(epoch, number, *shaped))
    return result


def _limited(length: int | None, limit: float | None) -> int:
    if length is None or limit is None:
        return length or 0
    return min(length, limit) if isinstance(limit, int) else int(length * limit)
