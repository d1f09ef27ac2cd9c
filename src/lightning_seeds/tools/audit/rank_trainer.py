"""Builds the DataModule and a real Trainer within one rank of an audit run."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning.pytorch
from lightning.pytorch import Callback, LightningDataModule, Trainer

from lightning_seeds.errors import SeedWarning
from lightning_seeds.loading.loader import SeededLoader
from lightning_seeds.plugin.callback import SeedCallback
from lightning_seeds.plugin.mixin import SeededDataMixin
from lightning_seeds.tools.audit.records import Job
from lightning_seeds.tools.runs.harness import SilentLogger
from lightning_seeds.tools.targets import (
    OneLoader,
    OwnedLoaders,
    build,
    ddp_without_launcher,
    plain_environment,
)


def datamodule_for(job: Job) -> LightningDataModule:
    lightning.pytorch.seed_everything(job.seed, workers=True, verbose=False)
    datamodule: LightningDataModule = build(job.target, job.config)
    needs_no_mixin = isinstance(datamodule, (SeededDataMixin, OwnedLoaders)) or _is_standalone(datamodule)
    if job.with_plugin and not needs_no_mixin:
        # --with-plugin promises the result of adding the mixin to the user's class. The target may be a
        # factory or an instance, so there is no class to extend before it is built, and a wrapper would
        # give its generators other paths. The object lives only in this process, which the audit ends.
        datamodule.__class__ = type(type(datamodule).__name__, (SeededDataMixin, type(datamodule)), {})
    return datamodule


def _is_standalone(datamodule: LightningDataModule) -> bool:
    """Whether the target is a loader from `seed_loader`, which has its own seed and shards itself."""
    return isinstance(datamodule, OneLoader) and isinstance(datamodule.loader, SeededLoader)


def _seed_callback(job: Job) -> SeedCallback:
    callback = SeedCallback(verbose=False)
    if options := job.config.options:
        # The audit has its own layout, in which every rank and worker is real.
        ranks = options.logical_ranks and job.ranks
        callback.seed_options = dataclasses.replace(
            options, verbose=False, logical_ranks=ranks, logical_workers=None, exact_weights=False
        )
    return callback


def trainer_for(
    job: Job,
    pl: ModuleType,
    datamodule: LightningDataModule,
    folder: Path,
    callbacks: list[Callback],
    **options: Any,
) -> Trainer:
    """A quiet Trainer on the CPU, which writes only into `folder`."""
    is_standalone = _is_standalone(datamodule)
    if job.has_plugin and not is_standalone:
        callbacks = [_seed_callback(job), *callbacks]
    strategy = ddp_without_launcher(pl)(
        cluster_environment=plain_environment(pl)(),
        process_group_backend="gloo",
        find_unused_parameters=True,
    )
    trainer: Trainer = pl.Trainer(
        accelerator="cpu",
        devices=job.ranks,
        strategy=strategy,
        callbacks=callbacks,
        use_distributed_sampler=job.use_distributed_sampler and not is_standalone,
        default_root_dir=folder,
        logger=SilentLogger(folder),
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    return trainer


@contextlib.contextmanager
def collecting_warnings(texts: list[str]) -> Iterator[None]:
    """Add the text of each SeedWarning to `texts`, and drop all other warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", SeedWarning)
        yield
    texts += [str(warning.message) for warning in caught if warning.category is SeedWarning]
