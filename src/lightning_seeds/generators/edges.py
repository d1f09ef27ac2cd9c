"""Lists what one object refers to: its items, its attributes, its closure and what its methods use.

None of the object's own code runs here. A property may load a file, and a `__getattr__` may do anything.
"""

import collections
import functools
import itertools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_seeds.generators.registry import adapter_for, package_of

SEQUENCES = (list, tuple, collections.deque, set, frozenset)
_ATOMS = (
    *(int, float, complex, str, bytes, bytearray, range, slice, type(None), type, types.ModuleType),
    *(types.GeneratorType, property, torch.Tensor, torch.optim.Optimizer),
)
# These packages store data or run infrastructure. Their objects refer to very many others, and to no
# generator that a pipeline draws from.
_INERT_PACKAGES = frozenset(
    {"numpy", "pandas", "polars", "pyarrow", "h5py", "xarray", "zarr", "PIL", "numba", "tokenizers"}
    | {"logging", "threading", "multiprocessing", "concurrent", "asyncio", "pathlib", "tempfile", "datetime"}
    | {"fsspec", "botocore", "boto3", "requests", "urllib3", "httpx", "wandb"}
)
# The methods through which a loader or a step runs an object.
_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))


class Edge(NamedTuple):
    """One reference from an object, under the label that a path shows for it."""

    label: str
    value: Any
    holder: Any = None  # if it is not None, `holder.get(key)` reads the value again
    key: Any = None
    is_code: bool = False  # a method or helper of the object, and so not a transform of its own
    is_shared: bool = False  # it is held by a class or a module, and not by the object itself


class Transparent:
    """A wrapper of ours. What it wraps is searched, under the wrapper's own path."""

    inner: Any


class Isolated:
    """The base of what `isolated` returns. It seeds its own generators, so the search stays out of it."""


class _Attributes(NamedTuple):
    """Reads slots and closure cells the way a dict is read."""

    owner: Any

    def get(self, descriptor: Any) -> Any:
        try:
            return descriptor.__get__(self.owner)
        except (AttributeError, ValueError):
            return None


_CELL = vars(types.CellType)["cell_contents"]


@functools.lru_cache(maxsize=4096)
def _closed(cls: type) -> bool:
    """Whether the search stays out of instances of `cls`."""
    if issubclass(cls, _ATOMS) or (package_of(cls) in _INERT_PACKAGES and cls is not np.ndarray):
        return True
    if package_of(cls) == "lightning_seeds":
        return not cls.__module__.startswith("lightning_seeds.demo")
    return is_trainer(cls)


def is_trainer(cls: type) -> bool:
    """Whether it is Lightning's Trainer. It goes by the name, as this package must not import Lightning."""
    return any(b.__name__ == "Trainer" and package_of(b).endswith("lightning") for b in cls.__mro__)


def is_inert(cls: type) -> bool:
    """Whether instances of `cls` are never generators and are never searched."""
    return _closed(cls) and adapter_for(cls) is None


def instance_dict(obj: object) -> dict[str, Any] | None:
    """The same as `vars(obj)`, but past any `__getattribute__`. None if it has no such dict."""
    try:
        attributes = object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        return None
    return attributes if isinstance(attributes, dict) else None


def contents(obj: Any) -> Any:
    """`obj` as a built-in container, past any override in a subclass; None if it is no container."""
    cls = type(obj)
    if cls is np.ndarray:
        return obj.ravel().tolist() if obj.dtype == object else None
    if cls is dict or cls in SEQUENCES:
        return obj
    if issubclass(cls, dict):
        return dict(dict.items(obj))
    return next((list(base.__iter__(obj)) for base in SEQUENCES if issubclass(cls, base)), None)


def _numbers(items: Iterable[Any]) -> Iterator[int]:
    """Each item's number in a path. Isolated transforms do not count, so adding one changes no other path."""
    return itertools.accumulate((not issubclass(type(item), Isolated) for item in items), initial=0)


def item_edges(items: Any) -> Iterator[Edge]:
    if isinstance(items, dict):
        for number, (key, value) in enumerate(list(items.items())):
            label = f"[{key!r}]" if type(key) in (str, int) else f"[#{number}]"
            yield Edge(label, value, items, key)
    else:
        for value, number in zip(values := list(items), _numbers(values), strict=False):
            yield Edge(f"[{number}]", value)


def is_framework(module: object) -> bool:
    """Whether the module of that name is part of Python, torch, NumPy or Lightning."""
    package = str(module).partition(".")[0]
    return package != "__main__" and (
        package in sys.stdlib_module_names or package in ("torch", "numpy", "lightning", "pytorch_lightning")
    )


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    """The global and attribute names that `code` and the functions inside it use.

    This is how a generator in a module's variable gets a path such as `dataset.__getitem__.rng`. That path is
    part of its seeds, so to find it in another way would change released draws. `co_names` is a documented
    attribute, and no bytecode is read.
    """
    inner = (name for c in code.co_consts if isinstance(c, types.CodeType) for name in _names(c))
    return tuple(sorted({*code.co_names, *inner}))


