"""Finds the dataset indices of the batch that a loader has just given.

A loader that SeedCallback runs knows them. For a stock loader, they are recorded as torch's iterator takes
them from the sampler, and queued until the batch arrives.
"""

import collections
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_seeds.loading import torch_private
from lightning_seeds.loading.loader import driver_of
from lightning_seeds.loading.views import View
from lightning_seeds.plugin.patching import Patch


class _RecordingSampler(View):
    """Passes for a sampler, and queues the indices that are taken from it."""

    def __iter__(self) -> Iterator[Any]:
        taken, units = vars(self)["_taken"], iter(self._target)

        def recording() -> Iterator[Any]:
            taken.clear()
            for unit in units:
                taken.append(indices := list(unit) if vars(self)["_is_batched"] else [unit])
                yield iter(indices) if isinstance(unit, Iterator) else unit

        return recording()


class Indices:
    """Follows the indices of the training loaders of one `fit`."""

    def __init__(self) -> None:
        # For each iterator, the indices of the batches that it has asked for and not yet given.
        self._taken: weakref.WeakKeyDictionary[Any, collections.deque[list[Any]]] = (
            weakref.WeakKeyDictionary()
        )
        self._watched: weakref.WeakSet[Any] = weakref.WeakSet()
        self._patches: list[Patch] = []

    def watch(self, loader: Any) -> None:
        """Start to record a stock loader's indices.

        A loader with an iterator of its own may rely on its sampler's type, so it is left alone and shows
        none.
        """
        is_stock = isinstance(loader, DataLoader) and torch_private.has_stock_iterator(loader)
        if not is_stock or isinstance(loader.dataset, IterableDataset) or loader in self._watched:
            return
        self._watched.add(loader)

        def start(run: Callable[[], Any]) -> Any:
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            own, taken = vars(loader)[name], collections.deque[list[Any]]()
            vars(loader)[name] = _RecordingSampler(own, _taken=taken, _is_batched=name != "sampler")
            try:
                self._taken[iterator := run()] = taken
                return iterator
            finally:
                vars(loader)[name] = own

        if getattr(loader, "in_order", True):
            self._patches.append(Patch(loader, torch_private.MAKES_ITERATOR, start))

    def take(self, loader: Any, iterator: Any, micro_batch: int) -> list[Any] | None:
        """The indices of the batch that `iterator` has just given. Call it once for each batch.

        The iterator must be named, since a hook may be reading the same loader through another.
        """
        if driver := driver_of(loader):
            step = driver.reader.last_step
            return None if step is None else step.each()[micro_batch].indices
        taken = next((queue for known, queue in self._taken.items() if known is iterator), None)
        return taken.popleft() if taken else None

    def undo(self) -> None:
        while self._patches:
            self._patches.pop().undo()
        self._taken.clear()
