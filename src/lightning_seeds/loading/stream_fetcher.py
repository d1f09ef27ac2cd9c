"""Fetches batches of an iterable dataset. Its generators are seeded at the start of a pass, and run on."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.bank import Bank, Rule, Survey
from lightning_seeds.generators.edges import instance_dict
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.generators.place import Place
from lightning_seeds.generators.registry import adapter_for
from lightning_seeds.generators.search import Found
from lightning_seeds.generators.sources import Reseeder, Saved, Source, Swap
from lightning_seeds.keys.digest import digest
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading import first_row, shuffles, stream_scopes
from lightning_seeds.loading.fetcher import Fetcher, Parcel
from lightning_seeds.loading.sequences import take, unchanged
from lightning_seeds.loading.site import Site
from lightning_seeds.loading.workers import renew_worker_seed

_SAMPLED = 64  # items of a list that show whether it was shuffled


class Ticket(NamedTuple):
    serial: int  # tells a persistent worker that a new pass has begun
    epoch: int
    cycle: int
    bookmark: dict[str, Any] | None = None
    idle: bool = False
    checks_order: bool = False  # watch this pass for a shuffle that loses rows


@dataclass
class Report:
    """What a worker says about one ticket."""

    worker: int
    ended: bool = False
    idle: bool = False
    changed_itself: bool = False  # starting the pass changed the dataset, as an in-place shuffle does
    bookmark: dict[str, Any] | None = None
    reseeded: dict[str, bytes | None] = field(default_factory=dict)
    rows: list[dict[str, bytes]] = field(default_factory=list)  # for `shuffles.overlap`


def has_own_state(dataset: Any) -> bool:
    if not callable(getattr(type(dataset), "load_state_dict", None)):
        return False
    try:
        inspect.signature(dataset.state_dict).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return True


@contextlib.contextmanager
def _deaf_to_epochs(datasets: list[Any]) -> Iterator[None]:
    """Make their `set_epoch` do nothing, also when the user's own wrapper passes our call on."""
    for dataset in datasets:
        vars(dataset)["set_epoch"] = unchanged
    try:
        yield
    finally:
        for dataset in datasets:
            del vars(dataset)["set_epoch"]


