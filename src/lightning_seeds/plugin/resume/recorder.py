"""Follows one `fit`, and says at any point what a checkpoint must hold for a resume."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection

from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.state import stored
from lightning_seeds.loading.state.format import DataState
from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.lightning_private import callbacks
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.logged import Logged
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.options import options_of
from lightning_seeds.plugin.resume import attributes, hook_calls
from lightning_seeds.plugin.resume.flags import TrainingFlags
from lightning_seeds.plugin.resume.hook_calls import BATCH_END, EPOCH_END, EPOCH_START, TRAIN_END
from lightning_seeds.plugin.resume.snapshot import copied
from lightning_seeds.plugin.resume.state import Position, Records, RunState
from lightning_seeds.plugin.resume.step_map import StepMap
from lightning_seeds.plugin.resume.stop import Stop
from lightning_seeds.plugin.resume.store_gather import StoreGather
from lightning_seeds.plugin.resume.tracker import Tracker
from lightning_seeds.plugin.resume.unsaved import Held, Unsaved

_SMALL = 65536  # elements of a step's output that is worth saving


class _View(NamedTuple):
    """One rank's view of the run. Its records have this rank's part of what is stored by rank."""

    position: Position
    records: Records
    open_metrics: set[str]  # all that is still being reduced over the epoch


def limits_of(loops: Loops) -> dict[str, Any]:
    return {"max_epochs": loops.trainer.max_epochs, "max_steps": loops.trainer.max_steps}


def _small(outputs: Any) -> Any:
    """A step's outputs, as far as they are small and plain."""
    if isinstance(outputs, dict):
        parts = {key: _small(value) for key, value in outputs.items() if type(key) is str}
        return {key: part for key, part in parts.items() if part is not None}
    sizes: list[int] = []
    apply_to_collection(outputs, torch.Tensor, lambda tensor: sizes.append(tensor.numel()), allow_frozen=True)
    return copied(outputs) if stored.is_plain(outputs) and sum(sizes) <= _SMALL else None


