"""The breadth-first search for generators. Each is found once, under its shortest path."""

from __future__ import annotations

import inspect
import random
import re
import sys
import types
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import ChainDataset, ConcatDataset, DataLoader, Dataset, IterableDataset, Sampler

from lightning_seeds.errors import any_member, with_cause
from lightning_seeds.generators import edges, records
from lightning_seeds.generators.adapters.torch import ALL_GPUS
from lightning_seeds.generators.edges import Edge
from lightning_seeds.generators.footprint import Footprint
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
WALKED_UP_TO = 20_000
SCANNED_UP_TO = 200_000

GLOBALS: dict[str, Any] = {
    "python": vars(random)["_inst"],
    "numpy": vars(np.random.mtrand)["_rand"],
    "torch": torch.default_generator,
}
_TRANSFORM_NAME = re.compile("transform|augment|mask|collate", re.IGNORECASE)
_ORDER_NAME = re.compile("shuffl|sampler|shard", re.IGNORECASE)


class Watch(NamedTuple):
    """A place where a generator may appear or be replaced. With no key, the holder's length is watched."""

    path: str
    holder: Any
    key: Any
    expected: Any

    def has_tripped(self) -> bool:
        if self.key is None:
            return bool(len(self.holder) != self.expected)
        return self.holder.get(self.key) is not self.expected


class _Holder(NamedTuple):
    """An object with an adapter, on the way to a generator."""

    path: str
    scopes: Mapping[str, str]
    structure: Structure

    def covers(self, inside: str, path: str) -> bool:
        return matches(f"{self.path}.{inside}", path) if inside else self.path == path


class _Node(NamedTuple):
    """An object that the search has reached, and how."""

    path: str
    edge: Edge
    parent: _Node | None = None
    depth: int = 0
    in_transform: bool = False
    pipeline: str = ""
    holders: tuple[_Holder, ...] = ()
    in_records: bool = False
    member: Any = None  # see `GeneratorRef`
    way: tuple[Any, ...] = ()

    @property
    def scope(self) -> str | None:
        """What the adapters on the way declare for this path. The outermost wins."""
        declared = (
            scope
            for holder in self.holders
            for inside, scope in holder.scopes.items()
            if holder.covers(inside, self.path)
        )
        scope = next(declared, None)
        is_fixed = any(h.covers(inside, self.path) for h in self.holders for inside in h.structure.fixed)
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
    """Those of all GPUs, as one, once this process has started CUDA. A fork has not, and cannot."""
    if not torch.cuda.is_initialized():
        return []
    return [GeneratorRef([f"{prefix}.device"], torch.cuda, ALL_GPUS, is_global=True)]


def _is_member(obj: Any) -> bool:
    """Whether it is a map-style dataset whose use can be watched."""
    cls = type(obj)
    is_dataset = hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and records.size_of(obj) is None
    return is_dataset and not (issubclass(cls, torch.nn.Module) or edges.instance_dict(obj) is None)


def _holders(edge: Edge) -> int:
    return sys.getrefcount(edge.value)


_ONE_HOLDER = _holders(Edge("", (_HOLDER := [object()])[0]))


def _is_bare_layer(obj: Any) -> bool:
    """Whether a visit would find nothing, and only add a watch. A model may have thousands."""
    return (settings := edges.layer_settings(obj)) is not None and records.are_values(settings)


def _is_concatenation(obj: Any) -> bool:
    if issubclass(type(obj), (ConcatDataset, ChainDataset)):
        return True
    members = (edges.instance_dict(obj) or {}).get("datasets")
    try:
        return isinstance(members, list) and len(obj) == sum(map(len, members))
    except (TypeError, NotImplementedError):
        return False


