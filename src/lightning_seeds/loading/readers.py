"""One pass over a loader: a reader sends tickets to a fetcher and yields the batches that come back."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from lightning_seeds.errors import SeedError, note
from lightning_seeds.generators.bank import Survey
from lightning_seeds.generators.relations import Relations
from lightning_seeds.generators.settings import Settings
from lightning_seeds.generators.sources import Source
from lightning_seeds.loading import first_row, map_fetcher, shuffles, stream_fetcher
from lightning_seeds.loading.fetcher import Fetcher, Parcel
from lightning_seeds.loading.order import Openings, Order, Step
from lightning_seeds.loading.rows import Rows
from lightning_seeds.loading.sequences import unchanged
from lightning_seeds.loading.site import Site
from lightning_seeds.loading.workers import Workers

T = TypeVar("T")

_WATCHED_BATCHES = 4

# What a reader needs, besides the count of batches, to go on from some place. Plain values.
Mark = dict[str, Any]
Batches = Generator[tuple[Any, Mark | None], None, None]


@dataclass
class Observed:
    """What a reader has seen of its loader, for the checks that compare loaders, ranks and runs."""

    drawn: set[str] = field(default_factory=set)  # see `Parcel.drawn`
    doubt_if_globals_are_drawn: str | None = None
    shards: dict[int, shuffles.Shard] = field(
        default_factory=dict
    )  # by worker, from an iterable's first pass
    first_rows: Rows | None = None
    rows: Rows | None = None  # since the latest pass began


class Reader(ABC):
    order: Order | None = None
    keeps_place = False  # the dataset has a state, and outlives a pass
    remembers = False  # it has none, but outlives a pass that changes it

    def __init__(self, loader: Any, settings: Settings, site: Site, warn: Callable[[str], None]) -> None:
        self.loader, self.settings, self.site, self.warn = loader, settings, site, warn
        self.relations = Relations()
        self.observed = Observed()
        self.torch_loader = isinstance(loader, DataLoader)  # and we do its work, from its settings
        self.openings = Openings()
        self._barren: set[tuple[str, int]] = set()
        self._persistent: Workers | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetcher(self) -> Fetcher:
        """A fetcher for the dataset as it is now."""

    @abstractmethod
    def read(self, epoch: int, cycle: int, skip: int = 0, mark: Mark | None = None) -> Batches:
        """Each batch after the first `skip`, with the mark that resumes after it."""

    def can_skip(self, mark: Mark | None) -> bool:
        """Whether `read` can start in the middle, given `mark`."""
        return self.order is not None

    @property
    def num_workers(self) -> int:
        return self.loader.num_workers if self.torch_loader else 0

    def fetching_sources(self) -> list[Source]:
        """The generators of the dataset and the collate function, and the global ones."""
        return [source for bank in self.fetcher().banks for source in bank.listed]

    def own_sources(self) -> list[Source]:
        """Those that decide this rank's rows and their order, and all else that the ranks share."""
        if self.order is None:
            return [source for source in self.fetching_sources() if source.scope == "shared"]
        return [] if self.order.is_dealt else self.order.runner.bank.listed

    def inventory(self) -> tuple[list[Source], list[str]]:
        """The generators found, and every path that a pattern may name."""
        fetcher = self.fetcher()
        banks = list(fetcher.banks)
        self._say(fetcher.survey.take_notes())
        sources = [source for bank in banks for source in bank.listed]
        paths = [path for bank in banks for path in bank.paths()]
        if self.order is not None:
            self.order.runner.search()
            bank = self.order.runner.bank
            paths += [self.order.path, *bank.paths()]
            known = {id(source.found.obj) for source in sources}
            if self.order.shuffled is None:
                sources += [source for source in bank.listed if id(source.found.obj) not in known]
        return sources, paths

    def rows(self) -> Rows | None:
        """The rows that a map-style loader may read. They are looked up again in each pass."""
        seen = self.observed
        if seen.rows is None and (order := self.order) is not None:
            seen.rows = self.inspect(lambda dataset: Rows.of(dataset, order.sampler))
            seen.first_rows = seen.first_rows or seen.rows
        return seen.rows

    def inspect(self, look: Callable[[Any], T]) -> T | None:
        """`look(dataset)`. A dataset can hold anything, and a check on it must not end a run."""
        try:
            return look(self.loader.dataset)
        except Exception as error:
            text = f"Its split and its ranks' copies are not checked: its dataset raised {error!r}."
            self.warn(note(text, "the dataset cannot be inspected"))
            return None

    def survey(self) -> Survey:
        return Survey(self.settings, self._barren, relations=self.relations, ranks=self.site.world_size)

    def _say(self, notes: list[str]) -> None:
        for text in notes:
            self.warn(text)

    def _receive(self, parcel: Parcel) -> None:
        self._say(parcel.notes)
        if parcel.drawn:
            self.observed.drawn |= parcel.drawn
            doubt = self.observed.doubt_if_globals_are_drawn
            drawn = [path for path in parcel.drawn if path.startswith("global.")]
            if doubt and any(self.settings.declaration([path]) is None for path in drawn):
                self.warn(doubt)

    @contextlib.contextmanager
    def _running(
        self, tickets: Iterator[Any], first: tuple[int, int], prepare: Callable[[Any], None] = unchanged
    ) -> Iterator[Iterator[Parcel]]:
        """The parcels for `tickets`. A second pass at the same time gets workers of its own."""
        workers = self._persistent if self._persistent and not self._persistent.busy else None
        fetcher = workers.fetcher if workers else self.fetcher()
        prepare(fetcher)
        if self.site.stage == "predict" or self.observed.doubt_if_globals_are_drawn:
            fetcher.batches_to_watch = _WATCHED_BATCHES
        self._say(fetcher.survey.take_notes())
        if not (self.torch_loader and (self.loader.num_workers or self.loader.pin_memory)):
            yield map(fetcher.fetch, tickets)
            return
        workers = workers or Workers(self.loader, fetcher, first)
        if self._persistent is None and self.num_workers and self.loader.persistent_workers:
            self._persistent = workers
        workers.busy = True
        try:
            yield workers.run(tickets)
        finally:
            workers.busy = False
            if workers is not self._persistent:
                workers.close()

    def close(self) -> None:
        if self._persistent:
            self._persistent.close()
        self._persistent = None


