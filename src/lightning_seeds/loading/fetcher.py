"""What the two fetchers share. A fetcher turns a request into a batch, in a worker or the main process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from lightning_seeds.generators.generator_set import GeneratorSet, SearchContext
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.loading.loader_id import LoaderId


class FetchResult(NamedTuple):
    """A batch, and what the fetcher has to say about it."""

    batch: Any
    notes: list[str]
    report: Any = None  # an iterable's `Report`
    drawn: frozenset[str] = frozenset()  # the paths that a watched batch drew from. "" is `current_seeds`


class Fetcher(ABC):
    """Holds a dataset and its generators. Each worker has a copy."""

    sets: list[GeneratorSet]

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        search_context: SearchContext,
        loader_id: LoaderId,
    ) -> None:
        self.dataset, self.collate_fn, self.search_context, self.loader_id = (
            dataset,
            collate_fn,
            search_context,
            loader_id,
        )
        self.worker: int | None = None  # among those of its rank
        self.is_dealt = False  # its worker info counts the workers of all ranks
        self.batches_to_watch = 0  # for so many more batches, `FetchResult.drawn` is filled in

    @abstractmethod
    def search(self) -> None:
        """Set `sets`."""

    @abstractmethod
    def fetch(self, request: Any) -> FetchResult: ...

    def enter_worker(self, worker: int, init: Callable[[int], None] | None) -> None:
        """Run the user's `worker_init_fn`, then look again: it may replace generators."""
        self.worker = worker
        if not self.sets:
            self.search()
        if init:
            info = get_worker_info()
            before = {s.path: state_digest(s) for generators in self.sets for s in generators.listed}
            init(info.id if info else worker)
            self.after_init(before)

    def after_init(self, before: dict[str, bytes | None]) -> None:
        """`before` has each generator's state from before the `worker_init_fn`."""
        self.search_context.searches.clear()
        self.search()
        GeneratorSet.regroup(self.sets, before)

    def __getstate__(self) -> dict[str, Any]:
        """The sets refer to this process's globals and classes, so a spawned worker builds its own."""
        return {**{k: v for k, v in vars(self).items() if not k.startswith("_live")}, "sets": []}
