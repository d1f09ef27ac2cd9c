"""Brings the training loaders to a checkpoint's position, and checks that they continue its data."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.state.compatibility import global_batch_size
from lightning_seeds.loading.state.fingerprints import OTHER_VALUES
from lightning_seeds.loading.state.format import Cursor, LoaderState
from lightning_seeds.plugin import distributed, hook_owners
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of, reload_interval
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.resume import attributes, batch_size_change
from lightning_seeds.plugin.resume.restored import Restored
from lightning_seeds.plugin.resume.snapshot import WEIGHT, Snapshot
from lightning_seeds.plugin.resume.state import Position, RunState
from lightning_seeds.plugin.seeding.data_hooks import reload_epoch

_WAY_OUT = " To go on regardless, from the start of that epoch, pass SeedCallback(strict_resume=False)."
_MAY_SET_DATA_UP = ("on_train_start", "on_train_epoch_start", "on_train_epoch_end", "on_validation_end")


class ResumedData:
    """`state` is the checkpoint's, and follows each decision. All ranks must make the same calls."""

    def __init__(
        self,
        loops: Loops,
        settings: Settings,
        state: RunState,
        restored: Restored,
        warn: Callable[[str], None],
        *,
        is_strict: bool,
    ) -> None:
        self._loops, self._trainer, self._restored, self._warn = loops, loops.trainer, restored, warn
        self.state, self._is_strict, self._is_rebuilt = state, is_strict, False
        self._mismatches: list[tuple[str, str]] = []  # each with its loader's name
        self.is_same_run = True  # its seeds, scopes and data are the checkpoint's
        changes = list(state.data.seed_changes(settings))
        self._is_reseeded = bool(changes)
        self._refuse(changes)
        if state.data.scopes != dict(settings.scopes):
            self.is_same_run = False
            warn(
                f"The checkpoint was made with scopes={state.data.scopes}, so the generators whose scope "
                "has changed draw differently from here on. Pass those scopes to go on as before."
            )

    @classmethod
    def if_it_fits(
        cls,
        loops: Loops,
        settings: Settings,
        state: RunState,
        restored: Restored,
        warn: Callable[[str], None],
        drivers: list[LoaderDriver],
    ) -> "ResumedData | None":
        """None if the run has other settings, loaders or data than `state` has."""
        saved, step_map = state.data.loaders, state.records.step_map
        is_same = (
            not any(state.data.seed_changes(settings))
            and state.data.scopes == dict(settings.scopes)
            and set(saved) == {driver.loader_id.name for driver in drivers}
            and step_map is not None
            and (step_map.accumulate_from or step_map.accumulate == loops.trainer.accumulate_grad_batches)
        )
        if not all(distributed.gather(loops.trainer, is_same)):
            return None
        fits = [driver.continues(saved[driver.loader_id.name]) for driver in drivers]
        is_same = all(distributed.gather(loops.trainer, all(fits)))
        return cls(loops, settings, state, restored, warn, is_strict=True) if is_same else None

    def _refuse(self, changes: list[str]) -> None:
        if not changes:
            return
        if self._is_strict:
            raise SeedError(f"Cannot resume from this checkpoint: {changes[0]}{_WAY_OUT}")
        self._warn(
            f"This is a new run from the checkpoint's weights, and from the start of its epoch: {changes[0]}"
        )
        self.is_same_run, at = False, self.state.position
        if not at.is_last:
            pending = at.pending if at.pending.startswith("epoch") else "nothing"
            start = Position(
                at.epoch, 0, at.total_batches, at.logged_steps, False, pending, at.has_started, at.ended
            )
            self.state = self.state.at(start)

    def _agree_on(self, changes: list[str]) -> None:
        self._refuse([change for theirs in distributed.gather(self._trainer, changes) for change in theirs])

    def _entries(self, drivers: list[LoaderDriver]) -> Iterator[tuple[LoaderDriver, LoaderState]]:
        saved = self.state.data.loaders
        return (
            (driver, saved[driver.loader_id.name]) for driver in drivers if driver.loader_id.name in saved
        )

    def build(self, drivers: Callable[[], list[LoaderDriver]]) -> bool:
        """Build the loaders, and return whether they have a batch.

        Their hook sees the epoch at which the uninterrupted run called it.
        """
        loops, at, every = self._loops, self.state.position, reload_interval(self._trainer)
        loops.start_epoch_afresh(reload_epoch(self._trainer, at.epoch), at.total_batches, at.logged_steps)
        loops.pass_over(at.batches, at.total_batches, is_last=at.is_last)
        loops.set_up_training_data(again=bool(every))
        loops.start_epoch_afresh(at.epoch, at.total_batches, at.logged_steps)
        if not self._trainer.num_training_batches:
            return False
        self._is_rebuilt = bool(every) and not at.batches and at.epoch % every == 0
        saved, changes = self.state.data.loaders, []
        if at.is_within_epoch and set(saved) != {driver.loader_id.name for driver in drivers()}:
            changes.append(
                f"it was saved within an epoch of the loaders {list(saved)}. Use the same loaders."
            )
        for driver, entry in self._entries(drivers()):
            driver.meet(entry, is_rebuilt=self._is_rebuilt)
            changes += () if self._is_rebuilt else driver.data_changes(entry)
        self._agree_on(changes)
        return True

    @contextlib.contextmanager
    def _reading_again(self, drivers: list[LoaderDriver]) -> Iterator[None]:
        """What a dataset remembers may be in the checkpoint. Then all is well, once it is put back."""
        for driver in drivers:
            name = driver.loader_id.name
            driver.reader.on_mismatch = lambda text, name=name: self._mismatches.append((name, text))  # type: ignore[misc]
        snapshot = Snapshot(
            self._trainer, lambda part: self._restored.has(part) and not part.startswith(WEIGHT)
        )
        count = len(self._mismatches)
        yield
        if snapshot.changed():
            snapshot.put_back()
            self._mismatches[count:] = [
                on_mismatch for on_mismatch in self._mismatches[count:] if on_mismatch[1] is not OTHER_VALUES
            ]

    def _outlives_reload(self, driver: LoaderDriver) -> bool:
        holders = (datamodule_of(self._trainer), self._trainer.lightning_module)
        dataset = getattr(driver.original, "dataset", None)
        return any(held is dataset for holder in holders for held in getattr(holder, "__dict__", {}).values())

    def verify_between_epochs(self, drivers: list[LoaderDriver]) -> None:
        """Before the start hooks, which may clear what a dataset remembers."""
        at, every = self.state.position, reload_interval(self._trainer)
        if at.is_within_epoch or not self.is_same_run:
            return
        is_reloaded = bool(every) and (at.epoch + at.is_last) % every == 0
        has_hooks = any(hook_owners.acting(self._trainer, hook, savers=False) for hook in _MAY_SET_DATA_UP)
        with self._reading_again(drivers):
            for driver, entry in self._entries(drivers):
                if not is_reloaded or self._outlives_reload(driver):
                    driver.verify_between_epochs(entry, may_be_changed=has_hooks or bool(every))

    @contextlib.contextmanager
    def watching_start_hooks(self, drivers: list[LoaderDriver]) -> Iterator[None]:
        """Persistent workers kept the dataset as the first epoch's hooks left it. New ones do not."""
        kept = [
            (d, entry)
            for d, entry in self._entries(drivers)
            if d.reader.num_workers and d.reader.outlives_pass
        ]

        def numbers(driver: LoaderDriver) -> list[Any]:
            values = (slot.get() for _, slot in attributes.slots_in({"": driver.original.dataset}, "", 4))
            return [value for value in values if type(value) in (int, float)]

        before = [numbers(driver) for driver, _ in kept]
        yield
        for (driver, entry), was in zip(kept, before, strict=True):
            if (
                self.is_same_run
                and not self.state.position.is_within_epoch
                and not reload_interval(self._trainer)
                and numbers(driver) != was
            ):
                driver.verify_between_epochs(entry, may_be_changed=False)

    def check_layout(self, drivers: list[LoaderDriver], *, cycles: bool) -> None:
        """After the start hooks, which may set the batch size or the accumulation."""
        trainer, at, was = self._trainer, self.state.position, self.state.records.step_map
        accumulate, saved = trainer.accumulate_grad_batches, self.state.data.loaders
        may_change_batch_size = was is not None and at.fetched is None
        has_new_batch_size = (
            was is not None
            and may_change_batch_size
            and batch_size_change.keeps_steps(saved, drivers, was.accumulate, accumulate, cycles=cycles)
        )
        changes: list[str] = []
        for driver, entry in self._entries(drivers) if at.is_within_epoch else ():
            changes += driver.layout_changes(entry, has_new_batch_size=has_new_batch_size)
            size, devices = entry.global_batch_size, driver.loader_id.devices
            is_fewer = entry.world_size != driver.loader_id.world_size and entry.world_size % devices == 0
            if changes and is_fewer and not driver.reader.undivided:
                changes[0] += (
                    f" To go on as its {entry.world_size} ranks would have, keep their batch_size and pass "
                    f"SeedCallback(logical_ranks={entry.world_size})."
                )
            if changes and was and size and not entry.per_rank and size != global_batch_size(driver.reader):
                changes[0] += (
                    " Or keep batch_size times ranks times "
                    f"accumulate_grad_batches at {size * was.accumulate}."
                )
                break
        if was and has_new_batch_size:
            if text := batch_size_change.side_effect(self._loops, was, self.state.records.validates_every):
                self._warn(text)
            self.state = self.state.at(
                batch_size_change.converted(at, was, accumulate, trainer.num_training_batches)
            )
        self._agree_on(changes)

    def has_same_gradients(self, drivers: list[LoaderDriver], layout: Layout) -> bool | None:
        """Whether batches that run again must give the saved gradients, bit for bit.

        None if the ranks now get other parts of a step than release 0.2.0 gave them, so that they cannot.
        """
        records = self.state.records
        for driver, entry in self._entries(drivers):
            order = driver.reader.order
            if (
                order is not None
                and order.is_consecutive
                and entry.world_size > 1
                and not entry.is_consecutive
            ):
                return None
        was = records.step_map and (records.step_map.world_size, records.summed_by)
        # Within a step, the gradients are those of some of a device's turns. And under `dataloader_iter`,
        # Lightning clears the earlier step's a batch late.
        is_whole = self.state.position.fetched is None and (
            layout.ranks_per_device == 1 or self.state.position.cut != "step"
        )
        return is_whole and was == (layout.size, layout.summed_by)

    def _cursor(
        self,
        driver: LoaderDriver,
        entry: LoaderState,
        done: int,
        *,
        is_over: bool,
        is_reread: bool,
        cycles: bool,
    ) -> Cursor:
        at, trainer = self.state.position, self._trainer
        is_within = done > 0 and not is_over
        if is_within:
            consumed = done, done // trainer.accumulate_grad_batches, at.total_batches, trainer.global_step
            driver.expect(entry, at.epoch, done, consumed, cycles=cycles)
        return driver.restore(
            entry,
            at.epoch + is_over,
            is_reseeded=self._is_reseeded,
            is_rebuilt=self._is_rebuilt,
            is_reread=is_reread,
            verifies=is_within and self.is_same_run,
        )

    def open_epoch(
        self,
        drivers: list[LoaderDriver],
        done: int,
        *,
        is_over: bool,
        is_reread: bool,
        cycles: bool,
        history: int,
    ) -> None:
        entries = dict(self._entries(drivers))
        with self._reading_again(drivers):
            for driver in drivers:
                cursor = None
                if entry := entries.get(driver):
                    cursor = self._cursor(
                        driver, entry, done, is_over=is_over, is_reread=is_reread, cycles=cycles
                    )
                driver.open_epoch(
                    self.state.position.epoch,
                    0 if is_reread else done,
                    cursor,
                    cycles=cycles,
                    history=history,
                )

    def seek(self, drivers: list[LoaderDriver]) -> list[Any]:
        """Returns the last batch of each loader, or nothing unless all were read again."""
        with self._reading_again(drivers):
            last = [batch for driver in drivers for batch in driver.seek()]
        return last if len(last) == len(drivers) else []

    def report(self, drivers: list[LoaderDriver]) -> None:
        """After the first step: say the first doubt of any rank. Later ones are said as they come."""
        mismatches = [
            on_mismatch
            for theirs in distributed.gather(self._trainer, self._mismatches)
            for on_mismatch in theirs
        ]
        readers = {driver.loader_id.name: driver.reader for driver in drivers}
        for name, text in mismatches[:1]:
            (readers[name].warn if name in readers else self._warn)(text)
        for reader in () if mismatches else readers.values():
            reader.on_mismatch = reader.warn
