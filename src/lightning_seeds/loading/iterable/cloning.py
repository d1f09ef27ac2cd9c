"""Copies a dataset for each logical worker, as nearly as possible as a fork would.

The copies define draws: logical workers must give the batches that real ones would. `copy.deepcopy` will not
do. It would load a memory map, duplicate a value that processes are meant to share, and leave a closure
pointing at the original. Pickle lets us decide for each object, so the copy goes through an in-memory pickle,
and the objects that must not be copied go past it in a list.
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
# The objects of these packages are immutable, or stand for something outside the process.
_SHARED_PACKAGES = frozenset({"multiprocessing", "pyarrow", "logging"})
_VIEWS = {type(getattr({}, name)()): name for name in ("keys", "values", "items")}
_CACHED = type(functools.cache(print))
# A class that defines one of these has a say in how it is copied.
_PROTOCOL = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__", "__new__")
# For the copy that is being made: the objects that did not go through pickle, and a memo for its tensors.
_BYPASSED: ContextVar[tuple[list[Any], dict[int, Any]]] = ContextVar("bypassed")


# The pickle calls the next functions to build a copy. `number` is a position in the bypassed objects.


def _original(number: int) -> Any:
    return _BYPASSED.get()[0][number]


def _copy_tensor(number: int) -> Any:
    # The shared memo keeps views of one storage together.
    return copy.deepcopy(_original(number), _BYPASSED.get()[1])


def _copy_function(number: int, cells: Any) -> types.FunctionType:
    old = _original(number)
    new = types.FunctionType(old.__code__, old.__globals__, old.__name__, None, cells)
    new.__qualname__, new.__module__ = old.__qualname__, old.__module__
    vars(new).update(vars(old))
    return new


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _view(mapping: Any, name: str) -> Any:
    return getattr(mapping, name)()


def _blank(cls: type) -> Any:
    """An empty instance of `cls` that has no finaliser.

    A real worker's objects are never finalised, and a copy's `__del__` would close what the original uses.
    """
    return object.__new__(_unfinalised(cls) if hasattr(cls, "__del__") else cls)


def _set_all(obj: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(obj, name, value)


def _fill(obj: Any, values: dict[str, Any]) -> None:
    object.__getattribute__(obj, "__dict__").update(values)


@functools.lru_cache(maxsize=256)
def _unfinalised(cls: type) -> type:
    return derive(cls)


@functools.lru_cache(maxsize=4096)
def _is_only_attributes(cls: type) -> bool:
    """Whether an instance has no say in how it is copied, and no state but its attributes."""
    return not any(
        name in vars(base) or vars(base).get("__slots__") for base in cls.__mro__[:-1] for name in _PROTOCOL
    )


def _is_shared(obj: Any) -> bool:
    """Whether all copies get `obj` itself, as forked workers would share it or never change it."""
    cls = type(obj)
    if issubclass(cls, _NEVER_COPIED) or package_of(cls) in _SHARED_PACKAGES or is_trainer(cls):
        return True
    # Copying a GPU's generator reads its state, which a forked process must not do.
    if is_lost_in_fork(obj):
        return True
    if issubclass(cls, torch.Tensor):
        # A tensor on a GPU counts as shared too.
        return bool(obj.requires_grad or (obj.layout == torch.strided and obj.is_shared()))
    if issubclass(cls, np.ndarray):
        owner = obj
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        return not obj.flags.writeable or isinstance(getattr(owner, "obj", owner), mmap.mmap)
    # A bare `object()` is a sentinel that is compared by identity.
    return cls is object or any(obj is generator for generator in GLOBALS.values())


def _array(obj: Any) -> Any:
    """Pickle a view of a NumPy array as a view of the copied base."""
    base = obj.base
    if type(base) is not np.ndarray or not base.flags.c_contiguous or obj.dtype.hasobject or not obj.size:
        return NotImplemented
    return np.ndarray, (obj.shape, obj.dtype, base, obj.ctypes.data - base.ctypes.data, obj.strides)


class _Pickler(pickle.Pickler):
    """Pickles what a fork would copy, including closures and classes that pickle cannot look up by name.

    An object's contents may lead back to it, so it is first made empty and then filled.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.originals: list[Any] = []

    def _number(self, obj: Any) -> int:
        self.originals.append(obj)
        return len(self.originals) - 1

    def _function(self, obj: types.FunctionType) -> Any:
        """Share a function, unless its closure or its defaults hold something that can change."""
        if obj.__globals__ is globals():  # It is one of those that build the copy, and goes by its name.
            return NotImplemented
        defaults = (*(obj.__defaults__ or ()), *(obj.__kwdefaults__ or {}).values())
        if not obj.__closure__ and all(is_inert(type(value)) for value in defaults):
            return _original, (self._number(obj),)
        held = {"__defaults__": obj.__defaults__, "__kwdefaults__": obj.__kwdefaults__}
        return _copy_function, (self._number(obj), obj.__closure__), held, None, None, _set_all

    def reducer_override(self, obj: Any) -> Any:
        cls: Any = type(obj)
        if cls is types.FunctionType:
            return self._function(obj)
        if cls is types.CellType:
            try:
                held = {"cell_contents": obj.cell_contents}
            except ValueError:  # The cell is empty.
                held = {}
            return types.CellType, (), held, None, None, _set_all
        # Pickle would look the method up by its name, which may give another.
        if cls is types.MethodType:
            return types.MethodType, (obj.__func__, obj.__self__)
        if cls is _CACHED:
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if cls in _VIEWS:
            # A view must follow the copy of its dict. Its `mapping` is only a read-only proxy, so the garbage
            # collector is the one way to get at the dict itself.
            return _view, (*gc.get_referents(obj), _VIEWS[cls])
        if _is_shared(obj):
            return _original, (self._number(obj),)
        if cls is torch.Tensor:
            return _copy_tensor, (self._number(obj),)
        if cls is np.ndarray:
            return _array(obj)
        attributes = None if issubclass(cls, type) else instance_dict(obj)
        # A LightningModule would drop its Trainer, which it has in a forked worker.
        if attributes is not None and (
            _is_only_attributes(cls) or is_trainer(type(attributes.get("_trainer")))
        ):
            return _blank, (cls,), attributes, None, None, _fill
        return NotImplemented


def _load(data: memoryview, originals: list[Any]) -> Any:
    token = _BYPASSED.set((originals, {}))
    try:
        return pickle.loads(data)
    finally:
        _BYPASSED.reset(token)


def clones(value: Any, count: int, what: str) -> list[Any]:
    """Make `count` copies of `value`. Within each copy, what was one object stays one.

    `what` names the value in the error, if it cannot be copied.
    """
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
