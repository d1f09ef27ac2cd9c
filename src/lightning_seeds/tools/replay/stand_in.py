"""Builds a past run's training loaders in this process, for one of that run's ranks."""

import contextlib
import dataclasses
import importlib
import logging
import os
import sys
from collections.abc import Collection, Iterator
from typing import Any
from unittest import mock

import lightning.pytorch
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import Subset

from lightning_seeds.errors import SeedError, Warner
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.search import global_generators
from lightning_seeds.generators.settings import Settings, check_scopes
from lightning_seeds.plugin.lightning_private.combined import combine
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.mixin import SeededDataMixin
from lightning_seeds.plugin.options import pinned
from lightning_seeds.plugin.seeding.data_hooks import split_stream
from lightning_seeds.tools.config import Config
from lightning_seeds.tools.replay.run_spec import RunSpec
from lightning_seeds.tools.targets import build, idle_strategy, namespace_of

_HOSTS = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning_utilities",
    "lightning_seeds",
)
# What the stand-in's Trainer has as the run's had it, or what has no bearing on a batch.
_KNOWN = (
    *("world_size", "num_devices", "num_nodes", "device_ids", "distributed_sampler_kwargs", "strategy"),
    *("global_rank", "local_rank", "node_rank", "is_global_zero", "accumulate_grad_batches", "current_epoch"),
    *("state", "training", "validating", "testing", "predicting", "evaluating", "sanity_checking"),
    *("datamodule", "reload_dataloaders_every_n_epochs", "print", "logger", "loggers", "log_dir"),
)
_OF_THE_MACHINE = ("worker", "pin_memory", "prefetch")  # in the names of arguments that change no batch


def _trainer(pl: Any, spec: RunSpec, rank: int) -> Any:
    """One that reads as the run's did on `rank`. It starts no process, and never runs."""
    size, devices = spec.devices, max(1, spec.devices // spec.nodes)
    environments = importlib.import_module(f"{pl.__name__}.plugins.environments")
    environment = environments.LightningEnvironment()
    answers = {
        "world_size": size,
        "global_rank": rank,
        "local_rank": rank % devices,
        "node_rank": rank // devices,
    }
    vars(environment).update({name: lambda value=value: value for name, value in answers.items()})
    environment.set_global_rank = lambda rank: None  # it would silence this process's logging
    with (
        mock.patch.object(pl.utilities.rank_zero_only, "rank", 0),
        mock.patch.object(logging.getLogger(f"{pl.__name__}.utilities.rank_zero"), "disabled", True),
    ):
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=devices,
            num_nodes=size // devices,
            strategy=idle_strategy(pl, environment),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            accumulate_grad_batches=spec.step_map.accumulate,
            reload_dataloaders_every_n_epochs=spec.step_map.reload_every,
            **spec.limits,
        )
    trainer.state.fn = pl.trainer.states.TrainerFn.FITTING
    trainer.training = True
    return trainer


