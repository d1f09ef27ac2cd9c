"""Follows one `fit`, so that it can say at any point what a checkpoint must hold for a resume."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection

from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.state import stored
from lightning_seeds.loading.state.format import DataState, LoaderState
from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.lightning_private import callbacks
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.logged import Logged, Running
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of
from lightning_seeds.plugin.options import options_of
from lightning_seeds.plugin.resume import attributes, hook_calls
from lightning_seeds.plugin.resume.hook_calls import BATCH_END, EPOCH_END, EPOCH_START, TRAIN_END
from lightning_seeds.plugin.resume.snapshot import copied
from lightning_seeds.plugin.resume.state import Position, Records, RunState
from lightning_seeds.plugin.resume.step_map import StepMap
from lightning_seeds.plugin.resume.stop import Stop
from lightning_seeds.plugin.resume.store_gather import StoreGather
from lightning_seeds.plugin.resume.tracker import Tracker
from lightning_seeds.plugin.resume.unsaved import TrainingFlags, Unsaved, UnsavedValues

_SMALL = 65536  # A step's output is saved only if it has at most this many elements.


class _View(NamedTuple):
    """The run as one rank sees it. Where `Records` has a list by rank, it holds only this rank's entry."""

    position: Position
    records: Records
    open_metrics: set[str]  # These are the logged names that are still being reduced over the epoch.


class _RankPart(NamedTuple):
    """What a rank sends to the others when a checkpoint is saved."""

    loaders: dict[str, LoaderState]
    running: list[dict[str, Running]]
    unsaved: list[UnsavedValues]


def limits_of(loops: Loops) -> dict[str, int | None]:
    return {"max_epochs": loops.trainer.max_epochs, "max_steps": loops.trainer.max_steps}


def _small(outputs: Any) -> Any:
    """A copy of those outputs of a step that are small and plain enough to go into a checkpoint."""
    if isinstance(outputs, dict):
        parts = {key: _small(value) for key, value in outputs.items() if type(key) is str}
        return {key: part for key, part in parts.items() if part is not None}
    sizes: list[int] = []
    apply_to_collection(outputs, torch.Tensor, lambda tensor: sizes.append(tensor.numel()), allow_frozen=True)
    return copied(outputs) if stored.is_plain(outputs) and sum(sizes) <= _SMALL else None