def _in_transform(parent: _Node, edge: Edge) -> bool:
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
    """One search. Call `run`, then read the results from `found` and the fields below it."""

    settings: Settings
    barren: set[tuple[str, int]]  # large containers known to hold no generator, by path and length
    skip_data: bool = False  # stay out of datasets, samplers and loaders, other than the roots
    prepare: bool = True  # let adapters change what they meet
    ranks: int = 1  # data-parallel ranks of the run
    most_watches: int = MOST_OBJECTS  # no more of `watches` will be used
    found: dict[int, GeneratorRef] = field(default_factory=dict)
    watches: list[Watch] = field(default_factory=list)  # on what may become a generator
    trail: dict[str, Watch] = field(default_factory=dict)  # on the way to each generator
    vacant: list[str] = field(default_factory=list)  # paths that a pattern may name in advance
    warnings: list[str] = field(default_factory=list)
    iterables: list[tuple[str, Any]] = field(default_factory=list)
    adapted: list[tuple[Any, Adapter]] = field(default_factory=list)  # other than generators
    keep_epoch: list[Any] = field(default_factory=list)  # objects whose `set_epoch` must not be called
    needs_fast_forward: bool = False  # a dataset's state is not exact
    loader_needs_fast_forward: bool = False  # and nor is that of its loader
    footprint: Footprint = field(default_factory=Footprint)
    _member_of: dict[int, Any] = field(default_factory=dict)  # for each object below one
    _open_members: set[int] = field(default_factory=set)  # something below them can be reached otherwise too
    _held_twice: set[int] = field(default_factory=set)  # perhaps by a cache or a table that we do not enter
    _seen: dict[int, Any] = field(default_factory=dict)
    _large: list[tuple[str, int]] = field(default_factory=list)

    def run(self, roots: Mapping[str, Any]) -> Search:
        self._seen.update({id(obj): obj for obj in GLOBALS.values()})
        for path, root in roots.items():
            root = root.inner if issubclass(type(root), edges.Transparent) else root
            queue = deque([_Node(path, Edge(path, root), in_transform=path == "collate_fn", pipeline=path)])
            while queue:
                node = queue.popleft()
                if len(self._seen) > MOST_OBJECTS or node.depth > MOST_DEPTH:
                    self.warnings.append(
                        f"The search for generators in {path} was cut short at {MOST_OBJECTS:,} objects or "
                        f"{MOST_DEPTH} levels. Generators beyond that are not seeded; hold them nearer."
                    )
                    self._large.clear()
                    self.footprint.is_complete = False
                    break
                self._visit(node, queue)
        held = [path for found in self.found.values() for path in found.paths]
        self.barren.update(e for e in self._large if not any(path.startswith(e[0] + "[") for path in held))
        for found in self.found.values():
            if id(found.member) in self._open_members or self._held_twice.intersection(map(id, found.way)):
                found.member = None
        self.footprint.close()
        return self

    def _visit(self, node: _Node, queue: deque[_Node]) -> None:
        if node.member is not None and _holders(node.edge) > _ONE_HOLDER:
            self._held_twice.add(id(node.edge.value))
        obj = node.edge.value
        cls = type(obj)
        if (member := self._member_of.get(id(obj))) is not None and member is not node.member:
            self._open_members.add(id(member))
        if known := self.found.get(id(obj)):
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
        self._note_limits(node)
        if node.depth and _is_member(obj):
            node = node._replace(member=obj, way=())
        elif node.member is not None:
            self._member_of[id(obj)] = node.member
            node = node._replace(way=(*node.way, obj))
        if adapter := adapter_for(cls):
            node = self._adapt(node, adapter)
            if adapter.get_state or adapter.scopes.get("") == "off":
                return
        if (owner := edges.bound_to(obj)) is not None and not edges.is_inert(type(owner)):
            queue.appendleft(node._replace(edge=Edge("", owner), parent=node))
        if issubclass(cls, IterableDataset):
            self.iterables.append((node.path, obj))
        if (size := records.size_of(obj)) is not None:
            self._visit_items(node, size, queue)
        else:
            self.footprint.holders.append(obj)
        if (attributes := edges.instance_dict(obj)) is not None:
            self.footprint.holders += [attributes, attributes.get("_modules")]
            if not node.in_records:
                self.watches.append(Watch(node.path + ".", attributes, None, len(attributes)))
        self._follow(node, edges.attribute_edges(obj), queue)
        for edge in edges.unfollowed(obj):
            self.footprint.add(edge)

    def _note_limits(self, node: _Node) -> None:
        obj = node.edge.value
        if warning := adapter_version_warning(package_of(type(obj))):
            self.warnings.append(warning)
        if issubclass(type(obj), DataLoader) and node.depth and obj.num_workers:
            self.warnings.append(
                f"{node.path} is a DataLoader inside another object. Its workers copy the generators "
                "that its dataset holds, and so repeat each other's draws. Pass the DataLoader itself."
            )

    def _adapt(self, node: _Node, adapter: Adapter) -> _Node:
        obj = node.edge.value
        self.needs_fast_forward |= adapter.replay
        self.footprint.is_complete &= not (adapter.prepare or adapter.structure)  # these read any value
        self.adapted += [] if adapter.get_state else [(obj, adapter)]
        structure = adapter.structure(obj, self.ranks) if adapter.structure else Structure()
        self.loader_needs_fast_forward |= adapter.replay and not structure.loader_resumes
        library = node.holders[0].path if node.holders else ""
        node = node._replace(holders=(*node.holders, _Holder(node.path, adapter.scopes, structure)))
        if structure.keeps_epoch or (adapter.structure and self._is_off(node.path)):
            self.keep_epoch.append(obj)
        if (
            self.prepare
            and adapter.prepare
            and (text := adapter.prepare(obj))
            and not self._is_off(node.path)
        ):
            self.warnings.append(with_cause(f"{library or node.path}: {text}", text))
        if adapter.seed:
            found = GeneratorRef([node.path], obj, adapter, node.in_transform, node.pipeline, node.scope)
            found.member = None if node.member is obj else node.member
            found.way = node.way[:-1]
            found.is_steady = not adapter.get_state and any(h.structure.steady for h in node.holders)
            # A user's transform keeps a line of its own in the summary, wherever a library holds it.
            is_own = found.declared or (node.parent and adapter_for(type(node.parent.edge.value)))
            found.library = library if is_own else ""
            is_wrapped = "." in node.holders[0].path
            found.may_be_cut = is_wrapped or any(holder.structure.is_cut for holder in node.holders)
            self.found[id(obj)] = found
            step: _Node | None = node if found.declared != "off" else None
            while step:
                if step.edge.holder is not None:
                    self.trail[step.path] = Watch(step.path, step.edge.holder, step.edge.key, step.edge.value)
                step = step.parent
        return node

    def _is_off(self, path: str) -> bool:
        if self.settings.scopes.get(self.settings.declaration([path]) or "") != "off":
            return False
        self.vacant.append(path)
        return True

    def _is_named_within(self, path: str) -> bool:
        named = (*self.settings.scopes, *self.settings.streams)
        return any(name.startswith((path + "[", any_member(path) + "[")) for name in named)

    def _visit_items(self, node: _Node, size: int, queue: deque[_Node]) -> None:
        obj, footprint = node.edge.value, self.footprint
        if size > SMALL and (node.path, size) in self.barren and not self._is_named_within(node.path):
            self._is_off(node.path)
            footprint.sizes.append((obj, size))
            return
        items = edges.contents(obj)
        first = next(iter(items.values() if isinstance(items, dict) else items), None)
        is_data = not (callable(first) or issubclass(type(first), Dataset))
        if size > SMALL and is_data:
            if not self._worth_walking(node.path, items):
                footprint.sizes.append((obj, size))
                return
            self._large.append((node.path, size))
            node = node._replace(in_records=True)
        elif type(obj) in (list, dict) and not node.in_records:
            self.watches.append(Watch(node.path + "[", items, None, size))
        footprint.holders.append(obj)
        footprint.is_complete &= type(obj) is not np.ndarray  # the collector does not know its items
        if (
            size <= SMALL
            and is_data
            and items is obj
            and records.are_many_nested(obj)
            and not self._is_named_within(node.path)
        ):
            footprint.records.append(obj)
            return
        members = node.edge.label == ".datasets" and node.parent and _is_concatenation(node.parent.edge.value)
        members = members or any(node.path == f"{h.path}.{h.structure.members}" for h in node.holders)
        self._follow(node, edges.item_edges(items), queue, separate=bool(members))

    def _worth_walking(self, path: str, items: Any) -> bool:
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
                probe = Search(self.settings, set(), self.skip_data, self.prepare, _seen=dict(self._seen))
                if probe.run({f"{path}[{i}]": item for i, item in enumerate(sample)}).found:
                    return True
            text = (
                f"The search for generators was cut short in {path}: {len(sample)} of its {size:,} items "
                f"were read, and held none. If it is only data, declare scopes={{{pattern!r}: 'off'}}. "
                f"To search all of it, declare scopes={{{pattern + '[*]'!r}: 'sample'}}."
            )
            self.warnings.append(with_cause(text, f"cut short in {path}"))
        self.barren.add((path, size))
        return False

    def _follow(self, node: _Node, found: Any, queue: deque[_Node], separate: bool = False) -> None:
        for edge in found:
            value = edge.value
            if edge.holder is not None and (edge.is_shared or not isinstance(edge.holder, dict)):
                self.footprint.add(edge)
            if value is None and edge.holder is not None and not node.in_records:
                self.vacant.append(node.path + edge.label)
                self.watches.append(Watch(node.path + edge.label, edge.holder, edge.key, None))
            elif len(self.watches) + len(queue) > 2 * self.most_watches and _is_bare_layer(value):
                self.footprint.holders += [vars(value), vars(value)["_modules"]]
            elif not edges.is_inert(type(value)):
                path = node.path + edge.label
                queue.append(
                    _Node(
                        path,
                        edge,
                        node,
                        node.depth + 1,
                        _in_transform(node, edge),
                        path if separate else node.pipeline,
                        node.holders,
                        node.in_records,
                        None if edge.is_shared else node.member,
                        node.way,
                    )
                )
