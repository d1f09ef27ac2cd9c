"""Runs a DataLoader subclass's own `__iter__`, `_get_iterator` and `__len__` on top of seeded batches."""

import contextlib
import copy
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

from torch.utils.data import DataLoader

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.origins import seed_of
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.relations import rank_key
from lightning_seeds.generators.reseeding import Reseeder, Saved
from lightning_seeds.keys.digest import digest
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.fetcher import Fetcher
from lightning_seeds.loading.inspection.contents import content_digest
from lightning_seeds.loading.inspection.rows import Rows
from lightning_seeds.loading.iterable.fetcher import IterableFetcher
from lightning_seeds.loading.iterable.shuffles import Shard
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.order.indices import Order
from lightning_seeds.loading.order.sharding import Step
from lightning_seeds.loading.passes import Failed, Pass, surviving
from lightning_seeds.loading.reader import WHOLE, Batches, PassPlan, Reader
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.loading.state.format import (
    Cursor,
    IterableCursor,
    LoaderState,
    LogicalWorkers,
    OwnPosition,
    PassCursor,
    ShardedCursor,
    SubclassCursor,
)
from lightning_seeds.loading.state.own_state import has_own_state, load_own_state
from lightning_seeds.loading.workers import Processes

_STOCK_ATTRIBUTES = frozenset(vars(DataLoader([0]))) - {"generator"}  # type: ignore[arg-type]
_END = object()
_WATCHED_BATCHES = 32


def _check(batch: Any) -> str:
    return (content_digest(batch) or b"").hex()


def _rule(ref: GeneratorRef) -> Rule:
    """The loader's `generator` argument is seeded alike on all ranks on purpose, as for its shuffle."""
    return Rule("augment", "shared" if ref.path == "loader.generator" else "rank", ("rank", "shared", "off"))


@dataclass
class _Supply:
    """What the subclass has taken from beneath it in one of its passes."""

    epoch: int
    cycle: int
    pulled: int  # batches, counting those that were skipped
    cursor: IterableCursor | ShardedCursor | None
    plan: PassPlan = WHOLE
    own_state: Any = None  # the latest of the loader's own
    thread: threading.Thread = field(default_factory=threading.current_thread)
    laps: int = 0  # how many iterators it has asked for
    has_ended: bool = False  # its pass is over, and it gets no more
    took_indices: bool = False  # it built an iterator of its own over our order


@dataclass
class _Indices:
    """This rank's share of the order, as the sampler of an iterator that the subclass builds by itself."""

    order: Order
    supply: _Supply
    reader: Reader

    def __len__(self) -> int:
        return self.order.microbatches()

    def __iter__(self) -> Iterator[Any]:
        self.supply.took_indices, is_batched = True, self.reader.loader.batch_sampler is not None
        steps = self.order.steps(self.supply.epoch, self.supply.cycle, 0, self.reader.warn)
        return (step.indices if is_batched else step.indices[0] for first in steps for step in first.each())


class _InnerPass(Pass):
    """What `super().__iter__()` returns. A loader may keep it for a later run, and it then starts again."""

    def __init__(self, start: Callable[[], Generator[Any, None, None]], length: Callable[[], int]) -> None:
        super().__init__(start(), length)
        self._start = start

    def close(self) -> None:
        super().close()
        self._batches = self._start()


