"""Builds the DataModule that a command's TARGET or config file names."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning

from lightning_seeds.errors import nearest
from lightning_seeds.tools.config import DATAMODULES, Config, TargetError, find_modules_here

MODULES = (lightning.pytorch.LightningModule, pytorch_lightning.LightningModule)


class OwnedLoaders:
    """Stands for the DataModule of a LightningModule that has loaders of its own."""

    module: Any
    trainer: Any

    def prepare_data(self) -> None:
        self.module.trainer = self.trainer
        self.module.prepare_data()

    def setup(self, stage: str) -> None:
        self.module.trainer = self.trainer
        self.module.setup(stage)

    @staticmethod
    def of(module: Any) -> Any:
        pl = namespace_of(module)
        names = (f"{stage}_dataloader" for stage in ("train", "val", "test"))
        hooks = [name for name in names if pl.utilities.model_helpers.is_overridden(name, module)]
        if "train_dataloader" not in hooks:
            raise TargetError(
                f"{type(module).__name__} has no train_dataloader. Name a DataModule as the TARGET."
            )
        members = {name: lambda self, name=name: getattr(self.module, name)() for name in hooks}
        result = type("OwnedLoaders", (OwnedLoaders, pl.LightningDataModule), members)()
        result.module = module
        return result


def namespace_of(obj: object) -> Any:
    is_old = isinstance(obj, (pytorch_lightning.LightningDataModule, pytorch_lightning.LightningModule))
    return pytorch_lightning if is_old else lightning.pytorch


def idle_strategy(pl: Any, environment: Any, **options: Any) -> Any:
    """DDP on the CPU, in a process that is a rank already. With no launcher, a notebook accepts it too."""
    cls = type("DDPStrategy", (pl.strategies.DDPStrategy,), {"_configure_launcher": lambda self: None})
    return cls(cluster_environment=environment, process_group_backend="gloo", **options)


def split_target(target: str) -> tuple[str, str]:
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
        known = getattr(sys.modules.get(stem), "__file__", place if stem not in sys.modules else "")
        stem = stem if Path(known or "").resolve() == Path(place).resolve() else f"_target_{stem}"
        spec = importlib.util.spec_from_file_location(stem, place)
        assert spec and spec.loader
        module = sys.modules[stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[stem] = sys.modules.pop(stem)  # as after an import, it follows what it has imported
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


class _OneLoader(lightning.pytorch.LightningDataModule):
    """A DataModule for a target that is only a loader."""

    def __init__(self, loader: Any) -> None:
        super().__init__()
        self._loader = loader

    def train_dataloader(self) -> Any:
        return self._loader


def make(target: Any, recorded: Mapping[str, Any] | None = None) -> Any:
    """The object that `target` is, names or makes. A class gets those `recorded` arguments that it takes."""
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

    A LightningModule that owns its loaders stands for one.
    """
    obj = _import(target) if isinstance(target, str) else target
    if obj is None and not config.names_class:
        raise TargetError(
            "Nothing names a DataModule. Give a TARGET, or a config whose `data` has a class_path."
        )
    is_configured = inspect.isclass(obj) and not issubclass(obj, MODULES) and config.has_data
    obj = config.datamodule(obj) if obj is None or is_configured else make(obj, recorded)
    if isinstance(obj, (*DATAMODULES, *MODULES)):
        return obj if isinstance(obj, DATAMODULES) else OwnedLoaders.of(obj)
    if not hasattr(obj, "__iter__") or isinstance(obj, str):
        raise TargetError(f"The target gave a {type(obj).__name__}. It must give a DataModule or a loader.")
    return _OneLoader(obj)
