"""Copies a dataset within a process, as nearly as can be as a fork would.

`copy.deepcopy` would load a memory map, part a value that processes are meant to share, and leave a
closure pointing at the original. So this goes through pickle, which asks about each object.
"""

import io
import mmap
import pickle
import threading
import types
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.edges import is_trainer
from lightning_seeds.generators.registry import package_of
from lightning_seeds.generators.search import GLOBALS

_NEVER_COPIED = (
    *(type, types.ModuleType, types.CodeType, mmap.mmap, torch.nn.Parameter),
    *(type(threading.Lock()), type(threading.RLock())),
)
# Their objects are immutable, or stand for something outside the process.
_SHARED_PACKAGES = frozenset({"multiprocessing", "pyarrow", "logging"})
_ORIGINALS: ContextVar[list[Any]] = ContextVar("originals")


def _original(number: int) -> Any:
    return _ORIGINALS.get()[number]


def _tensor(number: int) -> torch.Tensor:
    tensor: torch.Tensor = _original(number).detach().clone()
    return tensor


def _cell() -> types.CellType:
    return types.CellType()


def _fill(cell: types.CellType, contents: list[Any]) -> None:
    (cell.cell_contents,) = contents


def _function(number: int, cells: tuple[types.CellType, ...]) -> types.FunctionType:
    old = _original(number)
    new = types.FunctionType(old.__code__, old.__globals__, old.__name__, old.__defaults__, cells)
    new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, old.__qualname__
    vars(new).update(vars(old))
    return new


_OURS = (_original, _tensor, _cell, _fill, _function)


def _is_shared(obj: Any) -> bool:
    cls = type(obj)
    if issubclass(cls, _NEVER_COPIED) or package_of(cls) in _SHARED_PACKAGES or is_trainer(cls):
        return True
    if issubclass(cls, torch.Tensor):
        return bool(obj.layout == torch.strided and obj.is_shared())  # as all on a GPU are
    if issubclass(cls, np.ndarray):
        owner = obj
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        return not obj.flags.writeable or isinstance(getattr(owner, "obj", owner), mmap.mmap)
    return any(obj is generator for generator in GLOBALS.values())


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.originals: list[Any] = []

    def _number(self, obj: Any) -> int:
        self.originals.append(obj)
        return len(self.originals) - 1

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is types.CellType:  # it is made empty and filled later, since its contents may hold it
            try:
                return _cell, (), [obj.cell_contents], None, None, _fill
            except ValueError:
                return _cell, ()
        if cls is types.FunctionType and obj in _OURS:
            return NotImplemented
        if cls is types.FunctionType and obj.__closure__:
            return _function, (self._number(obj), obj.__closure__)
        if cls is types.MethodType:  # pickle would look it up by its name
            return types.MethodType, (obj.__func__, obj.__self__)
        if cls is types.FunctionType or _is_shared(obj):
            return _original, (self._number(obj),)
        return (_tensor, (self._number(obj),)) if cls is torch.Tensor else NotImplemented


def clones(value: Any, count: int, what: str) -> list[Any]:
    """`count` copies of `value`. Within each, what was one object stays one."""
    if not count:
        return []
    pickler = _Pickler(file := io.BytesIO())
    token = _ORIGINALS.set(pickler.originals)
    try:
        pickler.dump(value)
        return [pickle.loads(file.getbuffer()) for _ in range(count)]
    except Exception as error:
        raise SeedError(
            f"{what} cannot be copied for its logical workers: {error}. Open files and connections in "
            "__iter__, or leave them out in __getstate__. Or give each logical worker a process of its own "
            "with num_workers."
        ) from error
    finally:
        _ORIGINALS.reset(token)
