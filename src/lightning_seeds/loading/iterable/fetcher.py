"""One worker of an iterable dataset: it seeds the generators, reads rows and collates them.

A row has no index to be keyed by. So the generators are seeded once, at the start of a pass, and then run on.
The requests that a worker gets, and the reports that it sends back with its batches, are defined here too.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.edges import instance_dict
from lightning_seeds.generators.generator_set import GeneratorSet, Rule
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import adapter_for
from lightning_seeds.generators.reseeding import Reseeder, Saved, Swap
from lightning_seeds.keys.digest import digest
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.fetcher import Fetcher, FetchResult
from lightning_seeds.loading.inspection.contents import content_hex
from lightning_seeds.loading.inspection.fields import fields_of
from lightning_seeds.loading.iterable import shuffles
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.sequences import has_own_state, load_own_state, take, unchanged
from lightning_seeds.loading.state.format import WorkerCursor
from lightning_seeds.loading.workers import renew_worker_seed

_SAMPLED = 64  # This many items of a list are enough to show whether it was shuffled.


class IterableRequest(NamedTuple):
    """Asks a worker for its next batch."""

    serial: int  # Each pass has its own, which tells a persistent worker that a new one has begun.
    epoch: int
    cycle: int
    worker: int = 0  # Its number among all the workers of the device.
    cursor: WorkerCursor | None = None  # Where to resume. Only the first request of a pass has one.
    idle: bool = False  # Read nothing. See `PrefetchQueue`.
    checks_order: bool = False  # Watch this pass for a shuffle that loses rows.
    skip: int = 0  # Pass over this many batches, and send none.
    # For each worker, how many batches of the previous pass a real worker would have prefetched up to.
    read_ahead: tuple[int, ...] = ()


@dataclass
class Report:
    """What a worker says about one request."""

    worker: int
    ended: bool = False  # Its rows have run out, so there is no batch.
    idle: bool = False
    skipped: int = 0  # The batches that it has passed over.
    size: int = 0  # The number of rows in the batch.
    is_stateful: bool = False  # The dataset has a `state_dict` that a resume can use.
    changed_itself: bool = False  # Starting the pass changed the dataset, as a shuffle in place does.
    gave_other_batch: bool = False  # On its way to the request's cursor, it got another batch than before.
    ignores_workers: bool = False  # The dataset has not asked how many workers there are.
    cursor: WorkerCursor | None = None
    # The state of each generator that the `worker_init_fn` has reseeded or replaced, by its path.
    reseeded: dict[str, bytes | None] = field(default_factory=dict)
    # Digests of the first rows, for `shuffles.overlap`.
    rows: list[dict[str, bytes]] = field(default_factory=list)


@contextlib.contextmanager
def _ignoring_set_epoch(datasets: list[Any]) -> Iterator[None]:
    """Make the `set_epoch` of `datasets` do nothing, even if a wrapper of the user's passes our call on."""
    for dataset in datasets:  # Some have no such method, so this is no `Patch`.
        vars(dataset)["set_epoch"] = unchanged
    try:
        yield
    finally:
        for dataset in datasets:
            del vars(dataset)["set_epoch"]


