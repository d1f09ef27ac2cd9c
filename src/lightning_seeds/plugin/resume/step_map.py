"""Which batches make up each logged step. A checkpoint records it for `replay`."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.state.compatibility import global_batch_size
from lightning_seeds.loading.state.stored import optional
from lightning_seeds.plugin.lightning_private.callbacks import accumulation_schedule
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.trainer import reload_interval


@dataclass(frozen=True)
class StepMap:
    """Maps a step to its epoch and batches, for as long as the run's layout has been the same."""

    world_size: int
    accumulate: int
    epoch_batches: int | None
    global_batch_sizes: list[int | None]
    reload_every: int = 0
    # The layout above has held since `first_step`, which began with this batch of this epoch.
    first_step: int = 0
    first_epoch: int = 0
    first_batch: int = 0
    end_step: int | None = None  # the run stops before this one
    # Release 0.1.0 saved none of the following.
    accumulate_from: dict[str, int] | None = optional()  # by epoch, from a GradientAccumulationScheduler
    nodes: int = optional(1)
    devices: int | None = optional()  # if `world_size` counts logical ranks
    # An iterable's epochs differ in length. These are the first steps of those after `first_epoch` so far.
    later_epochs: list[int] | None = optional()

    @classmethod
    def of(cls, loops: Loops, readers: list[Reader], earlier: "StepMap | None") -> "StepMap":
        """The map from here on. It keeps the start of `earlier` if that still predicts this place."""
        trainer, now = loops.trainer, loops.counters()
        total = trainer.num_training_batches
        step_map = cls(
            readers[0].loader_id.world_size if readers else 1,
            trainer.accumulate_grad_batches,
            None if total == float("inf") else int(total),
            [global_batch_size(reader) for reader in readers],
            reload_interval(trainer),
            now.logged_steps,
            trainer.current_epoch,
            now.batches,
            accumulate_from=accumulation_schedule(trainer),
            nodes=trainer.num_nodes,
            devices=next((r.loader_id.devices for r in readers if r.loader_id.is_logical), None),
            later_epochs=[] if any(reader.order is None for reader in readers) else None,
        )
        if earlier and earlier._known_epochs() == trainer.current_epoch and not now.batches:
            earlier = earlier.with_epoch_at(now.logged_steps)
        if earlier and earlier._predicts(step_map):
            machine = {"nodes": step_map.nodes, "devices": step_map.devices}
            step_map = dataclasses.replace(earlier, accumulate=step_map.accumulate, **machine)  # type: ignore[arg-type]
        return step_map.until(trainer.max_steps, trainer.max_epochs)

    def until(self, max_steps: int | None, max_epochs: int | None) -> "StepMap":
        ends = [max_steps] if max_steps is not None and max_steps >= 0 else []
        if self.epoch_batches and self.later_epochs is None and max_epochs is not None and max_epochs >= 0:
            ends.append(self._step_of(max_epochs, 0))
        return dataclasses.replace(self, end_step=min(ends, default=None))

    def _known_epochs(self) -> int | None:
        """The first epoch of an iterable whose start is not on record."""
        return None if self.later_epochs is None else self.first_epoch + len(self.later_epochs) + 1

    def with_epoch_at(self, step: int) -> "StepMap":
        return dataclasses.replace(self, later_epochs=[*(self.later_epochs or ()), step])

    def with_epoch_of(self, batches: int) -> "StepMap":
        """Once an iterable's latest epoch on record is known to have so many."""
        starts = [self._step_zero, *(self.later_epochs or ())]
        size = self._accumulate_in(self.first_epoch + len(starts) - 1)
        return self.with_epoch_at(starts[-1] + math.ceil(batches / size))

    def _accumulate_in(self, epoch: int) -> int:
        begun = [int(first) for first in self.accumulate_from or () if int(first) <= epoch]
        return self.accumulate_from[str(max(begun))] if self.accumulate_from and begun else self.accumulate

    def _spans(self) -> Iterator[tuple[int, float, int]]:
        """For each accumulation from `first_epoch` on: its first epoch, its epochs, and their steps."""
        assert self.epoch_batches
        later = (int(first) for first in self.accumulate_from or () if int(first) > self.first_epoch)
        for first, end in itertools.pairwise([self.first_epoch, *sorted(later), math.inf]):
            yield int(first), end - first, math.ceil(self.epoch_batches / self._accumulate_in(int(first)))

    @property
    def _step_zero(self) -> int:
        """The step at which `first_epoch` would have begun."""
        return self.first_step - self.first_batch // self._accumulate_in(self.first_epoch)

    def _step_of(self, epoch: int, batch: int) -> int:
        whole = sum(max(0, min(count, epoch - first)) * steps for first, count, steps in self._spans())
        return self._step_zero + int(whole) + batch // self._accumulate_in(epoch)

    def _layout(self) -> object:
        accumulate = self.accumulate_from or self.accumulate
        return self.world_size, accumulate, self.epoch_batches, self.global_batch_sizes, self.reload_every

    def _predicts(self, later: "StepMap") -> bool:
        if self._layout() == later._layout() and self.later_epochs is not None:
            is_in_range = later.first_step >= self.first_step
            epoch, numbers = self._in_iterable(later.first_step)
            return is_in_range and (epoch, numbers.start) == (later.first_epoch, later.first_batch)
        if not (self._layout() == later._layout() and self.epoch_batches):
            return False
        return self._step_of(later.first_epoch, later.first_batch) == later.first_step

    def _in_iterable(self, step: int) -> tuple[int, range]:
        """A step after the latest start on record is taken to be in that epoch."""
        later = bisect.bisect_right(self.later_epochs or [], step)
        size = self._accumulate_in(epoch := self.first_epoch + later)
        first = (step - [self._step_zero, *(self.later_epochs or ())][later]) * size
        return epoch, range(first, min(first + size, self.epoch_batches or first + size))

    def batches_of(self, step: int) -> tuple[int, range]:
        """The epoch of `step`, and the numbers of its batches within that epoch."""
        if step < self.first_step:
            raise SeedError(
                f"Step {step} is out of range: this checkpoint knows the run from step {self.first_step}, "
                "when its seed or layout last changed. Use a checkpoint from before that."
            )
        if self.end_step is not None and step >= self.end_step:
            raise SeedError(f"Step {step} is out of range: the run's steps are 0 to {self.end_step - 1}.")
        if self.later_epochs is not None:
            return self._in_iterable(step)
        if not self.epoch_batches:
            raise SeedError("The training loader has no length, so a step cannot be placed in its epoch.")
        left = step - self._step_zero
        for epoch, count, steps in self._spans():
            if left < count * steps:
                epoch += left // steps
                break
            left -= int(count) * steps
        size = self._accumulate_in(epoch)
        return epoch, range(first := left % steps * size, min(first + size, self.epoch_batches))
