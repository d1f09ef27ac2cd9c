"""Looks for generators in one module: in its variables, its classes, its functions' closures and its objects.

This is narrower than the search in `search.py`. A script's variables may refer to anything, so the walk
enters only the user's own objects and those that can be called. It leaves datasets and models to the search.
"""

import collections
import contextlib
import contextvars
import functools
import gc
import sys
import threading
import types
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from torch.utils.data import DataLoader, Dataset, Sampler

from lightning_seeds.generators import edges, own_code, records
from lightning_seeds.generators.edges import Edge
from lightning_seeds.generators.registry import adapter_for, package_of
from lightning_seeds.generators.search import GLOBALS, Watch, changed

_MOST_OBJECTS = 20_000  # in one walk
_CACHE = type(functools.cache(print))


class Node(NamedTuple):
    """An object that a walk has reached. `way` has the variables that lead there."""

    path: str
    value: Any
    way: tuple[Watch, ...] = ()


def is_generator(obj: object) -> bool:
    """Whether it is a generator with a state, other than the three global ones."""
    adapter = adapter_for(type(obj))
    return bool(adapter and adapter.get_state) and not any(obj is known for known in GLOBALS.values())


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


def _is_cache(obj: Any) -> bool:
    """Whether its contents may have other paths in another process, as those of a dict by process id do.

    A generator in such a place cannot be seeded, because its path is part of its seeds.
    """
    if issubclass(type(obj), dict):
        return dict.__len__(obj) <= records.SMALL and not all(type(key) is str for key in dict.keys(obj))
    return issubclass(type(obj), (_CACHE, threading.local, contextvars.ContextVar))


def _named(obj: Any, is_own: Callable[[str], bool]) -> Iterable[Edge]:
    """What `obj` holds under paths that are equal in all processes. `is_own` says which modules to enter."""
    cls: type = type(obj)
    if issubclass(cls, type):
        return _variables(vars(obj)) if is_own(str(vars(obj).get("__module__"))) else ()
    if cls is types.FunctionType:  # its global variables are those of a module, which is walked anyway
        is_plain = not (obj.__closure__ or obj.__defaults__ or obj.__kwdefaults__ or vars(obj))
        held = () if is_plain or not is_own(str(obj.__module__)) else edges.attribute_edges(obj)
        return (edge for edge in held if not edge.is_shared)
    if edges.is_inert(cls) or _is_seeded_elsewhere(cast(Hashable, cls)) or _is_cache(obj):
        return ()
    if (size := records.size_of(obj)) is not None:
        is_data = size > records.SMALL or issubclass(cls, (set, frozenset))
        return () if is_data else edges.item_edges(edges.contents(obj))
    if (owner := edges.bound_to(obj)) is not None:
        return [Edge("", owner)]
    # A library's object is entered only if it can be called, as a transform can. Others, such as an Optuna
    # study, hold generators that are not ours to seed.
    if is_own(str(cls.__module__)) or callable(obj) or cls is types.SimpleNamespace:
        return (edge for edge in edges.attribute_edges(obj) if not edge.is_code)
    return ()


def _anything(obj: Any) -> Iterable[Edge]:
    """As `_named`, and also what is in caches and in datasets."""
    cls: type = type(obj)
    if cls is _CACHE:
        # `functools.cache` has no other way to show its values. Only a warning depends on this, and no draw.
        return (Edge("()", held) for held in gc.get_referents(obj))
    if issubclass(cls, threading.local):
        return _variables(vars(obj))
    if cls is contextvars.ContextVar:
        return [Edge(".get()", obj.get(None))]
    if _is_cache(obj):
        return edges.item_edges(edges.contents(obj))
    is_closed = edges.is_inert(cls) or adapter_for(cls) or records.size_of(obj) is not None
    if is_closed or cls is types.FunctionType or edges.bound_to(obj) is not None:
        return _named(obj, own_code.is_own)
    return [*(edge for edge in edges.attribute_edges(obj) if not edge.is_code), Edge("", cls)]


