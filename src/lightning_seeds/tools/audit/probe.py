"""Watches the generators around each fetch, in whichever process fetches. It changes no draw.

It alters the dataset's class, so it runs only in the audit's own processes.
"""

import functools
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from lightning_seeds.generators.edges import Transparent
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.origins import words_drawn
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.digest import digest, is_tensor, parts
from lightning_seeds.loading.inspection.contents import content_digest
from lightning_seeds.loading.mapped.members import Members
from lightning_seeds.tools.audit.records import Draw, Fetch, Lane

_SPLIT_UP_TO = 16  # elements: a small array may hold a row's number beside its noise
_VERDICTS = 3  # a seed set in the call may by chance be the one that the generator was built with
_active: "Probe | None" = None


def leaves_of(value: Any, path: str = "") -> Iterator[tuple[str, bytes]]:
    if (is_tensor(value) or isinstance(value, np.ndarray)) and 0 < np.prod(value.shape) <= _SPLIT_UP_TO:
        value = value.reshape(-1).tolist()
    if (members := parts(value)) is None and hasattr(value, "__dict__") and not hasattr(value, "shape"):
        yield path, content_digest(value) or b""
    elif members is None or len(value if hasattr(value, "__len__") else ()) > 64:
        yield path, digest(value)
    else:
        for key, member in members:
            yield from leaves_of(member, f"{path}/{key}")


def _arrays(value: Any) -> list[Any]:
    if (members := parts(value)) is not None:
        return [array for _, member in members for array in _arrays(member)]
    return [value] if (is_tensor(value) or isinstance(value, np.ndarray)) and value.ndim else []


def _unbatched(item: Any) -> list[Any]:
    """The rows of what may be a batch: a dataset that makes its own groups them anew in each epoch."""
    arrays = _arrays(item)
    return list(zip(*arrays, strict=True)) if len({len(array) for array in arrays}) == 1 else [item]


class _Spy(staticmethod):  # type: ignore[type-arg]
    """Stands in for a method. As a staticmethod, it still shows the search the user's own function."""

    def __init__(self, function: Any, name: str) -> None:
        super().__init__(function)
        self._name = name

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self.__func__
        method = self.__func__.__get__(instance, owner)
        probe = _active
        if probe is None or instance is not probe.dataset or probe.is_watching:
            return method
        return functools.partial(probe.rows if self._name == "__iter__" else probe.item, method)


class Probe:
    """Also serves as the loader's `worker_init_fn`."""

    def __init__(self, folder: Path, label: str, rank: int, loader: Any, init: Any) -> None:
        self._folder, self._label, self._rank, self._init = folder, label, rank, init
        self._collate_fn, self._yields_batches = loader.collate_fn, loader.batch_size is None
        self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self.dataset: Any = None
        self.is_watching = False
        self._lane: Lane | None = None

    def __call__(self, worker: int) -> None:
        if self._init:
            self._init(worker)
        info = get_worker_info()
        assert info
        self.attach(info.dataset)

    def attach(self, dataset: Any) -> None:
        global _active
        _active, self.dataset, cls = self, dataset, type(dataset)
        names = ["__iter__"] if isinstance(dataset, IterableDataset) else ["__getitem__", "__getitems__"]
        for name in names:
            if hasattr(getattr(cls, name, None), "__code__"):
                setattr(cls, name, _Spy(getattr(cls, name), name))

    @staticmethod
    def detach() -> None:
        global _active
        _active = None

    def _enter_lane(self) -> Lane:
        info = get_worker_info()
        lane = Lane(self._rank, info.id if info else 0, int(self.epoch))
        if lane != self._lane:
            self._lane, self._number, self._verdicts = lane, 0, dict[str, list[bool]]()
            search_context, rule = SearchContext(Settings(0), prepare=False), Rule("augment", "sample")
            self._members = Members(self.dataset)
            self._sets = [
                GeneratorSet(search_context, {p: leaf}, lambda _: rule)
                for p, leaf in self._members.leaves.items()
            ]
            self._globals = GeneratorSet(search_context, {}, lambda _: rule, globals_as="global")
            self._collates = GeneratorSet(
                search_context, {"collate_fn": self._collate_fn}, lambda _: rule, skip_data=True
            )
            self._write(search_context.take_warnings())
        return lane

    def _write(self, record: Fetch | list[str]) -> None:
        with (self._folder / f"{os.getpid()}.fetches").open("ab") as file:
            file.write(pickle.dumps(record))

    def _watch(
        self,
        sets: list[GeneratorSet],
        call: Callable[[], Any],
        key: bytes | None,
        is_row: bool,
        takes_many: bool = False,
    ) -> Any:
        def states() -> dict[str, tuple[GeneratorRef, Any, bytes]]:
            readable = (
                s for generators in (*sets, self._globals) for s in generators.refs if s.adapter.get_state
            )
            read = ((s, s.adapter.get_state(s.obj)) for s in readable)  # type: ignore[misc]
            return {ref.path: (ref, state, digest(state)) for ref, state in read}

        assert self._lane
        lane, before = self._lane, states()
        self.is_watching = True
        try:
            result = call()
        finally:
            self.is_watching = False
        for generators in sets:
            generators.refresh()
        draws = {}
        for path, (ref, state, after) in states().items():
            _, earlier, was = before.get(path, (None, None, None))
            if was != after:
                verdicts = self._verdicts.setdefault(path, [])
                if was and len(verdicts) < _VERDICTS and all(verdicts):
                    verdicts.append(words_drawn(ref, earlier, state) is not None)
                may_order = is_row and (ref.is_global or not ref.in_transform)
                draws[path] = Draw(was, after, all(verdicts), may_order, ref.declared)
        items = [] if not is_row else _unbatched(result) if self._yields_batches else [result]
        if key is not None:
            items = (
                result
                if takes_many and isinstance(result, list)
                else _unbatched(result)
                if takes_many
                else [result]
            )
        rows = [dict(leaves_of(item)) for item in items]
        self._write(Fetch(self._label, lane, self._number, key, draws, rows))
        self._number += 1
        return result

    def item(self, method: Callable[[Any], Any], index: Any) -> Any:
        self._enter_lane()
        members = {self._members.route(i).leaf for i in (index if isinstance(index, list) else [index])}
        sets = [generators for number, generators in enumerate(self._sets) if members & {number, None}]
        return self._watch(
            sets, lambda: method(index), digest(index), is_row=False, takes_many=isinstance(index, list)
        )

    def rows(self, method: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        def lazily() -> Iterator[Any]:  # so that what `__iter__` itself draws counts for the first row
            iterator = method()
            while (row := next(iterator, _Spy)) is not _Spy:
                yield row

        lane, rows = self._enter_lane(), lazily()
        while lane == self._lane:
            try:
                yield self._watch(self._sets, rows.__next__, None, is_row=True)
            except StopIteration:
                return

    def collate(self, rows: Any) -> Any:
        self._enter_lane()
        return self._watch([self._collates], lambda: self._collate_fn(rows), None, is_row=False)


class Collate(Transparent):
    """The user's collate function, under the probe."""

    def __init__(self, probe: Probe, function: Any) -> None:
        self._probe, self.inner = probe, function

    def __call__(self, rows: Any) -> Any:
        return self._probe.collate(rows)