class Recorder:
    """Each method that takes `run` goes around that part of Lightning's loop."""

    def __init__(
        self,
        loops: Loops,
        settings: Settings,
        layout: Layout,
        store_gather: StoreGather,
        warn: Callable[[str], None],
    ) -> None:
        self._loops, self._trainer, self._settings = loops, loops.trainer, settings
        self._layout, self._store_gather = layout, store_gather
        self.calls = hook_calls.HookCalls(loops, warn)
        self.tracker, self.logged = Tracker(loops, self.calls), Logged(self._trainer)
        self.flags: TrainingFlags | None = None  # these two, from the start of training
        self.unsaved: Unsaved | None = None
        self.drivers: list[LoaderDriver] = []
        self.step_map: StepMap | None = None
        self.has_run_ended = self.had_optimizer_state = False
        self._numbers: dict[str, int | float] = {}  # before this epoch's start hooks, then those that changed
        self.at_stop: _View | None = None  # the last safe point, once the hooks of a stop have begun
        self._stop: Stop | None = None

    def begin_run(self) -> None:
        self.flags, self.unsaved = TrainingFlags(self._trainer.lightning_module), Unsaved(self._trainer)

    def _note_flags(self) -> None:
        if self.flags:
            self.flags.note(modes=not self._trainer.validating)

    def _set_by_start_hooks(self) -> dict[str, int | float]:
        return attributes.changed_numbers(self._trainer, self._numbers) if self._numbers else {}

    def start_epoch(self, run: Callable[[], None]) -> None:
        self.at_stop = self._stop = None
        self.tracker.enter("start_hooks")
        self._numbers = (
            attributes.numbers(self._trainer) if hook_owners.acting(self._trainer, EPOCH_START) else {}
        )
        run()
        self._numbers = self._set_by_start_hooks()
        self._note_flags()

    def open_epoch(self, drivers: list[LoaderDriver], resumed: Position | None) -> None:
        self.drivers = drivers
        self.tracker.open_epoch(self._trainer.current_epoch, resumed)

    def train_step(self, run: Callable[[], None]) -> None:
        self.at_stop = self._stop = None  # a hook may have taken `should_stop` back
        self.tracker.begin_step()
        run()
        self.tracker.end_step()
        self.logged.merge()

    def _begin_stop(self, *, has_hooks: bool, **changes: Any) -> None:
        """Before hooks that only a stop brings about."""
        if self.at_stop is None:
            self._note_flags()
            view = self._view(hooks_follow=True)
            self.at_stop = view._replace(position=dataclasses.replace(view.position, **changes))
        if has_hooks and self._stop is None and options_of(self._trainer):
            self._stop = Stop(self._trainer)

    def _acts_in(self, hook: str) -> bool:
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
            self._begin_stop(has_hooks=self._acts_in(EPOCH_END))
        self.tracker.begin_end_hooks()
        run()
        self.tracker.enter("ended")
        self.logged.end_epoch()
        self._note_flags()

    def end_run(self, run: Callable[[], None]) -> None:
        if self._acts_in(TRAIN_END):
            self._begin_stop(has_hooks=True)
        run()
        self.has_run_ended, trainer = True, self._trainer
        self.had_optimizer_state = bool(trainer.lr_scheduler_configs) or any(
            o.state for o in trainer.optimizers
        )
        if self._stop:
            self._stop.end()

    def after_save(self) -> None:
        if self.at_stop is None:
            self.calls.note_save()

    def _view(self, *, hooks_follow: bool = False) -> _View:
        trainer, position, logged = self._trainer, self.tracker.position(), self.logged
        # A Checkpoint callback freezes nothing for its own sake, so what it sees is there to stay.
        if self.calls.current is not None and not self.calls.is_by_hand and not trainer.interrupted:
            self._note_flags()
        is_starting = self.tracker.phase == "start_hooks"
        held = self.unsaved.read(logged.metrics_of_validation()) if self.unsaved else None
        hooks_follow |= bool(position.pending_owners) or position.is_last or self._loops.is_stopping
        records = Records(
            self.step_map,
            logged.latest(),
            sorted(logged.unfinished(even_if_saved=False)),
            running=[logged.running()],
            unsaved=[held] if held else None,
            outputs=_small(self.calls.arguments[0]) if position.hook == BATCH_END else None,
            flags=self.flags.changed() if self.flags else None,
            started_with=(self._set_by_start_hooks() if is_starting else self._numbers) or None,
            omitted=callbacks.omitted(trainer, hooks_follow=hooks_follow),
            limits=limits_of(self._loops),
            validates_every=self._loops.validates_every,
            summed_by=self._layout.summed_by,
        )
        return _View(position, records, set(logged.unfinished(even_if_saved=True)))

    def _with_end(self, view: _View) -> _View:
        """Adds how far a run that is ending has got. That matters if it is resumed with the same limits."""
        position, calls = view.position, self.calls
        if self.has_run_ended:
            position = dataclasses.replace(position, ended="run")
        elif calls.hook == TRAIN_END or (calls.hook == EPOCH_END and self.at_stop):
            is_due = calls.hook == EPOCH_END and calls.pending_owners()
            position = dataclasses.replace(
                position,
                ended="nothing" if is_due else "epoch",
                hook=calls.hook,
                pending_owners=calls.pending_owners(),
            )
        elif self.tracker.phase == "ended":
            position = dataclasses.replace(position, ended="epoch")
        records = dataclasses.replace(view.records, before_stop=self._stop.changes() if self._stop else None)
        return view._replace(position=position, records=records)

    def state(self) -> RunState:
        """It has the first rank's view, and each rank's cursors, running sums and metrics."""
        trainer, view = self._trainer, self._with_end(self.at_stop or self._view())
        position, records = view.position, view.records
        read = position.batches if position.fetched is None else position.fetched
        done = None if position.is_last or position.epoch != self.tracker.epoch else read
        ours = {driver.loader_id.name: driver.save(done) for driver in self.drivers}
        tag = repr(
            (position.epoch, position.total_batches, position.to_rerun, position.pending, position.cut)
        )
        shares = self._store_gather.gather(f"{tag} {position.hook}", (ours, records.running, records.unsaved))
        loaders = {}
        for name, saved in shares.get(0, [ours])[0].items():  # a rank with no cursor is fast-forwarded
            theirs = (share[0][name].own_cursors for share in shares.values() if name in share[0])
            cursors = {rank: cursor for own in theirs for rank, cursor in own.items()}
            loaders[name] = dataclasses.replace(saved, own_cursors=cursors)
        watchers = [*trainer.lr_scheduler_configs, *callbacks_of(trainer)]
        monitored = {key for w in watchers if isinstance(key := getattr(w, "monitor", None), str)}
        is_whole = len(shares) == trainer.world_size
        held = [part for _, (_, _, parts) in sorted(shares.items()) for part in parts or ()]
        if not is_whole:
            held = [Held({}, part.variables, [*part.lost, *part.metrics]) for part in held]
        records = dataclasses.replace(
            records,
            partial_metrics=sorted(
                monitored & set(records.partial_metrics if is_whole else view.open_metrics)
            ),
            running=[part for _, (_, running, _) in sorted(shares.items()) for part in running],
            unsaved=held or None,
        )
        return RunState(
            DataState.of(self._settings, position.epoch, position.batches, loaders), position, records
        )
