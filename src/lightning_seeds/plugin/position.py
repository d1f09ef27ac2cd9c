"""Where training stands, read from Lightning's counters at any hook."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.state import check_fields
from lightning_seeds.plugin.host import Host

# What an uninterrupted run would do next, before it takes another batch.
PENDING = ("nothing", "validation", "step_schedulers", "epoch_schedulers")


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    batches: int = 0  # of this epoch, whose gradients have reached the weights
    total_batches: int = 0
    logged_steps: int = 0
    is_last: bool = False  # no batch of this epoch is left
    pending: str = "nothing"
    rewound: int = 0  # further batches that had run, but only into accumulated gradients
    inside_step: bool = False  # of a step that may already have changed weights or buffers
    has_started: bool = False  # the hooks at this epoch's start have run
    metrics: dict[str, float] = field(default_factory=dict)  # those that schedulers and callbacks monitor
    partial_metrics: list[str] = field(default_factory=list)  # of those, averages over the open epoch

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Position":
        blank = dataclasses.asdict(cls())
        check_fields(state, {name: type(value) for name, value in blank.items()})
        check_fields(state["metrics"], dict.fromkeys(state["metrics"], float))
        if state["pending"] not in PENDING:
            raise SeedError(
                f"The saved lightning-seeds state is damaged: 'pending' is {state['pending']!r}. "
                "Resume from another checkpoint."
            )
        return cls(**{name: state[name] for name in blank})


class Tracker:
    """Notes the few events that the counters do not show."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.epoch: int | None = None
        self._whole = False
        self._before = (0, 0)  # the batches and logged steps when the latest step began
        self._validated = -1
        self._witnesses: list[Any] = []  # weights whose version shows that the optimizer has stepped
        self._versions: list[int] = []

    def open_epoch(self, epoch: int, resumed: Position | None) -> None:
        self.epoch, self._whole, self._validated = epoch, False, -1
        weights = [p for p in self._host.trainer.lightning_module.parameters() if p.requires_grad]
        self._witnesses = weights[:1] + weights[-1:]
        batches, logged = self._before = self._host.batches_run
        if resumed and resumed.batches:  # as if that step had just run here
            self._before = batches - 1, -1 if resumed.pending == "nothing" else logged
            self._validated = batches if resumed.pending == "step_schedulers" else -1

    def begin_step(self) -> None:
        self._before = self._host.batches_run
        self._versions = [weight._version for weight in self._witnesses]

    def _may_have_changed_state(self, logged_steps: int) -> bool:
        trainer = self._host.trainer
        module = trainer.lightning_module
        moved = self._versions != [weight._version for weight in self._witnesses]
        stepped = moved or trainer.global_step > logged_steps or not module.automatic_optimization
        return stepped or any(True for _ in module.buffers())

    def validated(self) -> None:
        self._validated = self._host.batches_run[0]

    def end_epoch(self) -> None:
        self._whole = not self._host.was_cut_short

    def position(self) -> Position:
        trainer, now = self._host.trainer, self._host.counters()
        if self.epoch is None:
            return Position(trainer.current_epoch, 0, now.total_batches, now.logged_steps)
        watchers = [*trainer.lr_scheduler_configs, *trainer.callbacks]
        monitored = {name for w in watchers if isinstance(name := getattr(w, "monitor", None), str)}
        metrics = {name: float(value) for name, value in self._host.metrics.items() if name in monitored}
        if self._whole:
            pending = "epoch_schedulers" if trainer.current_epoch == self.epoch else "nothing"
            return Position(
                self.epoch + 1, 0, now.total_batches, now.logged_steps, False, pending, metrics=metrics
            )
        has_run = now.batches > self._before[0]
        is_last = has_run and now.is_last
        rewound = 0 if is_last else now.batches % trainer.accumulate_grad_batches
        pending = "nothing"
        if has_run and not rewound and now.logged_steps == self._before[1]:
            pending = "step_schedulers" if self._validated == now.batches else "validation"
        return Position(
            self.epoch,
            now.batches - rewound,
            now.total_batches - rewound,
            now.logged_steps,
            is_last,
            pending,
            rewound,
            now.begun > now.batches and self._may_have_changed_state(now.logged_steps),
            True,
            metrics,
            sorted(monitored.intersection(self._host.training_epoch_metrics())),
        )