def _noted(steps: Iterator[Step], sent: list[list[Any]]) -> Iterator[Step]:
    for step in steps:
        sent.append(step.indices)
        yield step


class MapReader(Reader):
    order: Order

    def __init__(self, loader: Any, settings: Settings, site: Site, warn: Callable[[str], None]) -> None:
        super().__init__(loader, settings, site, warn)
        self.order = Order(loader, self.survey, site)
        self.openings = self.order.openings
        self.sent: list[list[Any]] = []  # the indices of each batch, for prediction writers

    def __len__(self) -> int:
        return len(self.order)

    def fetcher(self) -> map_fetcher.MapFetcher:
        loader = self.loader
        return map_fetcher.MapFetcher(
            loader.dataset,
            loader.collate_fn,
            self.survey(),
            self.site,
            batched=loader.batch_sampler is not None,
            per_rank=self.order.per_rank,
        )

    def read(self, epoch: int, cycle: int, skip: int = 0, mark: Mark | None = None) -> Batches:
        self.sent, self.observed.rows = [], None
        steps = self.order.steps(epoch, cycle, skip, self.warn)
        steps = _noted(steps, self.sent) if self.site.stage == "predict" else steps
        tickets = (map_fetcher.Ticket(epoch, cycle, number, step) for number, step in enumerate(steps, skip))
        with self._running(tickets, (epoch, cycle)) as parcels:
            for parcel in parcels:
                self._receive(parcel)
                yield parcel.batch, None


