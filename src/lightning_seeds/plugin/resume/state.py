"""Our entry in a checkpoint. docs/resume.md lists its keys."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.state import stored
from lightning_seeds.loading.state.format import STATE_VERSION, DataState, LogicalWorkers
from lightning_seeds.loading.state.stored import optional
from lightning_seeds.plugin.lightning_private.callbacks import Omitted
from lightning_seeds.plugin.lightning_private.counters import saved_counts
from lightning_seeds.plugin.lightning_private.logged import Running
from lightning_seeds.plugin.resume.older import Older, upgraded
from lightning_seeds.plugin.resume.step_map import StepMap
from lightning_seeds.plugin.resume.stop import BeforeStop
from lightning_seeds.plugin.resume.unsaved import Held

STATE_KEY = "lightning_seeds.SeedCallback"

# What an uninterrupted run would do next. The last two finish the epoch before the position's.
Pending = Literal["nothing", "validation", "step_schedulers", "epoch_schedulers", "epoch_logs"]
# A part of the loop that had begun. It runs again from its start.
Cut = Literal["start_hooks", "step", "validation", "validation_epoch_end"]


@dataclass(frozen=True)
class Position:
    """How far training has got."""

    epoch: int = 0
    batches: int = 0  # of this epoch, whose gradients have reached the weights
    total_batches: int = 0
    logged_steps: int = 0
    is_last: bool = False  # no batch of this epoch is left
    pending: Pending = "nothing"
    has_started: bool = False  # the hooks at this epoch's start have run
    # Which end hooks a run that has stopped has called: those of the epoch, or `on_train_end` too.
    ended: Literal["nothing", "epoch", "run"] | None = optional()
    fetched: int | None = optional()  # for `dataloader_iter`: the batches that `batches` steps have read
    most_read: list[int] | None = optional()  # by the epoch's first such step, and by any later one
    # The rest is set only away from a safe point.
    to_rerun: int = optional(
        0, key="rewound"
    )  # further batches that had run, but only into accumulated gradients
    gradients: str | None = optional()  # a fingerprint of those
    cut: Cut | None = optional()
    hook: str | None = optional()  # the end hook in which it was saved
    pending_owners: list[str] | None = optional(key="due")  # the listeners that had not yet got that hook
    unsafe: str | None = optional()  # why a resume cannot be exact, if that was known at the time

    def __post_init__(self) -> None:
        for key, holds in {
            "total_batches": self.batches <= self.total_batches,
            "logged_steps": self.logged_steps <= self.total_batches + 1,
            "is_last": not (self.is_last and self.to_rerun),
            "has_started": self.has_started or not (self.batches or self.to_rerun),
            "pending": not (self.pending.startswith("epoch") and (self.batches or not self.epoch)),
        }.items():
            if not holds:
                stored.damaged(key, getattr(self, key))

    @property
    def is_within_epoch(self) -> bool:
        return self.batches > 0 and not self.is_last

    def check_against(self, checkpoint: Mapping[str, Any]) -> None:
        """Lightning counts the same run. A checkpoint that is saved while batches run again lags behind."""
        counts = saved_counts(checkpoint)
        if counts and not (
            self.epoch <= counts.epochs_begun <= self.epoch + 1
            and (counts.epochs_begun > self.epoch or not self.batches)
            and self.total_batches <= counts.total_begun <= self.total_batches + self.to_rerun + 1
            and (not self.batches or self.batches <= counts.begun <= self.batches + self.to_rerun + 1)
        ):
            raise SeedError(
                f"The saved lightning-seeds state is damaged: it stands at batch {self.batches} of epoch "
                f"{self.epoch}, after {self.total_batches} in all, and Lightning's counters in the same "
                f"checkpoint at batch {counts.begun} of epoch {max(0, counts.epochs_begun - 1)}, after "
                f"{counts.total_begun}. Resume from another checkpoint, or load its weights alone."
            )


@dataclass(frozen=True)
class Records:
    """What a checkpoint holds of the run so far, besides its position."""

    step_map: StepMap | None = stored.stored_as("schedule")
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)  # as in `trainer.callback_metrics`
    partial_metrics: list[str] = dataclasses.field(default_factory=list)  # monitored, and not saved whole
    running: list[dict[str, Running]] | None = optional()  # by rank
    unsaved: list[Held] | None = optional()  # by rank
    outputs: Any = optional()  # of the step, for the listeners that are due to get its on_train_batch_end
    flags: dict[str, bool] | None = optional(key="switches")  # see `TrainingFlags`
    started_with: dict[str, Any] | None = optional()  # the numbers that the start hooks have set
    omitted: Omitted | None = optional()
    before_stop: BeforeStop | None = optional()
    limits: dict[str, Any] | None = optional()  # max_epochs and max_steps
    validates_every: int | None = optional()  # batches
    summed_by: str | None = optional()  # as in `Layout`
    trained: dict[str, str] | None = optional()  # see `holdout.Trained`
    by_rank: list[str] | None = optional()  # the keys of `Relations.by_rank`
    val_workers: dict[str, LogicalWorkers] | None = optional()  # of each iterable, by its name
    older: Older | None = optional()


@dataclass(frozen=True)
class RunState:
    """Its three parts are stored side by side in one dict."""

    data: DataState
    position: Position
    records: Records

    @classmethod
    def read(cls, state: Any) -> "RunState":
        data = DataState.read(state)
        state = upgraded(state) if data.version == 1 else state
        position, records = stored.read(Position, state), stored.read(Records, state)
        length = records.step_map.epoch_batches if records.step_map else None
        if length and position.is_within_epoch and position.batches > length:
            stored.damaged("batches", position.batches)
        return cls(data, position, records)

    def write(self) -> dict[str, Any]:
        data = dataclasses.replace(self.data, version=STATE_VERSION)
        return {**stored.write(data), **stored.write(self.position), **stored.write(self.records)}

    def workers(self) -> dict[tuple[str, str], LogicalWorkers]:
        """Those of each iterable, by its stage and name."""
        training = {("train", name): saved.workers_then() for name, saved in self.data.loaders.items()}
        validation = {("val", name): workers for name, workers in (self.records.val_workers or {}).items()}
        return {key: workers for key, workers in {**training, **validation}.items() if workers}

    def at(self, position: Position) -> "RunState":
        data = dataclasses.replace(self.data, epoch=position.epoch, batches=position.batches)
        return RunState(data, position, self.records)
