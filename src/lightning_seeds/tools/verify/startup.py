"""Wraps a few of Lightning's methods in each process of a run, as soon as the script has imported Lightning.

`launch` puts a copy of this file on the path as `sitecustomize`, which Python imports before the script. The
script therefore runs as it always does, with its own `__main__` and `sys.argv`, and so do the ranks that
Lightning starts. This file imports neither Lightning nor our package until the script needs them, since a
script may set environment variables that those read.
"""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def _wrapped(original: Callable[..., Any], wrapper: str) -> Callable[..., Any]:
    """A method that sends its calls to the function of `wrappers` with that name."""

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        wrappers = importlib.import_module("lightning_seeds.tools.verify.wrappers")
        return getattr(wrappers, wrapper)(original, *args, **kwargs)

    return method


def _import_and_wrap(execute: Callable[[ModuleType], None], pl: ModuleType) -> None:
    execute(pl)
    trainer, strategy = pl.Trainer, pl.strategies.Strategy
    trainer.__init__ = _wrapped(trainer.__init__, "create_trainer")
    trainer.fit = _wrapped(trainer.fit, "fit")
    trainer.save_checkpoint = _wrapped(trainer.save_checkpoint, "only_in_our_folder")
    strategy.remove_checkpoint = _wrapped(strategy.remove_checkpoint, "only_in_our_folder")
    trainer.checkpoint_callbacks = property(_wrapped(trainer.checkpoint_callbacks.fget, "without_ours"))
    # A script may use a logger before any Trainer has it. Each of Lightning's records through `experiment`.
    for logger in vars(pl.loggers).values():
        if isinstance(logger, type) and hasattr(logger, "experiment"):
            logger.experiment = property(_wrapped(lambda logger: None, "experiment"))


class _Finder:
    """Lets Python's own finders locate Lightning's two packages, and adds our step to their import."""

    def find_spec(self, name: str, *where: Any) -> ModuleSpec | None:
        if name not in ("lightning.pytorch", "pytorch_lightning"):
            return None
        specs = (finder.find_spec(name, *where) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if spec:
            spec.loader.exec_module = functools.partial(_import_and_wrap, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    # The environment may have a `sitecustomize` of its own, which this one has hidden.
    sys.path.remove(os.path.dirname(__file__))
    if (hidden := PathFinder.find_spec(__name__)) and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
