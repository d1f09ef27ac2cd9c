"""Rebuilds batches of an iterable dataset, by fast-forwarding to them."""

import contextlib
import dataclasses
import itertools
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.iterable.reader import IterableReader
from lightning_seeds.loading.passes import Failed
from lightning_seeds.loading.reader import PassPlan
from lightning_seeds.loading.state.format import LoaderState


class StreamReplay:
    """For one rank's `reader`. `saved` is a checkpoint's record of it."""

    def __init__(self, reader: IterableReader, saved: LoaderState | None, *, is_cut: bool) -> None:
        """`is_cut`: the run's epochs may have ended before the dataset did."""
        self._reader = reader
        self.length = 0  # of the latest pass, in batches, if that ran out
        cursors = list(saved.own_cursors.values()) if saved else []
        self._goes_on = any(cursor.remembers or cursor.previous_position for cursor in cursors)
        if saved and (workers := saved.workers_then()):
            reader.inherit(workers, is_within_epoch=True)
        self._goes_on |= is_cut and reader.goes_on_after(has_run_out=False)

    def batches(self, epoch: int, numbers: range, *, is_even: bool) -> list[Any]:
        """Fewer, if the pass ends. `is_even`: no worker has ended before them, so each one's is known."""
        self._refuse_if_it_goes_on(epoch)
        batches = self._of_own_workers(epoch, numbers) if is_even else []
        batches = batches if len(batches) == len(numbers) else self._of_all_workers(epoch, numbers)
        self._refuse_if_it_goes_on(epoch)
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
        own, batches = self._reader, []
        loader_id = dataclasses.replace(own.loader_id, rank=0, ranks_per_device=own.loader_id.world_size)
        reader = IterableReader(own.loader, own.settings, loader_id, own.warn)
        reader.relations, reader.shard_check = own.relations, own.shard_check
        reader.inherit(own.workers, is_within_epoch=True)
        rounds = reader.device_steps(epoch, 0, plan=PassPlan(dropped=numbers.start))
        self.length = 0
        with contextlib.closing(reader), contextlib.closing(rounds):
            for of_ranks, _ in itertools.islice(rounds, numbers.stop):
                if type(batch := of_ranks[own.loader_id.rank]) is Failed:
                    raise batch.error
                batches += [batch] * (self.length in numbers)
                self.length += 1
        self._goes_on |= reader.remembers
        return batches
