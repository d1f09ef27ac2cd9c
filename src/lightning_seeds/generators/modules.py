"""Finds the generators that the user's own modules and classes hold.

A dataset can get to `augment.rng` through an imported function, a dotted name, a registry or an import inside
a method. Following names through code would always miss one of those ways. So these generators are treated
like the global ones, and are seeded whether or not the code at hand uses them.
"""

import collections
import contextvars
import functools
import gc
import sys
import threading
import types
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_seeds.generators import edges, own_code, records
from lightning_seeds.generators.adapters.torch import is_lost_in_fork
from lightning_seeds.generators.edges import Edge
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import Adapter, adapter_for, package_of
from lightning_seeds.generators.search import GLOBALS, Watch

_MOST_OBJECTS = 20_000  # below one module or other root
_MOST_UNSET = 256  # variables that are None, and are watched in case a generator is put there
_CACHE = type(functools.cache(print))


class _Node(NamedTuple):
    """An object that the walk has reached. `way` has the variables that lead there."""

    path: str
    value: Any
    way: tuple[Watch, ...] = ()


def _generator_adapter(obj: Any) -> Adapter | None:
    adapter = adapter_for(type(obj))
    return adapter if adapter and adapter.get_state and not is_lost_in_fork(obj) else None


def _variables(namespace: Mapping[str, Any]) -> Iterator[Edge]:
    """Public names come first, since a notebook's `_` is an alias of whatever it has last shown."""
    for name in sorted(namespace, key=lambda name: (str(name).startswith("_"), str(name))):
        value = edges.unwrapped(namespace.get(name))
        if not str(name).startswith("__") or type(value) is types.FunctionType:
            yield Edge(f".{name}", value, namespace if value is namespace.get(name) else None, name)


@functools.lru_cache(maxsize=4096)
def _is_seeded_elsewhere(cls: type) -> bool:
    """The generators of datasets, loaders and Lightning's own kinds of object are not a module's."""
    is_lightnings = any("lightning" in package_of(base).split("_") for base in cls.__mro__)
    return is_lightnings or issubclass(cls, (Dataset, DataLoader, Sampler))


def _named(obj: Any, own: Container[str]) -> Iterable[Edge]:
    """What `obj` holds under names that are the same in each process. `own` has the user's modules."""
    cls: type = type(obj)
    if issubclass(cls, type):
        return _variables(vars(obj)) if vars(obj).get("__module__") in own else ()
    if cls is types.FunctionType:  # its global variables are those of a module, which is walked anyway
        return (e for e in edges.attribute_edges(obj) if not e.is_shared) if obj.__module__ in own else ()
    if edges.is_inert(cls) or _is_seeded_elsewhere(cls) or issubclass(cls, threading.local):
        return ()
    if (size := records.size_of(obj)) is not None:
        items = edges.contents(obj) if size <= records.SMALL and not issubclass(cls, (set, frozenset)) else ()
        # A dict with other keys than text is a cache, as by the process id.
        is_cache = isinstance(items, dict) and not all(type(key) is str for key in items)
        return () if is_cache else edges.item_edges(items)
    if (owner := edges.bound_to(obj)) is not None:
        return [Edge("", owner)]
    # Of a library's objects only those that can be called, as transforms are. An Optuna study stays closed.
    if cls.__module__ in own or callable(obj) or cls is types.SimpleNamespace:
        return (edge for edge in edges.attribute_edges(obj) if not edge.is_code)
    return ()


def _anything(obj: Any, own: Container[str]) -> Iterable[Edge]:
    """As `_named`, and also what is in caches, thread-local storage and the methods of datasets."""
    cls = type(obj)
    if cls is _CACHE:
        return (Edge("()", held) for held in gc.get_referents(obj))
    if issubclass(cls, threading.local):
        return _variables(vars(obj))
    if cls is contextvars.ContextVar:
        return [Edge(".get()", obj.get(None))]
    if issubclass(cls, dict) and dict.__len__(obj) <= records.SMALL:
        return edges.item_edges(edges.contents(obj))
    is_closed = edges.is_inert(cls) or adapter_for(cls) or records.size_of(obj) is not None
    if is_closed or cls is types.FunctionType or edges.bound_to(obj) is not None:
        return _named(obj, own)
    return [*(edge for edge in edges.attribute_edges(obj) if not edge.is_code), Edge("", cls)]