def _below(parent: Node, found: Iterable[Edge]) -> Iterator[Node]:
    """A node for each of the edges `found` that is worth following."""
    for label, value, holder, key, *_ in found:
        if value is None or issubclass(type(value), type) or not edges.is_inert(type(value)):
            step = () if holder is None else (Watch(parent.path + label, holder, key, value),)
            yield Node(parent.path + label, value, (*parent.way, *step))


def _walk(first: Iterable[Node], follow: Callable[[Any], Iterable[Edge]]) -> Iterator[Node]:
    """The nodes at and below `first`, nearest first. A generator or a None comes once for each path to it."""
    queue, seen = collections.deque(first), dict[int, Any]()
    while queue and len(seen) < _MOST_OBJECTS:
        node = queue.popleft()
        if node.value is None or is_generator(node.value):
            yield node
        elif id(node.value) not in seen:
            seen[id(node.value)] = node.value
            yield node
            queue.extend(_below(node, follow(node.value)))


def generators_below(roots: Iterable[Node], data: Container[int]) -> list[Node]:
    """All generators below `roots`, even in caches. `data` has the ids of containers that hold none."""
    reached = _walk(roots, lambda obj: () if id(obj) in data else _anything(obj))
    return [node for node in reached if is_generator(node.value)]


def _is_imported(value: Any, key: str) -> bool:
    """Whether it is a class or a function that another module defines, and holds under its name."""
    if not issubclass(type(value), (type, types.FunctionType)) or value.__module__ == key:
        return False
    return (edges.instance_dict(sys.modules.get(value.__module__)) or {}).get(value.__name__) is value


class ModuleWalk:
    """What was found in one module. Its paths begin with the module's name.

    It must not keep alive what the user deletes, such as a loaded checkpoint. So it holds generators and
    caches, and only weak references to the other objects.
    """

    def __init__(self, key: str, module: object) -> None:
        self.generators: list[Node] = []
        self.caches: list[Node] = []  # including empty dicts, which may become caches
        self.unset: list[Watch] = []  # variables that are None, and may get a generator on first use
        self._owners: list[weakref.ref[Any]] = []  # classes and objects, which may gain attributes
        package = key.partition(".")[0]

        def follow(obj: Any) -> Iterable[Edge]:
            return _named(obj, lambda name: name.partition(".")[0] == package or own_code.is_own(name))

        own = (e for e in _variables(edges.instance_dict(module) or {}) if not _is_imported(e.value, key))
        for node in _walk(_below(Node(own_code.stable_name(key, module), module), own), follow):
            value = node.value
            if value is None:
                self.unset += [watch for watch in node.way[-1:] if watch.expected is None]
            elif is_generator(value):
                self.generators.append(node)
            elif _is_cache(value) or (type(value) is dict and not value):
                self.caches.append(Node(node.path, value))
            elif issubclass(type(value), type) or edges.instance_dict(value) is not None:
                with contextlib.suppress(TypeError):
                    self._owners.append(weakref.ref(value))
        self._shape = self._shape_of(module)

    def _shape_of(self, module: object) -> list[object]:
        """A summary that changes when a variable, an attribute or an entry is added. It is quick to make."""
        variables = list((edges.instance_dict(module) or {}).values())
        sizes = [len(value) for value in variables if type(value) in (dict, list)]
        attributes = [len(vars(owner)) for ref in self._owners if (owner := ref()) is not None]
        return [id(module), list(map(id, variables)), sizes, attributes]

    def watches(self) -> list[Watch]:
        return [*(watch for node in self.generators for watch in node.way), *self.unset]

    def still_holds(self, module: object) -> bool:
        """Whether the module seems to be as this walk found it."""
        return self._shape == self._shape_of(module) and not changed(self.watches())