@dataclass(eq=False, repr=False)
class IterableFetcher(Fetcher):
    """Reads one worker's rows and collates them.

    An opaque `dataset` is really a loader that we can only iterate, and it may shuffle with any generator.
    The attributes whose names begin with `_live` belong to the running pass, and are not pickled.
    """

    batch_size: int | None
    drop_last: bool
    is_opaque: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._live_rows: Iterator[Any] | None = None
        self._live_context: SeedContext
        self._reseeded: dict[str, bytes | None] = {}  # See `Report.reseeded`.
        self._root, self._serial = "loader" if self.is_opaque else "dataset", -1
        self.search()

    def _rule(self, ref: GeneratorRef) -> Rule:
        return shuffles.rule_for(ref, is_opaque=self.is_opaque, reseeded=ref.path in self._reseeded)

    def _roots(self) -> dict[str, Any]:
        return {self._root: self.dataset, "collate_fn": self.collate_fn}

    def _worker_count(self) -> int:
        return 1 if self.worker is None else torch_private.worker_count()

    def search(self) -> None:
        context, roots = self.search_context, self._roots()
        self.sets = [GeneratorSet(context, roots, self._rule, globals_as="global", modules_as="modules")]
        self.stateful = has_own_state(self.dataset) and not self.sets[0].search.needs_fast_forward

    def shard_by_workers_alone(self) -> None:
        """Stop libraries from sharding this copy by rank, as its worker info counts all ranks' workers."""
        self.is_sharded = True
        for obj, adapter in self.sets[0].search.adapted:
            if adapter.ignore_rank:
                adapter.ignore_rank(obj)

    def after_init(self, before: dict[str, bytes | None]) -> None:
        """Give the `worker` scope to each generator that the `worker_init_fn` has reseeded or replaced."""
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
        """Call `set_epoch` of the outermost datasets that have it, under seeds that all workers share."""
        search, refs, told = self.sets[0].search, self.sets[0].refs, list[str]()

        def key(ref: GeneratorRef) -> tuple[str | int, ...]:
            return "set_epoch", *self.loader_id.of(ref).key("shared", epoch, 0)

        for path, dataset in {self._root: self.dataset, **dict(search.iterables)}.items():
            if callable(getattr(dataset, "set_epoch", None)) and not path.startswith(tuple(told)):
                told.append(path + ".")
                with Saved(refs), self._context(epoch, 0, "shared"), _ignoring_set_epoch(search.keep_epoch):
                    Reseeder(refs, key).apply()
                    dataset.set_epoch(epoch)
        if told:
            self.search()
            # `Saved` cannot put an integer seed back, and the loader's own state may record it.
            self.seed_by_integer(epoch)

    def seed_by_integer(self, epoch: int) -> None:
        """Give the objects that hold an integer seed their seed for `epoch`, before its pass begins."""
        refs = (ref for ref in self.sets[0].refs if not (ref.is_global or ref.adapter.get_state))
        with self._context(epoch, 0, "shared"):
            Reseeder(refs, lambda ref: self._ref_key(ref, epoch, 0)).apply()

    def _key(self, scope: str, epoch: int, cycle: int, loader_id: LoaderId) -> tuple[str | int, ...]:
        key = loader_id.key(scope, epoch, cycle)
        return (*key, self.worker or 0) if scope == "worker" else key

    def _ref_key(self, ref: GeneratorRef, epoch: int, cycle: int) -> tuple[str | int, ...]:
        return self._key(ref.scope, *((0, 0) if ref.is_steady else (epoch, cycle)), self.loader_id.of(ref))

    def _context(self, epoch: int, cycle: int, entropy_scope: str) -> SeedContext:
        """The context that answers `current_seeds()` in a pass, and seeds generators made with no seed."""

        def tree(scope: str) -> SeedTree:
            root = self.search_context.settings.root("order" if scope == "shared" else "augment")
            counts = (self._count,) if self._live_collating and scope == "worker" else ()
            return root.child("current", scope, *self._key(scope, epoch, cycle, self.loader_id), *counts)

        def entropy() -> SeedTree:
            """It depends on the batch, so that a dataset that resumes from its own state gets the same."""
            return tree(entropy_scope).child("batch", self._count if entropy_scope == "worker" else 0)

        self._live_collating = False
        return SeedContext("an iterable dataset", ("worker", "rank", "shared"), tree, entropy)

    def _reseeder(self, refs: Iterable[GeneratorRef]) -> Reseeder:
        return Reseeder(refs, lambda ref: self._ref_key(ref, *self._pass))

    def _read_ahead(self, count: int) -> None:
        """Read the previous pass up to batch `count`, as a real worker would have done by prefetching.

        A persistent dataset that goes on from epoch to epoch would otherwise stand elsewhere in a logical
        worker.
        """
        with self._live_context:
            if self._live_rows is None:
                self._start(None)
            while self._count < count and not self._next()[0]:
                pass

    def begin(self, request: IterableRequest) -> None:
        """Prepare for a new pass. Its iterator is made only when the first batch is asked for."""
        if request.read_ahead and self._serial >= 0:
            self._read_ahead(request.read_ahead[request.worker])
        self._pass, self._report = (request.epoch, request.cycle), Report(request.worker)
        if self.worker is not None:
            renew_worker_seed(self, *self._pass)
            # Only a persistent worker needs this. A new worker's dataset was told in the main process.
            if self._serial >= 0:
                self.set_epoch(request.epoch)
        self._serial, self._count = request.serial, 0
        self._live_rows = None
        self._live_context = self._context(*self._pass, "worker")
        self._live_swap: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self.worker is None:  # In the main process, the model uses the global generators between batches.
            self._live_swap = Swap(lambda: self.sets[0].refs)
        workers, held = self._worker_count(), (ref for ref in self.sets[0].refs if not ref.in_module)
        self.search_context.warnings += shuffles.shared_by_guess(held, workers)
        is_sharded = self.loader_id.world_size * workers > 1 and not self.is_opaque
        self._checks_order = request.checks_order and is_sharded
        suspects = shuffles.undeclared_apart(self.sets[0]) if self._checks_order else []
        # Shards may overlap where the user or an adapter has said that the workers draw their own rows.
        own = (ref for ref in self.sets[0].refs if ref.is_global or not ref.in_transform)
        samples = any(ref.scope == "worker" and (ref.pattern or ref.declared) for ref in own)
        self._rows_to_report = shuffles.COMPARED_ROWS if self._checks_order and not samples else 0
        # It is enough to watch one shard's first rows. A library that has an adapter is not watched: it draws
        # from its own generators, and reads ahead.
        is_first = not (self.loader_id.rank or self.worker or adapter_for(type(self.dataset)))
        self._live_suspects = [ref for ref in suspects if is_first and ref.path not in self._reseeded]

    def fetch(self, request: IterableRequest) -> FetchResult:
        if request.serial != self._serial:
            self.begin(request)
        report = Report(request.worker, idle=request.idle, reseeded=self._reseeded, is_stateful=self.stateful)
        self._report, batch, drawn = report, None, set[str]()
        if not request.idle:
            with self._live_swap, self._live_context:
                if request.skip:
                    self._skip(request.skip)
                else:
                    batch = self._read(request.cursor, drawn)
        report.ignores_workers = bool(report.rows) and not torch_private.has_read_worker_count()
        return FetchResult(batch, self.search_context.take_warnings(), report, frozenset(drawn))

    def _read(self, cursor: WorkerCursor | None, drawn: set[str]) -> Any:
        """Read the next batch, and fill in the report. The first call in a pass opens that at `cursor`."""
        report, before = self._report, None
        if self._live_rows is None:
            before = self._dataset_attributes()
            self._start(cursor)
        report.ended, batch = self._next(drawn if self.batches_to_watch > 0 else None)
        self.batches_to_watch = 0 if drawn else self.batches_to_watch - 1
        if before:
            # A number that appears only now is a setting that was filled in, and is no change.
            now = self._dataset_attributes().items()
            report.changed_itself = before != {k: v for k, v in now if k in before or type(v) is not int}
        if self.stateful and not report.ended:
            report.cursor = self._cursor(batch)
        return batch

    def _skip(self, count: int) -> None:
        """Read `count` batches and drop them.

        They are collated like any other, since a collate function may draw or keep rows for the next batch.
        """
        report = self._report
        while report.skipped < count:
            report.ended, batch = self._next()
            if report.ended:
                return
            report.skipped += 1
            report.cursor = self._cursor(batch) if self.stateful else None

    def _dataset_attributes(self) -> dict[tuple[str, str], int | bytes]:
        """The integers and the digests of lists in the user's own datasets, unless those have a state.

        A change in these when a pass starts shows a dataset that remembers its passes.
        """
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

    def _is_seeded_by_batch(self, ref: GeneratorRef) -> bool:
        """Whether `ref` is reseeded for each batch, because a resume or a swap could not carry its state."""
        if ref.is_global and ref.adapter.get_state is None:
            return True
        return self.stateful and ref.scope == "worker" and ref.in_transform and bool(ref.adapter.get_state)

    def _bind_batches(self) -> None:
        """Work out again what has to be done for each batch, after the generators have changed."""
        self._live_by_batch = self._reseeder(filter(self._is_seeded_by_batch, self.sets[0].refs))
        # Nothing says that the dataset uses a module's generator, so its warning waits for a draw.
        self._live_guesses = Activity(ref for ref in self.sets[0].refs if ref.in_module and ref.guessed)

    def _restart(self) -> None:
        """Seed the generators for the start of the pass, and make the dataset's iterator."""
        self._count = 0
        self._reseeder(self.sets[0].refs).apply()
        self._live_activity = Activity(self.sets[0].refs if self.batches_to_watch > 0 else ())
        self._bind_batches()
        suspects, self._live_suspects = self._live_suspects, []
        if suspects:
            found, in_worker = self._warn_of_shuffle, self.worker is not None
            self._live_rows = shuffles.WatchedRows(self.dataset, suspects, found, in_worker=in_worker)
        else:
            self._live_rows = iter(self.dataset)

    def _warn_of_shuffle(self, path: str, where: str) -> None:
        self.search_context.warnings.append(shuffles.shuffles_apart(path, where))

    def _start(self, cursor: WorkerCursor | None) -> None:
        """Open the pass, at `cursor` if there is one.

        The dataset is set one batch back, and that batch is read again. So whatever `__iter__` draws before
        its first row comes from the same seeds as before, and the state that follows can be checked.
        """
        self._live_rows = iter(())  # The pass stays empty if starting it raises.
        if cursor and cursor.state is not None:
            at_start = copy.deepcopy(self.dataset.state_dict())
            # torchdata's loaders start a pass to answer `state_dict`, and would hand that one out next.
            if self.is_opaque:
                iter(self.dataset)
            load_own_state(self.dataset, cursor.state)
            self._restart()
            self._count = cursor.count - 1
            _, batch = self._next()
            self._count = cursor.count
            again = self._cursor(batch)
            is_same_state = set(again.check.split()) & set(cursor.check.split())
            if is_same_state and cursor.content in (None, again.content):
                return
            self.search_context.warnings.append(
                "The dataset's state_dict did not bring it back to the same place, so the batches before "
                "the checkpoint were read again. Save in it the state of each generator that it holds, and "
                "any rows that it has buffered."
            )
            self.dataset.load_state_dict(at_start)
        # With no state that works, the batches before the cursor are read again.
        self._restart()
        for _ in range(cursor.count if cursor else 0):
            _, batch = self._next()
        if cursor and cursor.count and cursor.content not in (None, content_hex(batch)):
            self._report.gave_other_batch = True
        # A loader's state may count its epochs, so even its first batch needs one to go back to.
        needs_state = cursor or (self.is_opaque and self.stateful)
        self._live_state = copy.deepcopy(self.dataset.state_dict()) if needs_state else None

    def _cursor(self, batch: Any) -> WorkerCursor:
        """The cursor after `batch`, for a dataset that has a state."""
        state = copy.deepcopy(self.dataset.state_dict())
        carried = (ref for ref in self.sets[0].refs if not (self._is_seeded_by_batch(ref) or ref.in_module))
        running = list(map(state_digest, carried))
        before, self._live_state = getattr(self, "_live_state", None), state
        # A loader's state may hold counters that a resume moves, so there an equal batch will do.
        content = content_hex(batch)
        accepted = [state, *([bytes.fromhex(content)] if content and self.is_opaque else [])]
        check = " ".join(digest([value, running]).hex() for value in accepted)
        return WorkerCursor(self._count, before, check, content)

    def _next(self, drawn: set[str] | None = None) -> tuple[bool, Any]:
        """Return whether the pass has ended, and if it has not, its next batch.

        If `drawn` is given, the paths of the generators that were drawn from are added to it.
        """
        assert self._live_rows is not None
        self._live_by_batch.apply(self._count)
        self._live_context.batch = self._count
        wanted = self.batch_size or 1
        with self.reading(self._roots()):
            rows = list(take(self._live_rows, wanted))
        guesses = self._live_guesses.moved()
        self.search_context.warnings += shuffles.shared_by_guess(guesses, self._worker_count())
        if self._rows_to_report > 0:
            self._report.rows += map(fields_of, rows[: self._rows_to_report])
            self._rows_to_report -= len(rows)
        if len(rows) < wanted:
            close = getattr(self._live_rows, "close", None) if self.is_opaque else None
            self._live_rows = iter(())
            if close:
                close()
            if not rows or self.drop_last:
                return True, None
        if new := self._seed_new_generators():
            scopes_off = dict.fromkeys((ref.path for ref in new), "off")
            text = (
                f"{new[0].path} was created or replaced while the dataset was being iterated, so it starts "
                "from a seed that may not be the run's, or not the same after a resume. Create it in "
                f"__init__, or declare scopes={scopes_off} if you seed it yourself."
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
        """Collate `rows`. If that makes a generator, seed it and collate again, so all draws are seeded."""
        self._live_collating = True
        batch = self.collate_fn(list(rows) if self.batch_size else rows[0])
        if self._seed_new_generators():
            self._live_by_batch.apply(self._count)
            self._live_context.restart_entropy()
            batch = self.collate_fn(rows if self.batch_size else rows[0])
        self._live_collating = False
        return batch

    def _seed_new_generators(self) -> list[GeneratorRef]:
        """Seed the generators that have just appeared in a transform, and return all new ones but the global.

        Any other is left alone, as the dataset may be in the middle of shuffling with it.
        """
        if new := self.sets[0].refresh():
            self._reseeder([ref for ref in new if ref.in_transform]).apply()
            self._bind_batches()
        return [ref for ref in new if not ref.is_global]
