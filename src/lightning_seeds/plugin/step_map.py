"""Which batches make up each logged step. A checkpoint records it for `replay`."""

import dataclasses
import math
from dataclasses import dataclass

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.compatibility import global_batch_size
from lightning_seeds.loading.readers import Reader
from lightning_seeds.plugin.loops.counters import Loops
from lightning_seeds.plugin.loops.trainer import reload_interval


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
        )
        if earlier and earlier._predicts(step_map):
            step_map = earlier
        return step_map.until(trainer.max_steps, trainer.max_epochs)

    def until(self, max_steps: int | None, max_epochs: int | None) -> "StepMap":
        ends = [max_steps] if max_steps is not None and max_steps >= 0 else []
        if self.epoch_batches and max_epochs is not None and max_epochs >= 0:
            ends.append(self._step_of(max_epochs, 0))
        return dataclasses.replace(self, end_step=min(ends, default=None))

    @property
    def _epoch_steps(self) -> int:
        assert self.epoch_batches
        return math.ceil(self.epoch_batches / self.accumulate)

    def _step_of(self, epoch: int, batch: int) -> int:
        within = batch // self.accumulate - self.first_batch // self.accumulate
        return self.first_step + (epoch - self.first_epoch) * self._epoch_steps + within

    def _predicts(self, later: "StepMap") -> bool:
        same_layout = dataclasses.astuple(self)[:5] == dataclasses.astuple(later)[:5]
        if not (same_layout and self.epoch_batches):
            return False
        return self._step_of(later.first_epoch, later.first_batch) == later.first_step

    def batches_of(self, step: int) -> tuple[int, range]:
        """The epoch of `step`, and the numbers of its batches within that epoch."""
        if step < self.first_step:
            raise SeedError(
                f"Step {step} is out of range: this checkpoint knows the run from step {self.first_step}, "
                "when its seed or layout last changed. Use a checkpoint from before that."
            )
        if self.end_step is not None and step >= self.end_step:
            raise SeedError(f"Step {step} is out of range: the run's steps are 0 to {self.end_step - 1}.")
        if not self.epoch_batches:
            raise SeedError("The training loader has no length, so a step cannot be placed in its epoch.")
        epochs, within = divmod(
            step - self.first_step + self.first_batch // self.accumulate, self._epoch_steps
        )
        first = within * self.accumulate
        return self.first_epoch + epochs, range(first, min(first + self.accumulate, self.epoch_batches))
