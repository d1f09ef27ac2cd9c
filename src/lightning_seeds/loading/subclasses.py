"""Runs a DataLoader subclass's own `__iter__`, `_get_iterator` and `__len__` on top of seeded batches.

Such code moves batches to a device, resizes them or leaves some out, so it cannot be bypassed. It calls
`super().__iter__()`, and the only way to answer that call is to put a class of ours between the user's class
and DataLoader (`torch_private.over_our_batches`). The user's own object and class are not changed.
"""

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
from lightning_seeds.generators.reseeding import Reseeder, Saved
from lightning_seeds.keys.digest import digest
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.fetcher import Fetcher
from lightning_seeds.loading.inspection.contents import content_hex
from lightning_seeds.loading.iterable.fetcher import IterableFetcher
from lightning_seeds.loading.iterable.rebalancing import Devices
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.order.indices import Order
from lightning_seeds.loading.passes import Failed, Pass, surviving
from lightning_seeds.loading.reader import Batches, PassPlan, Reader
from lightning_seeds.loading.sequences import has_own_state, length_of, load_own_state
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
from lightning_seeds.loading.workers import Processes

_STOCK_ATTRIBUTES = frozenset(vars(DataLoader([0]))) - {"generator"}  # type: ignore[arg-type]
_END = object()
_WATCHED_BATCHES = 32  # In this many batches of a pass, we look at which generators the subclass draws from.


def _rule(ref: GeneratorRef) -> Rule:
    """The subclass's draws differ by rank, except those from `loader.generator`, which ranks seed alike."""
    return Rule("augment", "shared" if ref.path == "loader.generator" else "rank", ("rank", "shared", "off"))


@dataclass
class _OuterPass:
    """One pass over the subclass's own iterator, and what that has taken from the inner reader so far."""

    epoch: int
    cycle: int
    pulled: int  # The batches taken, counting those that a resume has skipped.
    cursor: IterableCursor | ShardedCursor | None  # The inner reader's, after the last of those.
    devices: Devices | None = None  # As in `PassPlan`.
    own_state: Any = None  # The latest result of the loader's own `state_dict`.
    thread: threading.Thread = field(default_factory=threading.current_thread)
    inner_passes: int = 0  # How often the subclass has asked for torch's iterator.
    has_ended: bool = False  # The pass is over, and the subclass gets no more batches.
    took_indices: bool = False  # The subclass has built an iterator of its own over our order.


