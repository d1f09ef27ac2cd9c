"""The seeded loader that users hold, and `seed_loader`."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from lightning_seeds.errors import SeedError, Warner, cause_of, nearest, note
from lightning_seeds.generators.registry import adapter_for, package_of
from lightning_seeds.generators.relations import Relations
from lightning_seeds.generators.settings import Settings, check_scopes, check_streams, refuse_unmatched
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.loading import state
from lightning_seeds.loading.epoch import Epoch, Pass, rehearse
from lightning_seeds.loading.readers import MapReader, Reader, StreamReader
from lightning_seeds.loading.sequences import unchanged
from lightning_seeds.loading.site import STAGES, Site
from lightning_seeds.loading.subclasses import SubclassReader

# These overrides only keep a position, and ours takes its place.
_SUPERSEDED = {("torchdata", "__iter__"), ("torchdata", "_get_iterator"), ("litdata", "_get_iterator")}


def _overrides(loader: DataLoader[Any], name: str) -> bool:
    home = next(cls for cls in type(loader).__mro__ if name in vars(cls))
    return home is not DataLoader and (package_of(home), name) not in _SUPERSEDED


def _reader(loader: Any, settings: Settings, site: Site, warn: Callable[[str], None]) -> Reader:
    adapter = adapter_for(type(loader))
    if not isinstance(loader, DataLoader):
        if isinstance(loader, IterableDataset):
            return StreamReader(loader, settings, site, warn)
        if adapter is None:
            warn(
                f"{type(loader).__name__} is not a DataLoader. Its generators get one stream an epoch, equal "
                "on all ranks. It is not sharded, workers that it starts are not seeded, and draws depend "
                "on the batch size. Use a DataLoader, or declare its scopes."
            )
        return StreamReader(loader, settings, site, warn, foreign=True)
    if _overrides(loader, "_get_iterator") or isinstance(loader.dataset, (IterDataPipe, MapDataPipe)):
        cause = f"{type(loader).__name__} has an iterator of its own, or reads a DataPipe"
        if site.shard and site.world_size > 1 and not isinstance(loader.dataset, IterableDataset):
            raise SeedError(
                f"{cause}, so the {site} cannot be dealt out to the ranks. Use a plain DataLoader, or a "
                "DistributedSampler with use_distributed_sampler=False."
            )
        warn(f"{cause}. Its draws repeat from run to run, but also across ranks and workers.")
        return StreamReader(loader, settings, site, warn, foreign=True)
    if adapter and adapter.prepare and (text := adapter.prepare(loader)):
        warn(text)
    if not getattr(loader, "in_order", True):
        warn("in_order=False would make the batches depend on timing, so they are delivered in order.")
    kind = StreamReader if isinstance(loader.dataset, IterableDataset) else MapReader
    reader = kind(loader, settings, site, warn)
    return (
        SubclassReader(reader) if _overrides(loader, "__iter__") or _overrides(loader, "__len__") else reader
    )


class SeededLoader:
    """Stands in for the user's loader, whose attributes it shows and which it leaves as it was.

    Each pass is the next epoch, unless `set_epoch` says otherwise.
    """

    def _bind(self, loader: Any, settings: Settings, site: Site, warner: Callable[[str], None]) -> None:
        self._original, self._settings, self._site = loader, settings, site

        def warn(text: str) -> None:
            warner(note(f"In the {site}: {text}", cause_of(text)))

        self._reader = _reader(loader, settings, site, warn)
        self._upcoming: tuple[int, int, dict[str, Any]] = (0, 0, {})  # epoch, batches done, saved place
        self._current: tuple[int, Epoch] | None = None
        self._clock: Callable[[], int] | None = None  # a Trainer's epoch
        self._explicit = self._paused = False

    def __getattr__(self, name: str) -> Any:
        if name == "_original" or "__pl_" in name:  # or Lightning would rebuild us from its arguments
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            object.__setattr__(self, name, value)
        else:
            setattr(self._original, name, value)

    def __reduce__(self) -> Any:
        if self._clock:  # pickled along with its Trainer
            return unchanged, (self._original,)
        return _rebuild, (
            self._original,
            self._settings,
            self._site,
            self._upcoming,
            self._explicit,
            self._reader.relations,
        )

    def __len__(self) -> int:
        return len(self._reader)

    def __iter__(self) -> Iterator[Any]:
        if self._paused:
            return iter(())
        number, done, place = (self._clock(), 0, {}) if self._clock else self._upcoming
        epoch = Epoch(self._reader, self._site.varied(number, self._settings), done, place)
        self._upcoming, self._current = (number + 1, 0, {}), (number, epoch)
        return Pass(self._batches(epoch))

    def _batches(self, epoch: Epoch) -> Iterator[Any]:
        yield from epoch
        if self._current and self._current[1] is epoch:
            self._current = None

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch's. A position that was just loaded for this epoch is kept."""
        epoch = check_seed(epoch, "The epoch")
        if epoch != self._upcoming[0]:
            self._upcoming = epoch, 0, {}
        self._current = None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out, as plain values."""
        number, done, place = self._upcoming
        if self._current:
            number, epoch = self._current
            done, place = epoch.count, epoch.place(epoch.count)
        loaders = {self._site.name: state.record(self._reader, place)}
        return {**state.header(self._settings), "epoch": number, "batches": done, "loaders": loaders}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state_dict`. Another seed, dataset or batch size is refused."""
        state.check_format(state_dict)
        if (entry := state_dict["loaders"].get(self._site.name)) is None:
            raise SeedError(f"The state is that of another loader. Pass name={min(state_dict['loaders'])!r}.")
        changes = [*state.seed_changes(state_dict, self._settings), *state.data_changes(entry, self._reader)]
        if state_dict["batches"]:
            changes += state.layout_changes(entry, self._reader)
        if changes:
            raise SeedError(f"Cannot load this state: {changes[0]} To start afresh, call set_epoch instead.")
        place = dict(state.place_in(entry, self._reader))
        if place.pop("remembers", False):
            rehearse(self._reader, state_dict["epoch"])
        self._upcoming = state_dict["epoch"], state_dict["batches"], place
        self._current = None


