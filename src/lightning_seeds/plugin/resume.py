"""Leads one `fit` through its epochs, the first of them from where a checkpoint left off."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from lightning.pytorch.utilities import rank_zero_info

from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.loader import driver_of
from lightning_seeds.plugin import attributes, batch_end, inexact, listeners
from lightning_seeds.plugin.catch_up import CatchUp
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.loops import callbacks
from lightning_seeds.plugin.loops.combined import mode_of, recombine
from lightning_seeds.plugin.loops.counters import Loops
from lightning_seeds.plugin.loops.restart import Restart
from lightning_seeds.plugin.mailbox import Mailbox
from lightning_seeds.plugin.model import ModelStream
from lightning_seeds.plugin.position import VALIDATION_HOOKS, Position
from lightning_seeds.plugin.recorder import Recorder, limits_of
from lightning_seeds.plugin.resumed_data import ResumedData
from lightning_seeds.plugin.run_state import RunState
from lightning_seeds.plugin.saved_state import Restored, Snapshot
from lightning_seeds.plugin.step_map import StepMap


class Resumer:
    """Lightning restores in stages, and so does this: `load` when the checkpoint is read, `enter` when the
    loops begin, `start_epoch` around the start hooks, and `open_epoch` after them.

    Each `run` is Lightning's own part of the loop.
    """

    def __init__(
        self,
        loops: Loops,
        settings: Settings,
        layout: Layout,
        mailbox: Mailbox,
        model: Callable[[], ModelStream | None],
        warn: Callable[[str], None],
    ) -> None:
        self._loops, self._trainer, self._settings, self._warn = loops, loops.trainer, settings, warn
        self._layout, self._model = layout, model
        self._recorder = Recorder(
            loops, settings, layout, mailbox, lambda: m.generators.refs if (m := model()) else [], warn
        )
        self.restored = Restored(self._trainer)
        self._data: ResumedData | None = None  # until the checkpoint's epoch is open
        self._unreported: ResumedData | None = None  # and then until the first step
        self._restart: Restart | None = None  # these two, until that epoch has ended
        self._catch_up: CatchUp | None = None
        self._inner_counts: list[dict[str, Any]] = []
        self._ending: dict[str, list[str]] = {}  # for an end hook that comes after no step, who is to get it
        self._resumed_at_end_of: int | None = None
        self._reads: list[int] = []  # `Loops.fetched`, at the resume and after each of the first three steps

    def state(self) -> RunState:
        if self._catch_up and self._catch_up.is_behind:
            return self._catch_up.state
        if self._data is None:
            return self._recorder.state()
        loaded, tracker = self._data.state, self._recorder.tracker
        if tracker.has_run_ended:
            return loaded.at(dataclasses.replace(loaded.position, ended="run"))
        is_starting = tracker.phase != "before" and (
            not loaded.position.has_started or loaded.position.hook == "on_train_epoch_start"
        )
        return loaded.at(tracker.at_start(loaded.position)) if is_starting else loaded

    def changes_state_at_batch_end(self, listener: str) -> bool:
        return self._recorder.batch_end.changes_state(listener)

    def hear(self, hook: str) -> None:
        self._recorder.tracker.hear(hook)

    def before_checkpoint(self) -> None:
        if self._catch_up:
            self._catch_up.put_back()

    def close(self, error: BaseException | None) -> None:
        if error:
            self._recorder.tracker.interrupted(error)
            self.before_checkpoint()
        if self._restart:
            self._restart.undo()

    def load(self, state: RunState, *, strict: bool) -> None:
        self._data = ResumedData(
            self._loops, self._settings, state, self.restored, self._warn, is_strict=strict
        )

    def enter(self, drivers: Callable[[], list[LoaderDriver]]) -> None:
        """Set the loops to the start of the checkpoint's epoch, and check that the loaders still fit."""
        self._recorder.begin_run()
        if (data := self._data) is None:
            return
        loops, position = self._loops, data.state.position
        if position.ended is None and position.rewound and (now := loops.counters()).ended < now.batches:
            position = dataclasses.replace(position, pending="validation")  # release 0.1.0 did not note that
        self._restart = Restart(self._trainer)
        loops.forget_open_calls(in_validation=position.hook in VALIDATION_HOOKS)
        self._inner_counts = loops.inner_counts()
        is_swapped_back = self._put_back(data.state)
        data.state = data.state.at(self._finish_earlier_epoch(data.state.at(position)))
        data.build(drivers)
        restored = self.restored.paths
        for text in inexact.reasons(
            loops, data.state, self._layout, restored, is_swapped_back=is_swapped_back
        ):
            self._warn(text)
        if loops.is_done:
            data.state = data.state.at(self._finish_run(data.state, self._restart))
        elif data.state.records.stop_effects:
            attributes.set_values(self._trainer, data.state.records.stop_effects.earlier_values)
        position = data.state.position
        loops.pass_over(position.batches, position.total_batches, is_last=position.is_last)
        if position.has_started and self._trainer.current_epoch == position.epoch:
            loops.count_epoch_as_started()

    def _put_back(self, state: RunState) -> bool:
        """What Lightning has not restored. Returns whether averaged weights were swapped out."""
        trainer, position, records, recorder = self._trainer, state.position, state.records, self._recorder
        recorder.batch_end.effects.update(records.effects or {})
        if recorder.switches:
            recorder.switches.set(records.switches or {})
        for swa, epoch in callbacks.unstarted_averagers(trainer):
            self._loops.start_epoch_afresh(epoch, position.total_batches, position.logged_steps)
            settings = Snapshot(trainer, Restored(trainer))
            swa.on_train_epoch_start(trainer, trainer.lightning_module)
            settings.put_back()
        if records.omitted:
            callbacks.put_back(trainer, records.omitted)
            if callbacks.stops_again(trainer, records.omitted) and records.limits == limits_of(self._loops):
                trainer.should_stop = True
                rank_zero_info(
                    "EarlyStopping had ended this run. To train on, raise max_epochs or max_steps."
                )
        self.restored.settle()
        is_swapped = position.has_other_weights and position.hook in VALIDATION_HOOKS
        return is_swapped and callbacks.swap_averages_out(trainer)

    def _finish_earlier_epoch(self, state: RunState) -> Position:
        """Do what was still due from an epoch that will not run again."""
        position, logged = state.position, self._recorder.logged
        is_due = position.pending == "epoch_schedulers"
        logged.restore(position.metrics, (state.records.running or []) if is_due else [], in_epoch=False)
        if position.is_last and position.partial_metrics:  # the epoch's end would miss what it monitors
            steps = position.logged_steps + (position.pending != "nothing")
            after = Position(position.epoch + 1, 0, position.total_batches, steps)
            return dataclasses.replace(after, partial_metrics=position.partial_metrics, ended=position.ended)
        if not is_due:
            return position
        self._loops.start_epoch_afresh(position.epoch - 1, position.total_batches, position.logged_steps)
        logged.settle()
        self._loops.step_plateau_schedulers("epoch")
        return dataclasses.replace(position, pending="nothing", metrics=logged.latest())

    def _finish_run(self, state: RunState, restart: Restart) -> Position:
        """The checkpoint is of the run's last step. Lightning would return at once, whatever is due."""
        trainer, position = self._trainer, state.position
        has_epoch = (
            position.has_started
            and position.batches + position.rewound > 0
            and (position.ended == "nothing" or (position.ended is None and position.pending != "nothing"))
        )
        for hook in ("on_train_epoch_end", "on_train_end")[not has_epoch :]:
            is_cut = position.hook == hook
            self._ending[hook] = (
                (state.records.due or []) if is_cut else list(listeners.acting(trainer, hook))
            )
        acting = listeners.acting(trainer, "on_train_end", savers=False)
        has_end = position.ended in ("nothing", "epoch") and acting.keys() & self._ending["on_train_end"]
        if has_epoch or has_end:
            restart.run_although_done(with_epoch=has_epoch)
        if position.ended in ("epoch", "run") and position.is_within_epoch:  # Lightning counts it as ended
            self._loops.start_epoch_afresh(position.epoch + 1, position.total_batches, position.logged_steps)
        if not has_epoch:
            return position
        batches, total = position.batches + position.rewound, position.total_batches + position.rewound
        return dataclasses.replace(position, batches=batches, total_batches=total, rewound=0)

    def start_epoch(self, run: Callable[[], None], drivers: Callable[[], list[LoaderDriver]]) -> None:
        if not (self._data and self._restart):
            return self._recorder.start_epoch(run)
        loops, data, position = self._loops, self._data, self._data.state.position
        self._restart.before_start_hooks()
        loops.start_epoch_afresh(position.epoch, position.total_batches, position.logged_steps)
        loops.pass_over(position.batches, position.total_batches, is_last=position.is_last)
        data.verify_between_epochs(drivers())
        self._catch_up = CatchUp(
            loops, self._recorder.logged, self.restored, data.state, self._layout, self._model(), self._warn
        )
        with (
            data.watching_start_hooks(drivers()),
            self._catch_up.start_hooks() if position.has_started else contextlib.nullcontext(),
        ):
            self._recorder.start_epoch(run)
        self._restart.after_start_hooks()

    @property
    def ends_without_steps(self) -> bool:
        return self._resumed_at_end_of == self._trainer.current_epoch

    def open_epoch(self, drivers: list[LoaderDriver], *, is_checked: bool) -> None:
        """Start the epoch's batches. Unless `is_checked`, nothing vouches for a restored count."""
        loops, trainer, recorder = self._loops, self._trainer, self._recorder
        cycles = len(drivers) > 1 and mode_of(loops.training_data) == "max_size_cycle"
        history = loops.window + 3  # a checkpoint may go back, and Lightning reads ahead
        # Lightning counts what comes out of a wrapper, which says nothing of what that took from our loader.
        is_wrapped = loops.has_own_combining or not all(map(driver_of, loops.training_data.flattened))
        if self._data and self._catch_up:
            return self._open_resumed(self._data, self._catch_up, drivers, cycles, history, is_wrapped)
        done = loops.batches_taken
        if done and not is_checked:
            self._warn(
                f"The epoch goes on after batch {done}, but without SeedCallback nothing checks that the "
                "seed, batch size and world size are those of the checkpoint. Add SeedCallback for an exact "
                "resume."
            )
        for driver in drivers:
            driver.open_epoch(
                trainer.current_epoch, 0 if is_wrapped else done, cycles=cycles, history=history
            )
        recorder.open_epoch(drivers, None)
        loops.start_fetching(done, drop=done * is_wrapped)
        self._map_steps(drivers)

    def _map_steps(self, drivers: list[LoaderDriver]) -> None:
        readers = [driver.reader for driver in drivers]
        self._recorder.step_map = StepMap.of(self._loops, readers, self._recorder.step_map)

    def _open_resumed(
        self,
        data: ResumedData,
        catch_up: CatchUp,
        drivers: list[LoaderDriver],
        cycles: bool,
        history: int,
        is_wrapped: bool,
    ) -> None:
        loops, recorder, total = self._loops, self._recorder, self._trainer.num_training_batches
        data.check_layout(drivers, cycles=cycles)
        catch_up.state, position, records = data.state, data.state.position, data.state.records
        done = position.batches if position.fetched is None else position.fetched
        is_over = position.is_last or done >= total
        # After a change of the batch size, an epoch that is over has another count of batches.
        is_recounted = is_over and not (records.step_map and records.step_map.epoch_batches == total)
        batches = (
            int(total)
            if is_recounted and total != float("inf") and position.fetched is None
            else position.batches
        )
        loops.pass_over(batches, position.total_batches, is_last=is_over)
        if position.has_started:
            loops.set_inner_counts(self._inner_counts)
        is_reread = is_wrapped and done > 0 and not is_over
        done = batches if position.fetched is None else done
        data.open_epoch(drivers, done, is_over=is_over, is_reread=is_reread, cycles=cycles, history=history)
        recorder.open_epoch(drivers, position)
        recorder.step_map = records.step_map if data.is_same_run else None
        self._data, self._unreported = None, data
        self._resumed_at_end_of = position.epoch if is_over else None
        self._reads = [done] if position.most_read and not is_over else []
        if is_over and position.hook == "on_train_epoch_end":
            self._ending[position.hook] = records.due or []
        last = []
        if not (is_over or loops.is_stopping):
            loops.start_fetching(done, drop=done * is_reread)
            last = data.seek(drivers)
        orders = [(data.state.data.loaders.get(d.loader_id.name), d.reader.order) for d in drivers]
        catch_up.has_same_batches = not any(
            saved and order is not None and order.is_consecutive and not saved.is_consecutive
            for saved, order in orders
            if saved and saved.world_size > 1
        )
        catch_up.open_epoch()
        if not position.rewound:
            self._finish_batch(catch_up, last, done - 1)
        if not is_over:
            self._map_steps(drivers)

    def _finish_batch(self, catch_up: CatchUp, last: list[Any], number: int) -> None:
        """Do what was still due after the checkpoint's batch. `last` has each loader's part, or none."""
        loops, position, records = self._loops, catch_up.state.position, catch_up.state.records
        if position.hook == batch_end.HOOK and records.due and records.step_end:
            batch = [recombine(loops.training_data, last).iterables] if last else []
            self._recorder.batch_end.finish(records.due, records.step_end, batch, number)
        catch_up.finish_validation()
        if position.pending != "nothing":
            loops.finish_batch(validate=position.pending == "validation")

    def train_step(self, run: Callable[[], None]) -> None:
        if (catch_up := self._catch_up) is None:
            self._recorder.train_step(run)
        else:
            self._recorder.train_step(lambda: catch_up.train_step(run))
            self._after_resumed_step(catch_up.state.position)
        if self._unreported:
            data, self._unreported = self._unreported, None
            data.report(self._recorder.drivers)

    def _after_resumed_step(self, position: Position) -> None:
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
        return self._recorder.validate(lambda: catch_up.validate(run) if catch_up else run())

    def _finishing(self, hook: str) -> contextlib.AbstractContextManager[None]:
        if (due := self._ending.pop(hook, None)) is None:
            return contextlib.nullcontext()
        return listeners.finishing(self._trainer, hook, due, self._warn, onlookers=True)

    def end_epoch(self, run: Callable[[], None]) -> None:
        self._catch_up = None
        if self._restart:
            self._restart.before_end_hooks()
        with self._finishing("on_train_epoch_end"):
            self._recorder.end_epoch(run)
        if self._restart:
            self._restart.undo()
            self._restart = None

    def end_run(self, run: Callable[[], None]) -> None:
        with self._finishing("on_train_end"):
            self._recorder.end_run(run)
