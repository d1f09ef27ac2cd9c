"""Builds the DataModule that a command's TARGET or config file names."""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
import yaml

from lightning_seeds.errors import SeedError, nearest
from lightning_seeds.keys.tree import check_seed

DATAMODULES = (lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule)


class TargetError(SeedError):
    """The call names something that is not there."""


@dataclass(frozen=True)
class Config:
    """What matters here of a LightningCLI file."""

    data: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    trainer: dict[str, Any] = field(default_factory=dict)
    callback: dict[str, Any] | None = None  # the arguments of its SeedCallback

    def world_size(self) -> int:
        devices = self.trainer.get("devices", "auto" if self.trainer else 1)
        if isinstance(devices, list):
            devices = len(devices)
        if not isinstance(devices, int) or devices < 1:
            raise TargetError(
                f"The config has devices: {devices}, which depends on the machine. Give the world size."
            )
        return devices * int(self.trainer.get("num_nodes") or 1)


def _section(value: Any, name: str, path: Path) -> dict[str, Any]:
    if isinstance(value, str) and name == "data":
        nested = path.parent / value
        return _read(nested) if nested.is_file() else {"class_path": value}
    if value is not None and not isinstance(value, dict):
        raise TargetError(f"In {path}, `{name}` is {value!r}. It must be a mapping.")
    return value or {}


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise TargetError(f"Cannot read the config {path}: {error}") from None
    if not isinstance(content, dict):
        raise TargetError(f"{path} is not a LightningCLI config: it has no top-level keys such as `data`.")
    return content


def _unquoted(value: Any) -> Any:
    with contextlib.suppress(yaml.YAMLError):
        if isinstance(value, str) and isinstance(number := yaml.safe_load(value), (int, float)):
            return number
    return value


def read_config(path: str | os.PathLike[str] | None) -> Config:
    if path is None:
        return Config()
    path = Path(path)
    content = _read(path)
    content = _section(content.get("fit"), "fit", path) or content
    trainer = _section(content.get("trainer"), "trainer", path)
    # LightningCLI reads a quoted number as a number.
    trainer = {name: _unquoted(value) for name, value in trainer.items()}
    entries = trainer.get("callbacks") or []
    callback = None
    for entry in entries if isinstance(entries, list) else [entries]:
        entry = entry if isinstance(entry, dict) else {"class_path": entry}
        if str(entry.get("class_path")).rpartition(".")[2] == "SeedCallback":
            callback = _section(entry.get("init_args"), "init_args", path)
    seed = content.get("seed_everything")
    seed = (
        None
        if seed is None or seed is False
        else check_seed(0 if seed is True else seed, f"In {path}, seed_everything")
    )
    return Config(_section(content.get("data"), "data", path), seed, trainer, callback)


def split_target(target: str) -> tuple[str, str]:
    place, _, name = target.rpartition(":")
    if not place or not name:
        raise TargetError(f"The target is {target!r}. Write file.py:name or module:name.")
    if place.endswith(".py") and not Path(place).is_file():
        raise TargetError(f"There is no file {place}. Write its path from the current folder.")
    return place, name


def _import(target: str) -> Any:
    place, name = split_target(target)
    if place.endswith(".py"):
        sys.path.insert(0, str(Path(place).resolve().parent))
        stem = Path(place).stem
        known = getattr(sys.modules.get(stem), "__file__", place if stem not in sys.modules else "")
        stem = stem if Path(known or "").resolve() == Path(place).resolve() else f"_target_{stem}"
        spec = importlib.util.spec_from_file_location(stem, place)
        assert spec and spec.loader
        module = sys.modules[stem] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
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


def _instantiate(cls: Any, data: dict[str, Any]) -> Any:
    try:
        from jsonargparse import ArgumentError, ArgumentParser
    except ImportError:
        raise TargetError(
            "A config needs jsonargparse. Install the `cli` extra of lightning-seeds."
        ) from None
    parser = ArgumentParser(exit_on_error=False)
    if "class_path" in data:
        parser.add_subclass_arguments(DATAMODULES, "data")
    else:
        parser.add_class_arguments(cls, "data")
    try:
        parsed = parser.parse_object({"data": data})
    except ArgumentError as error:
        raise TargetError(f"The `data` section of the config is wrong: {error}") from None
    return (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed).data


class _OneLoader(lightning.pytorch.LightningDataModule):
    """A DataModule for a target that is only a loader."""

    def __init__(self, loader: Any) -> None:
        super().__init__()
        self._loader = loader

    def train_dataloader(self) -> Any:
        return self._loader


def build(target: Any, config: Config) -> Any:
    """A DataModule from a name, class, factory, instance or loader, or from the config alone."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    obj = _import(target) if isinstance(target, str) else target
    if obj is None and "class_path" not in config.data:
        raise TargetError(
            "Nothing names a DataModule. Give a TARGET, or a config whose `data` has a class_path."
        )
    if obj is None or (config.data and inspect.isclass(obj)):
        obj = _instantiate(obj, config.data)
    elif callable(obj) and not isinstance(obj, DATAMODULES):
        try:
            inspect.signature(obj).bind()
        except TypeError as error:
            raise TargetError(
                f"The target needs arguments ({error}). Pass them with --config, or name a function without "
                "any."
            ) from None
        obj = obj()
    if isinstance(obj, DATAMODULES):
        return obj
    if not hasattr(obj, "__iter__") or isinstance(obj, str):
        raise TargetError(f"The target gave a {type(obj).__name__}. It must give a DataModule or a loader.")
    return _OneLoader(obj)
