"""Defines our entry in a checkpoint, and checks it on reading. docs/internals/resume.md lists its keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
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
from lightning_seeds.plugin.resume.unsaved import UnsavedValues

STATE_KEY = "lightning_seeds.SeedCallback"

# What an uninterrupted run would still do before the next batch:
#   validation         validate if it is time to, and then go on as for "step_schedulers"
#   step_schedulers    step the plateau schedulers that step with each batch, and count the logged step
#   epoch_schedulers   step the plateau schedulers of the previous epoch, and then go on as for "epoch_logs"
#   epoch_logs         reduce and reset what the previous epoch has logged
Pending = Literal["nothing", "validation", "step_schedulers", "epoch_schedulers", "epoch_logs"]
# The part of the loop that a checkpoint has interrupted. A resume runs it again from its start.
Cut = Literal["start_hooks", "step", "validation", "validation_epoch_end"]


@dataclass(frozen=True)
class Position:
    """How far training has got."""

    epoch: int = 0
    batches: int = 0  # This many batches of the epoch are done, and their gradients have reached the weights.
    total_batches: int = 0
    logged_steps: int = 0
    is_last: bool = False  # No batch of this epoch is left.
    pending: Pending = "nothing"
    has_started: bool = False  # The start hooks of this epoch have run.
    # This says which end hooks a stopped run has called: none, those of the epoch, or `on_train_end` as well.
    # It is None in a state of release 0.1.0.
    ended: Literal["nothing", "epoch", "run"] | None = optional()
    # A step that takes `dataloader_iter` reads any number of batches, and `batches` then counts steps. These
    # two give the batches that those steps have read in all, and the most that one step has read, first for
    # the epoch's first step and then for the later ones.
    fetched: int | None = optional()
    most_read: list[int] | None = optional()

    # The remaining fields are set only for a checkpoint that was not saved at a safe point.
    # This many further batches had run, but had only added to gradients that no checkpoint holds.
    batches_to_rerun: int = optional(0, key="rewound")
    gradients: str | None = optional()  # This is a fingerprint of those gradients.
    cut: Cut | None = optional()
    hook: str | None = optional()  # The checkpoint was saved in the middle of this end hook.
    not_yet_called: list[str] | None = optional(key="due")  # That hook had not reached these owners.
    unsafe: str | None = optional()  # This says why a resume cannot be exact, if the save could tell.

    def __post_init__(self) -> None:
        """Refuse a position that contradicts itself."""
        for key, holds in {
            "total_batches": self.batches <= self.total_batches,
            "logged_steps": self.logged_steps <= self.total_batches + 1,
            "is_last": not (self.is_last and self.batches_to_rerun),
            "has_started": self.has_started or not self.batches_run,
            "pending": not (self.pending.startswith("epoch") and (self.batches or not self.epoch)),
        }.items():
            if not holds:
                stored.damaged(key, getattr(self, key))

    @property
    def is_within_epoch(self) -> bool:
        return self.batches > 0 and not self.is_last

    @property
    def batches_run(self) -> int:
        """The batches whose step had run, including those that must run again."""
        return self.batches + self.batches_to_rerun

    @property
    def batches_read(self) -> int:
        """The batches that the loaders have given for `batches`."""
        return self.batches if self.fetched is None else self.fetched

    def check_against(self, checkpoint: Mapping[str, Any]) -> None:
        """Refuse a position that contradicts Lightning's own counters in the same checkpoint.

        Lightning may be ahead of us by the batches that run again, and by one batch that had only begun.
        """
        counts = saved_counts(checkpoint)
        if counts and not (
            self.epoch <= counts.epochs_begun <= self.epoch + 1
            and (counts.epochs_begun > self.epoch or not self.batches)
            and self.total_batches <= counts.total_begun <= self.total_batches + self.batches_to_rerun + 1
            and (not self.batches or self.batches <= counts.begun <= self.batches_run + 1)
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
    metrics: dict[str, float] = field(default_factory=dict)  # See `Logged.latest`.
    # A callback or a scheduler monitors these averages over the epoch, and we could not save them whole.
    partial_metrics: list[str] = field(default_factory=list)
    running: list[dict[str, Running]] | None = optional()  # This has one entry for each rank.
    unsaved: list[UnsavedValues] | None = optional()  # This has one entry for each rank.
    outputs: Any = optional()  # The step returned this, and the rest of its `on_train_batch_end` needs it.
    flags: dict[str, bool] | None = optional(key="switches")  # See `TrainingFlags`.
    started_with: dict[str, Any] | None = optional()  # The epoch's start hooks have set these numbers.
    omitted: Omitted | None = optional()
    before_stop: BeforeStop | None = optional()
    limits: dict[str, Any] | None = optional()  # These are `max_epochs` and `max_steps`.
    validates_every: int | None = optional()  # See `Loops.validates_every`.
    summed_by: str | None = optional()  # See `Layout.summed_by`.
    trained: dict[str, str] | None = optional()  # See `holdout.Trained`.
    by_rank: list[str] | None = optional()  # These are the keys of `Relations.by_rank`.
    # These are the logical workers of each iterable dataset in validation, by its loader's name.
    val_workers: dict[str, LogicalWorkers] | None = optional()
    older: Older | None = optional()


@dataclass(frozen=True)
class RunState:
    """Our whole entry in a checkpoint. The fields of its three parts are stored side by side in one dict."""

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
        data = replace(self.data, version=STATE_VERSION)
        return {**stored.write(data), **stored.write(self.position), **stored.write(self.records)}

    def workers(self) -> dict[tuple[str, str], LogicalWorkers]:
        """The logical workers of each iterable dataset, by its loader's stage and name."""
        training = {("train", name): saved.workers_then() for name, saved in self.data.loaders.items()}
        validation = {("val", name): workers for name, workers in (self.records.val_workers or {}).items()}
        return {key: workers for key, workers in {**training, **validation}.items() if workers}

    def at(self, position: Position) -> "RunState":
        """The same state at another position."""
        data = replace(self.data, epoch=position.epoch, batches=position.batches)
        return RunState(data, position, self.records)
