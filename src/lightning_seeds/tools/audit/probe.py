"""Records the generators' states around each fetch, in whichever process fetches. It changes no draw.

The probe replaces methods on the dataset's class. A wrapper around the dataset would not do: the user's code
would meet it in `get_worker_info().dataset`, and every generator would get another path. The class is changed
only in the audit's own processes, which end with the run.
"""

import functools
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_seeds.generators.edges import Transparent
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.origins import words_drawn
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.digest import digest, is_tensor, parts
from lightning_seeds.loading.inspection.fields import fields_of
from lightning_seeds.loading.mapped.members import Members
from lightning_seeds.tools.audit.records import Draw, Fetch, WorkerEpoch

# So many fetches are tested for reseeding. One is not enough, since the seed that a call sets may be the one
# that the generator was built with.
_VERDICTS = 3
_active: "Probe | None" = None  # the probe of the loader that this process is reading


def arrays_in(value: Any) -> list[Any]:
    """The tensors and arrays in a sample or a batch, other than scalars."""
    if (members := parts(value)) is not None:
        return [array for _, member in members for array in arrays_in(member)]
    return [value] if (is_tensor(value) or isinstance(value, np.ndarray)) and value.ndim else []


def _unbatched(item: Any) -> list[Any]:
    """Split an item that may be a whole batch into its rows.

    A dataset that makes its own batches groups the rows anew in each epoch, so only the rows can be compared.
    """
    arrays = arrays_in(item)
    return list(zip(*arrays, strict=True)) if len({len(array) for array in arrays}) == 1 else [item]


class _Spy(staticmethod):  # type: ignore[type-arg]
    """Takes the place of a dataset's method, and sends calls on the probed dataset through the probe.

    It is a staticmethod so that the search for generators still finds the user's function in it, with that
    function's closure and defaults.
    """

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
    """Watches one loader, and appends a `Fetch` for each fetch to a file of this process.

    It is also the loader's `worker_init_fn`, which is how it gets into the workers.
    """

    def __init__(
        self, folder: Path, label: str, rank: int, loader: DataLoader[Any], init: Callable[[int], None] | None
    ) -> None:
        self._folder, self._label, self._rank, self._init = folder, label, rank, init
        self._collate_fn, self._yields_batches = loader.collate_fn, loader.batch_size is None
        # The epoch is in shared memory, so that it reaches persistent workers.
        self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self.dataset: Any = None
        self.is_watching = False
        self._worker: WorkerEpoch | None = None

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

    def _enter_epoch(self) -> WorkerEpoch:
        """Search for the generators at a worker's first fetch of each epoch. None of them is seeded."""
        info = get_worker_info()
        worker = WorkerEpoch(self._rank, info.id if info else 0, int(self.epoch))
        if worker != self._worker:
            self._worker, self._number, self._verdicts = worker, 0, dict[str, list[bool]]()
            context, rule = SearchContext(Settings(0), prepare=False), Rule("augment", "sample")
            search = functools.partial(GeneratorSet, context, rule=lambda _: rule)
            self._members = Members(self.dataset)
            self._sets = [search({path: leaf}) for path, leaf in self._members.leaves.items()]
            self._globals = search({}, globals_as="global")
            self._collates = search({"collate_fn": self._collate_fn}, skip_data=True)
            self._write(context.take_warnings())
        return worker

    def _write(self, record: Fetch | list[str]) -> None:
        with (self._folder / f"{os.getpid()}.fetches").open("ab") as file:
            file.write(pickle.dumps(record))

    def _record(self, key: bytes | None, draws: dict[str, Draw], items: list[Any]) -> None:
        assert self._worker
        rows = [fields_of(item, whole=True) for item in items]
        self._write(Fetch(self._label, self._worker, self._number, key, draws, rows))
        self._number += 1

    def _watch(
        self, sets: list[GeneratorSet], call: Callable[[], Any], *, is_row: bool = False
    ) -> tuple[Any, dict[str, Draw]]:
        """Run `call`. Return its result, and its draws from the global generators and from those of `sets`.

        `is_row` says that the call gives an item of an iterable dataset.
        """

        def states() -> dict[str, tuple[GeneratorRef, Any, bytes]]:
            refs = (ref for generators in (*sets, self._globals) for ref in generators.refs)
            read = ((ref, ref.adapter.get_state(ref.obj)) for ref in refs if ref.adapter.get_state)
            return {ref.path: (ref, state, digest(state)) for ref, state in read}

        before = states()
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
        return result, draws

    def item(self, method: Callable[[Any], Any], index: Any) -> Any:
        """Watch `__getitem__` or `__getitems__`. In a concatenation, only the members that it reads."""
        self._enter_epoch()
        key, takes_many = digest(index), isinstance(index, list)
        members = {self._members.route(i).leaf for i in (index if takes_many else [index])}
        sets = [generators for number, generators in enumerate(self._sets) if members & {number, None}]
        result, draws = self._watch(sets, lambda: method(index))
        items = (result if isinstance(result, list) else _unbatched(result)) if takes_many else [result]
        self._record(key, draws, items)
        return result

    def rows(self, method: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Watch `__iter__`, row by row."""

        def lazily() -> Iterator[Any]:  # so that what `__iter__` itself draws counts for the first row
            iterator = method()
            while (row := next(iterator, _Spy)) is not _Spy:
                yield row

        worker, rows = self._enter_epoch(), lazily()
        while worker == self._worker:
            try:
                row, draws = self._watch(self._sets, rows.__next__, is_row=True)
            except StopIteration:
                return
            self._record(None, draws, _unbatched(row) if self._yields_batches else [row])
            yield row

    def collate(self, rows: Any) -> Any:
        self._enter_epoch()
        batch, draws = self._watch([self._collates], lambda: self._collate_fn(rows))
        self._record(None, draws, [])
        return batch


class Collate(Transparent):
    """Calls the user's collate function through the probe. The search for generators looks through it."""

    def __init__(self, probe: Probe, function: Any) -> None:
        self._probe, self.inner = probe, function

    def __call__(self, rows: Any) -> Any:
        return self._probe.collate(rows)
