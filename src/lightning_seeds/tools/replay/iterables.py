"""Rebuilds batches of an iterable dataset. They have no indices, so it is read from its start up to them."""

import contextlib
import dataclasses
import itertools
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.iterable.reader import IterableReader
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import PassPlan
from lightning_seeds.loading.state.format import LoaderState


class IterableReplay:
    """Reads batches from one rank's `reader` again. `saved` is what a checkpoint has saved of that loader."""

    def __init__(self, reader: IterableReader, saved: LoaderState | None, *, is_cut: bool) -> None:
        """`is_cut` says that the run's epochs may have ended before the dataset did."""
        self._reader = reader
        self.length = 0  # the number of batches in the latest pass, if that came to its end
        cursors = list(saved.own_cursors.values()) if saved else []
        # Some datasets do not start again in each epoch, but go on from where the last one stopped.
        self._goes_on = any(cursor.remembers or cursor.previous_position for cursor in cursors)
        if saved and (workers := saved.workers_then()):
            reader.inherit(workers, is_within_epoch=True)
        self._goes_on |= is_cut and reader.goes_on_after(has_run_out=False)

    def batches(self, epoch: int, numbers: range, *, is_even: bool) -> list[Any]:
        """The batches with these numbers, or fewer if the pass ends before them.

        `is_even` says that no worker ran out before them. The workers have then taken strict turns, so only
        those that made these batches need to be read.
        """
        self._refuse_if_it_goes_on(epoch)
        batches = self._of_own_workers(epoch, numbers) if is_even else []
        batches = batches if len(batches) == len(numbers) else self._of_all_workers(epoch, numbers)
        self._refuse_if_it_goes_on(epoch)  # reading it may have shown that only now
        return batches

    def _refuse_if_it_goes_on(self, epoch: int) -> None:
        if epoch and (self._goes_on or self._reader.remembers):
            raise SeedError(
                f"The {self._reader.loader_id} cannot be replayed after its first epoch: its dataset goes on "
                "from where the epoch before has left it. Let it take the epoch from set_epoch."
            )

    def _of_own_workers(self, epoch: int, numbers: range) -> list[Any]:
        count, found = max(1, self._reader.workers.count), dict[int, Any]()
        for start in numbers[:count]:
            first, worker = divmod(start, count)
            own = self._reader.read_worker(epoch, 0, worker, first)
            with contextlib.closing(own):
                found.update(zip(range(start, numbers.stop, count), own, strict=False))
        return [found[number] for number in numbers if number in found]

    def _of_all_workers(self, epoch: int, numbers: range) -> list[Any]:
        """Read every worker of every rank, since a rank whose workers ran out took batches from others."""
        own, batches = self._reader, []
        loader_id = dataclasses.replace(own.loader_id, rank=0, ranks_per_device=own.loader_id.world_size)
        reader = IterableReader(own.loader, own.settings, loader_id, own.warn)
        reader.relations, reader.shard_check = own.relations, own.shard_check
        reader.inherit(own.workers, is_within_epoch=True)
        device_steps = reader.device_steps(PassPlan(epoch, dropped=numbers.start))
        self.length = 0
        with contextlib.closing(reader), contextlib.closing(device_steps):
            for of_ranks, _ in itertools.islice(device_steps, numbers.stop):
                if type(batch := of_ranks[own.loader_id.rank]) is Failed:
                    raise batch.error
                batches += [batch] * (self.length in numbers)
                self.length += 1
        self._goes_on |= reader.remembers
        return batches