@contextlib.contextmanager
def _as_rank(spec: RunSpec, rank: int) -> Iterator[None]:
    """Set what a launcher would, and leave this process as it was."""
    size, askers = spec.devices, list[str]()
    layout = (
        {"WORLD_SIZE": size, "RANK": rank, "LOCAL_RANK": rank % max(1, size // spec.nodes)}
        if size > 1
        else {}
    )
    real = torch.distributed.is_initialized

    def is_initialized() -> bool:
        askers.append(sys._getframe(1).f_globals.get("__name__", ""))
        return real()

    with (
        isolate_rng(include_cuda=False),
        mock.patch.dict(os.environ, {name: str(value) for name, value in layout.items()}),
        mock.patch.object(torch.distributed, "is_initialized", is_initialized),
    ):
        lightning.pytorch.seed_everything(spec.settings.seed, verbose=False)
        yield
    asker = next((name for name in askers if name.partition(".")[0] not in _HOSTS), None)
    if asker and size > 1 and not (spec.loaders or spec.trace):
        raise SeedError(
            f"{asker} asks torch.distributed for the layout, and there is no process group here. Read "
            "self.trainer.world_size in its place, or pass a checkpoint or a trace to check the batch "
            "against."
        )


def _watch_reads(trainer: Any, known: Collection[str]) -> None:
    """Warn when the user's code reads something of `trainer` that may have been otherwise in the run."""
    cls, warn = type(trainer), Warner()

    def read(self: Any, name: str) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if not (name in known or name.startswith("_") or caller in _HOSTS):
            warn(
                f"The DataModule reads trainer.{name}, which replay cannot know, so the batch may not be the "
                "run's. Pass a trace to check it."
            )
        return object.__getattribute__(self, name)

    trainer.__class__ = type(cls.__name__, (cls,), {"__getattribute__": read})


def _doubts(datamodule: Any, combined: Any, spec: RunSpec, *, has_drawn: bool) -> Iterator[str]:
    is_split = any(isinstance(getattr(leaf, "dataset", None), Subset) for leaf in combined.flattened)
    is_open = is_split and not isinstance(datamodule, SeededDataMixin)
    if (is_open or has_drawn) and not (is_split and spec.loaders):
        yield (
            "The DataModule draws where nothing seeds it, so its data or a random split may differ from the "
            "run's. Pass a trace to check the batch, or a checkpoint, which has a split on record."
        )
    for name, was in spec.arguments.items():
        now = datamodule.hparams.get(name, was)
        if (
            type(was) in (int, float, bool)
            and now != was
            and not any(word in name for word in _OF_THE_MACHINE)
        ):
            yield (
                f"The run's DataModule had {name}={was!r}, and this one has {now!r}, so the batch may differ."
            )


class StandIn:
    """A DataModule as the run had it on one rank. Until `close`, it has a Trainer with the run's layout."""

    def __init__(self, target: Any, config: Config, spec: RunSpec, rank: int, *, is_checked: bool) -> None:
        """`is_checked`: a trace will show whether the batch is the run's."""
        self._target, self._config, self._spec, self._rank = target, config, spec, rank % spec.devices
        self._is_checked, self._patches = is_checked, contextlib.ExitStack()
        self._loops: list[Loops] = []

    def close(self) -> None:
        self._patches.close()

    def enter_epoch(self, epoch: int) -> None:
        for loops in self._loops:
            loops.start_epoch_afresh(epoch, 0, 0)

    def _build(self, epoch: int) -> tuple[Any, Settings]:
        spec, activity = self._spec, Activity(global_generators(""))
        datamodule = build(self._target, self._config, spec.arguments)
        own = check_scopes(getattr(datamodule, "rng_scopes", None))
        settings = dataclasses.replace(spec.settings, scopes={**own, **spec.settings.scopes})
        with mock.patch.dict(os.environ):
            trainer = _trainer(namespace_of(datamodule), spec, self._rank)
        trainer.datamodule = datamodule
        self._loops.append(Loops(trainer))
        if not self._is_checked:
            _watch_reads(trainer, {*_KNOWN, *spec.limits, *(() if epoch else ("global_step",))})
        self._patches.enter_context(mock.patch.object(datamodule, "trainer", trainer, create=True))
        with pinned(settings, epoch):
            datamodule.prepare_data()
            datamodule.setup("fit")
            has_drawn = bool(activity.drawn())
            self.enter_epoch(epoch)
            with split_stream(settings, datamodule, "loaders", epoch):
                combined = combine(datamodule.train_dataloader(), "train")
        for text in () if self._is_checked else _doubts(datamodule, combined, spec, has_drawn=has_drawn):
            Warner()(text)
        return combined, settings

    def training_loaders(self, epoch: int) -> tuple[Any, Settings]:
        """As a script would after `seed_everything`. The settings come back with the DataModule's scopes."""
        try:
            with _as_rank(self._spec, self._rank):
                return self._build(epoch)
        except (AttributeError, ValueError, RuntimeError) as error:
            causes = ("'NoneType' object has no attribute", "process group")
            if isinstance(error, SeedError) or not any(words in str(error) for words in causes):
                raise
            raise SeedError(
                f"The DataModule cannot be replayed, as it needs a model or a process group: {error} "
                "Return a loader with shuffle=True in place of a DistributedSampler: its batches are the "
                "same."
            ) from error
