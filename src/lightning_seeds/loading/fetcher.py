"""What the two fetchers share. A fetcher turns a ticket into a batch, in a worker or in the main process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_seeds.generators.bank import Bank, Survey
from lightning_seeds.loading.site import Site


class Parcel(NamedTuple):
    batch: Any
    notes: list[str]
    extra: Any = None


class Fetcher(ABC):
    banks: list[Bank]

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], survey: Survey, site: Site) -> None:
        self.dataset, self.collate_fn, self.survey, self.site = dataset, collate_fn, survey, site
        self.worker: int | None = None

    @abstractmethod
    def search(self) -> None:
        """Set `banks`."""

    @abstractmethod
    def fetch(self, ticket: Any) -> Parcel: ...

    def enter_worker(self, worker: int, init: Callable[[int], None] | None) -> None:
        """Run the user's `worker_init_fn`, then look again: it may replace generators."""
        self.worker = worker
        if init:
            init(worker)
        if init or not self.banks:
            self.search()

    def __getstate__(self) -> dict[str, Any]:
        """Banks refer to this process's globals and classes, so a spawned worker builds its own."""
        return {**{k: v for k, v in vars(self).items() if not k.startswith("_live")}, "banks": []}
