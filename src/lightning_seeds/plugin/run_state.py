"""Our entry in a checkpoint. docs/resume.md lists its keys."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lightning_seeds.loading import stored
from lightning_seeds.loading.state import DataState, LogicalWorkers
from lightning_seeds.plugin.batch_end import Effect, StepEnd
from lightning_seeds.plugin.loops.callbacks import Omitted
from lightning_seeds.plugin.loops.logged import Running
from lightning_seeds.plugin.position import Position
from lightning_seeds.plugin.step_map import StepMap
from lightning_seeds.plugin.stops import StopEffects

STATE_KEY = "lightning_seeds.SeedCallback"


@dataclass(frozen=True)
class Records:
    """What a checkpoint holds of the run so far, besides its position."""

    step_map: StepMap | None = stored.stored_as("schedule")
    # Release 0.1.0 saved none of the following.
    trained: dict[str, str] | None = stored.optional()  # see `holdout.Trained`
    by_rank: list[str] | None = stored.optional()  # the keys of `Relations.by_rank`
    running: list[dict[str, Running]] | None = stored.optional()  # by rank
    due: list[str] | None = stored.optional()  # who must still get the hook of `Position.moment`
    effects: dict[str, Effect] | None = stored.optional()  # of each on_train_batch_end
    step_end: StepEnd | None = stored.optional()
    validates_every: int | None = stored.optional()  # batches
    switches: dict[str, bool] | None = stored.optional()  # see `Switches`
    started_with: dict[str, Any] | None = stored.optional()  # the numbers that the start hooks have set
    cut_short: str | None = stored.optional()  # a hook with a state, which a signal has interrupted
    omitted: Omitted | None = stored.optional()
    stop_effects: StopEffects | None = stored.optional()
    limits: dict[str, Any] | None = stored.optional()  # max_epochs and max_steps
    summed_by: str | None = stored.optional()  # as in `Layout`
    val_workers: dict[str, LogicalWorkers] | None = stored.optional()  # of each iterable, by its name


@dataclass(frozen=True)
class RunState:
    """Its three parts are stored side by side in one dict."""

    data: DataState
    position: Position
    records: Records

    @classmethod
    def read(cls, state: object) -> "RunState":
        data, position, records = (
            DataState.read(state),
            stored.read(Position, state),
            stored.read(Records, state),
        )
        length = records.step_map.epoch_batches if records.step_map else None
        if length and position.is_within_epoch and position.batches > length:
            stored.damaged("batches", position.batches)
        return cls(data, position, records)

    def write(self) -> dict[str, Any]:
        return {**stored.write(self.data), **stored.write(self.position), **stored.write(self.records)}

    def workers(self) -> dict[tuple[str, str], LogicalWorkers]:
        """Those of each iterable, by its stage and name."""
        training = {("train", name): saved.workers_then() for name, saved in self.data.loaders.items()}
        validation = {("val", name): workers for name, workers in (self.records.val_workers or {}).items()}
        return {key: workers for key, workers in {**training, **validation}.items() if workers}

    def at(self, position: Position) -> "RunState":
        data = dataclasses.replace(self.data, epoch=position.epoch, batches=position.batches)
        return RunState(data, position, self.records)
