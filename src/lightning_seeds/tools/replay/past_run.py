"""Builds a past run's loaders, checks that they are that run's, and rebuilds its batches."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch.utilities import CombinedLoader

from lightning_seeds.errors import SeedError, Warner, nearest
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.iterable.reader import IterableReader
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.mapped.reader import MapReader
from lightning_seeds.loading.mapped.sample_seeds import MapRequest
from lightning_seeds.loading.order.sharding import Step
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.sequences import length_of, unchanged
from lightning_seeds.loading.state.compatibility import global_batch_size
from lightning_seeds.plugin.lightning_private.combined import mode_of, recombine
from lightning_seeds.plugin.loaders import DriverFactory
from lightning_seeds.plugin.resume.step_map import StepMap
from lightning_seeds.plugin.seeding.step import seeded_step
from lightning_seeds.tools.replay import iterables
from lightning_seeds.tools.replay.run_spec import RunSpec
from lightning_seeds.tools.replay.stand_in import StandIn
from lightning_seeds.tools.trace.format import Batch
from lightning_seeds.tools.trace.format import Step as TracedStep
from lightning_seeds.tools.trace.recording import part_of


@dataclass(frozen=True)
class Replayed:
    """A batch as the loader gave it, before any batch-transfer hook; or one sample, before collation."""

    epoch: int
    batch_idx: int | None
    indices: Any
    data: Any
    # The run's settings and the rank, which `model_seeds` needs.
    _source: tuple[Settings, int] | None = field(default=None, repr=False, compare=False)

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
        with seeded_step(*self._source, self.epoch, self.batch_idx, model, datamodule):
            yield


def _reader(driver: LoaderDriver, spec: RunSpec) -> Reader:
    """The driver's reader, unless its batches cannot be rebuilt or it does not fit the checkpoint."""
    reader, loader_id = driver.reader, driver.loader_id
    saved = spec.loaders.get(loader_id.name)
    if reader.is_opaque or not isinstance(reader, (MapReader, IterableReader)):
        raise SeedError(
            f"The {loader_id} cannot be replayed: it has an __iter__ of its own, so a batch depends on all "
            "before it. Replay needs a run with a plain DataLoader."
        )
    if (order := reader.order) is None:
        shards_itself = loader_id.world_size > 1 and not reader.is_sharded
    else:
        is_own = order.per_rank or bool(saved and saved.per_rank)
        shards_itself = is_own or (order.rank, order.world_size) != (loader_id.rank, loader_id.world_size)
    if shards_itself:
        raise SeedError(
            f"The {loader_id} cannot be replayed: its sampler or dataset does its own sharding, which "
            "depends on the process that it runs in. Replay needs a run that leaves the sharding to "
            "lightning-seeds."
        )
    if saved:
        # Data that is reloaded may have changed since.
        changes = [] if spec.step_map.reload_every else list(driver.data_changes(saved))
        if saved.shuffled != (None if order is None else order.shuffled):
            changes.append(
                "its order was of another kind, as under overfit_batches. Use the run's shuffle and sampler."
            )
        if saved.global_batch_size != global_batch_size(reader):
            changes.append(
                f"its batch size was {(saved.global_batch_size or 0) // loader_id.world_size} on each rank. "
                "Use that."
            )
        if changes:
            raise SeedError(f"The DataModule is not the checkpoint's: {changes[0]}")
        if order is not None:
            order.is_consecutive = saved.is_consecutive
    return reader


def _batch(reader: MapReader, epoch: int, number: int, cycles: bool) -> tuple[Any, Any]:
    """The indices and the data of a batch. A short loader among several starts again only if it `cycles`."""
    cycle, within = divmod(number, len(reader))
    return (None, None) if cycle and not cycles else reader.rebuild(epoch, cycle, within)


def _check_against(traced: Batch, readers: list[Reader], indices: Any, data: Any) -> None:
    """Refuse a rebuilt batch that is not the one in the trace."""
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
                "the run's, or the dataset depends on the clock, the order of a set or what it has read "
                "before. If the DataModule had arguments, pass an instance that has them, or a config."
            )


