"""Fetches batches of an iterable dataset. Its generators are seeded at the start of a pass, and run on."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.edges import instance_dict
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import adapter_for
from lightning_seeds.generators.reseeding import Reseeder, Saved, Swap
from lightning_seeds.keys.digest import digest
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.fetcher import Fetcher, FetchResult
from lightning_seeds.loading.inspection.contents import content_digest
from lightning_seeds.loading.iterable import first_row, scopes, shuffles
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.sequences import take, unchanged
from lightning_seeds.loading.state.format import WorkerCursor
from lightning_seeds.loading.state.own_state import has_own_state, load_own_state
from lightning_seeds.loading.workers import renew_worker_seed

_SAMPLED = 64  # items of a list that show whether it was shuffled


class IterableRequest(NamedTuple):
    """Asks a worker for its next batch."""

    serial: int  # tells a persistent worker that a new pass has begun
    epoch: int
    cycle: int
    worker: int = 0  # among all those of the device
    cursor: WorkerCursor | None = None
    idle: bool = False
    checks_order: bool = False  # watch this pass for a shuffle that loses rows
    skip: int = 0  # pass over so many batches, and send none
    read_ahead: tuple[int, ...] = ()  # by worker, how many batches of the pass before this it must have read


@dataclass
class Report:
    """What a worker says about one request."""

    worker: int
    ended: bool = False
    idle: bool = False
    skipped: int = 0
    size: int = 0  # the rows of the batch
    is_stateful: bool = False
    changed_itself: bool = False  # starting the pass changed the dataset, as an in-place shuffle does
    has_strayed: bool = False  # on its way to the request's cursor it got another batch than before
    ignores_workers: bool = False  # the dataset has not asked how many there are
    cursor: WorkerCursor | None = None
    reseeded: dict[str, bytes | None] = field(default_factory=dict)
    rows: list[dict[str, bytes]] = field(default_factory=list)  # for `shuffles.overlap`


def _content(batch: Any) -> str | None:
    return found.hex() if (found := content_digest(batch)) else None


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


class IterableFetcher(Fetcher):
    """Reads one worker's rows and collates them."""

    _live_rows: Iterator[Any] | None
    _live_context: SeedContext

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        search_context: SearchContext,
        loader_id: LoaderId,
        *,
        batch_size: int | None,
        drop_last: bool,
        is_opaque: bool,
    ) -> None:
        """An opaque dataset is really a loader that we can only iterate, and may shuffle with anything."""
        super().__init__(dataset, collate_fn, search_context, loader_id)
        self._batch_size, self._drop_last, self._is_opaque = batch_size, drop_last, is_opaque
        self._reseeded: dict[str, bytes | None] = {}
        self._root, self._serial = "loader" if is_opaque else "dataset", -1
        self.search()

    def _rule(self, ref: GeneratorRef) -> Rule:
        return scopes.rule_for(ref, is_opaque=self._is_opaque, reseeded=ref.path in self._reseeded)

    def _roots(self) -> dict[str, Any]:
        return {self._root: self.dataset, "collate_fn": self.collate_fn}

    def _workers(self) -> int:
        return 1 if self.worker is None else torch_private.worker_count()

    def search(self) -> None:
        roots = self._roots()
        self.sets = [
            GeneratorSet(self.search_context, roots, self._rule, globals_as="global", modules_as="modules")
        ]
        self.stateful = has_own_state(self.dataset) and not self.sets[0].search.needs_fast_forward

    def deal(self) -> None:
        """Make this copy's libraries leave the ranks to us."""
        self.is_sharded = True
        for obj, adapter in self.sets[0].search.adapted:
            if adapter.deal:
                adapter.deal(obj)

    def after_init(self, before: dict[str, bytes | None]) -> None:
        objects = {ref.path: ref.obj for ref in self.sets[0].refs}
        super().after_init(before)
        states = {ref: state_digest(ref) for ref in self.sets[0].refs if ref.guessed}
        self._reseeded = {
            ref.path: state
            for ref, state in states.items()
            if objects.get(ref.path) is not ref.obj or before[ref.path] != state
        }
        if self._reseeded:
            self.search()

    def set_epoch(self, epoch: int) -> None:
        """Tell the outermost datasets that ask. What they draw for it is equal on all ranks and workers."""
        search, refs, told = self.sets[0].search, self.sets[0].refs, list[str]()

        def key(ref: GeneratorRef) -> tuple[str | int, ...]:
            return "set_epoch", *self.loader_id.of(ref).key("shared", epoch, 0)

        for path, dataset in {self._root: self.dataset, **dict(search.iterables)}.items():
            if callable(getattr(dataset, "set_epoch", None)) and not path.startswith(tuple(told)):
                told.append(path + ".")
                with Saved(refs), self._context(epoch, 0, "shared"), _deaf_to_epochs(search.keep_epoch):
                    Reseeder(refs, key).apply()
                    dataset.set_epoch(epoch)
        if told:
            self.search()
            self.seed_by_integer(epoch)  # it is not put back, and the loader's own state may record it

    def seed_by_integer(self, epoch: int) -> None:
        """Give the objects that hold an integer seed that of `epoch`, ahead of its pass."""
        refs = (ref for ref in self.sets[0].refs if not (ref.is_global or ref.adapter.get_state))
        with self._context(epoch, 0, "shared"):
            Reseeder(refs, lambda ref: self._ref_key(ref, epoch, 0)).apply()

    def _key(self, scope: str, epoch: int, cycle: int, loader_id: LoaderId) -> tuple[str | int, ...]:
        key = loader_id.key(scope, epoch, cycle)
        return (*key, self.worker or 0) if scope == "worker" else key

    def _ref_key(self, ref: GeneratorRef, epoch: int, cycle: int) -> tuple[str | int, ...]:
        return self._key(ref.scope, *((0, 0) if ref.is_steady else (epoch, cycle)), self.loader_id.of(ref))

    def _context(self, epoch: int, cycle: int, entropy_scope: str) -> SeedContext:
        def tree(scope: str) -> SeedTree:
            root = self.search_context.settings.root("order" if scope == "shared" else "augment")
            counts = (self._count,) if self._live_collating and scope == "worker" else ()
            return root.child("current", scope, *self._key(scope, epoch, cycle, self.loader_id), *counts)

        def entropy() -> SeedTree:
            """By batch, so that a dataset that resumes from its own state gets the same."""
            return tree(entropy_scope).child("batch", self._count if entropy_scope == "worker" else 0)

        self._live_collating = False
        return SeedContext("an iterable dataset", ("worker", "rank", "shared"), tree, entropy)

    def _seeds(self, refs: list[GeneratorRef]) -> Reseeder:
        return Reseeder(refs, lambda ref: self._ref_key(ref, *self._pass))

    def _read_ahead(self, count: int) -> None:
        """Go as far in the pass that is over as a real worker would have, for a dataset that goes on."""
        with self._live_context:
            if self._live_rows is None:
                self._live_rows = iter(())
                self._start(None)
            while self._count < count and not self._next()[0]:
                pass

    def begin(self, request: IterableRequest) -> None:
        if request.read_ahead and self._serial >= 0:
            self._read_ahead(request.read_ahead[request.worker])
        self._pass, self._report = (request.epoch, request.cycle), Report(request.worker)
        if self.worker is not None:
            renew_worker_seed(self, *self._pass)
            if self._serial >= 0:  # a new worker's copy of the dataset was told in the main process
                self.set_epoch(request.epoch)
        self._serial, self._count = request.serial, 0
        self._live_rows = None
        self._live_context = self._context(*self._pass, "worker")
        self._live_swap: Any = contextlib.nullcontext()
        if self.worker is None:
            self._live_swap = Swap(lambda: self.sets[0].refs)
        workers, held = self._workers(), (ref for ref in self.sets[0].refs if not ref.in_module)
        self.search_context.warnings += scopes.shared_by_guess(held, workers)
        is_sharded = self.loader_id.world_size * workers > 1 and not self._is_opaque
        self._checks_order = request.checks_order and is_sharded
        suspects = scopes.undeclared_apart(self.sets[0]) if self._checks_order else []
        # Shards may overlap where the user or an adapter has said that the workers draw their own rows.
        own = (s for s in self.sets[0].refs if s.is_global or not s.in_transform)
        samples = any(s.scope == "worker" and (s.pattern or s.declared) for s in own)
        self._rows_to_note = shuffles.NOTED_ROWS if self._checks_order and not samples else 0
        # One shard stands for all. A library that we know draws with its own generators, and reads ahead.
        is_first = not (self.loader_id.rank or self.worker or adapter_for(type(self.dataset)))
        self._live_suspects = [s for s in suspects if is_first and s.path not in self._reseeded]

    def fetch(self, request: IterableRequest) -> FetchResult:
        if request.serial != self._serial:
            self.begin(request)
        report = Report(request.worker, idle=request.idle, reseeded=self._reseeded, is_stateful=self.stateful)
        batch, drawn = None, set[str]()
        self._report = report
        if request.skip:
            with self._live_swap, self._live_context:
                self._skip(request.skip)
        elif not request.idle:
            with self._live_swap, self._live_context:
                before = None
                if self._live_rows is None:
                    before, self._live_rows = (
                        self._attributes(),
                        iter(()),
                    )  # it stays empty if the start raises
                    self._start(request.cursor)
                report.ended, batch = self._next(drawn if self.batches_to_watch > 0 else None)
                self.batches_to_watch = 0 if drawn else self.batches_to_watch - 1
                if before:  # a number that appears only now is a setting that was filled in
                    now = self._attributes().items()
                    report.changed_itself = before != {
                        k: v for k, v in now if k in before or type(v) is not int
                    }
                if self.stateful and not report.ended:
                    report.cursor = self._cursor(batch)
        report.ignores_workers = bool(report.rows) and not torch_private.has_read_worker_count()
        return FetchResult(batch, self.search_context.take_warnings(), report, frozenset(drawn))

    def _skip(self, count: int) -> None:
        report = self._report
        while report.skipped < count:
            report.ended, batch = self._next()
            if report.ended:
                return
            report.skipped += 1
            report.cursor = self._cursor(batch) if self.stateful else None

    def _attributes(self) -> dict[tuple[str, str], int | bytes]:
        """The numbers and the lists' digests in the user's own datasets, unless they have a state."""
        search = self.sets[0].search
        if self.stateful or search.needs_fast_forward:
            return {}
        return {
            (path, name): value if type(value) is int else digest(value[:_SAMPLED])
            for path, dataset in search.iterables
            if not adapter_for(type(dataset))
            for name, value in (instance_dict(dataset) or {}).items()
            if type(value) in (int, list) or (type(value) is np.ndarray and value.ndim == 1)
        }

    def _by_batch(self, ref: GeneratorRef) -> bool:
        """Whether `ref` restarts at each batch: a resume or a swap could not carry its state."""
        if ref.is_global and ref.adapter.get_state is None:
            return True
        return self.stateful and ref.scope == "worker" and ref.in_transform and bool(ref.adapter.get_state)

    def _bind_batches(self) -> None:
        self._live_by_batch = self._seeds([s for s in self.sets[0].refs if self._by_batch(s)])
        # Nothing says that the dataset uses a module's generator, so its warning waits for a draw.
        self._live_guesses = Activity(ref for ref in self.sets[0].refs if ref.in_module and ref.guessed)

    def _restart(self) -> None:
        self._count = 0
        self._seeds(self.sets[0].refs).apply()
        self._live_activity = Activity(self.sets[0].refs if self.batches_to_watch > 0 else ())
        self._bind_batches()
        suspects, self._live_suspects = self._live_suspects, []
        if suspects:
            in_worker = self.worker is not None
            self._live_rows = first_row.WatchedRows(self.dataset, suspects, self._found, in_worker=in_worker)
        else:
            self._live_rows = iter(self.dataset)

    def _found(self, path: str, where: str) -> None:
        self.search_context.warnings.append(shuffles.shuffles_apart(path, where))

    def _start(self, cursor: WorkerCursor | None) -> None:
        """Open the pass, at `cursor` if there is one.

        The dataset is set one batch back, and that batch is read again. So whatever `__iter__` draws before
        its first row comes from the same seeds as before, and the state that follows can be checked.
        """
        if cursor and cursor.state is not None:
            at_start = copy.deepcopy(self.dataset.state_dict())
            if self._is_opaque:  # torchdata's loaders start a pass for that, and would hand it out next
                iter(self.dataset)
            load_own_state(self.dataset, cursor.state)
            self._restart()
            self._count = cursor.count - 1
            _, batch = self._next()
            self._count = cursor.count
            again = self._cursor(batch)
            if set(again.check.split()) & set(cursor.check.split()) and cursor.content in (
                None,
                again.content,
            ):
                return
            self.search_context.warnings.append(
                "The dataset's state_dict did not bring it back to the same place, so the batches before "
                "the checkpoint were read again. Save in it the state of each generator that it holds, and "
                "any rows that it has buffered."
            )
            self.dataset.load_state_dict(at_start)
        self._restart()
        for _ in range(cursor.count if cursor else 0):
            _, batch = self._next()
        if cursor and cursor.count and cursor.content not in (None, _content(batch)):
            self._report.has_strayed = True
        # A loader's state may count its epochs, so even its first batch needs one to go back to.
        needs_state = cursor or (self._is_opaque and self.stateful)
        self._live_state = copy.deepcopy(self.dataset.state_dict()) if needs_state else None

    def _cursor(self, batch: Any) -> WorkerCursor:
        state = copy.deepcopy(self.dataset.state_dict())
        running = [state_digest(s) for s in self.sets[0].refs if not (self._by_batch(s) or s.in_module)]
        before, self._live_state = getattr(self, "_live_state", None), state
        # A loader's state may hold counters that a resume moves, so there an equal batch will do.
        content = _content(batch)
        signs = [state, *([bytes.fromhex(content)] if content and self._is_opaque else [])]
        check = " ".join(digest([sign, running]).hex() for sign in signs)
        return WorkerCursor(self._count, before, check, content)

    def _next(self, drawn: set[str] | None = None) -> tuple[bool, Any]:
        """Whether the pass has ended, and if not its next batch. `drawn` gets the paths that it drew from."""
        assert self._live_rows is not None
        self._live_by_batch.apply(self._count)
        wanted = self._batch_size or 1
        with self.reading(self._roots()):
            rows = list(take(self._live_rows, wanted))
        self.search_context.warnings += scopes.shared_by_guess(self._live_guesses.moved(), self._workers())
        if self._rows_to_note > 0:
            self._report.rows += map(shuffles.fields_of, rows[: self._rows_to_note])
            self._rows_to_note -= len(rows)
        if len(rows) < wanted:
            close = getattr(self._live_rows, "close", None) if self._is_opaque else None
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
            self.search_context.warnings.append(text)
        self._report.size, batch = len(rows), self._collate(rows)
        self._live_context.restart_entropy()
        if drawn is not None:
            drawn.update(ref.path for ref in self._live_activity.drawn())
            drawn.update([""] if self._live_context.was_used else [])
        self._count += 1
        return False, batch

    def _collate(self, rows: list[Any]) -> Any:
        self._live_collating = True
        batch = self.collate_fn(list(rows) if self._batch_size else rows[0])
        if self._adopt():
            self._live_by_batch.apply(self._count)
            self._live_context.restart_entropy()
            batch = self.collate_fn(rows if self._batch_size else rows[0])
        self._live_collating = False
        return batch

    def _adopt(self) -> list[GeneratorRef]:
        """Seed generators that have just appeared, but for any that the dataset may be shuffling with."""
        if new := self.sets[0].refresh():
            self._seeds([ref for ref in new if ref.in_transform]).apply()
            self._bind_batches()
        return [ref for ref in new if not ref.is_global]
