"""Searches an object, such as a dataset or a model, for the generators that it holds.

The search is breadth-first, so each generator is found under its shortest path, such as
`dataset.transform.rng`. That path is part of the generator's seeds: a change to what the search follows, or
in which order, changes users' draws. `edges.py` says what one object refers to, and `records.py` which
large containers need not be entered.
"""

from __future__ import annotations

import inspect
import random
import re
import sys
import types
from collections import deque
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset, Sampler

from lightning_seeds.errors import any_member, with_cause
from lightning_seeds.generators import edges, records
from lightning_seeds.generators.adapters.torch import ALL_GPUS
from lightning_seeds.generators.edges import Edge
from lightning_seeds.generators.records import SMALL
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import (
    Adapter,
    Structure,
    adapter_for,
    adapter_version_warning,
    imported_module_adapters,
    package_of,
)
from lightning_seeds.generators.settings import Settings, matches

MOST_DEPTH = 200
MOST_OBJECTS = 500_000
WALKED_UP_TO = 20_000  # items of one container that are visited one by one
SCANNED_UP_TO = 200_000  # items of one container that `records.is_plain_data` reads

# The functions of `random` and of `np.random` are methods of one generator each.
GLOBALS: dict[str, Any] = {
    "python": edges.bound_to(random.getstate),
    "numpy": edges.bound_to(np.random.get_state),
    "torch": torch.default_generator,
}
_GLOBALS_BY_ID = {id(obj): obj for obj in GLOBALS.values()}
_TRANSFORM_NAME = re.compile("transform|augment|mask|collate", re.IGNORECASE)
_ORDER_NAME = re.compile("shuffl|sampler|shard", re.IGNORECASE)


class Watch(NamedTuple):
    """A place where a generator may appear or be replaced.

    `holder.get(key)` was `expected` during the search. If `key` is None, `len(holder)` was.
    """

    path: str
    holder: Any
    key: Any
    expected: Any


def changed(watches: Iterable[Watch]) -> list[Watch]:
    """The watches whose places are no longer as the search found them."""
    return [
        watch
        for watch in watches
        if (
            len(watch.holder) != watch.expected
            if watch.key is None
            else watch.holder.get(watch.key) is not watch.expected
        )
    ]


class _Holder(NamedTuple):
    """An object with an adapter, on the way to a generator. Its adapter may declare scopes below it."""

    path: str
    scopes: Mapping[str, str]
    structure: Structure

    def covers(self, inside: str, path: str) -> bool:
        """Whether the pattern `inside`, which is relative to this object, names `path`."""
        return matches(f"{self.path}.{inside}", path) if inside else self.path == path


class _Node(NamedTuple):
    """An object that the search has reached, and how."""

    path: str
    edge: Edge
    parent: _Node | None = None
    depth: int = 0
    in_transform: bool = False  # see `GeneratorRef`
    pipeline: str = ""  # likewise
    holders: tuple[_Holder, ...] = ()  # the outermost first
    in_records: bool = False  # it lies in a large container of data, where nothing is watched

    @property
    def scope(self) -> str | None:
        """What the adapters on the way declare for this path. The outermost wins."""
        scope, is_fixed = None, False
        for holder in self.holders:
            for inside, declared in holder.scopes.items():
                if scope is None and holder.covers(inside, self.path):
                    scope = declared
            for inside in holder.structure.fixed:
                is_fixed |= holder.covers(inside, self.path)
        return "off" if is_fixed and (scope == "shared" or not self.in_transform) else scope


def global_generators(prefix: str) -> list[GeneratorRef]:
    """The process-wide generators: Python's, NumPy's, torch's, and those of imported libraries."""
    entries = [(name, obj, adapter_for(type(obj))) for name, obj in GLOBALS.items()]
    entries += [(name, sys.modules[name], adapter) for name, adapter in imported_module_adapters()]
    return [
        GeneratorRef([f"{prefix}.{name}"], obj, adapter, declared=adapter.scopes.get(""), is_global=True)
        for name, obj, adapter in entries
        if adapter
    ]


