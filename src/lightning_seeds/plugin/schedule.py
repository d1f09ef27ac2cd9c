"""Which batches make up each logged step. A checkpoint records it for `replay`."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.readers import Reader
from lightning_seeds.loading.state import check_fields, describe
from lightning_seeds.plugin.host import Host


@dataclass(frozen=True)
class Schedule:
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
    def of(cls, host: Host, readers: list[Reader], earlier: "Schedule | None") -> "Schedule":
        """The schedule from here on. It keeps the start of `earlier` if that still predicts this place."""
        trainer, now = host.trainer, host.counters()
        total = trainer.num_training_batches
        schedule = cls(
            readers[0].site.world_size if readers else 1,
            trainer.accumulate_grad_batches,
            None if total == float("inf") else total,
            [describe(reader)["global_batch_size"] for reader in readers],
            trainer.reload_dataloaders_every_n_epochs,
            now.logged_steps,
            trainer.current_epoch,
            now.batches,
        )
        if earlier and earlier._predicts(schedule):
            schedule = earlier
        return schedule.until(trainer.max_steps, trainer.max_epochs)

    def until(self, max_steps: int | None, max_epochs: int | None) -> "Schedule":
        ends = [max_steps] if max_steps is not None and max_steps >= 0 else []
        if self.epoch_batches and max_epochs is not None and max_epochs >= 0:
            ends.append(self._step_of(max_epochs, 0))
        return dataclasses.replace(self, end_step=min(ends, default=None))

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Schedule | None":
        check_fields(state, {"schedule": (dict, type(None))})
        if (saved := state["schedule"]) is None:
            return None
        optional = (int, type(None))
        kinds = {"epoch_batches": optional, "end_step": optional, "global_batch_sizes": list}
        names = [field.name for field in dataclasses.fields(cls)]
        check_fields(saved, {name: kinds.get(name, int) for name in names})
        return cls(**{name: saved[name] for name in names})

    @property
    def _epoch_steps(self) -> int:
        assert self.epoch_batches
        return math.ceil(self.epoch_batches / self.accumulate)

    def _step_of(self, epoch: int, batch: int) -> int:
        within = batch // self.accumulate - self.first_batch // self.accumulate
        return self.first_step + (epoch - self.first_epoch) * self._epoch_steps + within

    def _predicts(self, later: "Schedule") -> bool:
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
