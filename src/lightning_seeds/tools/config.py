"""Reads the seed, the Trainer's arguments and the DataModule from a LightningCLI file.

The values go through LightningCLI's own parser, so that they mean what they meant in the run. The model is
never built.
"""

import functools
import os
import pydoc
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import lightning.pytorch
import pytorch_lightning
import yaml

from lightning_seeds.errors import SeedError, Warner
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.plugin.options import HasOptions, Options

DATAMODULES = (lightning.pytorch.LightningDataModule, pytorch_lightning.LightningDataModule)
_SCHEDULERS = tuple(
    pl.callbacks.GradientAccumulationScheduler for pl in (lightning.pytorch, pytorch_lightning)
)
# These arguments of the Trainer cannot change the data, and may name classes that this machine lacks.
_UNREAD = ("logger", "profiler", "plugins", "strategy")
_OURS = {"streams", "scopes", "sample_ids", "scheduling"}  # arguments of callbacks that decide the batches


class TargetError(SeedError):
    """The call names something that is not there."""


def find_modules_here() -> None:
    """Let imports find modules in the current folder. A script's do, and an installed command's do not."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def _content(path: Path) -> dict[str, Any]:
    """The file as plain YAML, with every value as text. It shows which keys there are; the parser reads the
    values.
    """
    try:
        content = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (OSError, yaml.YAMLError) as error:
        raise TargetError(f"Cannot read the config {path}: {error}") from None
    if not isinstance(content, dict):
        raise TargetError(f"{path} is not a LightningCLI config: it has no top-level keys such as `data`.")
    return content


def _run_section(content: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The prefix and the content of the part that applies to `fit`. A file may have a section for each
    subcommand.
    """
    return ("fit.", content["fit"]) if isinstance(content.get("fit"), dict) else ("", content)


def _parsed(path: Path, section: str, add: Callable[[Any, str], object]) -> tuple[Any, Any, str]:
    """Parse one section, whose arguments `add` declares. Return the parser, its result and the section's key.

    All other keys are accepted unread, since a user's own CLI class may have added any.
    """
    try:
        from jsonargparse import ArgumentError
        from lightning.pytorch.cli import LightningArgumentParser

        parser = LightningArgumentParser(exit_on_error=False)
    except ImportError:
        raise TargetError(
            "A config needs jsonargparse. Install the `cli` extra of lightning-seeds."
        ) from None
    prefix, run = _run_section(content := _content(path))
    find_modules_here()
    add(parser, prefix + section)
    others = {prefix + key for key in run if key.partition(".")[0] != section}
    others |= content.keys() - {"fit"} if prefix else set()
    for key in sorted(others):
        parser.add_argument(f"--{key.removesuffix('+')}", type=Any)
    try:
        return parser, parser.parse_path(str(path)), prefix + section
    except (ArgumentError, UnicodeError) as error:
        raise TargetError(f"The config {path} is wrong: {' '.join(str(error).split())[:600]}") from None


