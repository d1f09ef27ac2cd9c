"""Fetches batches of a map-style dataset, reseeding before each sample."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.generator_set import SearchContext
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.fetcher import Fetcher, FetchResult
from lightning_seeds.loading.inspection.contents import content_digest
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.mapped import plain_data
from lightning_seeds.loading.mapped.deferred import DeferredBatch
from lightning_seeds.loading.mapped.members import fetches_batches
from lightning_seeds.loading.mapped.sample_seeds import MapRequest, Plan, SampleSeeds

_SCOPES = ("sample", "worker", "rank", "shared")
_MOST_ATTEMPTS = 8
_SPLIT = (
    "dataset.__getitems__ draws random numbers, so it gets one index at a time. If it must see the whole "
    "batch, to pad or to mix, declare scopes={'*': 'worker'}."
)


@dataclass
class _Load:
    """One attempt at a batch, and how far it has got. `current_seeds` answers from this."""

    request: MapRequest
    is_watched: bool
    index: Any = None
    repeat: int = 0
    use: str = "fetch"
    asked_for_sample: bool = False  # `current_seeds` has given a sample's tree
    entropy_variant: tuple[int, ...] = ()  # changes only what unseeded generators get
    drawn: set[str] = field(default_factory=set)
    deferred: DeferredBatch | None = None


class MapFetcher(Fetcher):
    """Loads and collates the samples of a request."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[Any], Any],
        search_context: SearchContext,
        loader_id: LoaderId,
        *,
        batched: bool,
        per_rank: bool,
    ) -> None:
        super().__init__(dataset, collate_fn, search_context, loader_id)
        self._batched, self._per_rank = batched, per_rank
        self._getitems = batched and fetches_batches(dataset)
        self._draws_in_getitems = self._wastes_entropy = False
        self.search()

    def search(self) -> None:
        self.sets = []  # a search counts who holds an object, so let go of the last one's
        vars(self).pop("_live_seeds", None)
        parts = self.dataset, self.collate_fn, self.search_context, self.loader_id
        self._live_seeds = SampleSeeds(*parts, per_rank=self._per_rank)
        self.sets, self._live_is_plain = self._live_seeds.sets, plain_data.is_plain(self.dataset)

    def renew(self, dataset: Any, collate_fn: Any) -> bool:
        """Make it as good as a new one for these, unless they have changed."""
        self._draws_in_getitems, self._wastes_entropy, self.batches_to_watch = False, False, 0
        self._live_is_plain = plain_data.is_plain(self.dataset)
        return dataset is self.dataset and collate_fn is self.collate_fn and self._live_seeds.renew(dataset)

    def fetch(self, request: MapRequest) -> FetchResult:
        indices, rows = request.step.indices, None
        if self._live_is_plain and torch_private.collates_as_shipped():
            is_default = self._batched and self.collate_fn is default_collate
            if is_default and (batch := plain_data.collated(self.dataset, indices)) is not None:
                return FetchResult(batch, [])
            rows = plain_data.rows_of(self.dataset, indices)
        if rows is not None and self._live_seeds.collate is None:
            return FetchResult(self.collate_fn(rows if self._batched else rows[0]), [])
        return self._seeded(request, rows)

    def _seeded(self, request: MapRequest, rows: list[Any] | None) -> FetchResult:
        """`rows` are given if they needed no seeds."""
        seeds = self._live_seeds
        members, sets = seeds.open(request)
        for _ in range(_MOST_ATTEMPTS):
            load = _Load(request, self.batches_to_watch > 0)
            with contextlib.ExitStack() as stack:
                if rows is None and not (load.is_watched or self._getitems):
                    load.deferred = stack.enter_context(seeds.deferring(request))
                if self.worker is None:
                    stack.enter_context(seeds.saved(sets, load.deferred))
                try:
                    with self.reading(seeds.roots):
                        batch = self._load(load, members, rows and list(rows))
                except StopIteration as error:  # it would end the epoch in silence
                    raise RuntimeError("The dataset or collate function raised StopIteration.") from error
            is_late = load.deferred is not None and load.deferred.was_late
            has_new = any(generators.tripped() for generators in sets) and seeds.refresh()
            if not (is_late or has_new):
                break
        self.batches_to_watch -= 1
        return FetchResult(batch, self.search_context.take_warnings(), drawn=frozenset(load.drawn))

    def _plan(self, member: int | str | None, load: _Load) -> Plan:
        return self._live_seeds.plan(member, load.request, load.deferred)

    def _tree(self, load: _Load, scope: str) -> SeedTree:
        request, root = load.request, self.search_context.settings.root("augment")
        tree = root.child(
            "current",
            scope,
            *self._live_seeds.key(scope, request, self.loader_id.for_micro_batch(request.micro_batch)),
        )
        if scope == "sample":
            return tree.child(self._live_seeds.counter(load.index, request.epoch), load.repeat, load.use)
        return tree.child(request.number, load.use) if scope == "worker" else tree

    def _context(self, load: _Load) -> SeedContext:
        def tree(scope: str) -> SeedTree:
            load.asked_for_sample |= scope == "sample"
            return self._tree(load, scope)

        def entropy() -> SeedTree | None:
            scope = self.search_context.settings.scopes.get("*", "sample")
            return None if scope == "off" else self._tree(load, scope).child(*load.entropy_variant)

        return SeedContext("a map-style dataset", _SCOPES, tree, entropy)

    def _load(self, load: _Load, members: list[int | None], rows: Any) -> Any:
        request, deferred = load.request, load.deferred
        plans = {member: self._plan(member, load) for member in set(members)}
        for plan in plans.values():
            plan.batch.apply(request.number)
        if self._getitems and not self._draws_in_getitems:
            rows = self._whole_batch(load)
        context = self._context(load)
        with context, deferred.on_members() if deferred else contextlib.nullcontext():
            with deferred.on_globals() if deferred else contextlib.nullcontext():
                if rows is None:
                    rows = self._one_by_one(load, plans, members)
                # torch's collate function gets no seeds of its own, and a row's code may run in it.
                batch = None if self._live_seeds.collate else self._collate(load, rows)
            batch = self._collate(load, rows) if self._live_seeds.collate else batch
        if load.is_watched and context.was_used:
            load.drawn.add("")
        return batch

    def _seed_as_first_sample(self, load: _Load, plan: Plan) -> None:
        indices, repeats, _ = load.request.step
        load.index, load.repeat = (indices[0], repeats[0]) if indices else (None, 0)
        plan.sample.apply(self._live_seeds.counter(load.index, load.request.epoch), load.repeat)
        plan.batch.apply(load.request.number)
        if plan.fixed:
            plan.fixed.apply()

    def _watched(self, load: _Load, function: Callable[[Any], Any], argument: Any) -> Any:
        if not load.is_watched:
            return function(argument)
        activity = Activity(ref for generators in self.sets for ref in generators.refs)
        result = function(argument)
        load.drawn.update(ref.path for ref in activity.drawn())
        return result

    def _whole_batch(self, load: _Load) -> Any:
        """The rows from one call of `__getitems__`, or None if it draws and must get one index at a time."""
        indices, plan = load.request.step.indices, self._plan(None, load)
        star, context = self.search_context.settings.scopes.get("*"), self._context(load)
        self._seed_as_first_sample(load, plan)
        before = self._states()
        with context:
            rows = self._watched(load, self.dataset.__getitems__, indices)
        draws = load.asked_for_sample or before != self._states()
        if context.gave_entropy and star in (None, "sample") and not (draws or self._wastes_entropy):
            # `RandomState(k)` asks for entropy too, and drops it. Other entropy shows whether it matters.
            other = _Load(load.request, is_watched=False, entropy_variant=(1,))
            self._seed_as_first_sample(other, plan)
            with self._context(other):
                draws = content_digest(self.dataset.__getitems__(indices)) != content_digest(rows)
            self._wastes_entropy = not draws
        if not (draws and self._can_split(rows, len(indices))):
            return rows
        self._draws_in_getitems = True
        if star is None:
            self.search_context.warnings.append(f"{_SPLIT} If not, declare scopes={{'*': 'sample'}}.")
        plan.batch.apply(load.request.number)
        return None

    def _one_by_one(self, load: _Load, plans: dict[int | None, Plan], members: list[int | None]) -> list[Any]:
        (indices, repeats, _), dataset, deferred = load.request.step, self.dataset, load.deferred
        spreads = self._live_seeds.spreads(load.request, [plan.sample for plan in plans.values()])
        is_direct = not (self._getitems or load.is_watched)

        def get(index: Any) -> Any:
            return dataset.__getitems__([index])[0] if self._getitems else dataset[index]

        rows: list[Any] = []
        for load.index, load.repeat, values, member in zip(indices, repeats, spreads, members, strict=True):
            sample, _, fixed = plans[member]
            sample.apply_spread(values)
            if fixed is not None:
                fixed.apply()
            if deferred is not None:
                if deferred.reached:
                    deferred.settle()
                deferred.position = len(rows)
                for seeds in deferred.woken:
                    seeds.apply(*deferred.counts(len(rows)))
            if is_direct:
                rows.append(dataset[load.index])
            else:
                rows.append(get(load.index) if rows else self._watched(load, get, load.index))
        return rows

    def _collate(self, load: _Load, rows: Any) -> Any:
        if self._live_seeds.collate:
            load.use = "collate"
            self._seed_as_first_sample(load, self._plan("collate", load))
        try:
            return self._watched(load, self.collate_fn, rows if self._batched else rows[0])
        except Exception as error:
            if self._draws_in_getitems:
                raise SeedError(f"Collating failed: {error!r}. {_SPLIT}") from error
            raise

    def _states(self) -> list[bytes | None]:
        sets = [*self._live_seeds.leaves, self._live_seeds.globals, self._live_seeds.modules]
        return [state_digest(s) for generators in sets for s in generators.refs if s.scope != "worker"]

    def _can_split(self, rows: Any, count: int) -> bool:
        if isinstance(rows, list) and len(rows) == count:
            return True
        self.search_context.warnings.append(
            "dataset.__getitems__ draws random numbers and returns a whole batch, so its draws are seeded "
            "for each batch. They repeat from run to run, but depend on batch size and world size. Return "
            "a list of samples, or declare scopes={'*': 'worker'}."
        )
        return False