class SubclassReader(Reader):
    """`inner` gives the batches that torch's own iterator would."""

    def __init__(self, inner: Reader) -> None:
        super().__init__(inner.loader, inner.settings, inner.loader_id, inner.warn)
        self.inner, self.order, self.first_digests = inner, inner.order, inner.first_digests
        self.relations, self.draws = inner.relations, inner.draws
        inner.on_mismatch = lambda text: self.on_mismatch(text)  # A resume replaces ours for a while.
        self.is_sharded = inner.is_sharded
        self._name = type(self.loader).__name__
        self._inner_passes: weakref.WeakSet[_InnerPass] = weakref.WeakSet()
        # A map-style loader's position is ours. An iterable's may be known to its loader alone.
        self._may_keep_position = inner.order is None and has_own_state(self.loader) and not inner.is_sharded
        self._keeps_position = False  # its state has been seen to move
        self._keeps_iterator = False  # See `Cursor.keeps_iterator`.
        self._needs_fast_forward = False  # See `SubclassCursor.needs_fast_forward`.
        self._pulled = 0  # The batches that the subclass has taken from `inner`, in all passes.
        if self._may_keep_position:
            self.draws.watch_all_batches()

    def _view(self, supply: _Supply) -> DataLoader[Any]:
        indices = None if self.order is None else _Indices(self.order, supply, self.inner)
        return torch_private.over_our_batches(self.loader, lambda: self._inner_pass(supply), indices)

    def microbatches(self) -> int:
        return len(self._view(_Supply(0, 0, 0, None)))

    def fetcher(self) -> Fetcher:
        return self.inner.fetcher()

    @property
    def undivided(self) -> str | None:
        return self.inner.undivided

    @property
    def is_elastic(self) -> bool:
        return self.inner.is_elastic

    @property
    def workers(self) -> LogicalWorkers | None:
        return self.inner.workers

    @property
    def processes(self) -> Processes:
        return self.inner.processes

    @property
    def outlives_pass(self) -> bool:
        return self.inner.outlives_pass

    def rows(self) -> Rows | None:
        return self.inner.rows()

    @property
    def first_rows(self) -> Rows | None:
        return self.inner.first_rows

    @property
    def last_step(self) -> Step | None:
        return self.inner.last_step

    @property
    def predicted_indices(self) -> list[list[Any]]:
        return self.inner.predicted_indices

    @property
    def shards(self) -> list[Shard]:
        return self.inner.shards

    def complete(self, cursor: Cursor) -> Cursor:
        return replace(self.inner.complete(cursor), keeps_iterator=self._keeps_iterator)

    def restore(self, saved: LoaderState) -> None:
        self.inner.restore(saved)

    def inherit(self, saved: LogicalWorkers, *, is_within_epoch: bool) -> None:
        self.inner.inherit(saved, is_within_epoch=is_within_epoch)

    def can_skip(self, cursor: PassCursor | None) -> bool:
        if not isinstance(cursor, SubclassCursor) or cursor.needs_fast_forward:
            return False
        return self.inner.can_skip(cursor.inner) or bool(cursor.own and cursor.own.suffices)

    @property
    def may_remember_passes(self) -> bool:
        return True  # its own code runs in this process

    def goes_on_after(self, *, has_run_out: bool) -> bool:
        # A fast-forward starts where the epoch before has left the dataset, so that place must be saved.
        return self._keeps_position or (
            self._needs_fast_forward and self.inner.goes_on_after(has_run_out=has_run_out)
        )

    def _inner_pass(self, supply: _Supply) -> Pass:
        if supply.has_ended:
            raise SeedError("The pass is over.")  # `_batches` drops this
        if threading.current_thread() is not supply.thread and not self.num_workers:
            self.warn(
                f"{self._name} fetches in a thread, where the model's draws from the global generators get "
                "in the way. Set num_workers to 1 or more."
            )
        lap, supply.laps, inner = supply.laps, supply.laps + 1, self.inner
        skip, cursor = (0, None) if lap else (supply.pulled // self.loader_id.ranks_per_device, supply.cursor)

        def batches() -> Generator[Any, None, None]:
            cycle = supply.cycle + (lap << 32)
            for batch, latest in (
                () if supply.has_ended else inner.read(supply.epoch, cycle, skip, cursor, supply.plan)
            ):
                supply.pulled += 1
                supply.cursor = latest if isinstance(latest, (IterableCursor, ShardedCursor)) else None
                self._pulled += 1
                yield batch
                if supply.has_ended:
                    return

        self._inner_passes.add(result := _InnerPass(batches, inner.microbatches))
        return result

    def _load(self, state: Any, epoch: int, skip: int) -> IterableCursor:
        """Load the loader's own position, and return the cursor for `inner`."""
        cast(IterableFetcher, self.inner.fetcher()).seed_by_integer(epoch)
        load_own_state(self.loader, state)
        self._keeps_position, workers = True, max(1, self.workers.count if self.workers else 1)
        # The iterator that ours replaces would have gone on with the worker whose turn it is.
        micro_batch = skip % workers if torch_private.iterator_is_superseded(self.loader) else 0
        return IterableCursor([None] * workers, micro_batch)

    def read(
        self, epoch: int, cycle: int, skip: int = 0, cursor: PassCursor | None = None, plan: PassPlan = WHOLE
    ) -> Batches:
        inner, own = (cursor.inner, cursor.own) if isinstance(cursor, SubclassCursor) else (None, None)
        skip, plan = (
            skip * self.loader_id.ranks_per_device,
            PassPlan(plan.devices),
        )  # its own code needs each batch
        if own is None or self.inner.can_skip(inner):
            yield from self._batches(_Supply(epoch, cycle, skip, inner, plan))
            return
        is_tested = own.suffices and own.before is not None
        state, skip = (own.before, skip - 1) if is_tested else (own.state, skip)
        batches = self._batches(_Supply(epoch, cycle, skip, self._load(state, epoch, skip), plan, state))
        if is_tested and _check(next(batches, (None,))[0]) != own.check:
            self.on_mismatch(
                f"{self._name}'s own state_dict did not bring it back to the same batch, so the rest of the "
                "epoch may repeat some samples and miss others. Resume from an epoch-end checkpoint."
            )
        yield from batches

    def _batches(self, supply: _Supply) -> Batches:
        skip, has_loaded = supply.pulled, supply.own_state is not None
        seeded, pulled_before = self._seeding(supply, skip), self._pulled
        with seeded(0, 1):
            outer = surviving(iterator := iter(self._view(supply)))
        # A generator may hold a counter or an earlier batch in a local variable, which a skip would lose.
        # A loader that has a `state_dict` is trusted to save what it needs.
        needs_fast_forward = isinstance(iterator, Generator) and not self._may_keep_position
        try:
            for number in itertools.count(skip):
                with seeded(number, 0):
                    batch = next(outer, _END)
                if batch is _END:
                    return
                if not supply.laps and type(batch) is not Failed:
                    self._note_other_source(supply, is_kept=self._pulled > pulled_before)
                # Skipping is right only while the subclass yields one batch for each that it takes.
                is_even = supply.laps == 1 and supply.pulled == number + 1
                if not is_even and self.loader_id.ranks_per_device > 1 and not self.is_elastic:
                    self.warn(
                        f"{self._name} does not give one batch for each that it takes. The logical "
                        "ranks of a device share one pass over it, so anything that it draws, counts or "
                        "leaves out depends on the number of devices. If it only prefetches, all is well."
                    )
                self._needs_fast_forward = is_even and needs_fast_forward
                if is_even:
                    yield batch, SubclassCursor(supply.cursor, self._own(supply, batch), needs_fast_forward)
                else:
                    yield batch, None
        finally:
            # A loader forgets a state that it has loaded when its pass runs out, and Lightning stops short.
            if has_loaded:
                supply.has_ended = True
                next(outer, None)

    def _own(self, supply: _Supply, batch: Any) -> OwnPosition | None:
        if not self._may_keep_position or (state := copy.deepcopy(self.loader.state_dict())) is None:
            return None
        before, supply.own_state = supply.own_state, state
        # A state that never moves is only there to placate Lightning.
        self._keeps_position = self._keeps_position or (
            before is not None and digest(before) != digest(state)
        )
        suffices = self._keeps_position and not (self.draws.paths or self._state_is_rough)
        return OwnPosition(state, before, _check(batch), suffices)

    @functools.cached_property
    def _state_is_rough(self) -> bool:
        return self.inner.fetcher().sets[0].search.loader_needs_fast_forward

    def _seeding(self, supply: _Supply, skip: int) -> Callable[[int, int], Any]:
        """Makes the contexts in which the subclass's own code runs, from a batch and a repeat count."""
        refs, root = self._own_generators().refs, self.settings.root("augment")
        ids = [
            self.loader_id.for_micro_batch(micro_batch)
            for micro_batch in range(self.loader_id.ranks_per_device)
        ]

        def bound(loader_id: LoaderId) -> Reseeder:
            return Reseeder(refs, lambda ref: loader_id.of(ref).key(ref.scope, supply.epoch, supply.cycle))

        seeds = list(map(bound, ids))
        doubtful = list(filter(self._ranks_may_have_to_agree, refs))

        @contextlib.contextmanager
        def seeded(number: int, repeat: int) -> Iterator[None]:
            counter, micro_batch = divmod(number, len(ids))

            def tree(scope: str) -> SeedTree:
                key = ids[micro_batch].key(scope, supply.epoch, supply.cycle)
                return root.child("current", "loader", scope, *key, counter, repeat)

            with Saved(refs), SeedContext("a DataLoader subclass", ("rank", "shared"), tree):
                seeds[micro_batch].apply(counter, repeat)
                activity = Activity(doubtful if number < skip + _WATCHED_BATCHES else ())
                yield
                for ref in activity.drawn() if supply.laps else ():  # or they are the dataset's own draws
                    self.warn(
                        f"{self._name} draws from {ref.path}, which differs by rank. If the ranks must "
                        f"agree, as on a resolution or a task, declare scopes={{{ref.path!r}: 'shared'}}. If "
                        f"it augments, scopes={{{ref.path!r}: 'rank'}}."
                    )

        return seeded

    def _own_generators(self) -> GeneratorSet:
        """What the subclass's own code can draw from."""
        own = {
            f"loader.{name}": value
            for name, value in vars(self.loader).items()
            if name not in _STOCK_ATTRIBUTES and "__" not in name
        }
        search_context = SearchContext(self.settings, relations=self.relations)
        return GeneratorSet(
            search_context,
            own,
            _rule,
            globals_as="loader.global",
            modules_as="loader.modules",
            skip_data=True,
        )

    def own_refs(self) -> list[GeneratorRef]:
        return [*super().own_refs(), *self._own_generators().listed]

    def inventory(self) -> tuple[list[GeneratorRef], list[str]]:
        refs, paths = super().inventory()
        return refs, paths + self._own_generators().paths()

    def _ranks_may_have_to_agree(self, ref: GeneratorRef) -> bool:
        """Without us, ranks draw alike from the global generators and from one with a fixed seed."""
        is_settled = ref.pattern or ref.scope == "shared" or rank_key(ref) in self.relations.by_rank
        return (
            self.loader_id.world_size > 1 and not is_settled and (ref.is_global or seed_of(ref) is not None)
        )

    def _note_other_source(self, supply: _Supply, *, is_kept: bool) -> None:
        """The subclass has given a batch, and has asked for no iterator in this pass."""
        if is_kept or self._keeps_iterator:
            self._keeps_iterator = True
        elif supply.took_indices:
            self.warn(
                f"{self._name} builds an iterator of its own. Its order is seeded and dealt out, but its "
                "samples are not seeded one by one, and a resume reads the epoch again. Let it iterate "
                "super().__iter__()."
            )
        elif self.order is not None and self.order.is_sharded:
            raise SeedError(
                f"{self._name}.__iter__ never calls DataLoader.__iter__, so its samples cannot be dealt out "
                "to the ranks. Use a plain DataLoader, with persistent_workers=True if you need it, or give "
                "this one a DistributedSampler."
            )
        else:
            self.warn(
                f"{self._name}.__iter__ never calls DataLoader.__iter__, so its samples are not seeded one "
                "by one, and its order and workers are not seeded at all. Let it iterate "
                "super().__iter__()."
            )

    def note_epoch_end(self) -> None:
        """An endless inner pass that outlives the subclass's own will serve the next epoch."""
        if self._inner_passes and self.order is not None and length_of(self.order) is None:
            self._keeps_iterator = True

    def close(self) -> None:
        for inner_pass in list(self._inner_passes):
            inner_pass.close()
        self.inner.close()
