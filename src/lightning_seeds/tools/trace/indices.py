"""Finds the dataset indices of the batch that a loader has just given, with or without SeedCallback."""

import collections
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_seeds.loading import torch_private
from lightning_seeds.loading.loader import driver_of
from lightning_seeds.loading.views import View
from lightning_seeds.plugin.patching import Patch


class _Overheard(View):
    """A sampler whose indices are noted as torch's iterator takes them."""

    def __iter__(self) -> Iterator[Any]:
        taken, units = vars(self)["_taken"], iter(self._target)

        def noting() -> Iterator[Any]:
            taken.clear()
            for unit in units:
                taken.append(indices := list(unit) if vars(self)["_is_batched"] else [unit])
                yield iter(indices) if isinstance(unit, Iterator) else unit

        return noting()


class Indices:
    """For the training loaders of one `fit`."""

    def __init__(self) -> None:
        # By iterator: the indices that were sent to it, and whose batch it has not given yet.
        self._taken: weakref.WeakKeyDictionary[Any, collections.deque[list[Any]]] = (
            weakref.WeakKeyDictionary()
        )
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._patches: list[Patch] = []

    def watch(self, loader: Any) -> None:
        """A loader with an iterator of its own may rely on its sampler's type, so it goes without indices."""
        is_stock = isinstance(loader, DataLoader) and torch_private.has_stock_iterator(loader)
        if not is_stock or isinstance(loader.dataset, IterableDataset) or loader in self._watched:
            return
        self._watched.add(loader)

        def start(run: Callable[[], Any]) -> Any:
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            own, taken = vars(loader)[name], collections.deque[list[Any]]()
            vars(loader)[name] = _Overheard(own, _taken=taken, _is_batched=name != "sampler")
            try:
                self._taken[iterator := run()] = taken
                return iterator
            finally:
                vars(loader)[name] = own

        if getattr(loader, "in_order", True):
            self._patches.append(Patch(loader, torch_private.MAKES_ITERATOR, start))

    def take(self, loader: Any, iterator: Any, turn: int) -> list[Any] | None:
        """Call it once for each batch that `iterator` gives. A hook may have a pass of its own open."""
        if driver := driver_of(loader):
            step = driver.reader.last_step
            return None if step is None else step.each()[turn].indices
        taken = next((queue for known, queue in self._taken.items() if known is iterator), None)
        return taken.popleft() if taken else None

    def undo(self) -> None:
        while self._patches:
            self._patches.pop().undo()
        self._taken.clear()
