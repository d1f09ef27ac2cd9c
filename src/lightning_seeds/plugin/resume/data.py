"""Brings the training loaders to a checkpoint's position, and checks that they continue its data."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.state.compatibility import global_batch_size
from lightning_seeds.loading.state.fingerprints import OTHER_VALUES
from lightning_seeds.loading.state.format import LoaderState
from lightning_seeds.plugin import distributed, hook_owners
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of, reload_interval
from lightning_seeds.plugin.resume import attributes, batch_size_change
from lightning_seeds.plugin.resume.restored import Restored
from lightning_seeds.plugin.resume.snapshot import Snapshot
from lightning_seeds.plugin.resume.state import Position, RunState
from lightning_seeds.plugin.resume.step_map import StepMap
from lightning_seeds.plugin.seeding.data_hooks import reload_epoch

_WAY_OUT = " To go on regardless, from the start of that epoch, pass SeedCallback(strict_resume=False)."
_MAY_SET_DATA_UP = ("on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_validation_end")


# It returns the drivers of the training loaders. A reload or a hook may replace them between two calls.
Drivers = Callable[[], list[LoaderDriver]]


def goes_on_with(state: RunState, session: SessionCore, drivers: list[LoaderDriver]) -> bool:
    """Whether a further `fit` in the same process has the settings, the loaders and the data of `state`.

    A difference is no error here, since the user has not asked for a resume.
    """
    trainer, saved, step_map = session.trainer, state.data.loaders, state.records.step_map
    is_same = (
        not any(state.data.seed_changes(session.settings))
        and state.data.scopes == dict(session.settings.scopes)
        and set(saved) == {driver.loader_id.name for driver in drivers}
        and step_map is not None
        and (step_map.accumulate_from or step_map.accumulate == trainer.accumulate_grad_batches)
    )
    if not all(distributed.gather(trainer, is_same)):
        return False
    fits = [driver.continues(saved[driver.loader_id.name]) for driver in drivers]
    return all(distributed.gather(trainer, all(fits)))


class ResumedData:
    """The data side of one resume. `Resumer` calls its public methods in the order in which they stand here.

    `state` starts as the checkpoint's, and is replaced when the position has to change, as for a new batch
    size. The ranks compare their findings, so all of them must make the same calls.
    """

    def __init__(
        self, session: SessionCore, drivers: Drivers, state: RunState, restored: Restored, *, is_strict: bool
    ) -> None:
        self._loops, self._trainer, self._layout = session.loops, session.trainer, session.layout
        self._drivers, self.restored, self._warn = drivers, restored, session.warn
        self.state, self._is_strict, self._is_rebuilt = state, is_strict, False
        # These are the warnings about data that was read again, each after its loader's name. See `report`.
        self._mismatches: list[tuple[str, str]] = []
        self.is_same_run = True  # This holds while the seeds, scopes and data are the checkpoint's.
        changes = list(state.data.seed_changes(session.settings))
        self._is_reseeded = bool(changes)
        self._refuse(changes)
        if state.data.scopes != dict(session.settings.scopes):
            self.is_same_run = False
            self._warn(
                f"The checkpoint was made with scopes={state.data.scopes}, so the generators whose scope "
                "has changed draw differently from here on. Pass those scopes to go on as before."
            )

    def _refuse(self, changes: list[str]) -> None:
        """Raise for changes that rule out a resume, or go back to the epoch's start if it is not strict."""
        if not changes:
            return
        if self._is_strict:
            raise SeedError(f"Cannot resume from this checkpoint: {changes[0]}{_WAY_OUT}")
        self._warn(
            f"This is a new run from the checkpoint's weights, and from the start of its epoch: {changes[0]}"
        )
        self.is_same_run, position = False, self.state.position
        if not position.is_last:
            pending = position.pending if position.pending.startswith("epoch") else "nothing"
            start = Position(position.epoch, 0, position.total_batches, position.logged_steps, False, pending)
            self.state = self.state.at(replace(start, has_started=position.has_started, ended=position.ended))

    def _agree_on(self, changes: list[str]) -> None:
        """Refuse on all ranks if any rank has found a change."""
        self._refuse([change for theirs in distributed.gather(self._trainer, changes) for change in theirs])

    def _entries(self) -> list[tuple[LoaderDriver, LoaderState]]:
        """Each driver that the checkpoint knows, with its saved state."""
        saved = self.state.data.loaders
        return [(d, saved[d.loader_id.name]) for d in self._drivers() if d.loader_id.name in saved]

    def build(self) -> bool:
        """Build the training loaders, check that their data fits, and return whether they have a batch.

        `train_dataloader` may depend on `current_epoch`, so it is shown the epoch at which the uninterrupted
        run last called it.
        """
        loops, position, every = self._loops, self.state.position, reload_interval(self._trainer)
        built_in = reload_epoch(self._trainer, position.epoch)
        loops.start_epoch_afresh(built_in, position.total_batches, position.logged_steps)
        loops.set_batch_counts(position.batches, position.total_batches, is_last=position.is_last)
        loops.set_up_training_data(again=bool(every))
        loops.start_epoch_afresh(position.epoch, position.total_batches, position.logged_steps)
        if not self._trainer.num_training_batches:
            return False
        self._is_rebuilt = bool(every) and not position.batches and position.epoch % every == 0
        saved, changes = self.state.data.loaders, []
        if position.is_within_epoch and set(saved) != {d.loader_id.name for d in self._drivers()}:
            changes.append(
                f"it was saved within an epoch of the loaders {list(saved)}. Use the same loaders."
            )
        for driver, entry in self._entries():
            driver.meet(entry, is_rebuilt=self._is_rebuilt)
            changes += () if self._is_rebuilt else driver.data_changes(entry)
        self._agree_on(changes)
        return True

    @contextlib.contextmanager
    def _reading_again(self) -> Iterator[None]:
        """Around reading batches from before the checkpoint, collect mismatches and undo the side effects.

        A dataset may remember what it has read, in state that the DataModule or a callback saves. Reading a
        batch again then gives other values and changes that state. Once the state is put back the run is
        exact, so the mismatch is dropped.
        """
        for driver in self._drivers():
            name = driver.loader_id.name
            driver.reader.on_mismatch = lambda text, name=name: self._mismatches.append((name, text))  # type: ignore[misc]
        snapshot = Snapshot(self._trainer, self.restored.has_besides_weights)
        count = len(self._mismatches)
        yield
        if snapshot.changed():
            snapshot.put_back()
            found = self._mismatches[count:]
            self._mismatches[count:] = [(name, text) for name, text in found if text is not OTHER_VALUES]

    def _outlives_reload(self, driver: LoaderDriver) -> bool:
        """Whether the DataModule or the module holds the dataset, so that a rebuilt loader reuses it."""
        holders = (datamodule_of(self._trainer), self._trainer.lightning_module)
        dataset = getattr(driver.original, "dataset", None)
        return any(
            value is dataset for holder in holders for value in getattr(holder, "__dict__", {}).values()
        )

    def verify_between_epochs(self) -> None:
        """For a checkpoint between two epochs, read the last batch again and compare it with the saved one.

        This comes before the start hooks, because they may clear what a dataset remembers.
        """
        position, every = self.state.position, reload_interval(self._trainer)
        if position.is_within_epoch or not self.is_same_run:
            return
        is_reloaded = bool(every) and (position.epoch + position.is_last) % every == 0
        has_hooks = any(hook_owners.acting(self._trainer, hook, savers=False) for hook in _MAY_SET_DATA_UP)
        with self._reading_again():
            for driver, entry in self._entries():
                if not is_reloaded or self._outlives_reload(driver):
                    driver.verify_between_epochs(entry, may_be_changed=has_hooks or bool(every))

    @contextlib.contextmanager
    def watching_start_hooks(self) -> Iterator[None]:
        """Check the data once more if the start hooks change a dataset that persistent workers read.

        In the uninterrupted run, those workers kept their copy of the dataset from the first epoch, and saw
        no later change. The workers of a resumed run start now, and do see it.
        """
        kept = [(d, entry) for d, entry in self._entries() if d.reader.num_workers and d.reader.outlives_pass]

        def numbers(driver: LoaderDriver) -> list[Any]:
            values = (slot.get() for _, slot in attributes.slots_in({"": driver.original.dataset}, "", 4))
            return [value for value in values if type(value) in (int, float)]

        before = [numbers(driver) for driver, _ in kept]
        yield
        if self.state.position.is_within_epoch or not self.is_same_run or reload_interval(self._trainer):
            return
        for (driver, entry), was in zip(kept, before, strict=True):
            if numbers(driver) != was:
                driver.verify_between_epochs(entry, may_be_changed=False)

    def check_layout(self, *, cycles: bool) -> None:
        """Refuse another batch size or world size within an epoch, unless accumulation makes up for it.

        Between epochs, it only warns if another number of ranks has changed the size of a step. This comes
        after the start hooks, because they may set the batch size or the accumulation.
        """
        trainer, position, was = self._trainer, self.state.position, self.state.records.step_map
        accumulate, saved = trainer.accumulate_grad_batches, self.state.data.loaders
        has_new_batch_size = (
            was is not None
            and position.fetched is None  # A step that takes `dataloader_iter` cannot be converted.
            and batch_size_change.keeps_steps(
                saved, self._drivers(), was.accumulate, accumulate, cycles=cycles
            )
        )
        changes: list[str] = []
        for driver, entry in self._entries() if position.is_within_epoch else ():
            found = driver.layout_changes(entry, has_new_batch_size=has_new_batch_size)
            changes += (change + self._ways_to_keep_steps(driver, entry) for change in found)
        if was and self.is_same_run and not position.is_within_epoch:
            self._warn_of_other_steps(was)
        if was and has_new_batch_size:
            if text := batch_size_change.side_effect(self._loops, was, self.state.records.validates_every):
                self._warn(text)
            self.state = self.state.at(
                batch_size_change.converted(position, was, accumulate, trainer.num_training_batches)
            )
        self._agree_on(changes)

    def _warn_of_other_steps(self, was: StepMap) -> None:
        """A user who changes the batch size means to, but one who changes the devices may not."""
        for driver, entry in self._entries():
            size, now, loader_id = entry.global_batch_size, global_batch_size(driver.reader), driver.loader_id
            if not (size and now) or size == now or was.world_size == loader_id.world_size:
                continue
            size, now = size * was.accumulate, now * self._trainer.accumulate_grad_batches
            if size != now:
                self._warn(
                    f"The world size was {was.world_size} and is now {loader_id.world_size}, so a step has "
                    f"{now} samples of the {loader_id} where it had {size}, and the run goes on differently."
                    + (self._ways_to_keep_steps(driver, entry) or " Change it back to go on as before.")
                )
                return

    def _ways_to_keep_steps(self, driver: LoaderDriver, entry: LoaderState) -> str:
        """Sentences on how to go on with the checkpoint's steps on this run's devices, if there is a way."""
        was, size, ranks = self.state.records.step_map, entry.global_batch_size, entry.world_size
        text, loader_id = "", driver.loader_id
        if ranks != loader_id.world_size and ranks % loader_id.devices == 0 and not driver.reader.undivided:
            text += (
                f" To get the same run on these devices, keep the batch_size of its {ranks} ranks and pass "
                f"SeedCallback(logical_ranks={ranks})."
            )
        if was and size and not entry.per_rank and size != global_batch_size(driver.reader):
            text += (
                " To keep each step's samples, though not its dropout, keep batch_size times ranks times "
                f"accumulate_grad_batches at {size * was.accumulate}."
            )
        return text

    def has_same_gradients(self) -> bool | None:
        """Whether the accumulated batches, when they run again, must give the saved gradients bit for bit.

        Returns None if there is nothing to check. That is so for a checkpoint of release 0.2.0 on several
        ranks, since that release divided a step's samples among the ranks in another way.
        """
        records, layout = self.state.records, self._layout
        for driver, entry in self._entries():
            order, was_strided = driver.reader.order, entry.world_size > 1 and not entry.is_consecutive
            if was_strided and order is not None and order.is_consecutive:
                return None
        was = records.step_map and (records.step_map.world_size, records.summed_by)
        # The saved gradients cannot be compared in two cases. Inside a step under logical ranks, they come
        # from only some of the device's micro-batches. And under `dataloader_iter`, Lightning clears the
        # previous step's gradients one batch late.
        is_whole = self.state.position.fetched is None and (
            layout.ranks_per_device == 1 or self.state.position.cut != "step"
        )
        return is_whole and was == (layout.size, layout.summed_by)

    def open_epoch(self, done: int, *, is_over: bool, is_reread: bool, cycles: bool, history: int) -> None:
        """Open the checkpoint's epoch in each loader, after `done` batches.

        `is_over` says that the epoch has no batch left. With `is_reread` the loaders start from the
        beginning, and the caller drops the first `done` batches. `cycles` and `history` are passed on to the
        drivers.
        """
        position, trainer, entries = self.state.position, self._trainer, dict(self._entries())
        is_within, start = done > 0 and not is_over, 0 if is_reread else done
        # A sampler that resumes by itself may have been given any of these counts.
        counts = done, done // trainer.accumulate_grad_batches, position.total_batches, trainer.global_step
        with self._reading_again():
            for driver in self._drivers():
                cursor = None
                if entry := entries.get(driver):
                    if is_within:
                        driver.expect(entry, position.epoch, done, counts, cycles=cycles)
                    cursor = driver.restore(
                        entry,
                        position.epoch + is_over,
                        is_reseeded=self._is_reseeded,
                        is_rebuilt=self._is_rebuilt,
                        is_reread=is_reread,
                        verifies=is_within and self.is_same_run,
                    )
                driver.open_epoch(position.epoch, start, cursor, cycles=cycles, history=history)

    def seek(self) -> list[Any]:
        """Move the loaders to their cursors. Returns each one's last batch if all have read it again."""
        with self._reading_again():
            last = [batch for driver in self._drivers() for batch in driver.seek()]
        return last if len(last) == len(self._drivers()) else []

    def report(self, drivers: list[LoaderDriver]) -> None:
        """After the first step, warn of the first mismatch that any rank has found in the data.

        If there is none, the loaders warn of later ones themselves.
        """
        by_rank = distributed.gather(self._trainer, self._mismatches)
        mismatches = [mismatch for theirs in by_rank for mismatch in theirs]
        readers = {driver.loader_id.name: driver.reader for driver in drivers}
        for name, text in mismatches[:1]:
            (readers[name].warn if name in readers else self._warn)(text)
        for reader in () if mismatches else readers.values():
            reader.on_mismatch = reader.warn
