"""Rebuilds the batch of one step, or one sample, in this process."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_seeds.errors import SeedError, Warner, nearest
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.compatibility import global_batch_size
from lightning_seeds.loading.dealing import Step
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.map_fetcher import MapRequest
from lightning_seeds.loading.readers import MapReader
from lightning_seeds.loading.sequences import length_of, unchanged
from lightning_seeds.plugin.loaders import DriverFactory
from lightning_seeds.plugin.loops.combined import mode_of, recombine
from lightning_seeds.plugin.model import ModelStream
from lightning_seeds.tools.config import data_config, read_config
from lightning_seeds.tools.run_spec import RunSpec, traced_step
from lightning_seeds.tools.stand_in import StandIn
from lightning_seeds.tools.trace.format import Batch, Trace
from lightning_seeds.tools.trace.recording import part_of


@dataclass(frozen=True)
class Replayed:
    """A batch as the loader gave it, before any batch-transfer hook; or one sample, before collation."""

    epoch: int
    batch_idx: int | None
    indices: Any
    data: Any
    _source: tuple[Settings, int] | None = field(default=None, repr=False, compare=False)  # with the rank

    @contextlib.contextmanager
    def model_seeds(self, model: torch.nn.Module, datamodule: Any = None) -> Iterator[None]:
        """Within this, `model` draws what it drew for this batch, so its loss can be computed again.

        Use the weights from before the step, on the run's kind of device and in training mode. Call any
        hook that draws before the step within it too, and pass `datamodule` for its batch-transfer hooks.

            with batch.model_seeds(model):
                loss = model.training_step(batch.data, batch.batch_idx)
        """
        if self._source is None or self.batch_idx is None:
            raise SeedError("One sample has no model seeds. Replay its step.")
        device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
        stream = ModelStream(model, datamodule, device, *self._source, {}, Warner())
        stream.rescan()
        with stream.saved(), stream.at("train", self.epoch, "step", step=self.batch_idx):
            yield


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


def _check_against(traced: Batch, readers: list[MapReader], indices: Any, data: Any) -> None:
    for reader, ours, batch in zip(readers, indices, data, strict=True):
        theirs = traced.parts.get(reader.loader_id.name)
        part = part_of(reader.loader, batch, ours, with_data=bool(theirs and theirs.data))
        if theirs is None or (theirs.indices is not None and theirs.indices != part.indices):
            raise SeedError(
                f"The {reader.loader_id} gives other samples than the trace has for batch {traced.number}. "
                "Use the run's DataModule, with its arguments. A sampler that training changes cannot be "
                "replayed."
            )
        if theirs.data and part.data and theirs.data != part.data:
            now, was = ({**each.fields, **each.whole} for each in (part.data, theirs.data))
            fields = [path for path in {**was, **now} if was.get(path) != now.get(path)]
            raise SeedError(
                f"The {reader.loader_id} gives the samples of the trace's batch {traced.number}, with other "
                f"values in {', '.join(fields) or 'them'}. The data, a transform or a library differs from "
                "the run's, or the dataset depends on what it has read before."
            )


class _Run:
    """A past run's loaders, built as often as it built them."""

    def __init__(self, stand_in: StandIn, spec: RunSpec, rank: int) -> None:
        self._stand_in, self._spec, self._rank = stand_in, spec, rank
        self._built_at = functools.lru_cache(maxsize=2)(self._build)

    def _build(self, first: int) -> tuple[Any, list[MapReader], Settings]:
        spec = self._spec
        combined, settings = self._stand_in.training_loaders(first)
        like = LoaderId("train", "", self._rank, spec.step_map.world_size, first_epoch=first)
        factory = DriverFactory(combined, settings, like, Warner())
        drivers = itertools.starmap(factory.driver, enumerate(combined.flattened))
        return combined, [_reader(driver, spec) for driver in drivers], settings

    def loaders(self, epoch: int) -> tuple[Any, list[MapReader], Settings]:
        every = self._spec.step_map.reload_every
        built = self._built_at(epoch // every * every if every else 0)
        self._stand_in.enter_epoch(epoch)
        return built

    def _lengths(self, epoch: int) -> list[int | None]:
        return list(map(length_of, self.loaders(epoch)[1]))

    def batches_of(self, step: int) -> tuple[int, range]:
        base = self._spec.step_map.first_epoch
        lengths, every = self._lengths(base), self._spec.step_map.reload_every
        epoch, numbers = self._spec.step_map_for(lengths, mode_of(self.loaders(base)[0])).batches_of(step)
        for later in range(base // every * every + every, epoch + 1, every) if every else ():
            if self._lengths(later) != lengths:
                raise SeedError(
                    f"The loaders' length changes in epoch {later}, so step {step} cannot be placed. Use a "
                    "trace, or a checkpoint from that step's epoch."
                )
        return epoch, numbers

    def batch(self, epoch: int, number: int, traced: Batch | None) -> Replayed:
        combined, readers, settings = self.loaders(epoch)
        cycles = mode_of(combined) == "max_size_cycle"
        indices, data = zip(*(_batch(reader, epoch, number, cycles) for reader in readers), strict=True)
        if traced:
            _check_against(traced, readers, indices, data)
        shaped = [recombine(combined, list(leaves)).iterables for leaves in (indices, data)]
        return Replayed(epoch, number, shaped[0], shaped[1], (settings, self._rank))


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
    trace: str | os.PathLike[str] | None = None,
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
        trace: The run's folder of `TraceCallback`. A batch that is not the recorded one is refused. With
            nothing else to say so, it also gives the seed and the layout.
    """
    if (step is None) == (epoch is None) or (epoch is None) != (index is None):
        raise SeedError("Pass either step, or both epoch and index.")
    for name, value in {"step": step, "rank": rank, "epoch": epoch, "repeat": repeat}.items():
        if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < 0):
            raise SeedError(f"{name} {value!r} is out of range. Pass a whole number from 0.")
    # Where a checkpoint or a trace gives the rest, the config's callbacks need not be importable.
    file = (
        read_config(config)
        if checkpoint is None and (trace is None or seed is not None)
        else data_config(config)
    )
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
    if trace is not None and step is None:
        raise SeedError("A trace has steps, and no single samples. Pass step.")
    recorded = None if trace is None else Trace.read(trace)
    start, traced = traced_step(recorded, step, rank) if recorded and step is not None else (None, None)
    if checkpoint is not None:
        spec = dataclasses.replace(RunSpec.from_checkpoint(checkpoint), trace=recorded)
    elif recorded and start and not given:
        spec = RunSpec.from_trace(recorded, start)
    else:
        spec = dataclasses.replace(RunSpec.from_arguments(file, given), trace=recorded)
    if rank >= (size := spec.step_map.world_size):
        raise SeedError(f"Rank {rank} is out of range: the run has {size} data-parallel ranks.")
    is_checked = traced is not None and all(part.data for b in traced.batches for part in b.parts.values())
    with contextlib.closing(StandIn(datamodule, file, spec, rank, is_checked=is_checked)) as stand_in:
        run = _Run(stand_in, spec, rank)
        if step is None:
            assert epoch is not None
            return [_sample(run.loaders(epoch)[1], loader, epoch, Step([index], [repeat]))]
        if traced:
            return [run.batch(traced.epoch, batch.number, batch) for batch in traced.batches]
        epoch, numbers = run.batches_of(step)
        return [run.batch(epoch, number, None) for number in numbers]