class StreamFetcher(Fetcher):
    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        survey: Survey,
        site: Site,
        *,
        batch_size: int | None,
        drop_last: bool,
        foreign: bool,
    ) -> None:
        """A `foreign` dataset is really a loader that is no DataLoader, and may shuffle with anything."""
        super().__init__(dataset, collate_fn, survey, site)
        self._batch_size, self._drop_last, self._foreign = batch_size, drop_last, foreign
        self._reseeded: dict[str, bytes | None] = {}
        self._root, self._serial = "loader" if foreign else "dataset", -1
        self.search()

    def _rule(self, found: Found) -> Rule:
        return stream_scopes.rule_for(found, foreign=self._foreign, reseeded=found.paths[0] in self._reseeded)

    def search(self) -> None:
        roots = {self._root: self.dataset, "collate_fn": self.collate_fn}
        self.banks = [Bank(self.survey, roots, self._rule, globals_as="global")]
        self.stateful = has_own_state(self.dataset) and not self.banks[0].search.needs_replay

    def after_init(self, before: dict[str, bytes | None]) -> None:
        objects = {source.path: source.found.obj for source in self.banks[0].sources}
        super().after_init(before)
        states = {source: state_digest(source.found) for source in self.banks[0].sources if source.guessed}
        self._reseeded = {
            source.path: state
            for source, state in states.items()
            if objects.get(source.path) is not source.found.obj or before[source.path] != state
        }
        if self._reseeded:
            self.search()

    def set_epoch(self, epoch: int) -> None:
        """Tell the outermost datasets that ask. What they draw for it is equal on all ranks and workers."""
        search, sources, told = self.banks[0].search, self.banks[0].sources, list[str]()

        def key(source: Source) -> tuple[str | int, ...]:
            if source.found.is_steady:
                return self._source_key(source, epoch, 0)
            return "set_epoch", *self.site.of(source).key("shared", epoch, 0)

        for path, dataset in {self._root: self.dataset, **dict(search.iterables)}.items():
            if callable(getattr(dataset, "set_epoch", None)) and not path.startswith(tuple(told)):
                told.append(path + ".")
                with Saved(sources), self._place(epoch, 0, "shared"), _deaf_to_epochs(search.keep_epoch):
                    Reseeder(sources, key).apply()
                    dataset.set_epoch(epoch)
        if told:
            self.search()

    def _key(self, scope: str, epoch: int, cycle: int, site: Site) -> tuple[str | int, ...]:
        key = site.key(scope, epoch, cycle)
        return (*key, self.worker or 0) if scope == "worker" else key

    def _source_key(self, source: Source, epoch: int, cycle: int) -> tuple[str | int, ...]:
        return self._key(
            source.scope, *((0, 0) if source.found.is_steady else (epoch, cycle)), self.site.of(source)
        )

    def _place(self, epoch: int, cycle: int, entropy_scope: str) -> Place:
        def tree(scope: str) -> SeedTree:
            root = self.survey.settings.root("order" if scope == "shared" else "augment")
            counts = (self._count,) if self._live_collating and scope == "worker" else ()
            return root.child("current", scope, *self._key(scope, epoch, cycle, self.site), *counts)

        def entropy() -> SeedTree:
            """By batch, so that a dataset that resumes from its own state gets the same."""
            return tree(entropy_scope).child("batch", self._count if entropy_scope == "worker" else 0)

        self._live_collating = False
        return Place("an iterable dataset", ("worker", "rank", "shared"), tree, entropy)

    def _seeds(self, sources: list[Source]) -> Reseeder:
        return Reseeder(sources, lambda source: self._source_key(source, *self._pass))

    def _begin(self, ticket: Ticket) -> None:
        self._pass = ticket.epoch, ticket.cycle
        if self.worker is not None:
            renew_worker_seed(self.survey.settings, self.site, *self._pass)
            if self._serial >= 0:  # a new worker's copy of the dataset was told in the main process
                self.set_epoch(ticket.epoch)
        self._serial, self._count = ticket.serial, 0
        self._live_rows: Iterator[Any] | None = None
        self._live_place = self._place(*self._pass, "worker")
        self._live_swap: Any = contextlib.nullcontext()
        if self.worker is None:
            self._live_swap = Swap(lambda: self.banks[0].sources)
        info = get_worker_info() if self.worker is not None else None
        workers = info.num_workers if info else 1
        self.survey.notes += stream_scopes.shared_by_guess(self.banks[0], workers)
        is_sharded = self.site.world_size * workers > 1 and not self._foreign
        self._checks_order = ticket.checks_order and is_sharded
        suspects = stream_scopes.undeclared_apart(self.banks[0]) if self._checks_order else []
        # Shards may overlap where the user or an adapter has said that the workers draw their own rows.
        own = (s for s in self.banks[0].sources if s.found.is_global or not s.found.in_transform)
        samples = any(s.scope == "worker" and (s.pattern or s.found.scope) for s in own)
        self._rows_to_note = shuffles.NOTED_ROWS if self._checks_order and not samples else 0
        # One shard stands for all. A library that we know draws with its own generators, and reads ahead.
        is_first = not (self.site.rank or self.worker or adapter_for(type(self.dataset)))
        self._live_suspects = [s for s in suspects if is_first and s.path not in self._reseeded]

    def fetch(self, ticket: Ticket) -> Parcel:
        if ticket.serial != self._serial:
            self._begin(ticket)
        report = Report(self.worker or 0, idle=ticket.idle, reseeded=self._reseeded)
        batch, drawn = None, set[str]()
        self._noted = report.rows
        if not ticket.idle:
            with self._live_swap, self._live_place:
                before = None
                if self._live_rows is None:
                    before = self._attributes()
                    self._start(ticket.bookmark)
                report.ended, batch = self._next(drawn if self.batches_to_watch > 0 else None)
                self.batches_to_watch -= 1
                report.changed_itself = bool(before) and before != self._attributes()
                if self.stateful and not report.ended:
                    report.bookmark = self._bookmark()
        return Parcel(batch, self.survey.take_notes(), report, frozenset(drawn))

    def _attributes(self) -> list[bytes]:
        """A digest of the numbers and lists that the user's own datasets hold, unless they have a state."""
        search = self.banks[0].search
        own = (
            d
            for _, d in search.iterables
            if not (self.stateful or search.needs_replay or adapter_for(type(d)))
        )
        values = (value for dataset in own for value in (instance_dict(dataset) or {}).values())
        return [
            digest(value if type(value) is int else value[:_SAMPLED])
            for value in values
            if type(value) in (int, list) or (type(value) is np.ndarray and value.ndim == 1)
        ]

    def _by_batch(self, source: Source) -> bool:
        """Whether `source` restarts at each batch: a resume or a swap could not carry its state."""
        found = source.found
        if found.is_global and found.adapter.get_state is None:
            return True
        return (
            self.stateful
            and source.scope == "worker"
            and found.in_transform
            and bool(found.adapter.get_state)
        )

    def _bind_batches(self) -> None:
        self._live_by_batch = self._seeds([s for s in self.banks[0].sources if self._by_batch(s)])

    def _restart(self) -> None:
        self._count = 0
        self._seeds(self.banks[0].sources).apply()
        self._live_activity = Activity(self.banks[0].sources if self.batches_to_watch > 0 else ())
        self._bind_batches()
        suspects, self._live_suspects = self._live_suspects, []
        if suspects:
            in_worker = self.worker is not None
            self._live_rows = first_row.watched_rows(self.dataset, suspects, self._found, in_worker=in_worker)
        else:
            self._live_rows = iter(self.dataset)

    def _found(self, path: str, where: str) -> None:
        self.survey.notes.append(shuffles.shuffles_apart(path, where))

    def _start(self, bookmark: dict[str, Any] | None) -> None:
        """Open the pass, at `bookmark` if there is one.

        The dataset is set one batch back, and that batch is read again. So whatever `__iter__` draws before
        its first row comes from the same seeds as before, and the state that follows can be checked.
        """
        if bookmark and bookmark["state"] is not None:
            at_start = copy.deepcopy(self.dataset.state_dict())
            self.dataset.load_state_dict(copy.deepcopy(bookmark["state"]))
            self._restart()
            self._next()
            self._count = bookmark["count"]
            if self._bookmark()["check"] == bookmark["check"]:
                return
            self.survey.notes.append(
                "The dataset's state_dict did not bring it back to the same place, so the batches before "
                "the checkpoint were read again. Save in it the state of each generator that it holds."
            )
            self.dataset.load_state_dict(at_start)
        self._restart()
        for _ in range(bookmark["count"] if bookmark else 0):
            self._next()
        self._live_state = copy.deepcopy(self.dataset.state_dict()) if bookmark else None

    def _bookmark(self) -> dict[str, Any]:
        state = copy.deepcopy(self.dataset.state_dict())
        running = [state_digest(s.found) for s in self.banks[0].sources if not self._by_batch(s)]
        before, self._live_state = getattr(self, "_live_state", None), state
        return {"count": self._count, "state": before, "check": digest([state, running]).hex()}

    def _next(self, drawn: set[str] | None = None) -> tuple[bool, Any]:
        """Whether the pass has ended, and if not its next batch. `drawn` gets the paths that it drew from."""
        assert self._live_rows is not None
        self._live_by_batch.apply(self._count)
        wanted = self._batch_size or 1
        rows = list(take(self._live_rows, wanted))
        if self._rows_to_note > 0:
            self._noted += map(shuffles.fields_of, rows[: self._rows_to_note])
            self._rows_to_note -= len(rows)
        if len(rows) < wanted:
            close = getattr(self._live_rows, "close", None) if self._foreign else None
            self._live_rows = iter(())
            if close:
                close()
            if not rows or self._drop_last:
                return True, None
        if new := self._adopt():
            text = (
                f"{new[0].path} was created or replaced while the dataset was being iterated, so it starts "
                "from a seed that may not be the run's, or not the same after a resume. Create it in "
                f"__init__, or declare scopes={dict.fromkeys((s.path for s in new), 'off')} if you seed it "
                "yourself."
            )
            self.survey.notes.append(text)
        self._live_collating = True
        batch = self.collate_fn(list(rows) if self._batch_size else rows[0])
        if self._adopt():
            self._live_by_batch.apply(self._count)
            self._live_place.restart_entropy()
            batch = self.collate_fn(rows if self._batch_size else rows[0])
        self._live_collating = False
        self._live_place.restart_entropy()
        if drawn is not None:
            drawn.update(source.path for source in self._live_activity.drawn())
            drawn.update([""] if self._live_place.was_used else [])
        self._count += 1
        return False, batch

    def _adopt(self) -> list[Source]:
        """Seed generators that have just appeared, but for any that the dataset may be shuffling with."""
        if new := self.banks[0].refresh():
            self._seeds([source for source in new if source.found.in_transform]).apply()
            self._bind_batches()
        return [source for source in new if not source.found.is_global]