class StreamReader(Reader):
    """Takes the workers' batches in turn until all have ended, as a stock DataLoader does."""

    _serials = itertools.count()

    def __init__(
        self, loader: Any, settings: Settings, site: Site, warn: Callable[[str], None], foreign: bool = False
    ) -> None:
        super().__init__(loader, settings, site, warn)
        self.torch_loader &= not foreign
        self._foreign, self._order_is_checked = foreign, False
        self._has_state = stream_fetcher.has_own_state(loader.dataset if self.torch_loader else loader)
        self._outlives_pass = not self.num_workers or loader.persistent_workers
        self.keeps_place = self._has_state and self._outlives_pass

    def __len__(self) -> int:
        if self.site.stage == "predict" and self.torch_loader and self.loader.drop_last:
            return -(-len(self.loader.dataset) // int(self.loader.batch_size))
        return len(self.loader)

    def fetcher(self) -> stream_fetcher.StreamFetcher:
        loader, bare = self.loader, not self.torch_loader
        return stream_fetcher.StreamFetcher(
            loader if bare else loader.dataset,
            unchanged if bare else loader.collate_fn,
            self.survey(),
            self.site,
            batch_size=None if bare else loader.batch_size,
            drop_last=not bare and loader.drop_last and self.site.stage != "predict",
            foreign=self._foreign,
        )

    def can_skip(self, mark: Mark | None) -> bool:
        return mark is not None and "bookmarks" in mark and self._has_state

    def _check_order(self, report: stream_fetcher.Report, *, is_last: bool) -> bool:
        """Compare the workers' first rows, once there are enough. Returns whether to go on collecting."""
        shards = self.observed.shards
        shards[report.worker].add(report.rows)
        # A pass that is cut after a few rows, as the sanity check's is, shows too little.
        self._order_is_checked |= is_last or shards[report.worker].count > first_row.LATER_ROWS
        is_done = is_last or all(shard.count >= shuffles.NOTED_ROWS for shard in shards.values())
        if is_done and (text := shuffles.overlap(list(shards.values()))):
            self.warn(text)
        return not is_done

    @classmethod
    def _tickets(
        cls, epoch: int, cycle: int, mark: Mark, checks_order: bool
    ) -> Iterator[stream_fetcher.Ticket]:
        ticket = stream_fetcher.Ticket(next(cls._serials), epoch, cycle, checks_order=checks_order)
        bookmarks, turn = mark["bookmarks"], mark["turn"]
        yield from itertools.repeat(ticket._replace(idle=True), turn)
        yield from (ticket._replace(bookmark=bookmark) for bookmark in bookmarks[turn:] + bookmarks[:turn])
        yield from itertools.repeat(ticket)

    def read(self, epoch: int, cycle: int, skip: int = 0, mark: Mark | None = None) -> Batches:
        count = max(1, self.num_workers)
        mark = mark or {"bookmarks": [None] * count, "turn": 0}
        bookmarks, running = list(mark["bookmarks"]), set(range(count))
        reseeded: dict[tuple[str, bytes | None], int] = {}
        checks_order = not skip and not self._order_is_checked
        if checks_order:
            self.observed.shards = {worker: shuffles.Shard() for worker in running}
        tickets, is_first = self._tickets(epoch, cycle, mark, checks_order), not skip
        with self._running(tickets, (epoch, cycle), lambda fetcher: fetcher.set_epoch(epoch)) as parcels:
            for parcel in parcels:
                self._receive(parcel)
                batch, report = parcel.batch, parcel.extra
                if checks_order:
                    checks_order = self._check_order(
                        report, is_last=report.ended and running == {report.worker}
                    )
                for path, state in report.reseeded.items():
                    if reseeded.setdefault((path, state), report.worker) != report.worker:
                        raise SeedError(
                            f"The worker_init_fn of the {self.site} gives {path} the same state in each "
                            f"worker. If the dataset shuffles with it and then shards, declare "
                            f"scopes={{{path!r}: 'shared'}}. If not, declare scopes={{{path!r}: 'worker'}}."
                        )
                self.remembers |= report.changed_itself and self._outlives_pass
                if is_first and not (report.ended or report.idle):
                    is_first = False
                    self.openings.note(epoch, cycle, batch)
                if report.ended:
                    running.discard(report.worker)
                    if not running:
                        return
                elif report.bookmark:
                    bookmarks[report.worker] = report.bookmark
                    yield batch, {"bookmarks": list(bookmarks), "turn": (report.worker + 1) % count}
                elif not report.idle:
                    yield batch, None
