"""Writes a run's position into a checkpoint, and continues from it."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading import stored
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.loader import driver_of
from lightning_seeds.loading.state import Cursor, DataState, LoaderState
from lightning_seeds.plugin import ranks
from lightning_seeds.plugin.hooks import reload_epoch
from lightning_seeds.plugin.loops import Loops, mode_of, reload_interval
from lightning_seeds.plugin.position import Position, Tracker
from lightning_seeds.plugin.step_map import StepMap

STATE_KEY = "lightning_seeds.SeedCallback"
_WAY_OUT = " To go on regardless, from the start of that epoch, pass SeedCallback(strict_resume=False)."


@dataclass(frozen=True)
class Records:
    """What a checkpoint holds of the run so far, besides its position."""

    step_map: StepMap | None = stored.stored_as("schedule")
    trained: dict[str, str] | None = stored.optional()  # see `holdout.Trained`
    by_rank: list[str] | None = stored.optional()  # the keys of `Relations.by_rank`


@dataclass(frozen=True)
class RunState:
    """Our entry in a checkpoint. Its three parts are stored side by side in one dict."""

    data: DataState
    position: Position
    records: Records

    @classmethod
    def read(cls, state: object) -> "RunState":
        return cls(DataState.read(state), stored.read(Position, state), stored.read(Records, state))

    def write(self) -> dict[str, Any]:
        return {**stored.write(self.data), **stored.write(self.position), **stored.write(self.records)}


class Resumer:
    """Opens the epochs of one `fit`, the first of them where a checkpoint left off.

    A resume has three steps, since Lightning restores in stages: `load` when the checkpoint is read, `enter`
    when the loops begin, and `open_epoch` after the epoch's start hooks.
    """

    def __init__(self, loops: Loops, settings: Settings, warn: Callable[[str], None]) -> None:
        self._loops, self._trainer, self._settings, self._warn = loops, loops.trainer, settings, warn
        self.tracker = Tracker(loops)
        self._loaded: RunState | None = None  # until its epoch is open
        self._has_entered = self._is_reseeded = self._is_rebuilt = False
        self._is_strict = True
        self._drivers: list[LoaderDriver] = []
        self._resumed_at_end_of: int | None = None
        self._step_map: StepMap | None = None

    def state(self) -> RunState:
        if self._loaded is not None:
            return self._loaded
        position = self.tracker.position()
        done = None if position.is_last or position.epoch != self.tracker.epoch else position.batches
        loaders = {driver.loader_id.name: driver.save(done) for driver in self._drivers}
        # After an exception the other ranks may never arrive. Those with no cursor are fast-forwarded.
        if any(saved.per_rank for saved in loaders.values()) and not self._trainer.interrupted:
            everyone = ranks.gather(self._trainer, {name: s.own_cursors for name, s in loaders.items()})
            for name, saved in loaders.items():
                cursors = {rank: cursor for theirs in everyone for rank, cursor in theirs[name].items()}
                loaders[name] = dataclasses.replace(saved, own_cursors=cursors)
        data = DataState.of(self._settings, position.epoch, position.batches, loaders)
        return RunState(data, position, Records(self._step_map))

    def load(self, state: RunState, *, strict: bool) -> None:
        changes = list(state.data.seed_changes(self._settings))
        self._is_strict, self._is_reseeded = strict, bool(changes)
        self._refuse(changes)
        if has_other_scopes := state.data.scopes != dict(self._settings.scopes):
            self._warn(
                f"The checkpoint was made with scopes={state.data.scopes}, so the generators whose scope "
                "has changed draw differently from here on."
            )
        self._loaded = state
        self._step_map = None if changes or has_other_scopes else state.records.step_map

    def _refuse(self, changes: list[str]) -> None:
        if changes and self._is_strict:
            raise SeedError(f"Cannot resume from this checkpoint: {changes[0]}{_WAY_OUT}")
        if changes:
            self._warn(
                "This is a new run from the checkpoint's weights, and from the start of its epoch: "
                f"{changes[0]}"
            )

    def enter(self, drivers: Callable[[], list[LoaderDriver]]) -> None:
        """Set the loops to the start of the checkpoint's epoch, and check that the loaders still fit."""
        if (loaded := self._loaded) is None:
            return
        position = self._finish_earlier_epoch(loaded.position)
        self._build_loaders(position)
        ours = list(self._changes(position, loaded.data.loaders, drivers()))
        changes = [change for theirs in ranks.gather(self._trainer, ours) for change in theirs]
        self._refuse(changes)
        if changes:
            self._step_map = None
        if (changes or self._is_reseeded) and not position.is_last:
            position = dataclasses.replace(position, batches=0, pending="nothing")
        for text in self._inexact(position):
            self._warn(text)
        data = DataState.of(self._settings, position.epoch, position.batches, loaded.data.loaders)
        self._loaded, self._has_entered = RunState(data, position, loaded.records), True

    def _finish_earlier_epoch(self, position: Position) -> Position:
        """Do what was still due from an epoch that will not run again."""
        self._loops.metrics.update({name: torch.tensor(value) for name, value in position.metrics.items()})
        if position.is_last and position.partial_metrics:  # the epoch's end would miss what it monitors
            logged = position.logged_steps + (position.pending != "nothing")
            return dataclasses.replace(
                position,
                epoch=position.epoch + 1,
                batches=0,
                logged_steps=logged,
                is_last=False,
                has_started=False,
                pending="nothing",
            )
        if position.pending == "epoch_schedulers":
            self._loops.start_epoch_afresh(position.epoch - 1, position.total_batches, position.logged_steps)
            self._loops.step_plateau_schedulers("epoch")
            return dataclasses.replace(position, pending="nothing")
        return position

    def _build_loaders(self, position: Position) -> None:
        """The hook sees the epoch at which the uninterrupted run called it."""
        every, counts = (
            reload_interval(self._trainer),
            (position.total_batches, position.logged_steps),
        )
        self._loops.start_epoch_afresh(reload_epoch(self._trainer, position.epoch), *counts)
        self._loops.set_up_training_data(again=bool(every))
        self._loops.start_epoch_afresh(position.epoch, *counts)
        self._is_rebuilt = bool(every) and not position.batches and position.epoch % every == 0

    def _changes(
        self, position: Position, saved: dict[str, LoaderState], drivers: list[LoaderDriver]
    ) -> Iterator[str]:
        is_within = position.batches > 0 and not position.is_last
        if is_within and set(saved) != {driver.loader_id.name for driver in drivers}:
            yield f"it was saved within an epoch of the loaders {list(saved)}. Use the same loaders."
        for driver in drivers:
            if entry := saved.get(driver.loader_id.name):
                yield from driver.changes(entry, data=not self._is_rebuilt, layout=is_within)

    def _inexact(self, position: Position) -> Iterator[str]:
        trainer = self._trainer
        if position.rewound:
            yield (
                "The checkpoint was saved while gradients were accumulating, and does not hold them. Its "
                f"last {position.rewound} batches run again, so the weights come out equal, but running "
                "statistics such as BatchNorm's see them twice. Save at optimizer steps, as "
                "every_n_train_steps does."
            )
        if position.inside_step:
            yield (
                "The checkpoint was saved inside a step, which runs again. Buffers or weights that the "
                "step had already changed are changed twice. For equal weights, resume from a checkpoint "
                "between steps."
            )
        if position.partial_metrics:
            yield (
                f"{', '.join(position.partial_metrics)} is an average over the training epoch, which a "
                "checkpoint does not hold, so what monitors it may decide differently once. Monitor a "
                "validation metric."
            )
        is_ddp = isinstance(trainer.strategy.model, torch.nn.parallel.DistributedDataParallel)
        if (
            is_ddp
            and trainer.world_size > 2
            and trainer.global_step
            and not self._loops.finds_unused_parameters
        ):
            yield (
                "With three or more ranks, DDP sums gradients in another order at the first step of a "
                "process. The data is exact, but weights can differ in their last bits. For equal bits, "
                "run with strategy='ddp_find_unused_parameters_true' from the start."
            )

    @property
    def starts_again(self) -> bool:
        """Whether the coming epoch's start hooks ran before the checkpoint."""
        return self._has_entered and self._loaded is not None and self._loaded.position.has_started

    @property
    def ends_without_steps(self) -> bool:
        return self._resumed_at_end_of == self._trainer.current_epoch

    def open_epoch(self, drivers: list[LoaderDriver], *, is_checked: bool) -> None:
        """Start the epoch's batches. Unless `is_checked`, nothing vouches for a restored count."""
        loops, trainer = self._loops, self._trainer
        loaded = self._loaded if self._has_entered else None
        self._loaded, self._has_entered, self._drivers = None, False, drivers
        is_over = self._pass_over(loaded.position) if loaded else False
        if loops.batches_taken and not (loaded or is_checked):
            self._warn(
                f"The epoch goes on after batch {loops.batches_taken}, but without SeedCallback nothing "
                "checks that the seed, batch size and world size are those of the checkpoint. Add "
                "SeedCallback for an exact resume."
            )
        cycles = len(drivers) > 1 and mode_of(loops.training_data) == "max_size_cycle"
        history = trainer.accumulate_grad_batches + 3  # a checkpoint may go back, and Lightning reads ahead
        # Lightning counts what comes out of a wrapper, which says nothing of what that took from our loader.
        is_wrapped = loops.has_own_combining or not all(map(driver_of, loops.training_data.flattened))
        reread = loops.batches_taken if is_wrapped and not is_over else 0
        for driver in drivers:
            cursor = (
                self._restore(driver, loaded, trainer.current_epoch + is_over, reread) if loaded else None
            )
            done = loops.batches_taken - reread
            driver.open_epoch(trainer.current_epoch, done, cursor, cycles=cycles, history=history)
        self.tracker.open_epoch(trainer.current_epoch, loaded.position if loaded else None)
        if not is_over:
            loops.start_fetching(drop=reread)
        if loaded and loaded.position.pending != "nothing":
            loops.finish_batch(validate=loaded.position.pending == "validation")
        if not is_over:
            self._step_map = StepMap.of(loops, [driver.reader for driver in drivers], self._step_map)

    def _pass_over(self, position: Position) -> bool:
        """Count the checkpoint's batches as done. Returns whether the epoch has none left."""
        total = self._trainer.num_training_batches
        is_over = position.is_last or position.batches >= total
        self._loops.pass_over(int(total) if is_over and total != float("inf") else position.batches, is_over)
        self._resumed_at_end_of = self._trainer.current_epoch if is_over else None
        return is_over

    def _restore(self, driver: LoaderDriver, loaded: RunState, epoch: int, reread: int) -> Cursor | None:
        if (saved := loaded.data.loaders.get(driver.loader_id.name)) is None:
            return None
        return driver.restore(
            saved, epoch, is_reseeded=self._is_reseeded, is_rebuilt=self._is_rebuilt, is_reread=reread > 0
        )
