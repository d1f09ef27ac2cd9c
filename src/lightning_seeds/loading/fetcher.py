"""What the two fetchers share. A fetcher turns a ticket into a batch, in a worker or in the main process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_seeds.generators.bank import Bank, Survey
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.loading.site import Site


class Parcel(NamedTuple):
    """A batch, and what the fetcher has to say about it."""

    batch: Any
    notes: list[str]
    extra: Any = None
    drawn: frozenset[str] = frozenset()  # the paths that a watched batch drew from. "" is `current_seeds`


class Fetcher(ABC):
    banks: list[Bank]

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], survey: Survey, site: Site) -> None:
        self.dataset, self.collate_fn, self.survey, self.site = dataset, collate_fn, survey, site
        self.worker: int | None = None
        self.batches_to_watch = 0  # for so many more batches, `Parcel.drawn` is filled in

    @abstractmethod
    def search(self) -> None:
        """Set `banks`."""

    @abstractmethod
    def fetch(self, ticket: Any) -> Parcel: ...

    def enter_worker(self, worker: int, init: Callable[[int], None] | None) -> None:
        """Run the user's `worker_init_fn`, then look again: it may replace generators."""
        self.worker = worker
        if not self.banks:
            self.search()
        if init:
            before = {s.path: state_digest(s.found) for bank in self.banks for s in bank.listed}
            init(worker)
            self.after_init(before)

    def after_init(self, before: dict[str, bytes | None]) -> None:
        """`before` has each generator's state from before the `worker_init_fn`."""
        self.search()
        Bank.regroup(self.banks, before)

    def __getstate__(self) -> dict[str, Any]:
        """Banks refer to this process's globals and classes, so a spawned worker builds its own."""
        return {**{k: v for k, v in vars(self).items() if not k.startswith("_live")}, "banks": []}
