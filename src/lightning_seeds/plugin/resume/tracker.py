"""Works out the run's `Position`, from Lightning's counters and from the part of the loop that is running."""

from dataclasses import replace
from typing import Literal

import torch

from lightning_seeds.loading.torch_private import writes_to
from lightning_seeds.plugin.hook_owners import acting
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.resume import inexact, snapshot
from lightning_seeds.plugin.resume.hook_calls import (
    BATCH_END,
    EPOCH_END,
    EPOCH_START,
    VALIDATION_END,
    HookCalls,
)
from lightning_seeds.plugin.resume.state import Cut, Pending, Position

# The part of the loop that is running. The run is "before" its first epoch, "between" two parts of an epoch,
# or has "ended" an epoch.
Phase = Literal["before", "start_hooks", "step", "validation", "between", "end_hooks", "ended"]


class Tracker:
    """Records the few events that Lightning's counters do not show. `Recorder` tells it of each."""

    def __init__(self, loops: Loops, calls: HookCalls) -> None:
        self._loops, self._trainer, self._calls = loops, loops.trainer, calls
        self.epoch: int | None = None  # This is the latest epoch that was opened.
        self.phase: Phase = "before"
        self.has_stepped = True  # The latest batch has changed the weights.
        self._has_read_all = False
        self._logged_at_end = 0
        # These three are Lightning's counts from when the latest step began.
        self._batches_before = self._logged_before = self._global_step = 0
        self._scheduler_steps = 0  # This is Lightning's count from when the phase began.
        self._validated = -1  # The latest validation came after this many batches.
        # Lightning does not count the steps of an optimizer that is hidden from it. So we also watch the
        # first and the last weight, whose counts of in-place writes show such a step.
        self._probes: list[torch.nn.Parameter] = []
        self._versions: list[int] = []
        self._fetched: dict[int, int] = {}  # This has `Position.fetched` after each of the last few steps.
        self._most_read = [0, 0]

    def enter(self, phase: Phase) -> None:
        self.phase, self._scheduler_steps = phase, self._loops.scheduler_steps
        self._calls.reset()

    def open_epoch(self, epoch: int, resumed: Position | None) -> None:
        self.epoch, self._validated, self.has_stepped = epoch, -1, True
        self.enter("between")
        weights = [p for p in self._trainer.lightning_module.parameters() if p.requires_grad]
        self._probes = weights[:1] + weights[-1:]
        batches = self._batches_before = self._loops.batches_run
        logged = self._logged_before = self._loops.logged_steps
        self._fetched = {batches: (resumed and resumed.fetched) or 0}
        self._most_read = list((resumed and resumed.most_read) or [0, 0])
        if resumed and resumed.batches and not resumed.batches_to_rerun:
            # Pretend that the checkpoint's last step has just run here, so that a checkpoint that is saved
            # before the next step gets the same position. See `_pending` for how these values are read.
            self._batches_before = batches - 1
            self._logged_before = -1 if resumed.pending == "nothing" else logged
            self._validated = batches if resumed.pending == "step_schedulers" else -1

    def begin_step(self) -> None:
        self.enter("step")
        self._batches_before, self._logged_before = self._loops.batches_run, self._loops.logged_steps
        self._global_step = self._trainer.global_step
        self._versions = list(map(writes_to, self._probes))

    def _weights_have_moved(self) -> bool:
        moved = self._versions != list(map(writes_to, self._probes))
        return moved or self._trainer.global_step > self._global_step

    def _record_step(self) -> None:
        """Record whether the step has changed the weights, and how many batches it has read."""
        self.has_stepped = self._weights_have_moved()
        if (fetched := self._loops.fetched) is not None:
            batches = self._loops.batches_run
            self._fetched[batches] = fetched
            is_later, read = batches > 1, fetched - self._fetched.get(batches - 1, fetched)
            self._most_read[is_later] = max(self._most_read[is_later], read)
            self._fetched.pop(batches - self._loops.window - 2, None)

    def end_step(self) -> None:
        self.enter("between")
        self._record_step()

    @property
    def is_after_optimizer_step(self) -> bool:
        """Whether the batch that has just run ended with an optimizer step. All ranks give the same answer.

        Under manual optimization `global_step` tells. If that has never moved, the optimizer is hidden from
        Lightning, and the weights tell.
        """
        if self._trainer.lightning_module.automatic_optimization:
            return not self._loops.has_pending_gradients
        steps = self._trainer.global_step
        return steps > self._global_step if steps else self.has_stepped

    def end_validation(self) -> None:
        self.enter("between")
        self._validated = self._loops.batches_run

    def begin_end_hooks(self) -> None:
        self.enter("end_hooks")
        self._has_read_all = self._loops.has_read_all
        # This is read now, because Lightning lowers the count by one while it logs the epoch.
        self._logged_at_end = self._loops.logged_steps

    def position(self) -> Position:
        """The position at this moment, which may be anywhere in the loop."""
        calls = self._calls
        if self.phase in ("before", "start_hooks"):
            position = self._at_start()
        elif self.phase in ("end_hooks", "ended"):
            position = self._at_end()
        else:
            position = self._within_epoch()
        unsafe = position.unsafe or (calls.unsafe.get(calls.hook or "") if calls.is_by_hand else None)
        if self._loops.is_in_scheduler:
            unsafe = "it was saved while its schedulers were stepping"
        return replace(position, unsafe=unsafe, ended="nothing")

    def _at_start(self) -> Position:
        """The position before or during an epoch's start hooks."""
        has_begun = self.phase == "start_hooks" and self._calls.hook == EPOCH_START
        loops, is_cut = self._loops, has_begun and bool(self._calls.not_yet_called())
        position = Position(self._trainer.current_epoch, 0, loops.total_batches, loops.logged_steps)
        return replace(position, cut="start_hooks") if is_cut else replace(position, has_started=has_begun)

    def _at_end(self) -> Position:
        """The position during or after an epoch's end hooks.

        While some owner of `on_train_epoch_end` is still to be called, that is the end of this epoch. After
        that it is the start of the next one.
        """
        assert self.epoch is not None
        # This count includes a step that began and then found no batch left.
        total, logged = self._trainer.fit_loop.total_batch_idx + 1, self._logged_at_end
        hook, not_yet_called = self._calls.hook, self._calls.not_yet_called()
        is_open = self._trainer.current_epoch == self.epoch
        if self.phase == "end_hooks" and (not_yet_called or hook != EPOCH_END):
            last = Position(
                self.epoch, self._loops.batches_run, total, logged, is_last=True, has_started=True
            )
            return replace(
                last, fetched=self._loops.fetched, hook=hook, not_yet_called=not_yet_called or None
            )
        has_schedulers = self._has_read_all and self._loops.scheduler_steps == self._scheduler_steps
        pending: Pending = "epoch_schedulers" if has_schedulers else "epoch_logs"
        return Position(self.epoch + 1, 0, total, logged, pending=pending if is_open else "nothing")

    def _within_epoch(self) -> Position:
        """The position among an epoch's batches. Within an accumulation it is the last optimizer step's."""
        assert self.epoch is not None
        has_run, not_yet_called = self._loops.batches_run > self._batches_before, self._calls.not_yet_called()
        if self.phase == "step" and has_run:
            self._record_step()
        is_last, cut = has_run and self._trainer.is_last_batch, self._cut(has_run)
        batches_to_rerun = 0 if is_last else self._loops.batches_run % self._loops.window
        batches, module = self._loops.batches_run - batches_to_rerun, self._trainer.lightning_module
        reads_itself = self._loops.fetched is not None or any(self._most_read)
        fetched = self._fetched.get(batches) if reads_itself else None
        return Position(
            self.epoch,
            batches,
            self._loops.total_batches - batches_to_rerun,
            self._loops.logged_steps,
            is_last,
            self._pending() if has_run else "nothing",
            has_started=True,
            fetched=fetched,
            most_read=None if fetched is None else list(self._most_read),
            batches_to_rerun=batches_to_rerun,
            gradients=snapshot.of_gradients(module) if batches_to_rerun and cut != "step" else None,
            cut=cut,
            hook=self._calls.hook if not_yet_called else None,
            not_yet_called=not_yet_called or None,
            unsafe=self._unsafe(has_run, batches_to_rerun, self._carries_gradients(batches, fetched)),
        )

    def _cut(self, has_run: bool) -> Cut | None:
        """The part of the loop that a save would interrupt. A part has begun once any of its hooks has."""
        latest = self._calls.latest
        if self.phase == "step" and latest and not has_run:
            return "step"
        if self.phase == "validation" and latest and self._calls.hook != VALIDATION_END:
            return "validation_epoch_end" if latest == "on_validation_epoch_end" else "validation"
        return None

    def _pending(self) -> Pending:
        """What is still to follow the latest batch, even if that batch is one that will run again."""
        has_schedulers_run = self.phase == "between" and self._loops.scheduler_steps > self._scheduler_steps
        if self._loops.logged_steps != self._logged_before or has_schedulers_run:
            return "nothing"
        is_validated = self._validated == self._loops.batches_run or self._calls.hook == VALIDATION_END
        return "step_schedulers" if is_validated else "validation"

    def _carries_gradients(self, batches: int, fetched: int | None) -> bool:
        """Whether gradients from before the last optimizer step may go into a later one.

        Lightning clears gradients by the number of the batch that was read last. For a step that takes
        `dataloader_iter` that number lags, so they are cleared only in the second batch of an accumulation.
        The epoch's last accumulation may have no second batch. If a step reads several batches, the numbers
        are out of line with the optimizer's steps altogether.
        """
        if fetched is None or self._loops.window == 1:
            return False
        return fetched != batches or 0 < batches == self._trainer.num_training_batches - 1

    def _unsafe(self, has_run: bool, batches_to_rerun: int, carries_gradients: bool) -> str | None:
        """The reason why a resume from this moment cannot be exact, or None if we know of none."""
        trainer, module = self._trainer, self._trainer.lightning_module
        if self.phase == "step" and not has_run and self._weights_have_moved():
            return "it was saved inside a step that had already changed the weights"
        if self.phase == "step" and has_run and self._calls.hook != BATCH_END:
            has_schedulers = (
                trainer.lr_scheduler_configs and module.automatic_optimization and not batches_to_rerun
            )
            if has_schedulers or acting(trainer, BATCH_END, savers=False):
                return "it was saved after a training step, and before its schedulers and hooks had finished"
        if module.automatic_optimization:
            return inexact.CARRIES_GRADIENTS if carries_gradients else None
        is_lost = not self.has_stepped and any(
            p.grad is not None and p.grad.any() for p in module.parameters()
        )
        return "training_step was accumulating gradients over batches" if is_lost else None