class PastRun:
    """Finds steps and samples in a past run's loaders, which it builds at the same epochs as the run did."""

    def __init__(self, stand_in: StandIn, spec: RunSpec, rank: int) -> None:
        self._stand_in, self._spec, self._rank = stand_in, spec, rank
        self._built_at = functools.lru_cache(maxsize=2)(self._build)

    def _build(self, first: int) -> tuple[CombinedLoader, list[Reader], Settings]:
        spec = self._spec
        combined, settings = self._stand_in.training_loaders(first)
        like = LoaderId("train", "", self._rank, spec.step_map.world_size, first_epoch=first)
        like = dataclasses.replace(like, is_logical=bool(spec.step_map.devices), workers=spec.logical_workers)
        factory = DriverFactory(combined, settings, like, Warner())
        drivers = itertools.starmap(factory.driver, enumerate(combined.flattened))
        return combined, [_reader(driver, spec) for driver in drivers], settings

    def loaders(self, epoch: int) -> tuple[CombinedLoader, list[Reader], Settings]:
        every = self._spec.step_map.reload_every
        built = self._built_at(epoch // every * every if every else 0)
        self._stand_in.enter_epoch(epoch)
        return built

    def _lengths(self, epoch: int) -> list[int | None]:
        return list(map(length_of, self.loaders(epoch)[1]))

    def _step_map(self) -> StepMap:
        combined, readers, _ = self.loaders(base := self._spec.step_map.first_epoch)
        has_iterable = any(reader.order is None for reader in readers)
        return self._spec.step_map_for(self._lengths(base), mode_of(combined), has_iterable=has_iterable)

    def _refuse_other_lengths(self, step: int, epoch: int) -> None:
        """The map from steps to batches assumes that reloading leaves the loaders' lengths as they were."""
        base, every = self._spec.step_map.first_epoch, self._spec.step_map.reload_every
        lengths = self._lengths(base)
        for later in range(base // every * every + every, epoch + 1, every) if every else ():
            if self._lengths(later) != lengths:
                raise SeedError(
                    f"The loaders' length changes in epoch {later}, so step {step} cannot be placed. Use a "
                    "trace, or a checkpoint from that step's epoch."
                )

    def step(self, step: int) -> list[Replayed]:
        """The batches of an optimizer step.

        The length of an iterable dataset's epoch shows only by reading it. So if the epoch ends before the
        step, its length is added to the map, and the step is looked up again.
        """
        step_map, epochs = self._step_map(), self._spec.limits.get("max_epochs")
        while True:
            epoch, numbers = step_map.batches_of(step)
            self._refuse_other_lengths(step, epoch)
            if epochs is not None and 0 <= epochs <= epoch:
                raise SeedError(f"Step {step} is out of range: the run's {epochs} epochs end before it.")
            # Beyond the limit of batches there are no numbers, but the dataset may end even before the limit.
            batches, length = self._batches(epoch, numbers or range(numbers.stop - 1, numbers.stop))
            if numbers and batches:
                return batches
            if not length or epoch != step_map.first_epoch + len(step_map.later_epochs or ()):
                raise SeedError(f"The dataset ends before step {step}. Use the run's data and arguments.")
            step_map = step_map.with_epoch_of(length)

    def sample(self, loader: str | int | None, epoch: int, index: Any, repeat: int) -> Replayed:
        readers = {reader.loader_id.name: reader for reader in self.loaders(epoch)[1]}
        name = next(iter(readers)) if loader is None and len(readers) == 1 else str(loader)
        if name not in readers:
            hint = nearest(name, readers)
            raise SeedError(f"Say which loader holds the sample: one of {list(readers)}.{hint}")
        reader, loader_id = readers[name], readers[name].loader_id
        if not isinstance(reader, MapReader):
            raise SeedError(f"The {loader_id} is iterable, so its samples have no index. Replay a step.")
        size = length_of(reader.loader.dataset)
        if isinstance(index, int) and size is not None and not 0 <= index < size:
            raise SeedError(f"Index {index} is out of range: the dataset's indices are 0 to {size - 1}.")
        fetcher = reader.fetcher()
        if any(ref.scope == "worker" for generators in fetcher.sets for ref in generators.refs):
            raise SeedError(
                "With the `worker` scope a sample's draws depend on its batch. Replay its step instead."
            )
        fetcher.collate_fn = unchanged
        rows = fetcher.fetch(MapRequest(epoch, 0, 0, Step([index], [repeat]))).batch
        return Replayed(epoch, None, [index], rows if reader.loader.batch_sampler is None else rows[0])

    def traced_step(self, step: TracedStep) -> list[Replayed]:
        """The batches of a step that a trace has recorded.

        The trace refuses a wrong batch, so the cheapest way can be tried first: that is to assume that no
        worker of an iterable dataset had run out.
        """
        epoch, traced = step.epoch, step.batches
        numbers = range(traced[0].number, traced[-1].number + 1)
        with contextlib.suppress(SeedError):
            return self._batches(epoch, numbers, traced, assumes_even=step.has_data)[0]
        # Release 0.2.0 interleaved each sampler's indices among the ranks, and the trace may be one of its.
        orders = [r.order for r in self.loaders(epoch)[1] if r.order is not None and r.order.is_consecutive]
        for order in orders:
            order.is_consecutive = False
        if orders:
            with contextlib.suppress(SeedError):
                return self._batches(epoch, numbers, traced)[0]
        for order in orders:
            order.is_consecutive = True
        return self._batches(epoch, numbers, traced)[0]

    def _batches(
        self, epoch: int, numbers: range, traced: list[Batch] | None = None, *, assumes_even: bool = False
    ) -> tuple[list[Replayed], int]:
        """The batches with these numbers, as far as the epoch has them, and how many it was seen to have."""
        combined, readers, settings = self.loaders(epoch)
        cycles, length, columns = mode_of(combined) == "max_size_cycle", numbers.stop, []
        for reader in readers:
            if isinstance(reader, MapReader):
                columns.append([_batch(reader, epoch, number, cycles) for number in numbers])
            elif isinstance(reader, IterableReader):
                batches, seen = iterables.rebuild(reader, self._spec, epoch, numbers, is_even=assumes_even)
                columns.append([(None, batch) for batch in batches])
                length = min(length, seen)
        if length < numbers.stop and (traced or len(readers) > 1):
            raise SeedError(
                f"An iterable dataset ends before batch {numbers.stop - 1} of epoch {epoch}. Use the run's "
                "data. Among several loaders, it can be replayed only within its first pass."
            )
        replayed = []
        for number, parts in zip(numbers, zip(*columns, strict=True), strict=False):
            indices, data = zip(*parts, strict=True)
            if traced:
                _check_against(traced[number - numbers.start], readers, indices, data)
            shaped = [recombine(combined, list(leaves)).iterables for leaves in (indices, data)]
            replayed.append(Replayed(epoch, number, shaped[0], shaped[1], (settings, self._rank)))
        return replayed, length
