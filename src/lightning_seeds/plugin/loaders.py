"""Replaces the loaders that a Trainer asks for with seeded ones, wherever they come from.

It takes two steps. `Loaders.receive` gets all that a dataloader hook has returned, and lets Lightning inspect
the user's own loaders. Lightning then prepares each one, where it would inject a distributed sampler, and
`Loaders.adopt` returns the seeded loader instead. Each seeded loader has a `LoaderDriver`, by which the
plugin steers it.

A "leaf" is one loader within a `CombinedLoader`.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader

from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.loader import driver_of, seeded_loader, settings_for, unwrap, workers_of
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.pairs import Pairs
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.views import viewed
from lightning_seeds.plugin.checks.ranks import check_sharding
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.distributed import seeded_by_rank
from lightning_seeds.plugin.lightning_private.combined import (
    COMBINED,
    combine,
    leaf_names,
    mode_of,
    recombine,
)
from lightning_seeds.plugin.logical.iterables import Iterables
from lightning_seeds.plugin.logical.layout import REAL_RANKS


class DriverFactory:
    """Makes the drivers of one stage's loaders.

    It names each loader, merges its own settings with the run's, and keeps loaders that the user has paired
    in step. `like` is the `LoaderId` that all of them have, apart from their names and workers.
    """

    def __init__(
        self, combined: CombinedLoader, settings: Settings, like: LoaderId, warn: Callable[[str], None]
    ) -> None:
        self._like, self._warn, self._names = like, warn, leaf_names(combined)
        self._settings = [settings_for(leaf, settings) for leaf in combined.flattened]
        self._workers = [like.workers or workers_of(leaf) for leaf in combined.flattened]
        self.is_zipped = len(self._names) > 1 and mode_of(combined) != "sequential"
        self._pairs = Pairs(zipped=self.is_zipped) if len(self._names) > 1 else None

    def __len__(self) -> int:
        return len(self._names)

    def driver(self, position: int, loader: Any) -> LoaderDriver:
        """A driver for `loader`, which is the leaf at `position` or what Lightning has made of it."""
        loader_id = replace(self._like, name=self._names[position], workers=self._workers[position])
        driver = LoaderDriver(unwrap(loader), self._settings[position], loader_id, self._warn)
        # Evaluation sums no gradients, so a loader that cannot be divided may be read as one rank's.
        is_alone = loader_id.stage != "train" and not self.is_zipped
        if loader_id.ranks_per_device > 1 and is_alone and (why := driver.reader.undivided):
            driver.reader.warn(
                f"It {why}, so each device reads it as one rank, and its draws depend on the number of "
                f"devices. For the same results on any number, use a DataLoader with no sampler. {REAL_RANKS}"
            )
            loader_id = replace(loader_id, world_size=loader_id.devices, ranks_per_device=1, is_logical=False)
            driver = LoaderDriver(unwrap(loader), self._settings[position], loader_id, self._warn)
        if self._pairs:
            self._pairs.add(driver.reader)
        return driver


def _samplers(loader: object) -> set[int]:
    """The ids of a loader's sampler and batch sampler."""
    held = (viewed(getattr(loader, name, None)) for name in ("sampler", "batch_sampler"))
    return {id(sampler) for sampler in held if sampler is not None}


