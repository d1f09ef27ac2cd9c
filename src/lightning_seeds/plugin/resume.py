"""Writes the checkpoint state, and continues from it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading import state as stored
from lightning_seeds.loading.epoch import Epoch, rehearse, return_to
from lightning_seeds.loading.readers import Reader
from lightning_seeds.plugin import ranks
from lightning_seeds.plugin.hooks import reload_epoch
from lightning_seeds.plugin.host import Host, mode_of
from lightning_seeds.plugin.position import Position, Tracker
from lightning_seeds.plugin.schedule import Schedule

STATE_KEY = "lightning_seeds.SeedCallback"
_WAY_OUT = " To go on regardless, from the start of that epoch, pass SeedCallback(strict_resume=False)."


class Progress:
    """The course of one `fit`: its epochs' batches, and its position among them."""

    def __init__(self, host: Host, settings: Settings, warn: Callable[[str], None]) -> None:
        self._host, self._trainer, self._settings, self._warn = host, host.trainer, settings, warn
        self.tracker = Tracker(host)
        self._loaded: dict[str, Any] | None = None  # until its epoch has been entered
        self._entering: Position | None = None
        self._strict, self._reseeded, self._rebuilt = True, False, False
        self._readers: list[Reader] = []
        self._lanes: list[Epoch] = []
        self._earlier_tails: dict[str, dict[str, Any]] = {}
        self._resumed_last: int | None = None
        self._schedule: Schedule | None = None

    def state(self) -> dict[str, Any]:
        if self._loaded is not None:
            return self._loaded
        position = self.tracker.position()
        within = position.batches if not position.is_last else 0
        tails = (
            self._tails() if position.is_last or position.epoch != self.tracker.epoch else self._earlier_tails
        )
        loaders = {}
        for reader, lane in zip(self._readers, self._lanes, strict=True):
            name = reader.site.name
            place = lane.place(within) if within else {}
            loaders[name] = stored.record(reader, {**place, "tail": tails[name]} if name in tails else place)
        # After an exception the other ranks may never arrive. Those without a place of their own replay.
        if any(entry["per_rank"] for entry in loaders.values()) and not self._trainer.interrupted:
            everyone = ranks.gather(self._trainer, {name: e["own_places"] for name, e in loaders.items()})
            for name, entry in loaders.items():
                entry["own_places"] = {rank: p for places in everyone for rank, p in places[name].items()}
        schedule = self._schedule and dataclasses.asdict(self._schedule)
        extras = {"loaders": loaders, "schedule": schedule}
        return {**stored.header(self._settings), **dataclasses.asdict(position), **extras}

    def _tails(self) -> dict[str, dict[str, Any]]:
        """Where this epoch leaves each dataset that will go on from there in the next."""
        if not any(lane.has_begun for lane in self._lanes):
            return self._earlier_tails
        tails = {r.site.name: lane.tail() for r, lane in zip(self._readers, self._lanes, strict=True)}
        return {name: tail for name, tail in tails.items() if tail}

    def load(self, state: Mapping[str, Any], *, strict: bool) -> None:
        Position.from_state(state)
        schedule = Schedule.from_state(state)
        changes = list(stored.seed_changes(state, self._settings))
        self._strict, self._reseeded = strict, bool(changes)
        self._refuse(changes)
        if state["scopes"] != dict(self._settings.scopes):
            self._warn(
                f"The checkpoint was made with scopes={state['scopes']}, so the generators whose scope has "
                "changed draw differently from here on."
            )
        self._loaded = dict(state)
        self._schedule = None if changes or state["scopes"] != dict(self._settings.scopes) else schedule

    def _refuse(self, changes: list[str]) -> None:
        if changes and self._strict:
            raise SeedError(f"Cannot resume from this checkpoint: {changes[0]}{_WAY_OUT}")
        if changes:
            self._warn(
                "This is a new run from the checkpoint's weights, and from the start of its epoch: "
                f"{changes[0]}"
            )

    @property
    def is_resuming(self) -> bool:
        return self._loaded is not None

    def enter(self, readers: Callable[[], list[Reader]]) -> None:
        """Set the loops to the start of the checkpoint's epoch. `open_epoch` goes on from there."""
        assert self._loaded is not None
        host, trainer, saved = self._host, self._trainer, self._loaded["loaders"]
        position = Position.from_state(self._loaded)
        host.metrics.update({name: torch.tensor(value) for name, value in position.metrics.items()})
        if position.is_last and position.partial_metrics:  # the epoch's end would miss what it monitors
            logged = position.logged_steps + (position.pending != "nothing")
            position = dataclasses.replace(
                position,
                epoch=position.epoch + 1,
                batches=0,
                logged_steps=logged,
                is_last=False,
                has_started=False,
                pending="nothing",
            )
        if position.pending == "epoch_schedulers":
            host.start_epoch_afresh(position.epoch - 1, position.total_batches, position.logged_steps)
            host.step_plateau_schedulers("epoch")
            position = dataclasses.replace(position, pending="nothing")
        # The hook sees the epoch at which the uninterrupted run called it.
        every = trainer.reload_dataloaders_every_n_epochs
        host.start_epoch_afresh(
            reload_epoch(trainer, position.epoch), position.total_batches, position.logged_steps
        )
        host.set_up_training_data(again=bool(every))
        host.start_epoch_afresh(position.epoch, position.total_batches, position.logged_steps)
        self._rebuilt = bool(every) and not position.batches and position.epoch % every == 0

        def changes() -> Iterator[str]:
            now = {reader.site.name: reader for reader in readers()}
            within = position.batches and not position.is_last
            if within and set(saved) != set(now):
                yield f"it was saved within an epoch of the loaders {list(saved)}. Use the same loaders."
            for name in (name for name in now if name in saved):
                yield from () if self._rebuilt else stored.data_changes(saved[name], now[name])
                yield from stored.layout_changes(saved[name], now[name]) if within else ()

        found = [change for found in ranks.gather(trainer, list(changes())) for change in found]
        self._refuse(found)
        if found:
            self._schedule = None
        if (found or self._reseeded) and not position.is_last:
            position = dataclasses.replace(position, batches=0, pending="nothing")
        for note in self._inexact(position):
            self._warn(note)
        self._entering = position
        self._loaded = {**self._loaded, **dataclasses.asdict(position), **stored.header(self._settings)}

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
            and not self._host.finds_unused_parameters
        ):
            yield (
                "With three or more ranks, DDP sums gradients in another order at the first step of a "
                "process. The data is exact, but weights can differ in their last bits. For equal bits, "
                "run with strategy='ddp_find_unused_parameters_true' from the start."
            )

    @property
    def starts_again(self) -> bool:
        """Whether the coming epoch's start hooks ran before the checkpoint."""
        return self._entering is not None and self._entering.has_started

    @property
    def ends_without_steps(self) -> bool:
        return bool(self._resumed_last == self._trainer.current_epoch)

    def open_epoch(self, readers: list[Reader], *, checked: bool) -> None:
        """Start the epoch's batches. Unless `checked`, nothing vouches for a restored count."""
        host, trainer = self._host, self._trainer
        resumed, saved = self._entering, self._loaded["loaders"] if self._loaded else {}
        self._entering = self._loaded = None
        done, is_last, total = host.batches_taken, False, trainer.num_training_batches
        if resumed:
            is_last = resumed.is_last or resumed.batches >= total
            done = total if is_last and total != float("inf") else resumed.batches
            host.pass_over(done, is_last)
            self._resumed_last = trainer.current_epoch if is_last else None
        elif done and not checked:
            self._warn(
                f"The epoch goes on after batch {done}, but without SeedCallback nothing checks that the "
                "seed, batch size and world size are those of the checkpoint. Add SeedCallback for an "
                "exact resume."
            )
        cycles = len(readers) > 1 and mode_of(host.training_data) == "max_size_cycle"
        self._earlier_tails = self._tails() if readers == self._readers else {}
        self._readers, self._lanes = readers, []
        for reader in readers:
            entry = saved.get(reader.site.name) if resumed else None
            place = dict(stored.place_in(entry, reader)) if entry else {}
            tail = place.pop("tail", None)
            if place.pop("remembers", False):
                rehearse(reader, trainer.current_epoch + is_last)
            if entry and tail and (self._reseeded or any(stored.layout_changes(entry, reader))):
                reader.warn("It went on from epoch to epoch, but at this seed or layout it starts afresh.")
            elif tail and not self._rebuilt:
                if not (place.get("cycle") and reader.can_skip(place["mark"])):  # or that pass is long over
                    return_to(reader, tail)
                self._earlier_tails[reader.site.name] = tail
            history = trainer.accumulate_grad_batches + 3
            self._lanes.append(
                Epoch(reader, trainer.current_epoch, done, place, cycles=cycles, history=history)
            )
        self.tracker.open_epoch(trainer.current_epoch, resumed)
        if not is_last:
            host.feed(self._lanes)
        if resumed and resumed.pending != "nothing":
            host.finish_batch(validate=resumed.pending == "validation")
        if not is_last:
            self._schedule = Schedule.of(host, readers, self._schedule)