def _walk(
    first: Iterable[_Node], own: Container[str], seen: dict[int, Any], *, hidden: bool
) -> Iterator[_Node]:
    """The generators at and below `first`, nearest first, and the variables that are still None."""
    queue, left = collections.deque(first), _MOST_OBJECTS
    while queue and left:
        path, value, way = node = queue.popleft()
        if value is None or _generator_adapter(value):
            yield node
        elif id(value) not in seen:
            seen[id(value)], left = value, left - 1
            queue.extend(_children(path, way, (_anything if hidden else _named)(value, own)))


def _children(path: str, way: tuple[Watch, ...], found: Iterable[Edge]) -> Iterator[_Node]:
    for edge in found:
        if edge.value is None or issubclass(type(edge.value), type) or not edges.is_inert(type(edge.value)):
            step = (
                () if edge.holder is None else (Watch(path + edge.label, edge.holder, edge.key, edge.value),)
            )
            yield _Node(path + edge.label, edge.value, (*way, *step))


def _top_level(key: str, module: Any) -> Iterator[_Node]:
    return _children(own_code.stable_name(key, module), (), _variables(edges.instance_dict(module) or {}))


class _Result(NamedTuple):
    """What the walks so far have found. Its paths begin with a module's name."""

    version: int = 0
    imported: int = 0  # the length of `sys.modules` then
    modules: frozenset[str] = frozenset()
    generators: tuple[_Node, ...] = ()
    unset: tuple[Watch, ...] = ()

    def watches(self) -> list[Watch]:
        return [*(watch for node in self.generators for watch in node.way), *self.unset]

    def with_new_modules(self) -> "_Result":
        imported, own, seen = len(sys.modules), own_code.own_modules(), dict[int, Any]()
        new = (_top_level(key, module) for key, module in own.items() if key not in self.modules)
        nodes = [node for first in new for node in _walk(first, own, seen, hidden=False)]
        aliases = {id(None), *map(id, GLOBALS.values())}
        generators = (*self.generators, *(node for node in nodes if id(node.value) not in aliases))
        unset = [*self.unset, *(watch for node in nodes for watch in node.way[-1:] if watch.expected is None)]
        unset.sort(key=lambda watch: watch.path.count("."))  # a module's own variables are the likeliest
        return _Result(self.version, imported, frozenset(own), generators, tuple(unset[:_MOST_UNSET]))


class ModuleGenerators:
    """Keeps the result. A process has one, since all its loaders and models see the same modules."""

    def __init__(self) -> None:
        self.version, self._result = 0, _Result()

    def forget(self) -> None:
        """Have all modules walked again. The watches do not see a variable that is new."""
        self.version += 1

    def _current(self) -> _Result:
        result = self._result
        if any(watch.has_tripped() for watch in result.watches()):
            self.forget()
        if result.version != self.version:
            result = _Result(self.version)
        self._result = result = result if result.imported == len(sys.modules) else result.with_new_modules()
        return result

    def look_up(self, prefix: str) -> tuple[list[GeneratorRef], list[Watch]]:
        """The generators, and the places where one may appear or be replaced. Paths begin with `prefix`."""
        result, refs = self._current(), dict[int, GeneratorRef]()
        for path, obj, _ in result.generators:
            if adapter := _generator_adapter(obj):
                holder = path.rpartition(".")[0]
                new = GeneratorRef([], obj, adapter, False, holder, is_global=True, in_module=path)
                refs.setdefault(id(obj), new).paths.append(f"{prefix}.{path}")
        return list(refs.values()), [w._replace(path=f"{prefix}.{w.path}") for w in result.watches()]


MODULES = ModuleGenerators()


def hidden_generators(roots: Mapping[str, Any]) -> list[GeneratorRef]:
    """All generators that can be seen from `roots` and the user's modules, also where none can be seeded.

    The installed packages that define `roots` count too, as a project may have been installed with pip.
    """
    packages = {package_of(type(root)) for root in roots.values()}
    modules = own_code.own_modules() | {
        key: module
        for key, module in sys.modules.copy().items()
        if key.partition(".")[0] in packages and not edges.is_framework(key)
    }
    starts = [[_Node(path, root)] for path, root in roots.items()]
    starts += [list(_top_level(key, module)) for key, module in modules.items()]
    seen: dict[int, Any] = {}
    found: dict[int, GeneratorRef] = {}
    for path, value, _ in (node for start in starts for node in _walk(start, modules, seen, hidden=True)):
        if adapter := _generator_adapter(value):
            found.setdefault(id(value), GeneratorRef([path], value, adapter))
    return list(found.values())
