"""What both kinds of audit run share: the target, and a real Trainer for one rank of it."""

import contextlib
import dataclasses
import importlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning.pytorch

from lightning_seeds.errors import SeedWarning
from lightning_seeds.loading.loader import SeededLoader
from lightning_seeds.plugin.callback import SeedCallback
from lightning_seeds.plugin.mixin import SeededDataMixin
from lightning_seeds.tools.audit.records import Job
from lightning_seeds.tools.targets import OwnedLoaders, build, idle_strategy


def datamodule_for(job: Job) -> Any:
    lightning.pytorch.seed_everything(job.seed, workers=True, verbose=False)
    datamodule = build(job.target, job.config)
    is_left = isinstance(datamodule, (SeededDataMixin, OwnedLoaders)) or _is_standalone(datamodule)
    if job.with_plugin and not is_left:
        datamodule.__class__ = type(type(datamodule).__name__, (SeededDataMixin, type(datamodule)), {})
    return datamodule


def _is_standalone(datamodule: Any) -> bool:
    """A loader from seed_loader has its own seed, and shards itself."""
    return isinstance(getattr(datamodule, "_loader", None), SeededLoader)


def _mute_logger(pl: Any, folder: Path) -> Any:
    """It takes any call, as do the objects that it gives, whichever logger the code was written for."""
    dummy = importlib.import_module(f"{pl.__name__}.loggers.logger").DummyLogger
    return type("Logger", (dummy,), dict.fromkeys(("save_dir", "log_dir", "root_dir"), str(folder)))()


def trainer_for(
    job: Job, pl: Any, datamodule: Any, folder: Path, callbacks: list[Any], **options: Any
) -> Any:
    is_standalone = _is_standalone(datamodule)
    if job.has_plugin and not is_standalone:
        ours = SeedCallback(verbose=False)
        if job.config.options:
            # Each of its ranks and workers is a real one, and it needs no weights.
            size = job.config.options.logical_ranks and job.ranks
            ours.seed_options = dataclasses.replace(
                job.config.options,
                verbose=False,
                logical_ranks=size,
                logical_workers=None,
                exact_weights=False,
            )
        callbacks = [ours, *callbacks]
    # Each namespace has a copy of this class. Naming it keeps a SLURM job's variables out.
    environment = importlib.import_module(f"{pl.__name__}.plugins.environments").LightningEnvironment()
    return pl.Trainer(
        accelerator="cpu",
        devices=job.ranks,
        strategy=idle_strategy(pl, environment, find_unused_parameters=True),
        callbacks=callbacks,
        use_distributed_sampler=job.use_distributed_sampler and not is_standalone,
        default_root_dir=folder,
        logger=_mute_logger(pl, folder),
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


@contextlib.contextmanager
def noting_warnings(notes: list[str]) -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", SeedWarning)
        yield
    notes += [str(warning.message) for warning in caught if warning.category is SeedWarning]
