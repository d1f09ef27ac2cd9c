"""The seeded loader that users hold.

The seeded loader only looks like the user's own. All work is done by its `LoaderDriver`.
"""

import copy
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_seeds.errors import SeedError, Warner
from lightning_seeds.generators.generator_set import Relations
from lightning_seeds.generators.settings import (
    Settings,
    without_run,
)
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.order.samplers import shards_itself
from lightning_seeds.loading.sampler_epoch import SamplerEpoch
from lightning_seeds.loading.sequences import unchanged
from lightning_seeds.loading.state import stored
from lightning_seeds.loading.state.compatibility import is_restored_by_user
from lightning_seeds.loading.state.format import Cursor, DataState, LogicalWorkers
from lightning_seeds.loading.views import View


class SeededLoader:
    """The user's loader with seeded passes. It shares that loader's attributes, and is of its class.

    Each pass is the next epoch, unless its `set_epoch` or its sampler's says otherwise.
    """

    __slots__ = ()
    _seeds_driver: LoaderDriver  # The prefix keeps it from hiding an attribute of the user's.

    def __len__(self) -> int:
        return len(self._seeds_driver.reader)

    def __iter__(self) -> Iterator[Any]:
        return _after_launch(self).next_pass()

    def __reduce_ex__(self, protocol: Any) -> Any:
        driver = self._seeds_driver
        # It is being pickled along with its Trainer, which will seed the plain loader again.
        if driver.clock:
            return unchanged, (driver.original,)
        driver.follow_sampler_between_passes()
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
            driver.sampler_epoch.on_placed(by_set_epoch=True)
        if callable(own := getattr(driver.original, "set_epoch", None)):
            own(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as plain values."""
        driver = _after_launch(self)
        driver.follow_sampler_between_passes()
        epoch, done = driver.position()
        state = DataState.of(driver.settings, epoch, done or 0, {driver.loader_id.name: driver.save(done)})
        return stored.write(state)  # type: ignore[no-any-return]

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state_dict`. Another seed, dataset or batch size is refused."""
        driver, state = _after_launch(self), DataState.read(state_dict)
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
        driver.sampler_epoch.on_placed()


def _after_launch(seeded: SeededLoader) -> LoaderDriver:
    """The loader's driver, which takes up the rank of a process group that has started since `seed_loader`.

    An evaluation loader stays whole, since it may be meant for one rank alone.
    """
    driver, (rank, size) = seeded._seeds_driver, process_layout()
    loader_id, order = driver.loader_id, driver.reader.order
    if not loader_id.is_before_launch or size == 1 or (order is not None and shards_itself(order.sampler)):
        return driver
    if loader_id.stage == "train":
        _move_to_rank(seeded, rank, size, shard=loader_id.shard)
    outcome = f"serves one rank of {size} from here on" if loader_id.stage == "train" else "is not sharded"
    seeded._seeds_driver.reader.warn(
        f"seed_loader was called before the process group had started, so the loader {outcome}. Call it "
        "after fabric.launch() or init_process_group(), or pass it rank and world_size."
    )
    return seeded._seeds_driver


def _move_to_rank(seeded: SeededLoader, rank: int, world_size: int, *, shard: bool) -> None:
    """Make `seeded` the loader of that rank, as if `seed_loader` had been told so."""
    old = seeded._seeds_driver
    loader_id = replace(old.loader_id, rank=rank, world_size=world_size, shard=shard, is_before_launch=False)
    if loader_id != old.loader_id:
        driver = explicit_driver(old.original, old.settings, loader_id)
        driver.sampler_epoch = old.sampler_epoch
        driver.open_epoch(*old.upcoming())
        object.__setattr__(seeded, "_seeds_driver", driver)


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
    _seeds_origin: "weakref.ref[SeededLoader]"

    def __init__(self, dataset: Any, sampler: Any, batch_sampler: Any, **others: Any) -> None:
        """Lightning reads this signature to see what it may pass. `__new__` does the work."""

    def __new__(cls, *args: Any, **options: Any) -> Any:
        """Answer Fabric, or a Trainer without the plugin, which inject a sampler by calling the class again.

        They always name both `sampler` and `batch_sampler`, which tells their call from the user's.
        """
        seeded = cls._seeds_origin()
        assert seeded is not None
        origin = seeded._seeds_driver
        # This is the user's own `type(loader)(dataset, ...)`, which should give a plain loader.
        if not options.keys() >= {"sampler", "batch_sampler"}:
            return type(origin.original)(*args, **options)
        sampler, batch_sampler = options["sampler"], options["batch_sampler"]
        injected = _only_shards(origin, sampler, batch_sampler) if origin.is_explicit else None
        loader = copy.copy(origin.original)
        if batch_sampler is None and sampler is not None and loader.batch_sampler is not None:
            batch_sampler = BatchSampler(sampler, loader.batch_size, loader.drop_last)
        vars(loader).update(
            batch_sampler=batch_sampler, sampler=loader.sampler if sampler is None else sampler
        )
        if injected is not None:
            # The user goes on calling `set_epoch` and `state_dict` on `seeded`, so both must have one driver.
            # That shards by itself, and the injected sampler is only there for code that expects one.
            _move_to_rank(seeded, injected.rank, injected.num_replicas, shard=True)
            seeded._seeds_driver.sampler_epoch.watch(injected)
            return seeded_loader(seeded._seeds_driver, vars(loader))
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


def _only_shards(driver: LoaderDriver, sampler: Any, batch_sampler: Any) -> DistributedSampler[Any] | None:
    """The injected sampler, if it only shards. A Trainer may also add a shuffle or a wrapper."""
    if type(batch_sampler) is type(driver.original.batch_sampler):
        sampler = getattr(batch_sampler, "sampler", sampler)
    elif batch_sampler is not None:
        return None
    if not isinstance(sampler, DistributedSampler) or (order := driver.reader.order) is None:
        return None
    return None if sampler.shuffle and order.shuffled is False else sampler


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


def _class_for(loader: DataLoader[Any]) -> type:
    """A subclass of the user's loader class, for one seeded loader.

    A wrapper would not do: Lightning, strategies and users' hooks test the loader with `isinstance`, call its
    own methods, and set its attributes.
    """
    # Lightning records in these attributes how the user's loader was made. If it saw them, it would call our
    # class with those arguments.
    members: dict[str, Any] = dict.fromkeys(("__pl_saved_args", "__pl_attrs_record"), _Hidden())
    return torch_private.derive(
        type(loader), before=(_SeededDataLoader,), __slots__=("_seeds_driver",), **members
    )


def seeded_loader(driver: LoaderDriver, attributes: dict[str, Any] | None = None) -> SeededLoader:
    """The loader that stands for `driver`. By default it shares the attributes of the user's loader."""
    if not isinstance(driver.original, DataLoader):
        return _SeededIterable(driver)
    cls: Any = _class_for(driver.original)
    seeded: SeededLoader = object.__new__(cls)
    cls._seeds_origin = weakref.ref(seeded)
    object.__setattr__(seeded, "__dict__", attributes or vars(driver.original))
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
    """A run's settings for one of its loaders, to which `seed_loader` may have given scopes or ids."""
    if (driver := driver_of(loader)) is None:
        return ours
    theirs = driver.settings
    fits = theirs.streams in ({}, ours.streams, without_run(ours.streams))
    if driver.is_explicit and (theirs.seed != ours.seed or not fits):
        raise SeedError(
            f"A loader comes from seed_loader with seed {theirs.seed} and streams {dict(theirs.streams)}, "
            f"but the Trainer's are {ours.seed} and {dict(ours.streams)}. Pass the plain DataLoader."
        )
    sample_ids = ours.sample_ids if theirs.sample_ids is None else theirs.sample_ids
    return replace(ours, scopes={**theirs.scopes, **ours.scopes}, sample_ids=sample_ids)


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
    driver.is_explicit, driver.sampler_epoch = is_explicit, SamplerEpoch(loader)
    driver.sampler_epoch.on_placed()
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


def explicit_driver(loader: Any, settings: Settings, loader_id: LoaderId) -> LoaderDriver:
    """A driver for a loader that the user has seeded, and iterates in a loop of their own."""
    driver = LoaderDriver(loader, settings, loader_id, Warner(loader_id.rank))
    driver.is_explicit, driver.sampler_epoch = True, SamplerEpoch(loader)
    driver.reader.rows()  # Record the rows as the loader was built, which is how a resumed run will see them.
    return driver