def device_generators(prefix: str) -> list[GeneratorRef]:
    """The generators of all GPUs, as one, if this process has started CUDA. A forked worker never has."""
    if not torch.cuda.is_initialized():
        return []
    return [GeneratorRef([f"{prefix}.device"], torch.cuda, ALL_GPUS, is_global=True)]


def _is_bare_layer(obj: Any) -> bool:
    """Whether it is one of torch's layers and holds only numbers. A model may have thousands of those."""
    return (settings := edges.layer_settings(obj)) is not None and records.are_values(settings)


def _is_concatenation(obj: Any) -> bool:
    """Whether each row of it comes from one of its `datasets`, so that those are not read in step."""
    if issubclass(type(obj), (ConcatDataset, ChainDataset)):
        return True
    members = (edges.instance_dict(obj) or {}).get("datasets")
    try:
        return isinstance(members, list) and len(obj) == sum(map(len, members))
    except (TypeError, NotImplementedError):
        return False


def _in_transform(parent: _Node, edge: Edge) -> bool:
    """Whether the object at `edge` seems to transform rows, and not to decide their order.

    This matters for an iterable dataset, whose workers must agree on the order and differ in the rest.
    """
    cls = type(edge.value)
    if issubclass(cls, IterableDataset):
        return False
    adapter = adapter_for(cls)
    if parent.in_transform or edge.is_code or (adapter and adapter.get_state):
        return parent.in_transform
    if (owner := edges.bound_to(edge.value)) is not None:
        return _in_transform(parent, edge._replace(value=owner))
    if _TRANSFORM_NAME.search(edge.label):
        return True
    is_function = cls is types.FunctionType
    if _ORDER_NAME.search(parent.path + edge.label + (edge.value.__name__ if is_function else cls.__name__)):
        return False
    return callable(edge.value) and not (is_function and inspect.isgeneratorfunction(edge.value))


