"""The seeded loader that users hold, and `seed_loader`, which makes one without a Trainer.

The seeded loader only looks like the user's own. All work is done by its `LoaderDriver`.
"""

import copy
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning_seeds.errors import SeedError, Warner, check_count, nearest
from lightning_seeds.generators.generator_set import Relations
from lightning_seeds.generators.modules import MODULES
from lightning_seeds.generators.settings import (
    Settings,
    check_scopes,
    check_streams,
    refuse_unmatched,
    without_run,
)
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.loader_id import STAGES, LoaderId
from lightning_seeds.loading.sequences import unchanged
from lightning_seeds.loading.state import stored
from lightning_seeds.loading.state.compatibility import is_restored_by_user
from lightning_seeds.loading.state.format import Cursor, DataState, LogicalWorkers
from lightning_seeds.loading.views import View


class SeededLoader:
    """The user's loader with seeded passes. It shares that loader's attributes, and is of its class.

    Each pass is the next epoch, unless `set_epoch` says otherwise.
    """

    __slots__ = ()
    _seeds_driver: LoaderDriver  # The prefix keeps it from hiding an attribute of the user's.

    def __len__(self) -> int:
        return len(self._seeds_driver.reader)

    def __iter__(self) -> Iterator[Any]:
        return self._seeds_driver.next_pass()

    def __reduce_ex__(self, protocol: Any) -> Any:
        driver = self._seeds_driver
        # It is being pickled along with its Trainer, which will seed the plain loader again.
        if driver.clock:
            return unchanged, (driver.original,)
        made_from = driver.original, driver.settings, driver.loader_id, driver.reader.relations
        return _rebuild, (*made_from, driver.is_explicit, driver.upcoming(), driver.reader.workers)

    def __copy__(self) -> Any:
        make, (original, *others) = self.__reduce_ex__(None)
        return make(copy.copy(original), *others)

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch's. A position that was just loaded for this epoch is kept."""
        driver = self._seeds_driver
        # Under a Trainer, the epoch is the Trainer's.
        if not driver.clock:
            driver.set_epoch(check_seed(epoch, "The epoch"))
        if callable(own := getattr(driver.original, "set_epoch", None)):
            own(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as plain values."""
        driver = self._seeds_driver
        epoch, done = driver.position()
        state = DataState.of(driver.settings, epoch, done or 0, {driver.loader_id.name: driver.save(done)})
        return stored.write(state)  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state_dict`. Another seed, dataset or batch size is refused."""
        driver, state = self._seeds_driver, DataState.read(state_dict)
        if (saved := state.loaders.get(driver.loader_id.name)) is None:
            raise SeedError(f"The state is that of another loader. Pass name={min(state.loaders)!r}.")
        driver.meet(saved)
        epoch, done = state.epoch, state.batches
        if workers := saved.workers_then():
            driver.reader.inherit(workers, is_within_epoch=done > 0)
        changes = [*state.seed_changes(driver.settings), *driver.data_changes(saved)]
        changes += driver.layout_changes(saved) if done else ()
        if changes:
            raise SeedError(f"Cannot load this state: {changes[0]} To start afresh, call set_epoch instead.")
        # The check reads a batch again, which would move a state that the user has just loaded into the
        # dataset. A fast-forward does that in any case, and then the check is needed all the more.
        reads_anyway = done > 0 and not driver.reader.can_skip(saved.cursor_of(driver.loader_id.rank).within)
        may_read = reads_anyway or not is_restored_by_user(driver.reader)
        verifies = may_read and state.scopes == dict(driver.settings.scopes)
        if done:
            driver.expect(saved, epoch, done, [done], cycles=False)
        elif verifies:
            driver.verify_between_epochs(saved, may_be_changed=True)
        driver.open_epoch(epoch, done, driver.restore(saved, epoch, verifies=verifies and done > 0))


class _SeededIterable(SeededLoader, View):
    """The seeded form of a loader that is no DataLoader. It may be of any type, so we wrap it in a view."""

    def __init__(self, driver: LoaderDriver) -> None:
        super().__init__(driver.original, _seeds_driver=driver)


class _Hidden:
    """An attribute that seems not to be there, whatever the object's `__dict__` holds."""

    def __get__(self, *args: Any) -> Any:
        raise AttributeError

    def __set__(self, *args: Any) -> None:
        pass


class _SeededDataLoader(SeededLoader):
    """The methods of a seeded DataLoader. This class precedes the user's in the method resolution order."""

    __slots__ = ()
    _seeds_origin: "weakref.ref[LoaderDriver]"

    def __init__(self, dataset: Any, sampler: Any, batch_sampler: Any, **others: Any) -> None:
        """Lightning reads this signature to see what it may pass. `__new__` does the work."""

    def __new__(cls, *args: Any, **options: Any) -> Any:
        """Make a copy of the seeded loader with another sampler.

        Fabric, and a Trainer without the plugin, inject their sampler by calling the loader's class again.
        They always name both `sampler` and `batch_sampler`, which tells their call from the user's.
        """
        origin = cls._seeds_origin()
        assert origin
        # This is the user's own `type(loader)(dataset, ...)`, which should give a plain loader.
        if not options.keys() >= {"sampler", "batch_sampler"}:
            return type(origin.original)(*args, **options)
        sampler, batch_sampler = options["sampler"], options["batch_sampler"]
        loader = copy.copy(origin.original)
        if batch_sampler is None and sampler is not None and loader.batch_sampler is not None:
            batch_sampler = BatchSampler(sampler, loader.batch_size, loader.drop_last)
        vars(loader).update(
            batch_sampler=batch_sampler, sampler=loader.sampler if sampler is None else sampler
        )
        driver = LoaderDriver(loader, origin.settings, origin.loader_id, Warner(origin.loader_id.rank))
        driver.reader.relations.linked.update(origin.reader.relations.linked)
        return seeded_loader(driver)

    @property
    def sampler(self) -> Any:
        return _as_if_injected(self._seeds_driver, self._seeds_driver.original.sampler)

    @sampler.setter
    def sampler(self, value: Any) -> None:
        vars(self)["sampler"] = value

    @property
    def batch_sampler(self) -> Any:
        batches = self._seeds_driver.original.batch_sampler
        inner = getattr(batches, "sampler", None)
        shown = _as_if_injected(self._seeds_driver, inner)
        return batches if shown is inner else View(batches, sampler=shown)

    @batch_sampler.setter
    def batch_sampler(self, value: Any) -> None:
        vars(self)["batch_sampler"] = value


def _as_if_injected(driver: LoaderDriver, sampler: Any) -> Any:
    """`sampler`, with the attributes of the DistributedSampler that Lightning would have put in its place.

    We shard without one, but code such as `loader.sampler.set_epoch(epoch)` must keep working.
    """
    order = driver.reader.order
    if (
        sampler is None
        or order is None
        or not (driver.clock and order.is_sharded)
        or hasattr(sampler, "set_epoch")
    ):
        return sampler
    return View(sampler, set_epoch=unchanged, rank=order.rank, num_replicas=order.world_size)


def _class_for(driver: LoaderDriver) -> type:
    """A subclass of the user's loader class, for one seeded loader.

    A wrapper would not do: Lightning, strategies and users' hooks test the loader with `isinstance`, call its
    own methods, and set its attributes.
    """
    # Lightning records in these attributes how the user's loader was made. If it saw them, it would call our
    # class with those arguments.
    members: dict[str, Any] = dict.fromkeys(("__pl_saved_args", "__pl_attrs_record"), _Hidden())
    members.update(__slots__=("_seeds_driver",), _seeds_origin=weakref.ref(driver))
    return torch_private.derive(type(driver.original), before=(_SeededDataLoader,), **members)


def seeded_loader(driver: LoaderDriver) -> SeededLoader:
    """The loader that stands for `driver` in the user's code, and in Lightning's."""
    if not isinstance(driver.original, DataLoader):
        return _SeededIterable(driver)
    seeded: SeededLoader = object.__new__(_class_for(driver))
    object.__setattr__(seeded, "__dict__", vars(driver.original))
    object.__setattr__(seeded, "_seeds_driver", driver)
    return seeded


def driver_of(loader: object) -> LoaderDriver | None:
    """The driver of a seeded loader, or None for any other object."""
    return loader._seeds_driver if isinstance(loader, SeededLoader) else None


def unwrap(loader: Any) -> Any:
    """The user's own loader, whether or not `loader` is a seeded one."""
    return driver.original if (driver := driver_of(loader)) else loader


def workers_of(loader: object) -> int | None:
    """The `logical_workers` that `seed_loader` was given."""
    driver = driver_of(loader)
    return driver.loader_id.workers if driver and driver.is_explicit else None


def settings_for(loader: object, ours: Settings) -> Settings:
    """A run's settings for one of its loaders, which may come from `seed_loader` with scopes of its own."""
    if (driver := driver_of(loader)) is None:
        return ours
    theirs = driver.settings
    fits = theirs.streams in ({}, ours.streams, without_run(ours.streams))
    if driver.is_explicit and (theirs.seed != ours.seed or not fits):
        raise SeedError(
            f"A loader comes from seed_loader with seed {theirs.seed} and streams {dict(theirs.streams)}, "
            f"but the Trainer's are {ours.seed} and {dict(ours.streams)}. Pass the plain DataLoader."
        )
    return dataclasses.replace(ours, scopes={**theirs.scopes, **ours.scopes})


def _rebuild(
    loader: Any,
    settings: Settings,
    loader_id: LoaderId,
    relations: Relations,
    is_explicit: bool,
    upcoming: tuple[int, int, Cursor],
    workers: LogicalWorkers | None,
) -> SeededLoader:
    """Unpickle a seeded loader. `upcoming` is where its next pass starts."""
    driver = LoaderDriver(loader, settings, loader_id, Warner(loader_id.rank))
    driver.is_explicit = is_explicit
    vars(driver.reader.relations).update(vars(relations))
    if workers:
        driver.reader.inherit(workers, is_within_epoch=False)
    driver.open_epoch(*upcoming)
    return seeded_loader(driver)


def process_layout() -> tuple[int, int]:
    """The rank and size of torch's default process group."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def seed_loader(
    loader: Iterable[Any],
    seed: int | str,
    *,
    streams: Mapping[str, int] | None = None,
    scopes: Mapping[str, str] | None = None,
    stage: str = "train",
    name: str | int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    shard: bool = True,
    logical_workers: int | None = None,
) -> SeededLoader:
    """Seed a loader for plain PyTorch or Fabric. It yields the batches that a Trainer with this seed would.

    The result shards itself, so do not add a sampler to it. Give each of several loaders its own `name`,
    or they repeat each other's draws.

        loader = seed_loader(DataLoader(dataset, batch_size=8, shuffle=True), 42)
        for epoch in range(10):
            loader.set_epoch(epoch)
            for batch in loader: ...

    Args:
        streams: As for `SeedCallback`.
        scopes: As for `SeedCallback`.
        stage: "train", "val", "test" or "predict". Only "train" varies with the epoch.
        name: The loader's position or key among those of its stage.
        rank: The data-parallel rank. Pass it with `world_size`; by default both come from torch.distributed.
        shard: False if the dataset already holds only this rank's samples.
        logical_workers: As for `SeedCallback`.
    """
    settings = Settings(check_seed(seed), check_streams(streams), check_scopes(scopes))
    if stage not in STAGES:
        raise SeedError(f"Unknown stage {stage!r}.{nearest(stage, STAGES)} Use one of {', '.join(STAGES)}.")
    if rank is None and world_size is None:
        rank, world_size = process_layout()
    if not (isinstance(rank, int) and isinstance(world_size, int) and 0 <= rank < world_size):
        raise SeedError(
            f"rank is {rank!r} and world_size {world_size!r}. Pass both, with 0 <= rank < world_size."
        )
    if not isinstance(loader, Iterable):
        raise SeedError(f"seed_loader got a {type(loader).__name__}. Wrap the dataset in a DataLoader first.")
    if logical_workers is not None:
        check_count("logical_workers", logical_workers, 1)
    MODULES.refresh()
    loader_id = LoaderId(stage, str(name), rank, world_size, shard, workers=logical_workers)
    driver = LoaderDriver(unwrap(loader), settings, loader_id, Warner(rank))
    driver.is_explicit = True
    driver.reader.rows()  # Record the rows as the loader was built, which is how a resumed run will see them.
    if settings.unmatched(()):
        paths = driver.reader.inventory()[1]
        refuse_unmatched(settings.unmatched(paths), paths)
    return seeded_loader(driver)