@dataclass
class _Indices:
    """This rank's share of the order, as the sampler of an iterator that the subclass builds by itself."""

    order: Order
    outer: _OuterPass
    reader: Reader

    def __len__(self) -> int:
        return self.order.microbatches()

    def __iter__(self) -> Iterator[Any]:
        self.outer.took_indices, is_batched = True, self.reader.loader.batch_sampler is not None
        steps = self.order.steps(self.outer.epoch, self.outer.cycle, 0, self.reader.warn)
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
    """Reads a loader through its class's own code. `inner` gives the batches that torch's iterator would."""

    def __init__(self, inner: Reader) -> None:
        super().__init__(inner.loader, inner.settings, inner.loader_id, inner.warn)
        self.inner, self.order, self.first_digests = inner, inner.order, inner.first_digests
        self.relations, self.draws, self.shards = inner.relations, inner.draws, inner.shards
        inner.on_mismatch = lambda text: self.on_mismatch(text)  # A resume replaces ours for a while.
        self.is_sharded = inner.is_sharded
        self._name = type(self.loader).__name__
        self._inner_passes: weakref.WeakSet[_InnerPass] = weakref.WeakSet()
        # We know a map-style loader's position ourselves. That of an iterable dataset may be known only to
        # its loader, as with litdata's.
        self._may_keep_position = inner.order is None and has_own_state(self.loader) and not inner.is_sharded
        self._keeps_position = False  # The loader's own state has been seen to change.
        self._keeps_iterator = False  # See `Cursor.keeps_iterator`.
        self._needs_fast_forward = False  # See `SubclassCursor.needs_fast_forward`.
        self._pulled = 0  # The batches that the subclass has taken from `inner`, in all passes.
        if self._may_keep_position:
            self.draws.watches_all = True

    def _view(self, outer: _OuterPass) -> DataLoader[Any]:
        """The user's loader, except that torch's iterator is replaced by a pass of the inner reader."""
        indices = None if self.order is None else _Indices(self.order, outer, self.inner)
        return torch_private.over_our_batches(self.loader, lambda: self._inner_pass(outer), indices)

    def microbatches(self) -> int:
        return len(self._view(_OuterPass(0, 0, 0, None)))

    def fetcher(self) -> Fetcher:
        return self.inner.fetcher()

    @property
    def is_elastic(self) -> bool:
        return self.inner.is_elastic

    @property
    def workers(self) -> LogicalWorkers | None:
        return self.inner.workers

    @property
    def processes(self) -> Processes:
        return self.inner.processes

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
        return True  # The subclass's code runs in this process, whatever the workers do.

    def goes_on_after(self, *, has_run_out: bool) -> bool:
        # A fast-forward starts where the epoch before has left the dataset, so that place must be saved.
        return self._keeps_position or (
            self._needs_fast_forward and self.inner.goes_on_after(has_run_out=has_run_out)
        )

    def _inner_pass(self, outer: _OuterPass) -> Pass:
        """Answer the subclass's call for torch's iterator."""
        if outer.has_ended:
            raise SeedError("The pass is over.")  # `_batches` drops this error.
        if threading.current_thread() is not outer.thread and not self.num_workers:
            self.warn(
                f"{self._name} fetches in a thread, so it draws from the global generators at the same time "
                "as the model, and the draws depend on timing. Set num_workers to 1 or more."
            )
        earlier, inner = outer.inner_passes, self.inner
        outer.inner_passes += 1
        # A subclass may iterate several times in one pass. Each time gets a cycle that no other pass has.
        # The subclass needs every batch, even one that our caller drops.
        plan = PassPlan(outer.epoch, outer.cycle + (earlier << 32), devices=outer.devices)
        if not earlier:
            plan = plan._replace(skip=outer.pulled // self.loader_id.ranks_per_device, cursor=outer.cursor)

        def batches() -> Generator[Any, None, None]:
            for batch, latest in () if outer.has_ended else inner.read(plan):
                outer.pulled += 1
                outer.cursor = latest if isinstance(latest, (IterableCursor, ShardedCursor)) else None
                self._pulled += 1
                yield batch
                if outer.has_ended:
                    return

        self._inner_passes.add(result := _InnerPass(batches, inner.microbatches))
        return result

    def _load_own_position(self, state: Any, epoch: int, skip: int) -> IterableCursor:
        """Load the loader's own position, and return the cursor for `inner`."""
        cast(IterableFetcher, self.inner.fetcher()).seed_by_integer(epoch)
        load_own_state(self.loader, state)
        self._keeps_position, workers = True, max(1, self.workers.count if self.workers else 1)
        # The library's own iterator, which ours replaces, would have gone on with the next worker.
        next_worker = skip % workers if torch_private.iterator_is_superseded(self.loader) else 0
        return IterableCursor([None] * workers, next_worker)

    def read(self, plan: PassPlan) -> Batches:
        epoch, cycle, skip, cursor, devices, _ = plan
        inner, own = (cursor.inner, cursor.own) if isinstance(cursor, SubclassCursor) else (None, None)
        skip *= self.loader_id.ranks_per_device
        if own is None or self.inner.can_skip(inner):
            yield from self._batches(_OuterPass(epoch, cycle, skip, inner, devices))
            return
        # Only the loader's own state can bring us back. To test it, we go one batch further back if we can.
        is_tested = own.suffices and own.before is not None
        state, skip = (own.before, skip - 1) if is_tested else (own.state, skip)
        inner = self._load_own_position(state, epoch, skip)
        batches = self._batches(_OuterPass(epoch, cycle, skip, inner, devices, state))
        if is_tested and (content_hex(next(batches, (None,))[0]) or "") != own.check:
            self.on_mismatch(
                f"{self._name}'s own state_dict did not bring it back to the same batch, so the rest of the "
                "epoch may repeat some samples and miss others. Resume from an epoch-end checkpoint."
            )
        yield from batches

    def _batches(self, outer: _OuterPass) -> Batches:
        """Run the subclass's iterator, with each of its steps under seeds of its own."""
        skip, has_loaded = outer.pulled, outer.own_state is not None
        seeded, pulled_before = self._seeding(outer, skip), self._pulled
        with seeded(0, 1):
            results = surviving(iterator := iter(self._view(outer)))
        # A generator may hold a counter or an earlier batch in a local variable, which a skip would lose.
        # A loader that has a `state_dict` is trusted to save what it needs.
        needs_fast_forward = isinstance(iterator, Generator) and not self._may_keep_position
        try:
            for number in itertools.count(skip):
                with seeded(number, 0):
                    batch = next(results, _END)
                if batch is _END:
                    return
                if not outer.inner_passes and type(batch) is not Failed:
                    self._explain_other_source(outer, is_kept=self._pulled > pulled_before)
                # Skipping is right only while the subclass yields one batch for each that it takes.
                is_one_for_one = outer.inner_passes == 1 and outer.pulled == number + 1
                if not is_one_for_one and self.loader_id.ranks_per_device > 1 and not self.is_elastic:
                    self.warn(
                        f"{self._name} does not give one batch for each that it takes. The logical ranks of "
                        "a device share one pass over it, so anything that it draws, counts or leaves out "
                        "depends on the number of devices. If it only prefetches, you need do nothing. If "
                        "not, move that work into the dataset or the collate function."
                    )
                self._needs_fast_forward = is_one_for_one and needs_fast_forward
                cursor = None
                if is_one_for_one:
                    own = self._own_position(outer, batch)
                    cursor = SubclassCursor(outer.cursor, own, needs_fast_forward)
                yield batch, cursor
        finally:
            # A loader forgets a state that it has loaded only when its pass runs out, and Lightning stops
            # just before that. So we make the pass run out.
            if has_loaded:
                outer.has_ended = True
                next(results, None)

    def _own_position(self, outer: _OuterPass, batch: Any) -> OwnPosition | None:
        """The loader's own position after `batch`, if it keeps one."""
        if not self._may_keep_position or (state := copy.deepcopy(self.loader.state_dict())) is None:
            return None
        before, outer.own_state = outer.own_state, state
        # Some loaders have a constant `state_dict`, only to silence Lightning's warning. That is no position.
        if not self._keeps_position and before is not None:
            self._keeps_position = digest(before) != digest(state)
        suffices = self._keeps_position and not (self.draws.paths or self._state_is_inexact)
        return OwnPosition(state, before, content_hex(batch) or "", suffices)

    @functools.cached_property
    def _state_is_inexact(self) -> bool:
        """Whether the adapter of the dataset's library says that its loader's state cannot be trusted."""
        return self.inner.fetcher().sets[0].search.loader_needs_fast_forward

    def _seeding(
        self, outer: _OuterPass, skip: int
    ) -> Callable[[int, int], contextlib.AbstractContextManager[None]]:
        """Return a function that makes the context in which the subclass's own code runs.

        Its arguments are the number of the batch and a repeat count, which is 1 for the call of `__iter__`
        and 0 for each call of `next`.
        """
        refs, root = self._own_generators().refs, self.settings.root("augment")
        ids = list(map(self.loader_id.for_micro_batch, range(self.loader_id.ranks_per_device)))

        def bound(loader_id: LoaderId) -> Reseeder:
            return Reseeder(refs, lambda ref: loader_id.of(ref).key(ref.scope, outer.epoch, outer.cycle))

        seeds = list(map(bound, ids))
        undeclared = list(filter(self._ranks_may_have_to_agree, refs))

        @contextlib.contextmanager
        def seeded(number: int, repeat: int) -> Iterator[None]:
            counter, micro_batch = divmod(number, len(ids))

            def tree(scope: str) -> SeedTree:
                key = ids[micro_batch].key(scope, outer.epoch, outer.cycle)
                return root.child("current", "loader", scope, *key, counter, repeat)

            with Saved(refs), SeedContext("a DataLoader subclass", ("rank", "shared"), tree):
                seeds[micro_batch].apply(counter, repeat)
                activity = Activity(undeclared if number < skip + _WATCHED_BATCHES else ())
                yield
                # If the subclass bypasses torch's iterator, these are the dataset's draws and not its own.
                for ref in activity.drawn() if outer.inner_passes else ():
                    self.warn(
                        f"{self._name} draws from {ref.path}, which differs by rank. If the ranks must "
                        f"agree, as on a resolution or a task, declare scopes={{{ref.path!r}: 'shared'}}. If "
                        f"it augments, scopes={{{ref.path!r}: 'rank'}}."
                    )

        return seeded

    def _own_generators(self) -> GeneratorSet:
        """The generators that the subclass's own code can draw from."""
        own = {
            f"loader.{name}": value
            for name, value in vars(self.loader).items()
            if name not in _STOCK_ATTRIBUTES and "__" not in name
        }
        context = SearchContext(self.settings, relations=self.relations)
        return GeneratorSet(
            context, own, _rule, globals_as="loader.global", modules_as="loader.modules", skip_data=True
        )

    def own_refs(self) -> list[GeneratorRef]:
        return [*super().own_refs(), *self._own_generators().listed]

    def inventory(self) -> tuple[list[GeneratorRef], list[str]]:
        refs, paths = super().inventory()
        return refs, paths + self._own_generators().paths()

    def _ranks_may_have_to_agree(self, ref: GeneratorRef) -> bool:
        """Whether `ref` has no declared scope, and the ranks would draw alike from it without the plugin.

        They do so from the global generators, and from one with a fixed seed.
        """
        is_settled = ref.pattern or ref.scope == "shared" or ref.rank_key in self.relations.by_rank
        is_open = self.loader_id.world_size > 1 and not is_settled
        return is_open and (ref.is_global or seed_of(ref) is not None)

    def _explain_other_source(self, outer: _OuterPass, *, is_kept: bool) -> None:
        """Warn or refuse if the subclass gives a batch without having asked for torch's iterator.

        `is_kept` says that the batch came from an iterator that it had asked for in an earlier pass.
        """
        if is_kept or self._keeps_iterator:
            self._keeps_iterator = True
        elif outer.took_indices:
            self.warn(
                f"{self._name} builds an iterator of its own. Its order is seeded and sharded, but its "
                "samples are not seeded one by one, and a resume reads the epoch again. Let it iterate "
                "super().__iter__(). To keep its workers alive, pass persistent_workers=True."
            )
        elif self.order is not None and self.order.is_sharded:
            raise SeedError(
                f"{self._name}.__iter__ never calls DataLoader.__iter__, so its samples cannot be sharded "
                "among the ranks. Use a plain DataLoader, with persistent_workers=True if you need it, or "
                "give this one a DistributedSampler."
            )
        else:
            self.warn(
                f"{self._name}.__iter__ never calls DataLoader.__iter__, so its samples are not seeded one "
                "by one, and its order and workers are not seeded at all. Let it iterate "
                "super().__iter__()."
            )

    def on_epoch_end(self) -> None:
        """If an endless inner pass has outlived the subclass's own pass, it will serve the next epoch too."""
        if self._inner_passes and self.order is not None and length_of(self.order) is None:
            self._keeps_iterator = True

    def close(self) -> None:
        for inner_pass in list(self._inner_passes):
            inner_pass.close()
        self.inner.close()