@dataclass
class Search:
    """One search. Call `run`, and then read the results."""

    settings: Settings
    # Large containers in which an earlier search found no generator, by path and length. `run` adds to it.
    known_data: set[tuple[str, int]]
    prepare: bool = True  # let adapters change the objects that they are for
    ranks: int = 1  # the data-parallel ranks of the run
    skip_data: bool = False  # stay out of datasets, samplers and loaders, other than the roots
    most_watches: int = MOST_OBJECTS  # the caller will use no more of `watches` than this
    skipped: Container[int] = ()  # the ids of containers whose items are known to hold no generator

    # The results.
    found: dict[int, GeneratorRef] = field(default_factory=dict)  # by the generator's id
    watches: list[Watch] = field(default_factory=list)  # on the places where a generator may appear
    trail: dict[str, Watch] = field(default_factory=dict)  # on the way to each generator that was found
    unset: list[str] = field(default_factory=list)  # paths with no generator that a pattern may still name
    data: dict[int, object] = field(default_factory=dict)  # large containers with no generator, by id
    warnings: list[str] = field(default_factory=list)
    iterables: list[tuple[str, Any]] = field(default_factory=list)  # the iterable datasets, with their paths
    adapted: list[tuple[Any, Adapter]] = field(default_factory=list)  # objects with adapters but no state
    keep_epoch: list[Any] = field(default_factory=list)  # objects whose `set_epoch` must not be called
    needs_fast_forward: bool = False  # some dataset's `state_dict` is not exact
    loader_needs_fast_forward: bool = False  # and the `state_dict` of its library's loader is not either

    _seen: dict[int, object] = field(default_factory=dict)  # it holds them, so that no id is used again
    _large: list[tuple[str, int]] = field(default_factory=list)  # the large containers that were entered

    def run(self, roots: Mapping[str, Any]) -> Search:
        self._seen.update(_GLOBALS_BY_ID)  # they have paths of their own
        for path, root in roots.items():
            root = root.inner if issubclass(type(root), edges.Transparent) else root
            queue = deque([_Node(path, Edge(path, root), in_transform=path == "collate_fn", pipeline=path)])
            while queue:
                node = queue.popleft()
                if len(self._seen) > MOST_OBJECTS or node.depth > MOST_DEPTH:
                    self.warnings.append(
                        f"The search for generators in {path} was cut short at {MOST_OBJECTS:,} objects or "
                        f"{MOST_DEPTH} levels. Generators beyond that are not seeded. Hold them in an "
                        "attribute nearer to the dataset or the module."
                    )
                    self._large.clear()
                    break
                self._visit(node, queue)
        for container, size in self._large:
            paths = (path for found in self.found.values() for path in found.paths)
            if not any(path.startswith(container + "[") for path in paths):
                self.known_data.add((container, size))
        return self

    def has_seen(self, obj: object) -> bool:
        return id(obj) in self._seen

    def _visit(self, node: _Node, queue: deque[_Node]) -> None:
        """Look at one object, and add what it refers to to `queue`."""
        obj = node.edge.value
        cls = type(obj)
        if known := self.found.get(id(obj)):  # a further path to a generator
            if len(known.paths) < SMALL:
                known.paths.append(node.path)
            known.in_transform &= node.in_transform or node.path.startswith("collate_fn")
            known.declared = "off" if node.scope == "off" else known.declared
            return
        if id(obj) in self._seen:
            return
        if self.skip_data and node.depth and issubclass(cls, (Dataset, DataLoader, Sampler)):
            return
        self._seen[id(obj)] = obj
        self._warn_of_limits(node)
        if adapter := adapter_for(cls):
            node = self._adapt(node, adapter)
            if adapter.get_state or adapter.scopes.get("") == "off":
                return
        if (owner := edges.bound_to(obj)) is not None and not edges.is_inert(type(owner)):
            # The object of a bound method takes the method's own path.
            queue.appendleft(node._replace(edge=Edge("", owner), parent=node))
        if issubclass(cls, IterableDataset):
            self.iterables.append((node.path, obj))
        if (size := records.size_of(obj)) is not None:
            self._visit_items(node, size, queue)
        if (attributes := edges.instance_dict(obj)) is not None and not node.in_records:
            self.watches.append(Watch(node.path + ".", attributes, None, len(attributes)))
        self._follow(node, edges.attribute_edges(obj), queue)

    def _warn_of_limits(self, node: _Node) -> None:
        obj = node.edge.value
        if warning := adapter_version_warning(package_of(type(obj))):
            self.warnings.append(warning)
        if issubclass(type(obj), DataLoader) and node.depth and obj.num_workers:
            self.warnings.append(
                f"{node.path} is a DataLoader inside another object. Its workers copy the generators "
                "that its dataset holds, and so repeat each other's draws. Pass the DataLoader itself."
            )

    def _adapt(self, node: _Node, adapter: Adapter) -> _Node:
        """Do what an object's adapter asks. Returns `node` with that object among its `holders`."""
        obj = node.edge.value
        self.needs_fast_forward |= adapter.replay
        self.adapted += [] if adapter.get_state else [(obj, adapter)]
        structure = adapter.structure(obj, self.ranks) if adapter.structure else Structure()
        self.loader_needs_fast_forward |= adapter.replay and not structure.loader_resumes
        library = node.holders[0].path if node.holders else ""
        node = node._replace(holders=(*node.holders, _Holder(node.path, adapter.scopes, structure)))
        if structure.keeps_epoch or (adapter.structure and self._is_off(node.path)):
            self.keep_epoch.append(obj)
        text = adapter.prepare(obj) if self.prepare and adapter.prepare else None
        if text and not self._is_off(node.path):
            self.warnings.append(with_cause(f"{library or node.path}: {text}", text))
        if adapter.seed:
            self._add_generator(node, adapter, library)
        return node

    def _add_generator(self, node: _Node, adapter: Adapter, library: str) -> None:
        obj = node.edge.value
        found = GeneratorRef([node.path], obj, adapter, node.in_transform, node.pipeline, node.scope)
        found.is_steady = not adapter.get_state and any(holder.structure.steady for holder in node.holders)
        # A user's transform keeps a line of its own in the summary, wherever a library holds it.
        belongs_to_library = found.declared or (node.parent and adapter_for(type(node.parent.edge.value)))
        found.library = library if belongs_to_library else ""
        is_wrapped = "." in node.holders[0].path
        found.may_be_cut = is_wrapped or any(holder.structure.is_cut for holder in node.holders)
        self.found[id(obj)] = found
        step: _Node | None = node if found.declared != "off" else None
        while step:  # to replace any object on the way is to replace the generator
            if step.edge.holder is not None:
                self.trail[step.path] = Watch(step.path, step.edge.holder, step.edge.key, step.edge.value)
            step = step.parent

    def _is_off(self, path: str) -> bool:
        """Whether the user has declared `path` "off". If so, that pattern counts as one that matches."""
        if self.settings.scopes.get(self.settings.declaration([path]) or "") != "off":
            return False
        self.unset.append(path)
        return True

    def _is_named_within(self, path: str) -> bool:
        """Whether a pattern of the user's names an item of the container at `path`, which is then read."""
        named = (*self.settings.scopes, *self.settings.streams)
        return any(name.startswith((path + "[", any_member(path) + "[")) for name in named)

    def _visit_items(self, node: _Node, size: int, queue: deque[_Node]) -> None:
        """Add a container's items to `queue`, unless it is a large one that holds only data."""
        obj = node.edge.value
        if id(obj) in self.skipped:
            return
        if size > SMALL and (node.path, size) in self.known_data and not self._is_named_within(node.path):
            self._is_off(node.path)
            self.data[id(obj)] = obj
            return
        items = edges.contents(obj)
        first = next(iter(items.values() if isinstance(items, dict) else items), None)
        is_data = not (callable(first) or issubclass(type(first), Dataset))
        if size > SMALL and is_data:
            if not self._worth_walking(node.path, items):
                self.data[id(obj)] = obj
                return
            self._large.append((node.path, size))
            node = node._replace(in_records=True)
        elif type(obj) in (list, dict) and not node.in_records:
            self.watches.append(Watch(node.path + "[", items, None, size))
        is_small_data = size <= SMALL and is_data and items is obj
        if is_small_data and records.are_many_nested(obj) and not self._is_named_within(node.path):
            self.data[id(obj)] = obj
            return
        members = node.edge.label == ".datasets" and node.parent and _is_concatenation(node.parent.edge.value)
        members = members or any(node.path == f"{h.path}.{h.structure.members}" for h in node.holders)
        self._follow(node, edges.item_edges(items), queue, separate=bool(members))

    def _worth_walking(self, path: str, items: Any) -> bool:
        """Whether a large container may hold a generator. A huge one is only sampled, with a warning."""
        size, pattern = len(items), any_member(path)
        if self._is_named_within(path):
            return True
        if self._is_off(path):
            return False
        if size > SCANNED_UP_TO or not records.is_plain_data(items):
            if size <= WALKED_UP_TO:
                return True
            sample = records.probes(items)
            if not records.is_plain_data(sample):
                seen = dict(self._seen)
                probe = Search(self.settings, set(), self.prepare, skip_data=self.skip_data, _seen=seen)
                if probe.run({f"{path}[{i}]": item for i, item in enumerate(sample)}).found:
                    return True
            text = (
                f"The search for generators was cut short in {path}: {len(sample)} of its {size:,} items "
                f"were read, and held none. If it is only data, declare scopes={{{pattern!r}: 'off'}}. "
                f"To search all of it, declare scopes={{{pattern + '[*]'!r}: 'sample'}}."
            )
            self.warnings.append(with_cause(text, f"cut short in {path}"))
        self.known_data.add((path, size))
        return False

    def _follow(
        self, node: _Node, found: Iterable[Edge], queue: deque[_Node], separate: bool = False
    ) -> None:
        """Add the objects at the edges `found` to `queue`. If `separate`, each starts its own pipeline."""
        for edge in found:
            value = edge.value
            if value is None and edge.holder is not None and not node.in_records:
                self.unset.append(node.path + edge.label)
                self.watches.append(Watch(node.path + edge.label, edge.holder, edge.key, None))
            elif len(self.watches) + len(queue) > 2 * self.most_watches and _is_bare_layer(value):
                continue  # a visit would only add a watch, and there are more than the caller will use
            elif not edges.is_inert(type(value)):
                path, depth = node.path + edge.label, node.depth + 1
                in_transform, pipeline = _in_transform(node, edge), path if separate else node.pipeline
                below = _Node(path, edge, node, depth, in_transform, pipeline, node.holders, node.in_records)
                queue.append(below)
