"""Decides which dataset indices each rank gets at each step.

A single process would draw one sequence of *units*: indices, or whole batches if there is a custom batch
sampler. Every rank draws that same sequence. A step takes its next units for all W ranks, so the step holds
the same samples for any W, and rank r gets every W-th unit from the r-th on. There is one exception. A
training sampler of the user's may have arranged neighbours on purpose, as in pairs or in alternating classes,
so each rank gets consecutive indices of it.

The order of torch's plain samplers is computed from a keyed shuffle, which can start anywhere. Any other
sampler has to be run, which `SamplerRunner` does.
"""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from lightning_seeds.generators.generator_set import Rule, SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import package_of
from lightning_seeds.keys.digest import digest
from lightning_seeds.keys.shuffle import Shuffle
from lightning_seeds.loading.inspection.rows import Rows
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.order import samplers, sharding
from lightning_seeds.loading.order.samplers import SamplerRunner, shards_itself
from lightning_seeds.loading.order.sharding import RepeatCounter, Share, Step, joined, shard_units
from lightning_seeds.loading.sequences import length_of, unchanged

_CHUNK = 8192  # This many positions are shuffled in one call.
FIRST_UNITS = 32  # This many units of a pass are kept, so that the ranks can compare them.


def _is_stock(obj: object, cls: type) -> bool:
    """Whether `obj` is exactly torch's class, or torchdata's copy of it."""
    return type(obj) is cls or (package_of(type(obj)), type(obj).__name__) == ("torchdata", cls.__name__)


def _has_torchs_order(sampler: object) -> bool:
    """Whether the code that gives its indices is torch's, as it is in a subclass that only sets weights."""
    home = next((cls for cls in type(sampler).__mro__ if "__iter__" in vars(cls)), object)
    return package_of(home) in ("torch", "torchdata") and not isinstance(sampler, torch.Tensor)


class FirstBatchDigests(dict[tuple[int, int], str]):
    """A digest of how each recent pass began, by epoch and cycle."""

    def record(self, epoch: int, cycle: int, first: Any) -> None:
        """Store the digest of `first`, and forget the passes that no checkpoint can ask for any more."""
        for key in [key for key in self if key[0] != epoch or 0 < key[1] < cycle - 3]:
            del self[key]
        self[epoch, cycle] = digest(first).hex()


