"""Finds the dataset indices of the batch that a loader has just given, with or without SeedCallback."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_seeds.loading import torch_private
from lightning_seeds.loading.loader import driver_of
from lightning_seeds.loading.views import View
from lightning_seeds.plugin.patches import Patch


class _Overheard(View):
    """A sampler whose indices are noted as torch's iterator takes them."""

    def __iter__(self) -> Iterator[Any]:
        taken, units = vars(self)["_taken"], iter(self._target)

        def noting() -> Iterator[Any]:
            taken.clear()
            for unit in units:
                taken.append(list(unit) if vars(self)["_is_batched"] else [unit])
                yield unit

        return noting()


class Indices:
    """For the training loaders of one `fit`."""

    def __init__(self) -> None:
        self._taken: dict[int, collections.deque[list[Any]]] = {}  # by loader: sent to it, and not yet given
        self._patches: list[Patch] = []

    def watch(self, loader: Any) -> None:
        """A loader with an iterator of its own may rely on its sampler's type, so it goes without indices."""
        is_stock = isinstance(loader, DataLoader) and torch_private.has_stock_iterator(loader)
        if not is_stock or isinstance(loader.dataset, IterableDataset) or id(loader) in self._taken:
            return
        taken = self._taken[id(loader)] = collections.deque()

        def start(run: Callable[[], Any]) -> Any:
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            own = vars(loader)[name]
            vars(loader)[name] = _Overheard(own, _taken=taken, _is_batched=name != "sampler")
            try:
                return run()
            finally:
                vars(loader)[name] = own

        if getattr(loader, "in_order", True):
            self._patches.append(Patch(loader, torch_private.MAKES_ITERATOR, start))

    def take(self, loader: Any) -> list[Any] | None:
        """Call it once for each batch."""
        if driver := driver_of(loader):
            step = driver.reader.observed.step
            return None if step is None else step.indices
        taken = self._taken.get(id(loader))
        return taken.popleft() if taken else None

    def undo(self) -> None:
        while self._patches:
            self._patches.pop().undo()
        self._taken.clear()
