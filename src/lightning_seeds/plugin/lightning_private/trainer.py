"""Reads facts from a Trainer that Lightning has no public or typed way to tell."""

import importlib
import sys
from inspect import signature
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_seeds import versions


def package_of(trainer: Trainer) -> str:
    """The package that the Trainer comes from: `lightning.pytorch` or `pytorch_lightning`."""
    return type(trainer.fit_loop.epoch_progress).__module__.rsplit(".loops.", 1)[0]


def imported(trainer: Trainer, name: str) -> Any:
    """A Python module of the Trainer's own package, such as "callbacks"."""
    return importlib.import_module(f"{package_of(trainer)}.{name}")


def version_warning(trainer: Trainer) -> str | None:
    """A warning's text if Lightning or torch is newer than the versions that we have tested."""
    lightning = sys.modules[package_of(trainer)]
    return versions.warning_if_newer({"Lightning": lightning.__version__, "torch": torch.__version__})


def returns_to_parent(trainer: Trainer) -> bool:
    """Whether this is a rank of `ddp_spawn` or `ddp_fork`, whose `trainer.state` is sent back at the end."""
    launcher = imported(trainer, "strategies.launchers.multiprocessing")._MultiProcessingLauncher
    return isinstance(trainer.strategy.launcher, launcher)


# Lightning sets these attributes from outside the Trainer's class, so a type checker does not know them.


def reload_interval(trainer: Trainer) -> int:
    return int(vars(trainer)["reload_dataloaders_every_n_epochs"])


def overfits(trainer: Trainer) -> bool:
    return bool(vars(trainer)["overfit_batches"])


def datamodule_of(trainer: Trainer | None) -> Any:
    return getattr(trainer, "datamodule", None)


def callbacks_of(trainer: Trainer | None) -> list[Any]:
    return getattr(trainer, "callbacks", [])


def is_in_hook(trainer: Trainer) -> bool:
    """Whether a hook or a step of the user's is running, so that a pass which starts now is the user's own.

    A step that takes `dataloader_iter` does not count, since it reads Lightning's pass.
    """
    module = trainer.lightning_module
    if (name := module._current_fx_name) is None:
        return False
    return not (name.endswith("_step") and "dataloader_iter" in signature(getattr(module, name)).parameters)
