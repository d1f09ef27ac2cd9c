"""Follows one `fit`, and says at any point what a checkpoint must hold for a resume."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.state import DataState, LoaderState
from lightning_seeds.plugin import attributes, batch_end, listeners
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.loops import callbacks, moments
from lightning_seeds.plugin.loops.counters import Loops
from lightning_seeds.plugin.loops.logged import Logged, Running
from lightning_seeds.plugin.loops.trainer import callbacks_of
from lightning_seeds.plugin.mailbox import Mailbox
from lightning_seeds.plugin.position import Position
from lightning_seeds.plugin.run_state import Records, RunState
from lightning_seeds.plugin.step_map import StepMap
from lightning_seeds.plugin.stops import Stop
from lightning_seeds.plugin.switches import Switches
from lightning_seeds.plugin.tracker import Tracker

_FINISHED_HOOKS = ("on_validation_end", "on_train_epoch_end", "on_train_end")


class _Share(NamedTuple):
    """One rank's view. The checkpoint takes the first rank's, with each rank's cursors and running sums."""

    position: Position
    loaders: dict[str, LoaderState]
    records: Records
    running: dict[str, Running]


class _Log(NamedTuple):
    """What has been logged. See `Logged` for each part."""

    latest: dict[str, float]
    running: dict[str, Running]
    unsaved: set[str]
    unfinished: set[str]


def limits_of(loops: Loops) -> dict[str, Any]:
    return {"max_epochs": loops.trainer.max_epochs, "max_steps": loops.trainer.max_steps}