class Loaders:
    """The drivers of one call of a Trainer, by stage."""

    def __init__(self, session: SessionCore) -> None:
        self._loops, self._trainer, self._settings = session.loops, session.trainer, session.settings
        self._layout, self._by_rank, self._warn = session.layout, session.by_rank, session.warn
        self.iterables = Iterables(self._trainer, self._layout)
        self._factories: dict[str, DriverFactory] = {}
        self._drivers: dict[str, list[LoaderDriver]] = {}
        # These are the user's own CombinedLoaders that we have put other leaves into, each with the leaves to
        # give back.
        self._borrowed: dict[str, tuple[CombinedLoader, list[Any]]] = {}

    def drivers(self, *stages: str) -> list[LoaderDriver]:
        """The drivers of `stages`, or of all stages if none is given."""
        return [driver for stage in stages or self._drivers for driver in self._drivers.get(stage, ())]

    def readers(self, *stages: str) -> list[Reader]:
        return [driver.reader for driver in self.drivers(*stages)]

    def drivers_behind(self, leaf: object) -> list[LoaderDriver]:
        """The driver of `leaf`, even if a strategy or a hook has wrapped the seeded loader.

        Such a wrapper is recognised by exposing the samplers of the loader inside it.
        """
        if driver := driver_of(leaf):
            return [driver] if driver in self.drivers() else []
        shown = _samplers(leaf)
        return [d for d in self.drivers() if d.reader.order is not None and shown & _samplers(d.original)]

    def _factory(self, stage: str, combined: CombinedLoader, *, shard: bool) -> DriverFactory:
        layout, pads = self._layout, self._layout.pads_eval or stage == "train"
        like = LoaderId(stage, "", layout.rank, layout.size, shard, self._trainer.current_epoch, pads=pads)
        like = replace(
            like,
            ranks_per_device=layout.ranks_per_device,
            is_logical=layout.is_logical,
            workers=layout.workers,
        )
        return DriverFactory(combined, self._settings, like, self._warn)

    def receive(self, stage: str, loaders: Any) -> CombinedLoader:
        """Take what a dataloader hook has returned, and give Lightning the user's own DataLoaders to inspect.

        Lightning then passes each of them to `adopt`, in order.
        """
        self.close(stage)
        combined = combine(loaders, stage)
        factory = self._factories[stage] = self._factory(stage, combined, shard=self._loops.shards)
        self._drivers[stage] = []
        leaves = list(map(unwrap, combined.flattened))
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, Iterable) and not isinstance(leaf, DataLoader):
                # Lightning calls `iter` on such an object to see whether it can. The seeded loader reads
                # nothing at that call, so it takes the object's place already.
                leaves[position] = seeded_loader(self._with_clock(factory.driver(position, leaf)))
        if type(combined) in COMBINED:
            return recombine(combined, leaves)
        # A subclass may have attributes that hooks read and set, so the user's own object must run.
        self._borrowed[stage], combined.flattened = (combined, combined.flattened), leaves
        return combined

    def _with_clock(self, driver: LoaderDriver) -> LoaderDriver:
        """Let the driver take its epoch from the Trainer, instead of counting its own passes."""
        trainer = self._trainer
        driver.clock = lambda: trainer.current_epoch
        return driver

    def adopt(self, stage: str, loader: Any) -> Any:
        """Return the seeded loader for the stage's next leaf."""
        # A hook has replaced the data source, so `receive` has not seen this loader.
        if stage not in self._factories or self.is_complete(stage):
            return loader
        drivers = self._drivers[stage]
        driver = driver_of(loader) or self._with_clock(self._factories[stage].driver(len(drivers), loader))
        drivers.append(driver)
        self._prepare(driver)
        return loader if driver_of(loader) else seeded_loader(driver)

    def is_complete(self, stage: str) -> bool:
        """Whether all loaders of the stage have been adopted."""
        return len(self._drivers[stage]) == len(self._factories[stage])

    def _prepare(self, driver: LoaderDriver) -> None:
        """Check a new loader and get it ready for its first pass. All ranks must call this."""
        reader = driver.reader
        must_divide = reader.loader_id.stage == "train" or reader.loader_id.ranks_per_device > 1
        if self._layout.ranks_per_device > 1 and must_divide and reader.is_elastic:
            reader.warn(
                f"Its library shards it among the devices, and each takes {self._layout.ranks_per_device} "
                "batches for a step. So a logical rank's samples and draws depend on the number of devices. "
                f"Keep that number, or use a dataset that shards by get_worker_info() alone. {REAL_RANKS}"
            )
        elif self._layout.is_logical and must_divide and (why := reader.undivided) and not reader.is_elastic:
            fix = "Use a DataLoader with no sampler or with torch's own, over a dataset that all ranks share."
            self._layout.require_device_per_rank(f"the {reader.loader_id} {why}. {fix}", self._warn)
        if reader.loader_id.stage != "predict":
            # Record the dataset's rows now, before a hook or a pass changes them. A resumed run will see them
            # in this state too.
            reader.rows()
        if reader.loader_id.world_size > 1:
            held = (ref for ref in reader.own_refs() if not ref.is_global)
            reader.relations.by_rank.update({**self._by_rank, **seeded_by_rank(self._trainer, held)})
        driver.tell_sampler(self._trainer.current_epoch)
        check_sharding(self._trainer, reader)
        self.iterables.prepare(driver)

    def adopt_replacements(self, combined: CombinedLoader) -> None:
        """Seed any training loader that a hook has put into `combined` in the place of ours.

        Such a loader is not sharded, since Lightning would not shard it either. A leaf that is neither ours
        nor a plain DataLoader is assumed to wrap the seeded loader that stood there. `warn_of_unread` checks
        that assumption.
        """
        before, leaves, drivers = self.drivers("train"), list(combined.flattened), []
        factory = functools.cache(lambda: self._factory("train", combined, shard=False))
        for position, leaf in enumerate(leaves):
            if (driver := driver_of(leaf)) in before:
                drivers.append(driver)
            elif driver or (isinstance(leaf, DataLoader) and not any(map(driver_of, vars(leaf).values()))):
                drivers.append(driver := self._with_clock(factory().driver(position, leaf)))
                self._prepare(driver)
                leaves[position] = seeded_loader(driver)
            else:
                drivers += before[position : position + 1]
        if drivers != before:
            for driver in set(before).difference(drivers):
                driver.close()
            combined.flattened, self._drivers["train"] = leaves, drivers

    def warn_of_unread(self) -> None:
        """Warn of a seeded training loader that has not been started by the end of an epoch's first step."""
        for driver in self.drivers("train"):
            if not driver.has_begun:
                driver.reader.warn(
                    "A hook or a strategy has put something in its place that does not iterate this loader "
                    "anew in each epoch, so the batches are not seeded and a resume is not exact. Return the "
                    "loader from train_dataloader, or wrap trainer.train_dataloader itself."
                )

    def spare_passes(self, stage: str) -> None:
        """Keep `end_epoch` from ending the passes that the user's own code has started so far."""
        for driver in self.drivers(stage):
            driver.spare_passes()

    def end_epoch(self, stage: str) -> None:
        for driver in self.drivers(stage):
            driver.end_epoch()

    def close(self, stage: str) -> None:
        """Stop the stage's workers, and give a user's CombinedLoader its own leaves back."""
        for driver in self.drivers(stage):
            driver.close()
        if stage in self._borrowed:
            combined, leaves = self._borrowed.pop(stage)
            combined.flattened = leaves

    def end_run(self) -> None:
        """Detach the loaders from the Trainer. If the user has kept one, each pass is now a further epoch."""
        for stage in self._factories:
            self.close(stage)
        for driver in self.drivers():
            driver.clock, driver.devices = itertools.count(self._trainer.current_epoch).__next__, None
        self.iterables.close()
