"""`SeededDataMixin` and `SeededDataModule`, which seed a DataModule's hooks even without a Trainer."""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import lightning.pytorch
from lightning.pytorch import Trainer

from lightning_seeds.errors import Warner
from lightning_seeds.generators.edges import is_trainer
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading.loader import driver_of, process_layout, seeded_loader, unwrap
from lightning_seeds.loading.loader_id import STAGES, LoaderId
from lightning_seeds.loading.sampler_epoch import SamplerEpoch
from lightning_seeds.plugin.checkpoint_seeds import seeds_in
from lightning_seeds.plugin.distributed import data_parallel_layout
from lightning_seeds.plugin.lightning_private.combined import COMBINED, combine, recombine
from lightning_seeds.plugin.lightning_private.entry import open_session, take_seeds_from_checkpoint
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of
from lightning_seeds.plugin.loaders import DriverFactory
from lightning_seeds.plugin.options import FROM_CHECKPOINT, PINNED, given_seed, options_of, resolve
from lightning_seeds.plugin.seeding.data_hooks import reload_epoch, split_stream
from lightning_seeds.plugin.session import session_of

# These are the hooks that we seed, each with the stage of the loaders that it returns. `setup` has none.
_HOOKS = {"setup": "", **{f"{stage}_dataloader": stage for stage in STAGES}}


class _Calls(threading.local):
    """The ids of the DataModules that are inside a seeded hook in this thread.

    A hook that another hook calls is not seeded again, and returns its loaders as they are.
    """

    def __init__(self) -> None:
        self.running: set[int] = set()


_CALLS = _Calls()


def _settings(datamodule: object) -> Settings:
    """The settings of a replay or of the running Trainer, or else those that a run would get now."""
    if pin := PINNED.get():
        return pin[0]
    trainer: Trainer | None = getattr(datamodule, "trainer", None)
    session = session_of(trainer)
    if session and session.is_open and datamodule_of(trainer) is datamodule:
        return session.settings
    return resolve(options_of(trainer), datamodule)


def _seed_loaders(loaders: Any, stage: str, settings: Settings, trainer: Trainer | None) -> Any:
    """Seed the loaders that a hook has returned, and keep the shape of their collection.

    This serves code that calls the hook directly. The loaders are not sharded, as they would not be without
    the mixin. A Trainer unwraps them, and seeds and shards them by itself.
    """
    session = session_of(trainer)
    running = session is not None and session.is_open
    layout = data_parallel_layout(trainer) if trainer and running else process_layout()
    warn = session.warn if session and running else Warner(layout[0])
    combined = combine(loaders, stage)
    leaves = list(combined.flattened)
    plain = recombine(combined, list(map(unwrap, leaves)))
    factory = DriverFactory(plain, settings, LoaderId(stage, "", *layout, shard=False), warn)
    for position, leaf in enumerate(leaves):
        driver = driver_of(leaf)
        if isinstance(leaf, Iterable) and not (driver and driver.is_explicit):
            driver = factory.driver(position, leaf)
            if not running:
                driver.sampler_epoch = SamplerEpoch(driver.original)
            leaves[position] = seeded_loader(driver)
    seeded = recombine(combined, leaves)
    return seeded if isinstance(loaders, COMBINED) else seeded.iterables


def _seeded_hook(datamodule: object, hook: Callable[..., Any], stage: str) -> Callable[..., Any]:
    """Wrap `hook`, so that it runs on the `split` stream and returns seeded loaders."""

    @functools.wraps(hook)
    def seeded(*args: Any, **kwargs: Any) -> Any:
        if id(datamodule) in _CALLS.running:
            return hook(*args, **kwargs)
        trainer = getattr(datamodule, "trainer", None)
        if not stage and trainer is not None and trainer.state.status == "running":
            open_session(trainer)  # A DataModule's `setup` runs before that of any callback.
        settings = _settings(datamodule)
        epoch = pin[1] if (pin := PINNED.get()) else reload_epoch(trainer)
        where = ("loaders", epoch if stage == "train" else 0) if stage else ("setup",)
        _CALLS.running.add(id(datamodule))
        try:
            with split_stream(settings, datamodule, *where):
                result = hook(*args, **kwargs)
        finally:
            _CALLS.running.discard(id(datamodule))
        return _seed_loaders(result, stage, settings, trainer) if stage else result

    return seeded


class SeededDataMixin:
    """Seeds `setup()` and every loader that a DataModule's hooks return, with or without a Trainer.

    It fits either Lightning namespace. Random splits belong in `setup()`: `__init__` is not seeded. If the
    program has set no seed, it takes that of the checkpoint in `ckpt_path` or `load_from_checkpoint`.

        class Data(SeededDataMixin, TheirDataModule):
            rng_scopes = {"dataset.file_rng": "shared"}
    """

    rng_scopes: Mapping[str, str] = {}
    """As `scopes` of SeedCallback, whose entries win."""

    @property
    def seeds(self) -> SeedTree:
        """The run's tree, for named seeds of your own: `self.seeds.child("task", name).seed()`."""
        return SeedTree(_settings(self).seed)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        """As Lightning's. If no seed is set, the DataModule makes its split with the checkpoint's."""
        datamodule = super().load_from_checkpoint(checkpoint_path, *args, **kwargs)  # type: ignore[misc]
        if given_seed(None) is None:
            vars(datamodule)[FROM_CHECKPOINT] = seeds_in(checkpoint_path, kwargs)
        return datamodule

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        # Lightning sets this at the start of each call of the Trainer, before it has chosen the checkpoint.
        is_called = name == "trainer" and is_trainer(type(value)) and value.state.status == "running"
        if is_called and given_seed(options_of(value)) is None:
            take_seeds_from_checkpoint(value, self)

    def __getattribute__(self, name: str) -> Any:
        # The mixin promises to seed a hook whichever class defines it. Overriding the hooks here would miss
        # those of a subclass, which come first, and a hook that is assigned to the instance. Wrapping at
        # lookup covers them all, changes no class of the user's, and leaves `super()` calls alone.
        value = super().__getattribute__(name)
        return _seeded_hook(self, value, _HOOKS[name]) if name in _HOOKS and callable(value) else value


class SeededDataModule(SeededDataMixin, lightning.pytorch.LightningDataModule):
    """A `LightningDataModule` with `SeededDataMixin`."""