class Recorder:
    """Each method that takes `run` goes around that part of Lightning's loop."""

    def __init__(
        self,
        loops: Loops,
        settings: Settings,
        layout: Layout,
        mailbox: Mailbox,
        generators: Callable[[], list[GeneratorRef]],
        warn: Callable[[str], None],
    ) -> None:
        self._loops, self._trainer, self._settings, self._mailbox = loops, loops.trainer, settings, mailbox
        self._layout = layout
        self.tracker, self.logged = Tracker(loops), Logged(self._trainer)
        self.batch_end, self._stop = batch_end.BatchEnd(self._trainer, generators, warn), Stop(self._trainer)
        self.switches: Switches | None = None
        self.drivers: list[LoaderDriver] = []
        self.step_map: StepMap | None = None
        self._numbers: dict[str, int | float] = {}  # before this epoch's start hooks, then those that changed
        self._final_switches: dict[str, bool] | None = None
        self._log_at_stop: _Log | None = None

    def begin_run(self) -> None:
        self.switches = Switches(self._trainer.lightning_module)

    def _note_switches(self) -> None:
        if self.switches:
            self.switches.note()

    def _set_by_start_hooks(self) -> dict[str, int | float]:
        return attributes.changed_numbers(self._trainer, self._numbers) if self._numbers else {}

    def start_epoch(self, run: Callable[[], None]) -> None:
        trainer = self._trainer
        self.tracker.begin_start_hooks()
        has_hooks = listeners.acting(trainer, "on_train_epoch_start")
        self._numbers = attributes.numbers(trainer) if has_hooks else {}
        run()
        self.tracker.phase, self._numbers = "started", self._set_by_start_hooks()
        self._note_switches()

    def open_epoch(self, drivers: list[LoaderDriver], resumed: Position | None) -> None:
        self.drivers = drivers
        self.tracker.open_epoch(self._trainer.current_epoch, resumed)

    def train_step(self, run: Callable[[], None]) -> None:
        self._log_at_stop = None
        self.tracker.begin_step()
        self.batch_end.begin_step()
        try:
            run()
        finally:
            self.batch_end.end_step()
        self.tracker.end_step()
        self.logged.merge()

    def _log(self) -> _Log:
        logged = self.logged
        unfinished = (set(logged.unfinished(even_if_saved=even)) for even in (False, True))
        return self._log_at_stop or _Log(logged.latest(), logged.running(), *unfinished)

    def _stopping(self) -> contextlib.AbstractContextManager[None]:
        """Around hooks that only a stop brings about. They also clear what the epoch has logged."""
        self._log_at_stop = self._log()
        return self._stop.watching()

    def validate(self, run: Callable[[], Any]) -> Any:
        is_extra = self._loops.validates_only_to_stop
        self.tracker.begin_validation(is_extra=is_extra)
        with self._stopping() if is_extra else contextlib.nullcontext():
            result = run()
        self.tracker.end_validation()
        return result

    def end_epoch(self, run: Callable[[], None]) -> None:
        self.logged.merge()
        self.tracker.begin_end_hooks()
        with self._stopping() if self._loops.was_cut_short else contextlib.nullcontext():
            run()
        self.tracker.phase = "ended"
        self.logged.end_epoch()
        self._note_switches()

    def end_run(self, run: Callable[[], None]) -> None:
        self._final_switches = self.switches.changed() if self.switches else None
        has_hooks = listeners.acting(self._trainer, "on_train_end", savers=False)
        with self._stop.watching() if has_hooks else contextlib.nullcontext():
            run()
        self.tracker.has_run_ended = True

    def _due(self, position: Position) -> list[str] | None:
        if (moment := position.moment) is None:
            return None
        if moment.hook == batch_end.HOOK:
            return self.batch_end.to_finish(moment)
        return listeners.still_due(self._trainer, moment) if moment.hook in _FINISHED_HOOKS else None

    def _switches(self) -> dict[str, bool] | None:
        if self.switches is None or self._final_switches is not None:
            return self._final_switches
        # A Checkpoint callback freezes nothing for its own sake, so what it sees is there to stay.
        moment = self.tracker.moment()
        saver = moments.listeners(self._trainer).get(moment.heard[-1]) if moment and moment.heard else None
        if callbacks.is_a(self._trainer, saver, "Checkpoint") and not self._trainer.interrupted:
            self.switches.note(modes=not self._trainer.validating)
        return self.switches.changed()

    def _cut_short(self, position: Position) -> str | None:
        trainer, moment = self._trainer, position.moment
        if (
            moment is None
            or (listener := listeners.acting(trainer, moment.hook).get(moment.interrupted or "")) is None
        ):
            return None
        changes_state = moment.hook == batch_end.HOOK and self.batch_end.changes_state(moment.interrupted)
        return (
            f"{moment.interrupted}.{moment.hook}"
            if changes_state or attributes.saves_own_state(trainer, listener)
            else None
        )

    def _share(self, log: _Log) -> _Share:
        trainer, position = self._trainer, self.tracker.position()
        position = dataclasses.replace(position, metrics=log.latest)
        read = position.batches if position.fetched is None else position.fetched
        done = None if position.is_last or position.epoch != self.tracker.epoch else read
        due = self._due(position)
        omitted = callbacks.omitted(
            trainer, hooks_follow=bool(due) or position.is_last or self._loops.is_stopping
        )
        effects = self._stop.effects()
        # An EarlyStopping that only the hooks of another stop have set off did not end the run.
        undone = effects.earlier_values if effects else {}
        stoppers = [key for key in omitted.stopped_by if f"{key}.wait_count" not in undone]
        numbers = self._set_by_start_hooks() if self.tracker.phase == "start_hooks" else self._numbers
        records = Records(
            self.step_map,
            due=due,
            effects=dict(self.batch_end.effects),
            step_end=self.batch_end.step_end() if due and position.hook == batch_end.HOOK else None,
            validates_every=self._loops.validates_every,
            switches=self._switches(),
            started_with=numbers if position.has_started else None,
            cut_short=self._cut_short(position),
            omitted=dataclasses.replace(omitted, stopped_by=stoppers),
            stop_effects=effects,
            limits=limits_of(self._loops),
            summed_by=self._layout.summed_by,
        )
        loaders = {driver.loader_id.name: driver.save(done) for driver in self.drivers}
        return _Share(position, loaders, records, log.running)

    def state(self) -> RunState:
        log, trainer = self._log(), self._trainer
        ours = self._share(log)
        at = ours.position
        within = at.rewound, at.pending, at.hook, at.moment.val_batches if at.moment else 0
        tag = repr((at.epoch, at.total_batches, *within))
        sent = ours._replace(position=Position(), records=Records(None)) if trainer.global_rank else ours
        shares: dict[int, _Share] = self._mailbox.gather(tag, sent)
        position, loaders, records, _ = shares.get(0, ours)
        for name, saved in loaders.items():  # a rank with no cursor is fast-forwarded
            theirs = (share.loaders[name].own_cursors for share in shares.values() if name in share.loaders)
            loaders[name] = dataclasses.replace(
                saved, own_cursors={r: c for own in theirs for r, c in own.items()}
            )
        watchers = [*trainer.lr_scheduler_configs, *callbacks_of(trainer)]
        monitored = {key for w in watchers if isinstance(key := getattr(w, "monitor", None), str)}
        partial = monitored & (log.unsaved if len(shares) == trainer.world_size else log.unfinished)
        position = dataclasses.replace(position, partial_metrics=sorted(partial))
        records = dataclasses.replace(records, running=[shares[rank].running for rank in sorted(shares)])
        return RunState(
            DataState.of(self._settings, position.epoch, position.batches, loaders), position, records
        )
