"""Works out which batches make up each logged step. A checkpoint records this for `replay`."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.state.compatibility import global_batch_size
from lightning_seeds.loading.state.stored import optional
from lightning_seeds.plugin.lightning_private.callbacks import accumulation_schedule
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.trainer import reload_interval


@dataclass(frozen=True)
class StepMap:
    """Maps a step to its epoch and its batches, back to where the run's layout last changed.

    The layout is the first five fields. If the epochs have a known length, the map is arithmetic. The epochs
    of an iterable dataset may differ in length, so for those it lists the step at which each began.
    """

    world_size: int
    accumulate: int
    epoch_batches: int | None
    global_batch_sizes: list[int | None]
    reload_every: int = 0
    # The layout above has held since `first_step`, which began with this batch of this epoch.
    first_step: int = 0
    first_epoch: int = 0
    first_batch: int = 0
    end_step: int | None = None  # The run stops before this step.
    # Release 0.1.0 saved none of the following.
    # This is the schedule of a `GradientAccumulationScheduler`: the accumulation from each epoch on.
    accumulate_from: dict[str, int] | None = optional()
    nodes: int = optional(1)
    devices: int | None = optional()  # This is set only if `world_size` counts logical ranks.
    # For an iterable dataset, these are the first steps of the epochs that have followed `first_epoch`.
    later_epochs: list[int] | None = optional()

    @classmethod
    def of(cls, loops: Loops, readers: list[Reader], earlier: "StepMap | None") -> "StepMap":
        """The map for the epoch that is opening. It extends `earlier` if that still predicts this step."""
        trainer, total = loops.trainer, loops.trainer.num_training_batches
        step_map = cls(
            readers[0].loader_id.world_size if readers else 1,
            trainer.accumulate_grad_batches,
            None if total == float("inf") else int(total),
            [global_batch_size(reader) for reader in readers],
            reload_interval(trainer),
            loops.logged_steps,
            trainer.current_epoch,
            loops.batches_run,
            accumulate_from=accumulation_schedule(trainer),
            nodes=trainer.num_nodes,
            devices=next((r.loader_id.devices for r in readers if r.loader_id.is_logical), None),
            later_epochs=[] if any(reader.order is None for reader in readers) else None,
        )
        if earlier and earlier._next_unrecorded_epoch() == trainer.current_epoch and not loops.batches_run:
            earlier = earlier.with_epoch_at(loops.logged_steps)
        if earlier and earlier._predicts(step_map):
            step_map = replace(
                earlier, accumulate=step_map.accumulate, nodes=step_map.nodes, devices=step_map.devices
            )
        return step_map.until(trainer.max_steps, trainer.max_epochs)

    def until(self, max_steps: int | None, max_epochs: int | None) -> "StepMap":
        """The same map, ending where these limits stop the run."""
        ends = [max_steps] if max_steps is not None and max_steps >= 0 else []
        if self.epoch_batches and self.later_epochs is None and max_epochs is not None and max_epochs >= 0:
            ends.append(self._step_of(max_epochs, 0))
        return replace(self, end_step=min(ends, default=None))

    def _next_unrecorded_epoch(self) -> int | None:
        """For an iterable dataset, the first epoch whose start is not recorded yet."""
        return None if self.later_epochs is None else self.first_epoch + len(self.later_epochs) + 1

    def with_epoch_at(self, step: int) -> "StepMap":
        """For an iterable dataset, record that the next epoch begins at `step`."""
        return replace(self, later_epochs=[*(self.later_epochs or ()), step])

    def with_epoch_of(self, batches: int) -> "StepMap":
        """For an iterable dataset, record that the latest known epoch has this many batches."""
        starts = [self._step_zero, *(self.later_epochs or ())]
        size = self._accumulate_in(self.first_epoch + len(starts) - 1)
        return self.with_epoch_at(starts[-1] + math.ceil(batches / size))

    def _accumulate_in(self, epoch: int) -> int:
        begun = [int(first) for first in self.accumulate_from or () if int(first) <= epoch]
        return self.accumulate_from[str(max(begun))] if self.accumulate_from and begun else self.accumulate

    def _spans(self) -> Iterator[tuple[int, float, int]]:
        """The runs of epochs that have one accumulation: the first epoch, how many, and the steps in each."""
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
        """Whether `later` has the same layout, and starts at the step that this map gives for its batch."""
        if self._layout() == later._layout() and self.later_epochs is not None:
            is_in_range = later.first_step >= self.first_step
            epoch, numbers = self._in_iterable(later.first_step)
            return is_in_range and (epoch, numbers.start) == (later.first_epoch, later.first_batch)
        if not (self._layout() == later._layout() and self.epoch_batches):
            return False
        return self._step_of(later.first_epoch, later.first_batch) == later.first_step

    def _in_iterable(self, step: int) -> tuple[int, range]:
        """`batches_of` for an iterable dataset. The latest recorded epoch is taken to have no end."""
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
