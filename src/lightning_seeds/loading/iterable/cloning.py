"""Copies a dataset within a process, as nearly as can be as a fork would.

`copy.deepcopy` would load a memory map, part a value that processes are meant to share, and leave a
closure pointing at the original. So this goes through pickle, which asks about each object.
"""

import copy
import functools
import gc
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
from lightning_seeds.generators.adapters.torch import is_lost_in_fork
from lightning_seeds.generators.edges import instance_dict, is_inert, is_trainer
from lightning_seeds.generators.registry import package_of
from lightning_seeds.generators.search import GLOBALS
from lightning_seeds.loading.torch_private import derive

_NEVER_COPIED = (
    *(type, types.ModuleType, types.CodeType, mmap.mmap, torch.nn.Parameter),
    *(type(threading.Lock()), type(threading.RLock())),
)
# Their objects are immutable, or stand for something outside the process.
_SHARED_PACKAGES = frozenset({"multiprocessing", "pyarrow", "logging"})
_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
_CACHED = type(functools.cache(print))
_PROTOCOL = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__new__")
# For the copy that is being made: the objects that did not go through pickle, and a memo for its tensors.
_ASIDE: ContextVar[tuple[list[Any], dict[int, Any]]] = ContextVar("aside")


class _Make:
    """What a copy is rebuilt with."""

    @staticmethod
    def original(number: int) -> Any:
        return _ASIDE.get()[0][number]

    @staticmethod
    def tensor(number: int) -> Any:
        return copy.deepcopy(_Make.original(number), _ASIDE.get()[1])  # which keeps views on one storage

    @staticmethod
    def function(number: int, cells: Any) -> types.FunctionType:
        old = _Make.original(number)
        new = types.FunctionType(old.__code__, old.__globals__, old.__name__, None, cells)
        new.__qualname__ = old.__qualname__
        vars(new).update(vars(old))
        return new

    @staticmethod
    def cached(function: Any, options: dict[str, Any]) -> Any:
        return functools.lru_cache(**options)(function)

    @staticmethod
    def view(mapping: Any, name: str) -> Any:
        return getattr(mapping, name)()

    @staticmethod
    def blank(cls: type) -> Any:
        """A worker's objects are never finalised. A copy's `__del__` would close what the original uses."""
        return object.__new__(_unfinalised(cls) if hasattr(cls, "__del__") else cls)

    @staticmethod
    def set_all(obj: Any, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(obj, name, value)

    @staticmethod
    def fill(obj: Any, values: dict[str, Any]) -> None:
        object.__getattribute__(obj, "__dict__").update(values)


@functools.lru_cache(maxsize=256)
def _unfinalised(cls: type) -> type:
    return derive(cls)


@functools.lru_cache(maxsize=4096)
def _is_its_dict(cls: type) -> bool:
    """Whether an instance has no say in how it is copied, and no state but its attributes."""
    return not any(
        name in vars(base) or vars(base).get("__slots__") for base in cls.__mro__[:-1] for name in _PROTOCOL
    )


def _is_shared(obj: Any) -> bool:
    cls = type(obj)
    if issubclass(cls, _NEVER_COPIED) or package_of(cls) in _SHARED_PACKAGES or is_trainer(cls):
        return True
    if is_lost_in_fork(obj):  # a copy would have to read its state
        return True
    if issubclass(cls, torch.Tensor):
        return bool(obj.requires_grad or (obj.layout == torch.strided and obj.is_shared()))  # as on a GPU
    if issubclass(cls, np.ndarray):
        owner = obj
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        return not obj.flags.writeable or isinstance(getattr(owner, "obj", owner), mmap.mmap)
    return cls is object or any(obj is generator for generator in GLOBALS.values())  # the first is a marker


def _array(obj: Any) -> Any:
    """A view stays one."""
    base = obj.base
    if type(base) is not np.ndarray or not base.flags.c_contiguous or obj.dtype.hasobject or not obj.size:
        return NotImplemented
    return np.ndarray, (obj.shape, obj.dtype, base, obj.ctypes.data - base.ctypes.data, obj.strides)


class _Pickler(pickle.Pickler):
    """What may lead back to an object is filled in after that has been made."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.originals: list[Any] = []

    def _number(self, obj: Any) -> int:
        self.originals.append(obj)
        return len(self.originals) - 1

    def _function(self, obj: types.FunctionType) -> Any:
        if obj is getattr(_Make, obj.__name__, None):
            return NotImplemented
        defaults = (*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values())
        if not obj.__closure__ and all(is_inert(type(value)) for value in defaults):
            return _Make.original, (self._number(obj),)
        held = {"__defaults__": obj.__defaults__, "__kwdefaults__": obj.__kwdefaults__}
        return _Make.function, (self._number(obj), obj.__closure__), held, None, None, _Make.set_all

    def reducer_override(self, obj: Any) -> Any:
        cls: Any = type(obj)
        if cls is types.FunctionType:
            return self._function(obj)
        if cls is types.CellType:
            held = dict(zip(["cell_contents"], gc.get_referents(obj), strict=False))  # it may be empty
            return types.CellType, (), held, None, None, _Make.set_all
        if cls is types.MethodType:  # pickle would look it up by its name
            return types.MethodType, (obj.__func__, obj.__self__)
        if cls is _CACHED:
            return _Make.cached, (obj.__wrapped__, obj.cache_parameters())
        if cls in _VIEWS:
            return _Make.view, (*gc.get_referents(obj), _VIEWS[cls])
        if obj is not _Make and _is_shared(obj):
            return _Make.original, (self._number(obj),)
        if cls is torch.Tensor:
            return _Make.tensor, (self._number(obj),)
        if cls is np.ndarray:
            return _array(obj)
        attributes = None if issubclass(cls, type) else instance_dict(obj)
        # A LightningModule would drop its Trainer, which it has in a forked worker.
        if attributes is not None and (_is_its_dict(cls) or is_trainer(type(attributes.get("_trainer")))):
            return _Make.blank, (cls,), attributes, None, None, _Make.fill
        return NotImplemented


def _load(data: memoryview, originals: list[Any]) -> Any:
    token = _ASIDE.set((originals, {}))
    try:
        return pickle.loads(data)
    finally:
        _ASIDE.reset(token)


def clones(value: Any, count: int, what: str) -> list[Any]:
    """`count` copies of `value`. Within each, what was one object stays one."""
    if not count:
        return []
    pickler = _Pickler(file := io.BytesIO())
    try:
        pickler.dump(value)
        return [_load(file.getbuffer(), pickler.originals) for _ in range(count)]
    except Exception as error:
        raise SeedError(
            f"{what} cannot be copied for its logical workers: {error}. Make that object in __iter__, as "
            "for an open file, or leave it out in __getstate__. Or give each logical worker a process of its "
            "own with num_workers."
        ) from error