class SeededDataLoader(SeededLoader, DataLoader[Any]):  # type: ignore[misc]
    """For code that asks `isinstance(loader, DataLoader)`."""

    def __init__(self, seeded_as: tuple[Any, ...], sampler: Any, batch_sampler: Any, **others: Any) -> None:
        """Only a Trainer without the plugin, or Fabric, calls this: it rebuilds a loader with its sampler."""
        original, settings, site, relations = seeded_as
        loader = copy.copy(original)
        if batch_sampler is None and sampler is not None and loader.batch_sampler is not None:
            batch_sampler = BatchSampler(sampler, loader.batch_size, loader.drop_last)
        vars(loader).update(
            batch_sampler=batch_sampler, sampler=loader.sampler if sampler is None else sampler
        )
        self._bind(loader, settings, site, Warner(site.rank))
        self._reader.relations.twins.update(relations.twins)

    def _bind(self, loader: Any, settings: Settings, site: Site, warner: Callable[[str], None]) -> None:
        super()._bind(loader, settings, site, warner)
        # Lightning takes the constructor's arguments from the attributes of the same names.
        vars(self).update(seeded_as=(loader, settings, site, self._reader.relations), dataset=loader.dataset)


def wrap(loader: Any, settings: Settings, site: Site, warner: Callable[[str], None]) -> SeededLoader:
    seeded: SeededLoader = object.__new__(
        SeededDataLoader if isinstance(loader, DataLoader) else SeededLoader
    )
    seeded._bind(loader, settings, site, warner)
    return seeded


def unwrap(loader: Any) -> Any:
    return loader._original if isinstance(loader, SeededLoader) else loader


def _rebuild(
    loader: Any,
    settings: Settings,
    site: Site,
    upcoming: Any,
    explicit: bool,
    relations: Relations | None = None,
) -> SeededLoader:
    seeded = wrap(loader, settings, site, Warner(site.rank))
    vars(seeded._reader.relations).update(vars(relations or Relations()))
    seeded._upcoming, seeded._explicit = upcoming, explicit
    return seeded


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
    seeded = wrap(unwrap(loader), settings, Site(stage, str(name), rank, world_size, shard), Warner(rank))
    seeded._explicit = True
    seeded._reader.rows()  # as it was built, which is how a resumed run will see it
    if settings.unmatched(()):
        paths = seeded._reader.inventory()[1]
        refuse_unmatched(settings.unmatched(paths), paths)
    return seeded
