"""Runs again what a checkpoint cannot hold, in the epoch in which a run resumes.

A new process lacks what the epoch's start hooks have set up, and any accumulated gradients. So those hooks
and batches run again, and what they change a second time is then put back.

A step, a validation or start hooks that the checkpoint has cut run again too. Nothing says how far they had
got, so nothing can be put back. The resume is exact if they change no saved state, and warns otherwise.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch.utilities import move_data_to_device

from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.lightning_private.callbacks import is_a
from lightning_seeds.plugin.lightning_private.calls import call_hook, on_device
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.resume import attributes, inexact, older, snapshot
from lightning_seeds.plugin.resume.hook_calls import BATCH_END, EPOCH_START, VALIDATION_END, Rest
from lightning_seeds.plugin.resume.recorder import Recorder
from lightning_seeds.plugin.resume.restored import Restored
from lightning_seeds.plugin.resume.snapshot import OPTIMIZER, SCHEDULER, STATISTIC, WEIGHT, Snapshot
from lightning_seeds.plugin.resume.state import RunState
from lightning_seeds.plugin.resume.unsaved import Held
from lightning_seeds.plugin.seeding.model import ModelStream

_WHERE = {
    "start_hooks": "in the middle of the epoch's start hooks, which run again and change",
    "step": "inside a step, which runs again and changes",
    "validation": "within a validation, which runs again and, as by swapping in an average, changes",
}


class _Absent:
    """In place of a batch that was not read again."""

    def _refuse(self, *args: Any) -> Any:
        raise LookupError("the batch is not at hand")

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse


class CatchUp:
    """Each `run` is Lightning's own part of the loop. `held` is this rank's part of `Records.unsaved`."""

    def __init__(
        self,
        loops: Loops,
        recorder: Recorder,
        restored: Restored,
        state: RunState,
        held: Held | None,
        model: ModelStream | None,
        warn: Callable[[str], None],
    ) -> None:
        self._loops, self._trainer, self._recorder, self._warn = loops, loops.trainer, recorder, warn
        self._restored, self.state, self._held, self._model = restored, state, held, model
        self._older = state.records.older or older.Older()
        self._snapshot: Snapshot | None = None  # while the run is behind the checkpoint
        self._cut = state.position.cut  # until that part has run again
        self.has_same_gradients: bool | None = True  # see `ResumedData.has_same_gradients`

    @property
    def is_behind(self) -> bool:
        return self._snapshot is not None

    def put_back(self) -> None:
        """Also before a checkpoint is saved meanwhile, which then equals the one that was resumed from."""
        if self._snapshot and (failed := self._snapshot.put_back()):
            self._warn(inexact.not_put_back(failed))

    def _put_unsaved(self) -> None:
        if self._held and self._recorder.unsaved:
            self._recorder.unsaved.put(self._held)

    def _restore_logged(self) -> None:
        self._put_unsaved()
        self._recorder.logged.restore(
            self.state.records.metrics, self.state.records.running or [], in_epoch=True
        )

    def _arrive(self) -> None:
        self.put_back()
        self._snapshot = None

    def _at_older_moment(self, arrive: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        moment = self._older.moment
        return older.at_moment(self._trainer, moment, arrive) if moment else contextlib.nullcontext()

    def _fingerprints(self) -> dict[str, object]:
        logged, unsaved = self._recorder.logged, self._recorder.unsaved
        held = unsaved.read(logged.metrics_of_validation()) if unsaved else Held({}, {}, [])
        parts = {**held.metrics, **held.variables, "what is logged for the epoch": repr(logged.running())}
        return snapshot.fingerprints(self._trainer) | {n: snapshot.fingerprint(v) for n, v in parts.items()}

    def _comparison(self, where: str) -> Callable[..., None]:
        """The check on a part that was cut. It takes the kinds of parts that may have changed by then."""
        self._cut, before = None, self._fingerprints()

        def compare(*expected: str) -> None:
            changed = [
                n for n in snapshot.differing(before, self._fingerprints()) if not n.startswith(expected)
            ]
            if changed:
                self._warn(inexact.unsafe(f"it was saved {_WHERE[where]} {changed[0]} a second time"))

        return compare

    def start_hooks(self, run: Callable[[], None]) -> None:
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
        # One hook may swap weights out, and the epoch's start hook swap them back.
        if overwritten and (names := self._restored.overwritten()):
            self._warn(inexact.overwritten(names))

    @contextlib.contextmanager
    def _start_hooks_again(self, overwritten: list[str]) -> Iterator[None]:
        trainer, moment, records = self._trainer, self._older.moment, self.state.records
        if not (acting := hook_owners.acting(trainer, EPOCH_START)):
            yield
            return
        left_alone = {WEIGHT + name for name in overwritten}
        self._snapshot = Snapshot(trainer, lambda part: self._restored.has(part) and part not in left_alone)
        numbers, is_cut = attributes.numbers(trainer), moment is not None and moment.hook == EPOCH_START

        def arrive() -> None:
            # What the hooks have derived from a saved count is one epoch ahead.
            if self._snapshot and (self._restored.is_in_process or self._snapshot.changed()):
                changed, first_time = attributes.changed_numbers(trainer, numbers), records.started_with or {}
                attributes.set_values(
                    trainer, {path: first_time[path] for path in changed if path in first_time}
                )
            self._arrive()

        # The checkpoint has a fine-tuner's groups and thawed layers, and it would add them once more.
        tuners = [
            (tuner, hook_owners.mute)
            for name, tuner in acting.items()
            if is_a(trainer, tuner, "BaseFinetuning") and records.flags is not None
            if not (moment and is_cut) or name in moment.already_called
        ]
        with (
            hook_owners.wrapped(EPOCH_START, list(tuners)),
            self._at_older_moment(arrive) if is_cut else contextlib.nullcontext(),
        ):
            yield
        arrive()
        self._put_unsaved()

    def open_epoch(self, last_batch: Any) -> None:
        """`last_batch` is in a list if the loaders have read it again. Does all that was due after it."""
        position = self.state.position
        self._cut = position.cut if self._cut else None
        if position.to_rerun:
            self._snapshot = Snapshot(self._trainer, self._restored.has)
            return
        if position.batches:
            self._restore_logged()
        if position.hook == BATCH_END:
            number = (position.batches if position.fetched is None else position.fetched) - 1
            with self._model.saved() if self._model else contextlib.nullcontext():
                self._finish_batch(on_device(self._trainer, *last_batch) if last_batch else _Absent(), number)
        self._finish_validation()
        if position.pending in ("validation", "step_schedulers"):
            self._loops.finish_batch(validate=position.pending == "validation")

    def rest(self) -> Rest:
        """Of the hook in which the checkpoint was saved. Earlier releases promised to finish it."""
        return Rest(self.state.position.pending_owners or [], is_checked=self.state.records.older is None)

    def _finish_batch(self, batch: Any, number: int) -> None:
        if self.state.position.pending_owners and self._model:
            older.set_generators(self._model.generators.refs, self._older)
            outputs = move_data_to_device(self.state.records.outputs, self._trainer.strategy.root_device)
            self._recorder.calls.rest[BATCH_END] = self.rest()
            call_hook(self._trainer, BATCH_END, outputs, batch, number)

    def _finish_validation(self) -> None:
        trainer, position, model = self._trainer, self.state.position, self._model
        if position.hook == VALIDATION_END and position.pending_owners and model:
            trainer.validating, self._recorder.calls.rest[VALIDATION_END] = True, self.rest()
            with model.saved(), model.between_steps("val", trainer.current_epoch, "end"):
                call_hook(trainer, VALIDATION_END)
            trainer.training = True

    def _after_accumulation(self) -> None:
        """Batches that run again see the state at the checkpoint, and not that of their own time."""
        if self._snapshot is None:
            return
        position, trainer = self.state.position, self._trainer
        changed = [name for name in self._snapshot.changed() if not name.startswith(STATISTIC)]
        is_equal = None
        if self.has_same_gradients and position.gradients:
            is_equal = position.gradients == snapshot.of_gradients(trainer.lightning_module)
        # A GPU's kernels may give other bits each time.
        differs = is_equal is False and trainer.strategy.root_device.type == "cpu"
        if self.has_same_gradients is not None and not is_equal and (changed or differs):
            cause = f"change {changed[0]}, which they may also read" if changed else "gave other gradients"
            self._warn(
                inexact.unsafe(f"gradients were accumulating, so those batches ran again, and {cause}")
            )
        self._restore_logged()
        self._arrive()

    def train_step(self, run: Callable[[], None]) -> None:
        position, calls = self.state.position, self._recorder.calls
        left = position.batches + position.to_rerun - self._loops.batches_run[0]  # with this one
        if self._cut == "step" and not left and (moment := self._older.moment):
            self._cut, self._snapshot = None, self._snapshot or Snapshot(self._trainer, self._restored.has)
            if not position.to_rerun and moment.hook == "on_train_batch_start":
                self.has_same_gradients = None  # nothing has been computed yet
            with self._at_older_moment(self._after_accumulation):
                run()
            self._snapshot = None
        elif self._cut == "step" and not left:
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
        """One that was done before the checkpoint is left out."""
        position, count = self.state.position, self._loops.batches_run[0]
        last = position.batches + position.to_rerun
        if position.to_rerun and count <= last - (position.pending == "validation"):
            if count == last:
                self._finish_validation()
            return []
        if not (self._cut and self._cut.startswith("validation")):
            return run()
        if self._older.moment:
            self._cut = None
            self._snapshot = Snapshot(
                self._trainer, lambda p: self._restored.has(p) and not p.startswith(WEIGHT)
            )
            if self._older.has_other_weights:  # the model and its average have changed places by then
                self._snapshot.leave_tensors()
            with self._at_older_moment(self._arrive):
                result = run()
            self._snapshot = None
            return result
        hook = "on_validation_epoch_end" if self._cut == "validation" else VALIDATION_END
        self._recorder.calls.before[hook] = self._comparison("validation")
        return run()
