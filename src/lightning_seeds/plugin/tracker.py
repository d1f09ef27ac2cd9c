"""Reads the `Position` from Lightning's counters, at any hook."""

import dataclasses
from typing import Any, Literal

import torch

from lightning_seeds.loading.torch_private import writes_to
from lightning_seeds.plugin import saved_state
from lightning_seeds.plugin.listeners import acting, still_due
from lightning_seeds.plugin.loops import moments
from lightning_seeds.plugin.loops.counters import Counters, Loops
from lightning_seeds.plugin.loops.moments import Moment
from lightning_seeds.plugin.position import STEP_HOOKS, VALIDATION_HOOKS, Pending, Position

# What the run is in the middle of, or has last done.
Phase = Literal[
    "before",
    "start_hooks",
    "started",
    "step",
    "validation",
    "extra_validation",
    "between",
    "end_hooks",
    "ended",
]


def gradients_fingerprint(module: torch.nn.Module) -> str:
    return saved_state.fingerprint(saved_state.sampled([weight.grad for weight in module.parameters()]))


class Tracker:
    """Notes the few events that the counters do not show."""

    def __init__(self, loops: Loops) -> None:
        self._loops, self._trainer = loops, loops.trainer
        self.epoch: int | None = None  # the latest that was opened
        self.phase: Phase = "before"
        self.has_run_ended = False
        self._is_whole = self._has_read_all = False
        self._logged_at_end = 0
        self._before = (0, 0)  # the batches and logged steps when the latest step began
        self._global_step = self._scheduler_steps = 0  # at that time, and when the phase began
        self._validated = -1
        self._probes: list[Any] = []  # weights whose version shows that the optimizer has stepped
        self._versions: list[int] = []
        self._has_stepped = True  # the latest batch has changed the weights
        self._fetched: dict[int, int] = {}  # see `Position.fetched`; for the latest counts of steps
        self.most_read = [0, 0]
        self._weights = ""  # a fingerprint, from the start of the latest validation
        self._last_hook: tuple[str, int] | None = None
        self._interruption: tuple[Moment | None] | None = None

    def _enter(self, phase: Phase) -> None:
        self.phase, self._scheduler_steps, self._last_hook = phase, self._loops.scheduler_steps, None

    def begin_start_hooks(self) -> None:
        self._enter("start_hooks")

    def open_epoch(self, epoch: int, resumed: Position | None) -> None:
        self.epoch, self._is_whole, self._validated, self._has_stepped = epoch, False, -1, True
        self._enter("between")
        weights = [p for p in self._trainer.lightning_module.parameters() if p.requires_grad]
        self._probes = weights[:1] + weights[-1:]
        batches, logged = self._before = self._loops.batches_run
        self._fetched = {batches: (resumed and resumed.fetched) or 0}
        self.most_read = list((resumed and resumed.most_read) or [0, 0])
        if resumed and resumed.batches and not resumed.rewound:  # as if that step had just run here
            self._before = batches - 1, -1 if resumed.pending == "nothing" else logged
            self._validated = batches if resumed.pending == "step_schedulers" else -1

    def begin_step(self) -> None:
        self.phase, self._before, self._global_step = (
            "step",
            self._loops.batches_run,
            self._trainer.global_step,
        )
        self._versions = list(map(writes_to, self._probes))

    def _weights_have_moved(self) -> bool:
        moved = self._versions != list(map(writes_to, self._probes))
        return moved or self._trainer.global_step > self._global_step

    def end_step(self) -> None:
        self._enter("between")
        self._has_stepped = self._weights_have_moved()
        self._note_fetched()

    def _note_fetched(self) -> None:
        if (fetched := self._loops.fetched) is not None:
            batches = self._loops.batches_run[0]
            self._fetched[batches] = fetched
            is_later, read = batches > 1, fetched - self._fetched.get(batches - 1, fetched)
            self.most_read[is_later] = max(self.most_read[is_later], read)
            self._fetched.pop(batches - self._loops.window - 2, None)

    def begin_validation(self, *, is_extra: bool) -> None:
        self._enter("extra_validation" if is_extra else "validation")
        self._weights = saved_state.weights_fingerprint(self._trainer.lightning_module)

    def hear(self, hook: str) -> None:
        """Of each hook outside a training step, to place a checkpoint that is saved between two."""
        self._last_hook = hook, moments.val_batches(self._trainer)

    def end_validation(self) -> None:
        self._enter("between")
        self._validated = self._loops.batches_run[0]

    def begin_end_hooks(self) -> None:
        self._enter("end_hooks")
        self._is_whole, self._has_read_all = not self._loops.was_cut_short, self._loops.has_read_all
        self._logged_at_end = self._loops.batches_run[1]  # Lightning takes one off while it logs the epoch

    def interrupted(self, error: BaseException) -> None:
        self._interruption = self._interruption or (moments.moment_of(self._trainer, error),)

    def moment(self) -> Moment | None:
        return self._interruption[0] if self._interruption else moments.current_moment(self._trainer)

    def at_start(self, position: Position) -> Position:
        """`position`, which is at an epoch's start, with how far that epoch's start hooks have got."""
        moment = self.moment()
        is_in_hooks = self.phase == "start_hooks" and moment and moment.hook == "on_train_epoch_start"
        has_started = bool(is_in_hooks or self._last_hook) and self.phase != "before"
        return dataclasses.replace(position, has_started=has_started, moment=moment if is_in_hooks else None)

    def position(self) -> Position:
        """All but its metrics."""
        now, moment = self._loops.counters(), self.moment()
        if self.phase == "end_hooks" and not (moment or self._last_hook):
            moment = Moment("on_train_epoch_end", [])
        if self.phase in ("before", "start_hooks", "started"):
            position = self.at_start(
                Position(self._trainer.current_epoch, 0, now.total_batches, now.logged_steps)
            )
        elif self._is_whole:
            position = self._after_epoch(now, moment)
        else:
            position = self._within_epoch(now, moment)
        is_torn = position.is_torn or (moment is not None and moment.hook == "lr_scheduler_step")
        position = dataclasses.replace(
            position, is_torn=is_torn, ended="epoch" if self.phase == "ended" else "nothing"
        )
        if moment and moment.hook == "on_train_end":
            return dataclasses.replace(position, moment=moment)
        return dataclasses.replace(position, ended="run") if self.has_run_ended else position

    def _after_epoch(self, now: Counters, moment: Moment | None) -> Position:
        assert self.epoch is not None
        total = self._trainer.fit_loop.total_batch_idx + 1  # with a step that ran out of batches
        is_open = self._trainer.current_epoch == self.epoch
        logged = self._logged_at_end
        if moment and moment.hook == "on_train_epoch_end" and still_due(self._trainer, moment):
            fetched = self._loops.fetched
            return Position(
                self.epoch, now.batches, total, logged, True, has_started=True, moment=moment, fetched=fetched
            )
        is_due = is_open and self._has_read_all and self._loops.scheduler_steps == self._scheduler_steps
        return Position(self.epoch + 1, 0, total, logged, False, "epoch_schedulers" if is_due else "nothing")

    def _within_epoch(self, now: Counters, moment: Moment | None) -> Position:
        assert self.epoch is not None
        trainer, module = self._trainer, self._trainer.lightning_module
        has_run, hook = now.batches > self._before[0], moment.hook if moment else None
        if self.phase == "step" and has_run:
            self._has_stepped = self._weights_have_moved()
            self._note_fetched()
        is_last = has_run and now.is_last
        rewound = 0 if is_last else now.batches % self._loops.window
        batches, is_in_step = now.batches - rewound, self.phase == "step" and not has_run
        is_placed = hook == STEP_HOOKS[0] or (hook in STEP_HOOKS and module.automatic_optimization)
        inside_step = False
        if is_in_step and now.begun > now.batches:
            may_hold_changes = not module.automatic_optimization or bool(saved_state.saved_buffers(module))
            inside_step = self._weights_have_moved() or (may_hold_changes and not is_placed)
            moment = moment if is_placed else Moment(STEP_HOOKS[0], list(moments.listeners(trainer)))
        elif self.phase == "validation" and hook not in (*VALIDATION_HOOKS, "on_validation_end"):
            hook, begun = self._last_hook or (VALIDATION_HOOKS[0], 0)
            moment = Moment(hook, list(moments.listeners(trainer)) if self._last_hook else [], begun)
        elif self.phase == "extra_validation" or (is_in_step and not is_placed):
            moment = None
        fetched = (
            None if self._loops.fetched is None and not any(self.most_read) else self._fetched.get(batches)
        )
        is_torn = self.phase == "step" and now.batches > now.ended and hook != "on_train_batch_end"
        has_schedulers = bool(trainer.lr_scheduler_configs) and module.automatic_optimization
        has_batch_end = is_torn and bool(acting(trainer, "on_train_batch_end", savers=False))
        return Position(
            self.epoch,
            batches,
            now.total_batches - rewound,
            now.logged_steps,
            is_last,
            self._pending(now, hook) if has_run else "nothing",
            rewound,
            inside_step,
            True,
            moment=moment,
            is_in_step=is_in_step and moment is not None,
            gradients=gradients_fingerprint(module) if rewound or is_in_step else None,
            fetched=fetched,
            most_read=None if fetched is None else list(self.most_read),
            is_torn=is_torn and (has_batch_end or (has_schedulers and not rewound)),
            loses_gradients=self._loses_gradients(batches, fetched),
            has_other_weights=self.phase == "validation"
            and self._weights != saved_state.weights_fingerprint(module),
        )

    def _pending(self, now: Counters, hook: str | None) -> Pending:
        """After the latest batch, which within an accumulation is the last of the `rewound`."""
        is_validated = self._validated == now.batches or hook == "on_validation_end"
        has_stepped = self.phase == "between" and self._loops.scheduler_steps > self._scheduler_steps
        if now.logged_steps != self._before[1] or self.phase in ("end_hooks", "ended") or has_stepped:
            return "nothing"
        return "step_schedulers" if is_validated or self.phase == "extra_validation" else "validation"

    def _loses_gradients(self, batches: int, fetched: int | None) -> bool:
        module = self._trainer.lightning_module
        if module.automatic_optimization:  # Lightning clears them by the number of the batch, not of the step
            return fetched is not None and fetched != batches and self._loops.window > 1
        return not self._has_stepped and any(p.grad is not None and p.grad.any() for p in module.parameters())