class Order:
    """The steps of a map-style loader on one device.

    `rank` and `world_size` are those that the order is sharded by. They are 0 and 1 if the sampler shards
    itself.
    """

    def __init__(
        self, loader: DataLoader[Any], search_context: Callable[[], SearchContext], loader_id: LoaderId
    ) -> None:
        self._loader, self._settings, self._loader_id = loader, search_context().settings, loader_id
        batches: Any = loader.batch_sampler
        predicting = loader_id.stage == "predict"
        self._whole_batches = batches is not None and not _is_stock(batches, BatchSampler)
        self._drop_last = False
        self.sampler: Any = loader.sampler
        if self._whole_batches:
            self.sampler = batches
            if predicting and vars(batches).get("drop_last"):
                self.sampler = copy.copy(batches)
                self.sampler.drop_last = False
        elif batches is not None:
            self.sampler = batches.sampler
            self._drop_last = batches.drop_last and not predicting
        self.path = "batch_sampler" if self._whole_batches else "sampler"

        sampler = self.sampler
        self.rank, self.world_size, self._pad, self._trim = 0, 1, not predicting, False
        self.shuffled: bool | None = None  # It is None if only the sampler itself knows its order.
        if type(sampler) is DistributedSampler:
            self.rank, self.world_size = sampler.rank, sampler.num_replicas
            if (self.rank, self.world_size) == (loader_id.rank, loader_id.devices):
                self.world_size = loader_id.world_size
            self.shuffled, self._pad, self._trim = bool(sampler.shuffle), True, sampler.drop_last
        else:
            if loader_id.shard and not shards_itself(sampler):
                self.rank, self.world_size = loader_id.rank, loader_id.world_size
            if type(sampler) is SequentialSampler:
                self.shuffled = False
            elif _is_stock(sampler, RandomSampler) and not sampler.replacement:
                self.shuffled = True if len(sampler) == len(sampler.data_source) else None
        self.ranks = loader_id.ranks if self.world_size == loader_id.world_size else range(0)
        if len(self.ranks) < 2:
            self.ranks = range(self.rank, self.rank + 1)
        # With `pad_eval=False`, the last batches are split so that each rank has one, and nothing is
        # repeated.
        self._splits_last_batches = not (loader_id.pads or predicting or self._drop_last or self._trim)
        self._splits_last_batches &= self.world_size > 1
        # Whether each rank has a sequence of its own, in which an index may mean another sample.
        self.per_rank = self.world_size < loader_id.world_size
        # Whether we shard the samples among the ranks, and not the sampler.
        self.is_sharded = self.world_size > 1 and type(sampler) is not DistributedSampler
        is_arranged = loader_id.stage == "train" and self.splits_batches and not _has_torchs_order(sampler)
        # Whether each rank gets consecutive indices. See the top of this file.
        self.is_consecutive = self.is_sharded and is_arranged
        self.first_digests = FirstBatchDigests()
        # A stock sampler cannot shard. If we do not shard either, each rank has data of its own, and the
        # sampler's generator was meant for this rank.
        apart = self.per_rank and type(sampler).__module__ == RandomSampler.__module__
        scope = "rank" if apart and getattr(sampler, "generator", None) is not None else "shared"
        allowed = ("shared", "off") if self.world_size > 1 else ("shared", "rank", "off")
        # A sampler that shards may shuffle with a global generator first. The ranks must then share that one,
        # however the user has seeded it.
        shards = shards_itself(sampler)

        def rule(ref: GeneratorRef) -> Rule:
            return Rule("order", scope, allowed, may_part=not (shards and ref.is_global))

        # Unless we shard the samples, a generator that is made with no seed differs by rank, as it does
        # without the plugin.
        entropy_scope = "rank" if self.per_rank else "shared"
        self.runner = SamplerRunner(sampler, self.path, search_context, loader_id, rule, entropy_scope)
        self.first_units: list[Any] = []  # These are of the latest pass.
        self.saved_pass: samplers.SavedPass | None = None  # The pass that a checkpoint interrupted.
        # The sampler has left out the batches of `saved_pass` that were done.
        self.has_resumed_itself = False
        self._resumed_first_digest: str | None = None  # The digest of its first units when it did so.
        # The reader fills in the following as it goes.
        self.last_step: Step | None = None  # The indices of the latest device step.
        # The indices of each batch of the latest pass of `predict`, which its writers ask for.
        self.predicted_indices: list[list[Any]] = []
        self.rows: Rows | None = None  # See `Reader.rows`.
        self.first_rows: Rows | None = None  # A dataset that is resampled for each epoch has others later.

    @property
    def splits_batches(self) -> bool:
        """Whether the order is one of single samples, of which we make each rank's batches."""
        return self._loader.batch_sampler is not None and not self._whole_batches

    @property
    def batch_size(self) -> int:
        """The batch size in units. It is not cached, as progressive resizing changes it between epochs."""
        batches: Any = self._loader.batch_sampler
        return int(batches.batch_size) if self.splits_batches else 1

    def units(self) -> int:
        """The number of units in a pass, for all ranks together."""
        sized: Any = self.sampler.dataset if type(self.sampler) is DistributedSampler else self.runner
        return len(sized)

    def _share(self, units: int, rank: int) -> int:
        """How many of `units` that rank takes."""
        if self._drop_last:
            return units // (self.world_size * self.batch_size) * self.batch_size
        if self._trim:
            return units // self.world_size
        return -(-units // self.world_size) if self._pad else len(range(rank, units, self.world_size))

    def _steps_of(self, units: int, rank: int) -> int:
        return -(-self._share(units, rank) // self.batch_size)

    def __len__(self) -> int:
        return self._steps_of(self.units(), self.rank)

    def microbatches(self) -> int:
        """The number of batches in a pass, for all the ranks that this device runs."""
        units = self.units()
        return sum(self._steps_of(units, rank) for rank in self.ranks)

    @property
    def last_length(self) -> int | None:
        """The number of steps, from a custom sampler's latest answer to `len`. It is not asked again."""
        units = self.runner.last_length
        return None if units is None else self._steps_of(units, self.rank)

    def steps(self, epoch: int, cycle: int, skip: int, warn: Callable[[str], None]) -> Iterator[Step]:
        """This device's steps of one pass, after the first `skip`."""
        if self.shuffled is None:
            return itertools.islice(self._from_sampler(epoch, cycle, warn), skip, None)
        shuffle = self._shuffle(epoch, cycle)
        if self._splits_last_batches:
            return itertools.islice(self._sharded(self._chunks(shuffle), epoch, cycle, warn), skip, None)
        device_steps = itertools.zip_longest(*(self._computed(shuffle, skip, rank) for rank in self.ranks))
        return (joined([step for step in steps if step]) for steps in device_steps)

    def _shuffle(self, epoch: int, cycle: int) -> Shuffle | None:
        """The permutation of one pass, or None if the loader does not shuffle."""
        self.runner.search()
        scope = "rank" if any(ref.scope == "rank" for ref in self.runner.generators.refs) else "shared"
        key = self.runner.keying_id.key(scope, epoch, cycle)
        tree = self._settings.root("order", ["sampler", "sampler.generator"]).child("shuffle", *key)
        return Shuffle(self.units(), tree) if self.shuffled else None

    def _chunks(self, shuffle: Shuffle | None) -> Iterator[list[Any]]:
        """The indices of each step, for all ranks together."""
        units, width = self.units(), self.batch_size * self.world_size
        for start in range(0, units, width):
            positions = np.arange(start, min(start + width, units), dtype=np.uint64)
            yield (shuffle.at(positions) if shuffle else positions).tolist()

    def _computed(self, shuffle: Shuffle | None, skip: int, rank: int) -> Iterator[Step]:
        """One rank's steps, in a time that does not depend on the other ranks or on `skip`."""
        units, size = self.units(), self.batch_size
        share, chunk = self._share(units, rank), max(1, _CHUNK // size) * size
        for start in range(skip * size, share, chunk):
            mine = np.arange(start, min(start + chunk, share), dtype=np.uint64)
            # Padding wraps round to the start of the pass, so its lap is its repeat count.
            laps, positions = np.divmod(mine * np.uint64(self.world_size) + np.uint64(rank), np.uint64(units))
            indices, repeats = (shuffle.at(positions) if shuffle else positions).tolist(), laps.tolist()
            for first in range(0, len(indices), size):
                yield Step(indices[first : first + size], repeats[first : first + size])

    def _from_sampler(self, epoch: int, cycle: int, warn: Callable[[str], None]) -> Iterator[Step]:
        """The steps of a sampler that has to be run.

        After a resume, the sampler may have left out the batches that were done by itself. The caller will
        skip that many all the same, so placeholders are put in front. See samplers.py.
        """
        width, keep = self.batch_size * self.world_size, list if self._whole_batches else unchanged
        grown = samplers.growth(self.runner.first_numbers, self.runner.numbers())
        chunks, saved = self.runner.chunks(epoch, cycle, width, keep, warn), self.saved_pass
        if saved is None or (saved.epoch, saved.cycle) != (epoch, cycle):
            for number, step in enumerate(self._sharded(chunks, epoch, cycle, warn)):
                is_checked = not number and self.has_resumed_itself
                if is_checked and self.first_digests.get((epoch, cycle)) == self._resumed_first_digest:
                    warn(samplers.SKIPS_AGAIN)
                yield step
            return
        head = list(itertools.islice(chunks, -(-saved.width // width)))
        begins_alike = digest(list(itertools.chain(*head))[: saved.width]).hex() == saved.first_digest
        steps = self._sharded(itertools.chain(head, chunks), epoch, cycle, warn)
        if not begins_alike:
            length, world_size = self.last_length or length_of(self), self._loader_id.world_size
            done, steps = samplers.done_before(saved, steps, grown, length, world_size)
            # Placeholders stand for the steps that the sampler left out, and the caller drops them.
            if done:
                self._resumed_first_digest = self.first_digests.get((epoch, cycle))
                self.has_resumed_itself, self.first_digests[epoch, cycle] = True, saved.first_digest
                first = list(itertools.islice(steps, 1))
                placeholder = [joined([saved.last_step] * len(self.ranks))] if saved.last_step else first
                yield from placeholder * done
                steps = samplers.warning_of_repeats(saved, itertools.chain(first, steps), warn)
        yield from steps

    def _sharded(
        self, chunks: Iterator[list[Any]], epoch: int, cycle: int, warn: Callable[[str], None]
    ) -> Iterator[Step]:
        """This device's part of each of `chunks`, which hold the units of a step for all ranks."""
        counter, world = RepeatCounter(length_of(self._loader.dataset) or 0), self.world_size
        ranks = range(world) if self._splits_last_batches else self.ranks
        share: Share = "consecutive" if self.is_consecutive else "interleaved"
        share = "whole batch" if self._whole_batches else share
        device_steps = (
            shard_units(units, counter, ranks, world, share) for units in self._padded(chunks, epoch, cycle)
        )
        if self._splits_last_batches:
            evened = sharding.split_last_batches(device_steps, world, counter, warn)
            device_steps = ([steps[rank] for rank in self.ranks] for steps in evened)
        return (joined(steps) for steps in device_steps if steps)

    def _padded(self, chunks: Iterator[list[Any]], epoch: int, cycle: int) -> Iterator[list[Any]]:
        """`chunks`, with the last one dropped, or filled from the start of the pass, as the settings say."""
        world, head, width = self.world_size, list[Any](), self.batch_size * self.world_size
        self.first_units = []
        for units in chunks:
            self.first_units += units[: FIRST_UNITS - len(self.first_units)]
            if self._drop_last and len(units) < width:
                return
            if not head:
                head = units[:world]
                if self.shuffled is None:
                    self.first_digests.record(epoch, cycle, units)
            if self._pad and not self._splits_last_batches:
                units += itertools.islice(itertools.cycle(head), -len(units) % world)
            yield units
