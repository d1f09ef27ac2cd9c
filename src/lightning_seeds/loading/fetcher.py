"""What the two fetchers share. A fetcher turns a request into a batch, in a worker or the main process."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.generator_set import GeneratorSet, SearchContext
from lightning_seeds.generators.modules import MODULES
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.loading.loader_id import LoaderId

_CHECKED_BATCHES = 3  # after the first


def _out_of_reach(path: str) -> str:
    return (
        f"It draws from {path}, a generator in a cache, in thread-local storage or in an installed package. "
        "That one cannot be seeded, so each worker repeats its draws. Make it an attribute of the dataset or "
        "a variable of your own module, or draw from current_seeds()."
    )


class FetchResult(NamedTuple):
    """A batch, and what the fetcher has to say about it."""

    batch: Any
    warnings: list[str]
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
        self.is_sharded = False  # its worker info counts the workers of all ranks
        self.batches_to_watch = 0  # for so many more batches, `FetchResult.drawn` is filled in
        self._batches = 0

    @abstractmethod
    def search(self) -> None:
        """Set `sets`."""

    @abstractmethod
    def fetch(self, request: Any) -> FetchResult: ...

    def enter_process(self) -> None:
        """A spawned worker has no sets yet. A forked one has its parent's, whose GPUs it must not touch."""
        if not self.sets or any(generators.tripped() for generators in self.sets):
            self.search()

    def enter_worker(self, worker: int, init: Callable[[int], None] | None) -> None:
        """Run the user's `worker_init_fn`, then look again: it may replace generators."""
        self.worker = worker
        if init:
            info = get_worker_info()
            before = {s.path: state_digest(s) for generators in self.sets for s in generators.listed}
            init(info.id if info else worker)
            self.after_init(before)

    def after_init(self, before: dict[str, bytes | None]) -> None:
        """`before` has each generator's state from before the `worker_init_fn`."""
        self.search_context.searches.clear()
        MODULES.refresh()
        self.search()
        GeneratorSet.regroup(self.sets, before)

    @contextlib.contextmanager
    def reading(self, roots: Mapping[str, Any]) -> Iterator[None]:
        """Around the user's code for one batch. The first few show what the search could not know.

        The first batch may make generators, so look again after it. One that the next batches then draw from
        is in a place where it cannot be seeded.
        """
        number, self._batches = self._batches, self._batches + 1
        if number > _CHECKED_BATCHES:
            yield
            return
        seeded = {id(ref.obj) for generators in self.sets for ref in generators.listed}
        activity = Activity(ref for ref in getattr(self, "_live_hidden", ()) if id(ref.obj) not in seeded)
        yield
        self.search_context.warnings += (_out_of_reach(ref.path) for ref in activity.drawn())
        if number == 0:
            MODULES.refresh()
            self._live_hidden = [] if self.worker else MODULES.hidden(roots)

    def __getstate__(self) -> dict[str, Any]:
        """The sets refer to this process's globals and classes, so a spawned worker builds its own."""
        return {**{k: v for k, v in vars(self).items() if not k.startswith("_live")}, "sets": []}
