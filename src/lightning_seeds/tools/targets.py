"""Builds the DataModule that a command's TARGET or config file names, and a strategy to run it under.

Lightning comes as two packages with separate base classes, `lightning.pytorch` and `pytorch_lightning`.
Throughout the tools, `pl` is the one that the user's code is written for. Classes that must derive from one
of its classes are therefore defined within functions.
"""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import LightningDataModule, LightningModule

from lightning_seeds.errors import nearest
from lightning_seeds.tools.config import DATAMODULES, Config, TargetError, find_modules_here

MODULES = (lightning.pytorch.LightningModule, pytorch_lightning.LightningModule)


def namespace_of(obj: object) -> ModuleType:
    """The Lightning package that a DataModule or a LightningModule is written for."""
    is_old = isinstance(obj, (pytorch_lightning.LightningDataModule, pytorch_lightning.LightningModule))
    return pytorch_lightning if is_old else lightning.pytorch


def ddp_without_launcher(pl: ModuleType) -> Any:
    """A DDP strategy class for a process that is a rank already, and must not start others."""

    class DDPStrategy(pl.strategies.DDPStrategy):  # type: ignore[misc,name-defined]
        launcher = None  # Lightning's usual launcher would also be refused in a notebook

    return DDPStrategy


def plain_environment(pl: ModuleType) -> Any:
    """The class of Lightning's default cluster environment, which ignores a SLURM job's variables."""
    return importlib.import_module(f"{pl.__name__}.plugins.environments").LightningEnvironment


class OwnedLoaders:
    """Acts as the DataModule of a LightningModule that has loaders of its own."""

    trainer: Any

    def __init__(self, module: LightningModule) -> None:
        super().__init__()
        self.module = module
        # Lightning still sees which hooks the module has overridden, since it compares their code.
        for name in ("train_dataloader", "val_dataloader", "test_dataloader"):
            setattr(self, name, getattr(module, name))

    def prepare_data(self) -> None:
        self.module.trainer = self.trainer
        self.module.prepare_data()

    def setup(self, stage: str) -> None:
        self.module.trainer = self.trainer
        self.module.setup(stage)


def _datamodule_of(module: Any) -> LightningDataModule:
    pl = namespace_of(module)
    if not pl.utilities.model_helpers.is_overridden("train_dataloader", module):
        name = type(module).__name__
        raise TargetError(f"{name} has no train_dataloader. Name a DataModule as the TARGET.")

    class DataModule(OwnedLoaders, pl.LightningDataModule):  # type: ignore[misc,name-defined]
        pass

    return DataModule(module)


def split_target(target: str) -> tuple[str, str]:
    """Split "file.py:name" or "module:name" into its two parts, or say what is wrong with it."""
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise TargetError(f"The target is {target!r}. Write file.py:name or module:name.")
    if not place.endswith(".py") and not all(map(str.isidentifier, place.split("."))):
        raise TargetError(
            f"{place!r} is no module's name. For a file, write its name with .py, as in file.py:{name}."
        )
    if place.endswith(".py") and not Path(place).is_file():
        raise TargetError(f"There is no file {place}. Write its path from the current folder.")
    return place, name


def _import(target: str) -> Any:
    place, name = split_target(target)
    find_modules_here()
    if place.endswith(".py"):
        sys.path.insert(0, str(Path(place).resolve().parent))
        stem = Path(place).stem
        # The file is imported under its own name, unless a different module has that name already.
        known = getattr(sys.modules.get(stem), "__file__", place if stem not in sys.modules else "")
        stem = stem if Path(known or "").resolve() == Path(place).resolve() else f"_target_{stem}"
        spec = importlib.util.spec_from_file_location(stem, place)
        assert spec and spec.loader
        module = sys.modules[stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        # A real import also moves a module to the end of `sys.modules`, behind those that it has imported.
        sys.modules[stem] = sys.modules.pop(stem)
    else:
        try:
            module = importlib.import_module(place)
        except ModuleNotFoundError as error:
            if not f"{place}.".startswith(f"{error.name}."):
                raise
            raise TargetError(f"There is no module {place!r}. For a file, write {place}.py:{name}.") from None
    if not hasattr(module, name):
        raise TargetError(f"{place} has no {name!r}.{nearest(name, dir(module))}")
    return getattr(module, name)


class OneLoader(LightningDataModule):
    """A DataModule for a target that is only a loader."""

    def __init__(self, loader: Any) -> None:
        super().__init__()
        self.loader = loader

    def train_dataloader(self) -> Any:
        return self.loader


def make(target: Any, recorded: Mapping[str, Any] | None = None) -> Any:
    """The object that `target` is, names or makes. A class is given those of the `recorded` hyperparameters
    that it accepts.
    """
    obj = _import(target) if isinstance(target, str) else target
    if not callable(obj) or isinstance(obj, (*DATAMODULES, *MODULES)):
        return obj
    takes = inspect.signature(obj).parameters if inspect.isclass(obj) and recorded else ()
    arguments = {name: value for name, value in (recorded or {}).items() if name in takes}
    try:
        inspect.signature(obj).bind(**arguments)
    except TypeError as error:
        raise TargetError(
            f"The target needs arguments ({error}). Pass them with --config, or name a function without any."
        ) from None
    return obj(**arguments)


def build(target: Any, config: Config, recorded: Mapping[str, Any] | None = None) -> Any:
    """A DataModule from a name, class, factory, instance or loader, or from the config alone.

    A LightningModule that has its own loaders is accepted too.
    """
    obj = _import(target) if isinstance(target, str) else target
    if obj is None and not config.names_class:
        raise TargetError(
            "Nothing names a DataModule. Give a TARGET, or a config whose `data` has a class_path."
        )
    is_configured = inspect.isclass(obj) and not issubclass(obj, MODULES) and config.data_keys()
    obj = config.datamodule(obj) if obj is None or is_configured else make(obj, recorded)
    if isinstance(obj, (*DATAMODULES, *MODULES)):
        return obj if isinstance(obj, DATAMODULES) else _datamodule_of(obj)
    if not hasattr(obj, "__iter__") or isinstance(obj, str):
        raise TargetError(f"The target gave a {type(obj).__name__}. It must give a DataModule or a loader.")
    return OneLoader(obj)
