"""Where training stands, read from Lightning's counters at any hook."""

from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_seeds.loading.torch_private import writes_to
from lightning_seeds.plugin.loops import Loops, callbacks_of

# What an uninterrupted run would do next, before it takes another batch.
Pending = Literal["nothing", "validation", "step_schedulers", "epoch_schedulers"]


@dataclass(frozen=True)
class Position:
    """How far training has got, in the terms that a resume needs."""

    epoch: int = 0
    batches: int = 0  # of this epoch, whose gradients have reached the weights
    total_batches: int = 0
    logged_steps: int = 0
    is_last: bool = False  # no batch of this epoch is left
    pending: Pending = "nothing"
    rewound: int = 0  # further batches that had run, but only into accumulated gradients
    inside_step: bool = False  # of a step that may already have changed weights or buffers
    has_started: bool = False  # the hooks at this epoch's start have run
    metrics: dict[str, float] = field(default_factory=dict)  # those that schedulers and callbacks monitor
    partial_metrics: list[str] = field(default_factory=list)  # of those, averages over the open epoch


class Tracker:
    """Notes the few events that the counters do not show."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self.epoch: int | None = None
        self._whole = False
        self._before = (0, 0)  # the batches and logged steps when the latest step began
        self._validated = -1
        self._witnesses: list[Any] = []  # weights whose version shows that the optimizer has stepped
        self._versions: list[int] = []

    def open_epoch(self, epoch: int, resumed: Position | None) -> None:
        self.epoch, self._whole, self._validated = epoch, False, -1
        weights = [p for p in self._loops.trainer.lightning_module.parameters() if p.requires_grad]
        self._witnesses = weights[:1] + weights[-1:]
        batches, logged = self._before = self._loops.batches_run
        if resumed and resumed.batches:  # as if that step had just run here
            self._before = batches - 1, -1 if resumed.pending == "nothing" else logged
            self._validated = batches if resumed.pending == "step_schedulers" else -1

    def begin_step(self) -> None:
        self._before = self._loops.batches_run
        self._versions = list(map(writes_to, self._witnesses))

    def _may_have_changed_state(self, logged_steps: int) -> bool:
        trainer = self._loops.trainer
        module = trainer.lightning_module
        moved = self._versions != list(map(writes_to, self._witnesses))
        stepped = moved or trainer.global_step > logged_steps or not module.automatic_optimization
        return stepped or any(True for _ in module.buffers())

    def validated(self) -> None:
        self._validated = self._loops.batches_run[0]

    def end_epoch(self) -> None:
        self._whole = not self._loops.was_cut_short

    def position(self) -> Position:
        trainer, now = self._loops.trainer, self._loops.counters()
        if self.epoch is None:
            return Position(trainer.current_epoch, 0, now.total_batches, now.logged_steps)
        watchers = [*trainer.lr_scheduler_configs, *callbacks_of(trainer)]
        monitored = {name for w in watchers if isinstance(name := getattr(w, "monitor", None), str)}
        metrics = {name: float(value) for name, value in self._loops.metrics.items() if name in monitored}
        pending: Pending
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
            sorted(monitored.intersection(self._loops.training_epoch_metrics())),
        )
