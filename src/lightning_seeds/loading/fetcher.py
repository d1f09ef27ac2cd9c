"""What the fetchers of map-style and of iterable datasets have in common.

A fetcher turns a request into a batch. It runs in a worker, or in the main process if there are none.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.generator_set import GeneratorSet, SearchContext
from lightning_seeds.generators.modules import MODULES
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.loading.loader_id import LoaderId

_CHECKED_BATCHES = 3  # so many batches after the first are checked for draws that were not seeded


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
    report: Any = None  # an iterable dataset's `Report`
    drawn: frozenset[str] = frozenset()  # the paths that a watched batch drew from. "" is `current_seeds`


@dataclass(eq=False, repr=False)
class Fetcher(ABC):
    """Holds a dataset and its generators. Each worker has a copy.

    All of the user's objects go to a worker within its fetcher, so whatever they share stays shared.
    """

    dataset: Any
    collate_fn: Callable[[Any], Any]
    search_context: SearchContext
    loader_id: LoaderId
    sets: list[GeneratorSet] = field(init=False)

    def __post_init__(self) -> None:
        self.worker: int | None = None  # its number among the workers of its rank; None in the main process
        # `Workers` sets these two for the start of a worker: the user's `worker_init_fn`, and the epoch and
        # the cycle of the worker's first pass
        self.init: Callable[[int], None] | None = None
        self.first_pass = 0, 0
        self.is_sharded = False  # its worker info counts the workers of all ranks
        self.batches_to_watch = 0  # for so many more batches, `FetchResult.drawn` is filled in
        self._batches = 0  # read so far
        self._hidden: list[GeneratorRef] = []  # see `reading`

    @abstractmethod
    def search(self) -> None:
        """Search the dataset and the collate function for generators, and put the result in `sets`."""

    @abstractmethod
    def fetch(self, request: Any) -> FetchResult: ...

    def set_epoch(self, epoch: int) -> None:  # noqa: B027 - only an iterable dataset is told its epoch
        """This is called before each pass, and before any new worker copies the fetcher."""

    def enter_process(self) -> None:
        """Search again at the start of a worker process, if the parent's search does not hold there.

        A spawned worker has no sets yet. A forked one has its parent's, which may include the generators of
        GPUs, and a fork must not touch those.
        """
        if not self.sets or any(generators.changes() for generators in self.sets):
            self.search()

    def enter_worker(self, worker: int) -> None:
        """Run the user's `worker_init_fn`, then look again: it may replace generators."""
        self.worker = worker
        if self.init:
            info = get_worker_info()
            before = {ref.path: state_digest(ref) for generators in self.sets for ref in generators.listed}
            self.init(info.id if info else worker)
            self.after_init(before)

    def after_init(self, before: dict[str, bytes | None]) -> None:
        """Search again. `before` has a digest of each generator's state from before the `worker_init_fn`."""
        MODULES.refresh()
        self.search()
        GeneratorSet.regroup(self.sets, before)

    @contextlib.contextmanager
    def reading(
        self, roots: Mapping[str, Any], seeded: Iterable[GeneratorRef] | None = None
    ) -> Iterator[None]:
        """Goes around the user's code for one batch, and warns if that draws from a generator that we missed.

        After the first batch, which may fill caches, this lists all generators below `roots`, also in places
        that the search does not enter. The next few batches must draw from none but those that were `seeded`
        for them, by default all in `sets`, and those that the user has declared "off".
        """
        number, self._batches = self._batches, self._batches + 1
        if number > _CHECKED_BATCHES:
            yield
            return
        listed = [ref for generators in self.sets for ref in generators.listed]
        allowed = listed if seeded is None else [*seeded, *(ref for ref in listed if ref.scope == "off")]
        known = {id(ref.obj) for ref in allowed}
        activity = Activity(ref for ref in self._hidden if id(ref.obj) not in known)
        yield
        self.search_context.warnings += (_out_of_reach(ref.path) for ref in activity.drawn())
        if number == 0:
            MODULES.refresh()
            if not self.worker:  # the first worker is enough to warn
                data = {key for generators in self.sets for key in generators.search.data}
                self._hidden = MODULES.hidden(roots, data)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what refers to this process's modules and classes. A spawned worker finds its own."""
        state = {name: value for name, value in vars(self).items() if not name.startswith("_live")}
        return {**state, "sets": [], "_hidden": []}
