"""Brings a resumed run back to its checkpoint, by running again what a checkpoint cannot hold.

A new process lacks whatever the epoch's start hooks had set up, and any gradients that were accumulating. So
those hooks and batches run again. Their effects on saved state are already in the checkpoint, so we take a
snapshot before them and put it back afterwards.

If the checkpoint was saved in the middle of a step, a validation or the start hooks, that part runs again
too. Nothing says how far it had got, so nothing can be put back. The resume is then exact if the part changes
no saved state, and it warns otherwise.

States of version 1 do say how far the part had got. The branches on `moment` are for them; see `older`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.utilities import move_data_to_device

from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.lightning_private.callbacks import is_a
from lightning_seeds.plugin.lightning_private.calls import call_hook, on_device
from lightning_seeds.plugin.resume import attributes, inexact, older, snapshot
from lightning_seeds.plugin.resume.data import ResumedData
from lightning_seeds.plugin.resume.hook_calls import BATCH_END, EPOCH_START, VALIDATION_END
from lightning_seeds.plugin.resume.recorder import Recorder
from lightning_seeds.plugin.resume.snapshot import OPTIMIZER, SCHEDULER, STATISTIC, WEIGHT, Snapshot
from lightning_seeds.plugin.resume.state import RunState
from lightning_seeds.plugin.resume.unsaved import UnsavedValues

_WHERE = {
    "start_hooks": "in the middle of the epoch's start hooks, which run again and change",
    "step": "inside a step, which runs again and changes",
    "validation": "within a validation, which runs again and, as by swapping in an average, changes",
}


class _Absent:
    """Stands in for a batch that was not read again. It raises only if a hook really uses the batch."""

    def _refuse(self, *args: Any) -> Any:
        raise LookupError("the batch is not at hand")

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse


class CatchUp:
    """Wraps the parts of the loop during the epoch in which a run resumes.

    Each `run` argument is what Lightning itself would do there. `unsaved` is this rank's part of
    `Records.unsaved`.
    """

    def __init__(
        self, session: SessionCore, recorder: Recorder, data: ResumedData, unsaved: UnsavedValues | None
    ) -> None:
        self._session, self._loops, self._trainer = session, session.loops, session.trainer
        self._recorder, self._restored, self._warn = recorder, data.restored, session.warn
        self._data, self._unsaved_values = data, unsaved
        self._older = data.state.records.older or older.Older()
        # This is the state at the checkpoint. It is kept only while hooks or batches are running again.
        self._snapshot: Snapshot | None = None
        self._cut = data.state.position.cut  # This is cleared once the interrupted part has run again.
        self.has_same_gradients: bool | None = True  # See `ResumedData.has_same_gradients`.

    @property
    def state(self) -> RunState:
        return self._data.state

    @property
    def is_behind(self) -> bool:
        """Whether hooks or batches from before the checkpoint are still running again."""
        return self._snapshot is not None

    def put_back(self) -> None:
        """Undo what running again has changed so far.

        This is also called if a checkpoint is saved meanwhile, which then equals the one that we resumed
        from.
        """
        if self._snapshot and (failed := self._snapshot.put_back()):
            self._warn(inexact.not_put_back(failed))

    def _put_unsaved(self) -> None:
        if self._unsaved_values and self._recorder.unsaved:
            self._recorder.unsaved.put(self._unsaved_values)

    def _restore_logged(self) -> None:
        self._put_unsaved()
        records = self.state.records
        self._recorder.logged.restore(records.metrics, records.running or [], in_epoch=True)

    def _arrive(self) -> None:
        """The run has reached the place of its checkpoint, and what it changes from here on is new."""
        self.put_back()
        self._snapshot = None

    def _fingerprints(self) -> dict[str, object]:
        """Fingerprints of all that a checkpoint holds, with the metrics and logged sums that we add to it."""
        logged, unsaved = self._recorder.logged, self._recorder.unsaved
        values = unsaved.read(logged.metrics_of_validation()) if unsaved else UnsavedValues({}, {}, [])
        parts = {**values.metrics, **values.variables, "what is logged for the epoch": repr(logged.running())}
        return snapshot.fingerprints(self._trainer) | {n: snapshot.fingerprint(v) for n, v in parts.items()}

    def _comparison(self, where: str) -> Callable[..., None]:
        """Start the check on an interrupted part of the loop, and return the function that ends it.

        That function warns if saved state has changed since this call. Its arguments are the kinds of state
        that are expected to have changed by then, such as the weights after the optimizer's step.
        """
        self._cut, before = None, self._fingerprints()

        def compare(*expected: str) -> None:
            changed = snapshot.differing(before, self._fingerprints())
            if name := next((name for name in changed if not name.startswith(expected)), None):
                self._warn(inexact.unsafe(f"it was saved {_WHERE[where]} {name} a second time"))

        return compare

    def start_hooks(self, run: Callable[[], None]) -> None:
        """Run the epoch's start hooks, and warn if they or earlier hooks overwrite the restored weights."""
        overwritten = self._restored.overwritten()
        self._put_unsaved()
        if self.state.position.has_started:
            with self._start_hooks_again(overwritten):
                run()
        else:
            compare = self._comparison("start_hooks") if self._cut else None
            run()
            if compare:
                compare()
        # The weights are tested twice, because an earlier hook may swap them out and the epoch's start hook
        # swap them back, which is no fault.
        if overwritten and (names := self._restored.overwritten()):
            self._warn(inexact.overwritten(names))

    @contextlib.contextmanager
    def _start_hooks_again(self, overwritten: list[str]) -> Iterator[None]:
        """Around start hooks that had run before the checkpoint, undo what they change a second time.

        The weights in `overwritten` are left alone, because their current values are not the checkpoint's.
        """
        trainer, moment, records = self._trainer, self._older.moment, self.state.records
        if not (owners := hook_owners.acting(trainer, EPOCH_START)):
            yield
            return
        left_alone = {WEIGHT + name for name in overwritten}
        self._snapshot = Snapshot(trainer, lambda part: self._restored.has(part) and part not in left_alone)
        numbers, is_cut = attributes.numbers(trainer), moment is not None and moment.hook == EPOCH_START

        def arrive() -> None:
            # A hook that advances a saved counter has now advanced it twice. The snapshot undoes that, but
            # not the numbers that the hook has derived from the counter. Those get the values that the hook
            # gave them the first time.
            if self._snapshot and (self._restored.is_in_process or self._snapshot.changed()):
                changed, first_time = attributes.changed_numbers(trainer, numbers), records.started_with or {}
                attributes.set_values(
                    trainer, {path: first_time[path] for path in changed if path in first_time}
                )
            self._arrive()

        # A fine-tuning callback is skipped. The checkpoint already has its parameter groups and thawed
        # layers, and it would add them a second time.
        tuners = [
            (tuner, hook_owners.mute)
            for name, tuner in owners.items()
            if is_a(trainer, tuner, "BaseFinetuning") and records.flags is not None
            if not (moment and is_cut) or name in moment.already_called
        ]
        with (
            hook_owners.wrapped(EPOCH_START, list(tuners)),
            older.at_moment(trainer, moment, arrive) if moment and is_cut else contextlib.nullcontext(),
        ):
            yield
        arrive()
        self._put_unsaved()

    def open_epoch(self, last_batch: list[Any]) -> None:
        """Do what was still to follow the checkpoint's last batch: hooks, a validation or schedulers.

        If accumulated batches have to run again first, `train_step` and `validate` do this later.
        `last_batch` is a list of that one batch if the loaders have read it again, and is empty otherwise.
        """
        position = self.state.position
        self._cut = position.cut if self._cut else None  # A change of the batch size may have cleared it.
        if position.batches_to_rerun:
            self._snapshot = Snapshot(self._trainer, self._restored.has)
            return
        if position.batches:
            self._restore_logged()
        if position.hook == BATCH_END:
            with self._session.generators_restored():
                batch = on_device(self._trainer, *last_batch) if last_batch else _Absent()
                self._finish_batch(batch, position.batches_read - 1)
        self._finish_validation()
        if position.pending in ("validation", "step_schedulers"):
            self._loops.finish_batch(validate=position.pending == "validation")

    def _finish_batch(self, batch: Any, number: int) -> None:
        """Call `on_train_batch_end` for the owners that had not been called when the checkpoint was saved."""
        if self.state.position.not_yet_called and self._session.model:
            older.set_generators(self._session.model.generators.refs, self._older)
            outputs = move_data_to_device(self.state.records.outputs, self._trainer.strategy.root_device)
            self._recorder.calls.resume_hook(BATCH_END, self.state)
            call_hook(self._trainer, BATCH_END, outputs, batch, number)

    def _finish_validation(self) -> None:
        """Call `on_validation_end` for the owners that had not been called when the checkpoint was saved."""
        trainer, position, model = self._trainer, self.state.position, self._session.model
        if position.hook == VALIDATION_END and position.not_yet_called and model:
            trainer.validating = True
            self._recorder.calls.resume_hook(VALIDATION_END, self.state)
            with model.saved(), model.between_steps("val", trainer.current_epoch, "end"):
                call_hook(trainer, VALIDATION_END)
            trainer.training = True

    def _after_accumulation(self) -> None:
        """After the accumulated batches have run again, check their gradients and undo their other effects.

        Those batches have seen the state at the checkpoint, and not the earlier state that they saw the first
        time. So they can give other gradients if they read something that they also change. BatchNorm's
        running statistics are no such case, as training does not read them.
        """
        if self._snapshot is None:
            return
        position, trainer = self.state.position, self._trainer
        changed = [name for name in self._snapshot.changed() if not name.startswith(STATISTIC)]
        is_equal = None
        if self.has_same_gradients and position.gradients:
            is_equal = position.gradients == snapshot.of_gradients(trainer.lightning_module)
        # Other bits prove a difference only on the CPU, since a GPU's kernels may vary from run to run.
        differs = is_equal is False and trainer.strategy.root_device.type == "cpu"
        if self.has_same_gradients is not None and not is_equal and (changed or differs):
            cause = f"change {changed[0]}, which they may also read" if changed else "gave other gradients"
            self._warn(
                inexact.unsafe(f"gradients were accumulating, so those batches ran again, and {cause}")
            )
        self._restore_logged()
        self._arrive()

    def train_step(self, run: Callable[[], None]) -> None:
        """Run one training batch, which may be one that had run, or had begun, before the checkpoint."""
        position, calls = self.state.position, self._recorder.calls
        # This counts the batches that must still run again, including this one. It is 0 for the first batch
        # that had not finished at the checkpoint, and negative after that.
        left = position.batches_run - self._loops.batches_run
        if self._cut == "step" and not left and (moment := self._older.moment):
            self._cut, self._snapshot = None, self._snapshot or Snapshot(self._trainer, self._restored.has)
            if not position.batches_to_rerun and moment.hook == "on_train_batch_start":
                self.has_same_gradients = None  # The step had computed no gradients yet.
            with older.at_moment(self._trainer, moment, self._after_accumulation):
                run()
            self._snapshot = None
        elif self._cut == "step" and not left:
            # Only the optimizer's step may change saved state, so we compare before it and after it.
            compare = self._comparison("step")
            calls.before["on_before_optimizer_step"] = compare
            calls.before[BATCH_END] = functools.partial(compare, WEIGHT, OPTIMIZER, SCHEDULER)
            run()
            calls.before.clear()
        else:
            run()
            if left == 1 and self.is_behind and not (self._cut == "step" and self._older.moment):
                _, batch, number = calls.arguments or (None, _Absent(), 0)
                self._after_accumulation()
                if position.hook == BATCH_END:
                    self._finish_batch(batch, number)

    def validate(self, run: Callable[[], Any]) -> Any:
        """Run a validation, unless it had already finished before the checkpoint was saved."""
        position, count = self.state.position, self._loops.batches_run
        if position.batches_to_rerun and count <= position.batches_run - (position.pending == "validation"):
            if count == position.batches_run:
                self._finish_validation()
            return []
        if not (self._cut and self._cut.startswith("validation")):
            return run()
        if moment := self._older.moment:
            self._cut = None
            self._snapshot = Snapshot(self._trainer, self._restored.has_besides_weights)
            # The model and its average will have changed places again by that moment, so the tensors of the
            # snapshot would be the wrong ones.
            if self._older.has_other_weights:
                self._snapshot.leave_tensors()
            with older.at_moment(self._trainer, moment, self._arrive):
                result = run()
            self._snapshot = None
            return result
        # A save in `on_validation_epoch_end` may have come before or after any change that this hook makes,
        # such as swapping an average back out. So the state is compared on both sides of it.
        hooks = ["on_validation_epoch_end"] + ([] if self._cut == "validation" else [VALIDATION_END])
        self._recorder.calls.before |= dict.fromkeys(hooks, self._comparison("validation"))
        return run()