def _function_edges(function: types.FunctionType) -> Iterator[Edge]:
    """Its closure, its defaults, and the variables and helper functions of its module that it names."""
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        holder = _Attributes(cell)
        yield Edge(f".{name}", holder.get(_CELL), holder, _CELL)
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    for name, value in {**defaults, **(function.__kwdefaults__ or {})}.items():
        yield Edge(f".{name}", value)
    if is_framework(function.__module__):
        return
    namespace = function.__globals__
    for name in _names(code):
        if name in namespace:
            value = namespace[name]
            is_code = type(value) is types.FunctionType
            if not is_code or value.__module__ == function.__module__:
                yield Edge(f".{name}", value, namespace, name, is_code, is_shared=True)


@functools.lru_cache(maxsize=4096)
def _class_members(cls: type) -> tuple[tuple[str, Any], ...]:
    """The class's data, its slots and the methods that `_ENTRY_POINTS` may call, as (name, namespace)."""
    homes = {name: base for base in reversed(cls.__mro__) for name in vars(base)}
    spaces = {name: vars(base) for name, base in homes.items() if not is_framework(base.__module__)}
    wanted = {
        name
        for name, space in spaces.items()
        if type(space[name]) is types.MemberDescriptorType
        or not (name.startswith("__") or name == "_abc_impl" or hasattr(type(space[name]), "__get__"))
    }
    pending = list(_ENTRY_POINTS)
    while pending:
        name = pending.pop()
        if name in spaces and name not in wanted and name != "__init__":
            function = unwrapped(spaces[name][name])
            if type(function) is types.FunctionType:
                wanted.add(name)
                pending.extend(_names(function.__code__))
    return tuple((name, spaces[name]) for name in sorted(wanted))


def has_class_state(cls: type) -> bool:
    """Whether the search would follow anything of the class itself."""
    members = (unwrapped(space.get(name)) for name, space in _class_members(cls))
    return not all(type(m) is types.MemberDescriptorType or is_inert(type(m)) for m in members)


def unwrapped(member: Any) -> Any:
    """The function inside a static or class method, or else `member` itself."""
    return member.__func__ if issubclass(type(member), (staticmethod, classmethod)) else member


def _child_edges(children: dict[str, Any]) -> Iterator[Edge]:
    """The children of a module. Those of a `Sequential` are named by their positions, as in a list."""
    names, values = list(children), list(children.values())
    is_list = names == list(map(str, range(len(names))))
    for name, child, label in zip(names, values, _numbers(values) if is_list else names, strict=False):
        yield Edge(f".{label}", child, children, name)


def attribute_edges(obj: Any) -> Iterator[Edge]:
    """Attributes in name order, so that a path does not depend on how the object was built or pickled."""
    cls: type = type(obj)
    if cls is types.FunctionType:
        yield from _function_edges(obj)
    elif issubclass(cls, functools.partial):
        yield Edge(".func", obj.func)
        yield from (Edge(f".args[{i}]", value) for i, value in enumerate(obj.args))
        yield from (Edge(f".{name}", value) for name, value in obj.keywords.items())
    elif cls is types.MethodType:
        yield Edge(".__func__", obj.__func__, is_code=True, is_shared=True)
    attributes = instance_dict(obj) or {}
    hidden: frozenset[str] = frozenset()
    if issubclass(cls, torch.nn.Module):
        hidden = _MODULE_INTERNALS
        if isinstance(children := attributes.get("_modules"), dict):
            yield from _child_edges(children)
    for name in sorted(attributes.keys() - hidden, key=str):
        if "__pl_saved" not in str(name):  # Lightning's copies of a loader's arguments
            yield Edge(f".{name}", attributes[name], attributes, name)
    for name, space in _class_members(cls):
        member = unwrapped(space.get(name))
        if type(member) is types.MemberDescriptorType:
            holder = _Attributes(obj)
            yield Edge(f".{name}", holder.get(member), holder, member)
        elif type(member) is types.FunctionType:
            yield Edge(f".{name}", member, is_code=True, is_shared=True)
        elif name not in attributes:
            yield Edge(f".{name}", member, space, name, is_shared=True)


def layer_settings(obj: Any) -> list[Any] | None:
    """The attributes of one of torch's own layers that has no submodule. None for anything else."""
    if not (issubclass(type(obj), torch.nn.Module) and type(obj).__module__.startswith("torch.nn.")):
        return None
    held = vars(obj)
    return None if held["_modules"] else [held[name] for name in held.keys() - _MODULE_INTERNALS]


def bound_to(obj: Any) -> Any:
    """The object that a bound method belongs to, or None."""
    if type(obj) in (types.MethodType, types.BuiltinMethodType) or "cython_function" in type(obj).__name__:
        return getattr(obj, "__self__", None)
    return None
