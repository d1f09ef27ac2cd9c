"""Builds a past run's training loaders in this process, for one of that run's ranks."""

import contextlib
import dataclasses
import importlib
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import lightning.pytorch
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import Subset

from lightning_seeds.errors import SeedError, Warner
from lightning_seeds.generators.settings import Settings, check_scopes
from lightning_seeds.plugin.hooks import split_stream
from lightning_seeds.plugin.loops.combined import combine
from lightning_seeds.plugin.loops.counters import Loops
from lightning_seeds.plugin.mixin import SeededDataMixin
from lightning_seeds.plugin.options import pinned
from lightning_seeds.tools.config import Config
from lightning_seeds.tools.run_spec import RunSpec
from lightning_seeds.tools.targets import build, idle_strategy, namespace_of

_HOSTS = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "lightning_utilities",
    "lightning_seeds",
)


def _trainer(pl: Any, spec: RunSpec, rank: int, epoch: int) -> Any:
    """One that reads as the run's did on `rank`. It starts no process, and never runs."""
    size, devices = spec.step_map.world_size, max(1, spec.step_map.world_size // spec.nodes)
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
    Loops(trainer).start_epoch_afresh(epoch, 0, 0)
    trainer.state.fn = pl.trainer.states.TrainerFn.FITTING
    trainer.training = True
    return trainer


@contextlib.contextmanager
def _as_rank(spec: RunSpec, rank: int) -> Iterator[None]:
    """Set what a launcher would, and leave this process as it was."""
    size, askers = spec.step_map.world_size, list[str]()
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


def training_loaders(
    target: Any, config: Config, spec: RunSpec, rank: int, epoch: int
) -> tuple[Any, Settings]:
    """As a script would after `seed_everything`. Also returns the settings, with the DataModule's scopes."""
    try:
        with _as_rank(spec, rank):
            datamodule = build(target, config)
            own = check_scopes(getattr(datamodule, "rng_scopes", None))
            settings = dataclasses.replace(spec.settings, scopes={**own, **spec.settings.scopes})
            trainer = _trainer(namespace_of(datamodule), spec, rank, epoch)
            trainer.datamodule = datamodule
            with pinned(settings, epoch), mock.patch.object(datamodule, "trainer", trainer, create=True):
                datamodule.prepare_data()
                datamodule.setup("fit")
                with split_stream(settings, datamodule, "loaders", epoch):
                    combined = combine(datamodule.train_dataloader(), "train")
    except (AttributeError, ValueError, RuntimeError) as error:
        if isinstance(error, SeedError) or not any(
            words in str(error) for words in ("'NoneType' object has no attribute", "process group")
        ):
            raise
        raise SeedError(
            f"The DataModule cannot be replayed, as it needs a model or a process group: {error} "
            "Return a loader with shuffle=True in place of a DistributedSampler: its batches are the same."
        ) from error
    is_split = any(isinstance(getattr(leaf, "dataset", None), Subset) for leaf in combined.flattened)
    if is_split and not (spec.loaders or spec.trace or isinstance(datamodule, SeededDataMixin)):
        Warner()(
            "The DataModule is not seeded, so a random split may differ from the run's. "
            "Pass a checkpoint, which has the split on record."
        )
    return combined, settings