class Recorder:
    """Collects our entry in a checkpoint. Each method that takes `run` wraps that part of the loop."""

    def __init__(self, session: SessionCore, store_gather: StoreGather) -> None:
        self._session, self._store_gather = session, store_gather
        self._loops, self._trainer = session.loops, session.trainer
        self.calls = hook_calls.HookCalls(self._loops, session.warn)
        self.tracker, self.logged = Tracker(self._loops, self.calls), Logged(self._trainer)
        self.flags: TrainingFlags | None = None  # `begin_run` sets this and `unsaved`.
        self.unsaved: Unsaved | None = None
        self.drivers: list[LoaderDriver] = []
        self.step_map: StepMap | None = None
        self.has_run_ended = self.had_optimizer_state = False
        # While the epoch's start hooks run, this has all numeric attributes as they were before. Afterwards
        # it has the new values of those that the hooks changed.
        self._numbers: dict[str, int | float] = {}
        # Once Lightning has begun the hooks that it adds for a stop, this is the last safe point before them.
        self.at_stop: _View | None = None
        self._stop: Stop | None = None

    def begin_run(self) -> None:
        self.flags, self.unsaved = TrainingFlags(self._trainer.lightning_module), Unsaved(self._trainer)

    def _record_flags(self) -> None:
        if self.flags:
            self.flags.record(modes=not self._trainer.validating)

    def _set_by_start_hooks(self) -> dict[str, int | float]:
        """While the start hooks run or just after them, the numeric attributes that they have changed."""
        return attributes.changed_numbers(self._trainer, self._numbers) if self._numbers else {}

    def start_epoch(self, run: Callable[[], None]) -> None:
        self.at_stop = self._stop = None
        self.tracker.enter("start_hooks")
        self._numbers = (
            attributes.numbers(self._trainer) if hook_owners.acting(self._trainer, EPOCH_START) else {}
        )
        run()
        self._numbers = self._set_by_start_hooks()
        self._record_flags()

    def open_epoch(self, drivers: list[LoaderDriver], resumed: Position | None) -> None:
        self.drivers = drivers
        self.tracker.open_epoch(self._trainer.current_epoch, resumed)

    def train_step(self, run: Callable[[], None]) -> None:
        self.at_stop = self._stop = None  # The run goes on, so a hook must have withdrawn any stop.
        self.tracker.begin_step()
        run()
        self.tracker.end_step()
        self.logged.merge()

    def _begin_stop(self, *, has_hooks: bool, **changes: Any) -> None:
        """Remember this point, because the hooks that follow run only since the run is stopping.

        A later checkpoint will describe this point, with `changes` made to its position. If `has_hooks`,
        those hooks may change the run, so its state is copied too.
        """
        if self.at_stop is None:
            self._record_flags()
            view = self._view()
            self.at_stop = view._replace(position=replace(view.position, **changes))
        if has_hooks and self._stop is None and options_of(self._trainer):
            self._stop = Stop(self._trainer)

    def _may_change_run(self, hook: str) -> bool:
        """Whether any owner of `hook` does more there than report or save."""
        return bool(hook_owners.acting(self._trainer, hook, savers=False))

    def validate(self, run: Callable[[], Any]) -> Any:
        if self._loops.validates_only_to_stop:
            self._begin_stop(has_hooks=True, pending="step_schedulers")
        self.tracker.enter("validation")
        result = run()
        self.tracker.end_validation()
        return result

    def end_epoch(self, run: Callable[[], None]) -> None:
        self.logged.merge()
        if self._loops.was_cut_short:
            self._begin_stop(has_hooks=self._may_change_run(EPOCH_END))
        self.tracker.begin_end_hooks()
        run()
        self.tracker.enter("ended")
        self.logged.end_epoch()
        self._record_flags()

    def end_run(self, run: Callable[[], None]) -> None:
        if self._may_change_run(TRAIN_END):
            self._begin_stop(has_hooks=True)
        run()
        self.has_run_ended, trainer = True, self._trainer
        self.had_optimizer_state = bool(trainer.lr_scheduler_configs) or any(
            o.state for o in trainer.optimizers
        )
        if self._stop:
            self._stop.end()

    def after_save(self) -> None:
        """Check a save from a user's hook. During a stop there is no need, as `Stop` undoes what follows."""
        if self.at_stop is None:
            self.calls.after_save()

    def _view(self) -> _View:
        """The run as it is now."""
        trainer, position, logged = self._trainer, self.tracker.position(), self.logged
        # A `Checkpoint` callback does not freeze layers just to save them, so the flags that it sees are the
        # ones that training goes on with.
        if self.calls.current is not None and not self.calls.is_by_hand and not trainer.interrupted:
            self._record_flags()
        is_starting = self.tracker.phase == "start_hooks"
        unsaved_values = self.unsaved.read(logged.metrics_of_validation()) if self.unsaved else None
        records = Records(
            self.step_map,
            logged.latest(),
            sorted(logged.unfinished(even_if_saved=False)),
            running=[logged.running()],
            unsaved=[unsaved_values] if unsaved_values else None,
            outputs=_small(self.calls.arguments[0]) if position.hook == BATCH_END else None,
            flags=self.flags.changed() if self.flags else None,
            started_with=(self._set_by_start_hooks() if is_starting else self._numbers) or None,
            omitted=callbacks.omitted(trainer),
            limits=limits_of(self._loops),
            validates_every=self._loops.validates_every,
            summed_by=self._session.layout.summed_by,
        )
        return _View(position, records, set(logged.unfinished(even_if_saved=True)))

    def _with_end(self, position: Position) -> Position:
        """Add to `position` which end hooks have run. A resume with the same limits calls only the rest."""
        hook = self.calls.hook
        if self.has_run_ended:
            return replace(position, ended="run")
        if hook == TRAIN_END or (hook == EPOCH_END and self.at_stop):
            position = replace(position, hook=hook, not_yet_called=self.calls.not_yet_called())
            is_unfinished = hook == EPOCH_END and position.not_yet_called
            return replace(position, ended="nothing" if is_unfinished else "epoch")
        return replace(position, ended="epoch") if self.tracker.phase == "ended" else position

    def state(self) -> RunState:
        """Our entry in a checkpoint: the position, with every rank's cursors, running sums and metrics."""
        trainer, view = self._trainer, self.at_stop or self._view()
        position = self._with_end(view.position)
        # A resume that trains on needs this, to undo what the hooks of a stop have changed.
        records = replace(view.records, before_stop=self._stop.changes() if self._stop else None)
        done = None if position.is_last or position.epoch != self.tracker.epoch else position.batches_read
        ours = {driver.loader_id.name: driver.save(done) for driver in self.drivers}
        # Ranks combine their parts only if they are saving at the same position.
        counts = position.epoch, position.total_batches, position.batches_to_rerun
        tag = f"{counts} {position.pending} {position.cut} {position.hook}"
        our_part = _RankPart(ours, records.running or [], records.unsaved or [])
        by_rank = self._store_gather.gather(tag, our_part)
        parts = [by_rank[rank] for rank in sorted(by_rank)]
        loaders = {}
        # A rank whose part is missing has no cursor in the checkpoint, and will fast-forward at the resume.
        for name, saved in by_rank.get(0, our_part).loaders.items():
            theirs = (part.loaders[name].own_cursors for part in parts if name in part.loaders)
            cursors = {rank: cursor for own in theirs for rank, cursor in own.items()}
            loaders[name] = replace(saved, own_cursors=cursors)
        may_monitor = [*trainer.lr_scheduler_configs, *callbacks_of(trainer)]
        monitored = {key for w in may_monitor if isinstance(key := getattr(w, "monitor", None), str)}
        is_whole = len(parts) == trainer.world_size
        unsaved = [values for part in parts for values in part.unsaved]
        if not is_whole:  # The metrics of only some ranks would give a wrong result, so they count as lost.
            unsaved = [UnsavedValues({}, own.variables, [*own.lost, *own.metrics]) for own in unsaved]
        partial = sorted(monitored & set(records.partial_metrics if is_whole else view.open_metrics))
        running = [sums for part in parts for sums in part.running]
        records = replace(records, partial_metrics=partial, running=running, unsaved=unsaved or None)
        data = DataState.of(self._session.settings, position.epoch, position.batches, loaders)
        return RunState(data, position, records)
