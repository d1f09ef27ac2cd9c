"""Leads one `fit` through its epochs, and starts the first of them where a checkpoint left off."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lightning_seeds.loading.loader import driver_of
from lightning_seeds.plugin import distributed, hook_owners
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.lightning_private import callbacks
from lightning_seeds.plugin.lightning_private.combined import mode_of, recombine
from lightning_seeds.plugin.lightning_private.restart import Restart
from lightning_seeds.plugin.resume import attributes, inexact, snapshot
from lightning_seeds.plugin.resume.catch_up import CatchUp
from lightning_seeds.plugin.resume.data import Drivers, ResumedData, goes_on_with
from lightning_seeds.plugin.resume.hook_calls import EPOCH_END, TRAIN_END
from lightning_seeds.plugin.resume.recorder import Recorder, limits_of
from lightning_seeds.plugin.resume.restored import Restored
from lightning_seeds.plugin.resume.state import Position, RunState
from lightning_seeds.plugin.resume.step_map import StepMap
from lightning_seeds.plugin.resume.store_gather import StoreGather
from lightning_seeds.plugin.resume.unsaved import UnsavedValues


class Resumer:
    """The entry point of this package. `Training` and `Evaluation` call it for each part of the fit loop.

    Lightning restores a run in stages, and so does this class:

        load          when the checkpoint is read, refuses another seed
        enter         when the fit loop begins, restores what Lightning does not, and builds the loaders
        start_epoch   wraps the epoch's start hooks, which may be running for a second time
        open_epoch    moves the loaders to the position, and does what was to follow the last batch

    With no checkpoint, and after the first epoch, it passes each part on to the `Recorder`. Each `run`
    argument is what Lightning itself would do there.
    """

    def __init__(self, session: SessionCore, drivers: Drivers, store_gather: StoreGather) -> None:
        self._session, self._drivers = session, drivers
        self._loops, self._trainer, self._warn = session.loops, session.trainer, session.warn
        self.recorder = Recorder(session, store_gather)
        self.restored = Restored(self._trainer)
        self._data: ResumedData | None = None  # This is set until the checkpoint's epoch is open.
        self._unreported: ResumedData | None = None  # It is then kept here until the first step has run.
        self._restart: Restart | None = None  # This and `_catch_up` are set until that epoch has ended.
        self._catch_up: CatchUp | None = None
        self._finish: Callable[[], None] | None = None  # See `_finish_run`.
        self._unsaved_values: UnsavedValues | None = None
        self._inner_counts: list[dict[str, Any]] = []
        # For `inexact.holds_batches`, this has `Loops.fetched` at the resume and after each of three steps.
        self._reads: list[int] = []

    def state(self) -> RunState:
        """Our entry for a checkpoint that is saved now.

        Until a resumed run has got past its own checkpoint, that checkpoint's state still describes it.
        """
        if self._catch_up and self._catch_up.is_behind:
            return self._catch_up.state
        if self._data is None:
            return self.recorder.state()
        loaded = self._data.state
        if self.recorder.has_run_ended:
            return loaded.at(replace(loaded.position, ended="run"))
        if self.recorder.tracker.phase != "start_hooks" or loaded.position.has_started:
            return loaded
        # The start hooks are running for the first time. The recorder knows the position, but it has not
        # seen the loaders yet.
        now = self.recorder.state()
        return RunState(loaded.data, now.position, replace(now.records, step_map=loaded.records.step_map))

    def before_checkpoint(self) -> None:
        """Undo the effects of hooks and batches that are running again, so that they are not saved twice."""
        if self._catch_up:
            self._catch_up.put_back()

    def close(self) -> None:
        self.before_checkpoint()
        if self._restart:
            self._restart.undo()

    def load(self, state: RunState, *, strict: bool) -> None:
        """Take a checkpoint's state for the coming `fit`. Another seed is refused here if `strict`."""
        self._data = ResumedData(self._session, self._drivers, state, self.restored, is_strict=strict)

    def go_on_after(self, earlier: "Resumer") -> None:
        """For a further `fit` of the same Trainer, resume the epoch that a stop has cut short.

        If the data or the settings have changed, the run begins with the next epoch, as in stock Lightning.
        """
        stop = earlier.recorder.at_stop
        if self._data or not stop or (stop.records.omitted and stop.records.omitted.stopped_by):
            return
        # The program may have set Lightning's epoch counter itself, to start training over.
        is_reset = self._trainer.current_epoch != stop.position.epoch + 1
        if is_reset or not (stop.position.is_within_epoch or stop.position.batches_to_rerun):
            return
        self._loops.set_up_training_data()
        if goes_on_with(state := earlier.state(), self._session, self._drivers()):
            self.load(state, strict=True)
            if earlier.recorder.had_optimizer_state:
                self._warn(inexact.NEW_OPTIMIZERS)

    def enter(self) -> None:
        """Set the loops to the start of the checkpoint's epoch, and check that the loaders still fit."""
        self.recorder.begin_run()
        if (data := self._data) is None:
            return
        loops, position = self._loops, data.state.position
        if position.ended is None and position.batches_to_rerun and loops.batches_ended < loops.batches_run:
            # Release 0.1.0 did not record that a batch had run but had not been ended. Lightning's counters
            # show it.
            position = replace(position, pending="validation")
        self._restart = Restart(self._trainer)
        loops.forget_open_calls(in_validation=bool(position.cut and position.cut.startswith("validation")))
        self._inner_counts = loops.inner_counts()
        with self.restored.completing():
            self._put_back(data.state)
            data.state = self._finish_earlier_epoch(data.state.at(position))
            if not data.build():  # A fit with no batches only restores the checkpoint.
                return
            if loops.is_done:
                data.state = data.state.at(self._finish_run(data.state, self._restart))
            else:
                self._undo_stop(data.state)
        position, records = data.state.position, data.state.records
        if position.unsafe:
            self._warn(inexact.unsafe(position.unsafe))
        if records.partial_metrics:
            self._warn(inexact.partial(records.partial_metrics))
        if text := inexact.of_reduction_order(loops, self._session.layout):
            self._warn(text)
        loops.set_batch_counts(position.batches, position.total_batches, is_last=position.is_last)
        if position.has_started and self._trainer.current_epoch == position.epoch:
            loops.count_epoch_as_started()

    def run(self, run: Callable[[], None]) -> None:
        """Run the fit loop, or its replacement if `enter` has found that only the run's end is left."""
        (self._finish or run)()

    def _put_back(self, state: RunState) -> None:
        """Restore what Lightning has not: frozen layers, its own callbacks' missing state, and metrics."""
        trainer, position, records, recorder = self._trainer, state.position, state.records, self.recorder
        assert recorder.flags and recorder.unsaved
        recorder.flags.set(records.flags or {})
        for start, epoch in callbacks.unstarted_averagers(trainer):
            self._loops.start_epoch_afresh(epoch, position.total_batches, position.logged_steps)
            settings = snapshot.Snapshot(trainer, lambda part: part == snapshot.OPTIMIZER)
            start()
            settings.put_back()
        if records.omitted:
            callbacks.put_back(trainer, records.omitted)
            if callbacks.stops_again(trainer, records.omitted) and records.limits == limits_of(self._loops):
                trainer.should_stop = True
                rank_zero_info(
                    "EarlyStopping had ended this run. To train on, raise max_epochs or max_steps."
                )
        if records.unsaved:
            self._unsaved_values = recorder.unsaved.share_of(records.unsaved)
            recorder.unsaved.put(self._unsaved_values)
        self.restored.drop_unapplied_states()
        is_swapped = records.older is not None and records.older.has_other_weights
        if is_swapped and not (position.cut and callbacks.swap_averages_out(trainer)):
            self._warn(inexact.unsafe("it was saved within a validation, after swapping in other weights"))

    def _undo_stop(self, state: RunState) -> None:
        """Put back what the hooks of a stop had changed, as the run goes on. Warn of what cannot be."""
        stop, older = state.records.before_stop, state.records.older
        if older:
            attributes.set_values(self._trainer, older.earlier_values or {})
        if stop is None:
            return
        left = [*snapshot.put(self._trainer, stop.values), *stop.lost]
        names = [name for name in left if older or self.restored.has(name)]
        names += [path for path in (older and older.larger_attributes) or () if path in self.restored.paths]
        if names:
            self._warn(inexact.left_by_stop(names))

    def _finish_earlier_epoch(self, state: RunState) -> RunState:
        """Restore the logged values, and do what was left of an epoch that will not be opened again.

        `ModelCheckpoint` saves in the epoch's end hooks, before Lightning steps the plateau schedulers and
        resets the logged values.
        """
        position, records, logged = state.position, state.records, self.recorder.logged
        is_pending = position.pending in ("epoch_schedulers", "epoch_logs")
        logged.restore(records.metrics, (records.running or []) if is_pending else [], in_epoch=False)
        if position.is_last and records.partial_metrics:
            # The epoch's end would look for a monitored value that we could not save, so it is skipped.
            steps = position.logged_steps + (position.pending != "nothing")
            start = Position(position.epoch + 1, 0, position.total_batches, steps, ended=position.ended)
            return state.at(start)
        if not is_pending:
            return state
        self._loops.start_epoch_afresh(position.epoch - 1, position.total_batches, position.logged_steps)
        logged.reduce_epoch()
        if position.pending == "epoch_schedulers":
            self._loops.step_plateau_schedulers("epoch")
        records = replace(records, metrics=logged.latest())
        logged.reset()
        # The reset has also cleared the torchmetrics objects that were logged, so they are read anew.
        if self._unsaved_values and self.recorder.unsaved:
            self._unsaved_values = replace(self.recorder.unsaved.read(), lost=self._unsaved_values.lost)
            records = replace(records, unsaved=distributed.gather(self._trainer, self._unsaved_values))
        return RunState(state.data, replace(position, pending="nothing"), records)

    def _finish_run(self, state: RunState, restart: Restart) -> Position:
        """For a checkpoint of the run's last step, arrange for the remaining end hooks to be called.

        Lightning would see that the run is done and return at once, even if the last validation, the epoch's
        end or `on_train_end` had not run yet. Returns the position to go on from.
        """
        position = state.position
        has_epoch = (
            position.has_started
            and position.batches_run > 0
            and (position.ended == "nothing" or (position.ended is None and position.pending != "nothing"))
        )
        if has_epoch:
            self.recorder.calls.resume_hook(EPOCH_END, state)
        self.recorder.calls.resume_hook(TRAIN_END, state)
        if position.hook == TRAIN_END or position.ended == "run":
            callbacks.end_pruning(self._trainer, position.not_yet_called or [])
        if position.hook == TRAIN_END:
            has_train_end = bool(position.not_yet_called)
        else:
            has_train_end = bool(hook_owners.acting(self._trainer, TRAIN_END, savers=False))
        if has_epoch or (has_train_end and position.ended in ("nothing", "epoch")):
            self._finish = functools.partial(restart.run_although_done, with_epoch=has_epoch)
        # The epoch's end hooks have run, so Lightning's counters must show the next epoch.
        if position.ended in ("epoch", "run") and position.has_started:
            self._loops.start_epoch_afresh(position.epoch + 1, position.total_batches, position.logged_steps)
        if not has_epoch:
            return position
        # No optimizer step follows, so accumulated batches need not run again.
        total = position.total_batches + position.batches_to_rerun
        return replace(position, batches=position.batches_run, total_batches=total, batches_to_rerun=0)

    def start_epoch(self, run: Callable[[], None]) -> None:
        """Run an epoch's start hooks. In the resumed epoch, `CatchUp` undoes what they change twice."""
        if not (self._data and self._restart):
            return self.recorder.start_epoch(run)
        loops, data, position = self._loops, self._data, self._data.state.position
        self._restart.before_start_hooks()
        loops.start_epoch_afresh(position.epoch, position.total_batches, position.logged_steps)
        loops.set_batch_counts(position.batches, position.total_batches, is_last=position.is_last)
        data.verify_between_epochs()
        if self.recorder.unsaved and (by_rank := data.state.records.unsaved):
            # This is done a second time here, because `on_train_start` may have built more metrics.
            self._unsaved_values = self.recorder.unsaved.share_of(by_rank)
            if self._unsaved_values.lost:
                self._warn(inexact.lost(self._unsaved_values.lost))
        self._catch_up = CatchUp(self._session, self.recorder, data, self._unsaved_values)
        with data.watching_start_hooks():
            self._catch_up.start_hooks(lambda: self.recorder.start_epoch(run))
        self._restart.after_start_hooks()

    def open_epoch(self) -> None:
        """Open the loaders for the epoch, and have Lightning start to fetch from them."""
        loops, trainer, drivers = self._loops, self._trainer, self._drivers()
        cycles = len(drivers) > 1 and mode_of(loops.training_data) == "max_size_cycle"
        # The loaders must remember this many batches, since a checkpoint may go back to the start of an
        # accumulation, and Lightning reads ahead.
        history = loops.window + 3
        # Lightning counts the batches that come out of a wrapper, which says nothing of how many the wrapper
        # took from our loader. So behind a wrapper, the epoch is read again from its start.
        is_wrapped = loops.has_own_combining or not all(map(driver_of, loops.training_data.flattened))
        if self._data and self._catch_up:
            return self._open_resumed(self._data, self._catch_up, cycles, history, is_wrapped)
        done = loops.batches_taken
        # With the mixin but no `SeedCallback`, a resume has only Lightning's count of batches to go by.
        if done and self._session.options is None:
            self._warn(
                f"The epoch goes on after batch {done}, but without SeedCallback nothing checks that the "
                "seed, batch size and world size are those of the checkpoint. Add SeedCallback for an exact "
                "resume."
            )
        for driver in drivers:
            driver.open_epoch(
                trainer.current_epoch, 0 if is_wrapped else done, cycles=cycles, history=history
            )
        self.recorder.open_epoch(drivers, None)
        loops.start_fetching(done, drop=done * is_wrapped)
        self._map_steps()

    def _map_steps(self) -> None:
        readers = [driver.reader for driver in self.recorder.drivers]
        self.recorder.step_map = StepMap.of(self._loops, readers, self.recorder.step_map)

    def _open_resumed(
        self, data: ResumedData, catch_up: CatchUp, cycles: bool, history: int, is_wrapped: bool
    ) -> None:
        """`open_epoch` for the checkpoint's epoch."""
        loops, recorder, total = self._loops, self.recorder, self._trainer.num_training_batches
        data.check_layout(cycles=cycles)
        position, records = data.state.position, data.state.records
        catch_up.has_same_gradients = data.has_same_gradients()
        batches, done = position.batches, position.batches_read
        is_over = position.is_last or done >= total
        is_reread = is_wrapped and done > 0 and not is_over
        # After a change of the batch size, an epoch that is over has another count of batches.
        is_recounted = is_over and not (records.step_map and records.step_map.epoch_batches == total)
        if is_recounted and total != float("inf") and position.fetched is None:
            batches = done = int(total)
        loops.set_batch_counts(batches, position.total_batches, is_last=is_over)
        if position.has_started:
            loops.set_inner_counts(self._inner_counts)
        data.open_epoch(done, is_over=is_over, is_reread=is_reread, cycles=cycles, history=history)
        recorder.open_epoch(self._drivers(), position)
        recorder.step_map = records.step_map if data.is_same_run else None
        self._data, self._unreported = None, data
        self._reads = [done] if position.most_read and not is_over else []
        if is_over:
            recorder.calls.resume_hook(EPOCH_END, data.state)
        last = []
        if not (is_over or loops.is_stopping):
            loops.start_fetching(done, drop=done * is_reread)
            last = data.seek()
        catch_up.open_epoch([recombine(loops.training_data, last).iterables] if last else [])
        if not is_over:
            self._map_steps()

    def train_step(self, run: Callable[[], None]) -> None:
        if (catch_up := self._catch_up) is None:
            self.recorder.train_step(run)
        else:
            self.recorder.train_step(lambda: catch_up.train_step(run))
            self._after_resumed_step(catch_up.state.position)
        if self._unreported:
            data, self._unreported = self._unreported, None
            data.report(self.recorder.drivers)

    def _after_resumed_step(self, position: Position) -> None:
        """End the restart for Lightning, and warn if a `dataloader_iter` step seems to have lost a batch."""
        if self._restart:
            self._restart.after_step()
        if self._reads and (fetched := self._loops.fetched) is not None:
            self._reads.append(fetched)
            reads = [after - before for before, after in itertools.pairwise(self._reads)]
            if len(reads) == 3 or self._trainer.is_last_batch:
                self._reads = []
                if position.batches and inexact.holds_batches(position.most_read or [0, 0], reads):
                    self._warn(inexact.HOLDS_BATCHES)

    def validate(self, run: Callable[[], Any]) -> Any:
        catch_up = self._catch_up
        return self.recorder.validate(lambda: catch_up.validate(run) if catch_up else run())

    def end_epoch(self, run: Callable[[], None]) -> None:
        self._catch_up = None
        if self._restart:
            self._restart.before_end_hooks()
        self.recorder.end_epoch(run)
        if self._restart:
            self._restart.undo()
            self._restart = None