@dataclass(frozen=True)
class Config:
    """The parts of a LightningCLI file that decide the data. With no file, it is empty."""

    path: Path | None = None
    seed: int | None = None
    trainer: dict[str, Any] = field(default_factory=dict)  # the arguments that the file sets
    options: Options | None = None  # of its SeedCallback
    accumulation: dict[int, int] | None = None  # of its GradientAccumulationScheduler

    def _run(self) -> dict[str, Any]:
        return _run_section(_content(self.path))[1] if self.path else {}

    @property
    def lists_callbacks(self) -> bool:
        run = self._run()
        return any("callbacks" in key for key in (*run, *run.get("trainer", ())))

    def world_size(self) -> int:
        devices = self.trainer.get("devices", "auto" if self.trainer else 1)
        if isinstance(devices, str) and "," in devices:
            devices = list(filter(str.strip, devices.split(",")))
        count = str(len(devices) if isinstance(devices, list) else devices)
        if not count.isdigit() or not int(count):
            raise TargetError(
                f"The config has devices: {devices}, which depends on the machine. Give the world size."
            )
        return int(count) * int(self.trainer.get("num_nodes", 1))

    def data_keys(self) -> dict[str, Any]:
        """The `data` section and any dotted keys into it, as far as they are set."""
        given = ((key, value) for key, value in self._run().items() if value not in ("", "null"))
        return {key: value for key, value in given if key.partition(".")[0] == "data"}

    @property
    def names_class(self) -> bool:
        """Whether the `data` section names the DataModule's class, and does not only hold its arguments."""
        keys = self.data_keys()
        data = keys.get("data", {})
        if isinstance(data, str) and self.path and (self.path.parent / data).is_file():
            data = _content(self.path.parent / data)
        return "data.class_path" in keys or isinstance(data, str) or "class_path" in data

    def datamodule(self, cls: type | None) -> Any:
        """Build the DataModule from the `data` section, which holds arguments for `cls` unless it names a
        class.
        """
        assert self.path

        def add(parser: Any, key: str) -> None:
            if self.names_class:
                parser.add_subclass_arguments(DATAMODULES, key)
            else:
                parser.add_class_arguments(cls, key, fail_untyped=False, sub_configs=True)

        parser, parsed, key = _parsed(self.path, "data", add)
        for other in [name for name in parsed.keys() if not f"{name}.".startswith(f"{key}.")]:  # noqa: SIM118
            parsed[other] = None  # or the model would be built too
        return (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed)[key]


def _add_trainer(pl: ModuleType, parser: Any, key: str) -> None:
    parser.add_class_arguments(pl.Trainer, key, skip=set(_UNREAD), sub_configs=True, instantiate=False)
    for name in _UNREAD:
        parser.add_argument(f"--{key}.{name}", type=Any)


def _callbacks(entries: Any, kinds: type | tuple[type, ...]) -> list[Any]:
    """The config's callbacks of the given classes. They are really built, as a subclass may set its own
    arguments.
    """
    entries = entries if isinstance(entries, list) else [entries] if entries else []
    found = ((pydoc.locate(entry.class_path), entry) for entry in entries)
    return [
        cls(**dict(entry.get("init_args") or {}), **(entry.get("dict_kwargs") or {}))
        for cls, entry in found
        if isinstance(cls, type) and issubclass(cls, kinds)
    ]


def data_config(path: str | os.PathLike[str] | None) -> Config:
    """A config of which only the `data` section will be read."""
    return Config(None if path is None else Path(path).resolve())


def read_config(path: str | os.PathLike[str] | None) -> Config:
    if path is None:
        return Config()
    path = Path(path).resolve()
    prefix, run = _run_section(_content(path))
    pl = pytorch_lightning if "pytorch_lightning.callbacks" in repr(run) else lightning.pytorch
    parser, parsed, key = _parsed(path, "trainer", functools.partial(_add_trainer, pl))
    defaults = parser.get_defaults()[key]
    trainer = {name: value for name, value in vars(parsed[key]).items() if value != defaults.get(name)}
    entries = trainer.pop("callbacks", None)
    ours, schedulers = _callbacks(entries, HasOptions), _callbacks(entries, _SCHEDULERS)
    for name, section in run.items():
        if name not in ("model", "data") and isinstance(section, dict) and _OURS & section.keys():
            Warner()(
                f"`{name}` in {path} looks like a callback's arguments, and is not read. Use a checkpoint."
            )
    seed = parsed.get(f"{prefix}seed_everything")
    seed = None if seed is False else 0 if seed is True else seed
    seed = None if seed is None else check_seed(seed, f"In {path}, seed_everything")
    plain = {name: value for name, value in trainer.items() if name not in _UNREAD}
    options = ours[0].seed_options if ours else None
    return Config(path, seed, plain, options, schedulers[0].scheduling if schedulers else None)
