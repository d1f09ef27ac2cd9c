"""Fetches the batches of a map-style dataset, and reseeds its generators before each sample."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import default_collate

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.generators.reseeding import Saved
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.fetcher import Fetcher, FetchResult
from lightning_seeds.loading.inspection.contents import content_digest
from lightning_seeds.loading.mapped import plain_data
from lightning_seeds.loading.mapped.dataset_generators import DatasetGenerators
from lightning_seeds.loading.mapped.members import Route, fetches_batches
from lightning_seeds.loading.mapped.sample_seeds import MapRequest, Plan, SampleSeeds

_SCOPES = ("sample", "worker", "rank", "shared")
_MOST_ATTEMPTS = 8  # at one batch, if each attempt makes a further generator
_SPLIT = (
    "dataset.__getitems__ draws random numbers, so it gets one index at a time. If it must see the whole "
    "batch, to pad or to mix, declare scopes={'*': 'worker'}."
)


@dataclass
class _Attempt:
    """One attempt at a batch, and how far it has got. `current_seeds` answers from this."""

    request: MapRequest
    is_watched: bool  # whether to record in `drawn` which generators the user's code draws from
    index: Any = None  # of the sample that is being read
    repeat: int = 0  # how often the pass has had that index before
    use: str = "fetch"  # or "collate"
    asked_for_sample: bool = False  # `current_seeds` has given a sample's tree
    entropy_variant: tuple[int, ...] = ()  # changes only the seeds of generators that are made without one
    drawn: set[str] = field(default_factory=set)


@dataclass(eq=False, repr=False)
class MapFetcher(Fetcher):
    """Reads and collates the samples of a request.

    Attributes whose names begin with `_live` are not pickled. `search` makes them again in a spawned worker.
    """

    batched: bool  # the loader has a batch sampler, so the collate function gets a list
    per_rank: bool  # see `Order`

    def __post_init__(self) -> None:
        super().__post_init__()
        self._getitems = self.batched and fetches_batches(self.dataset)
        self._draws_in_getitems = False  # if so, `__getitems__` gets one index at a time
        self._ignores_entropy = False  # `__getitems__` asks for entropy, but its rows do not depend on it
        self.search()

    def search(self) -> None:
        context = self.search_context
        self._live_generators = generators = DatasetGenerators(self.dataset, self.collate_fn, context)
        self._live_seeds = SampleSeeds(self.dataset, generators, context, self.loader_id, self.per_rank)
        self.sets, self._live_is_plain = generators.sets, plain_data.is_plain(self.dataset)

    def fetch(self, request: MapRequest) -> FetchResult:
        indices, rows = request.step.indices, None
        if self._live_is_plain and torch_private.collates_as_shipped():
            is_default = self.batched and self.collate_fn is default_collate
            if is_default and (batch := plain_data.collated(self.dataset, indices)) is not None:
                return FetchResult(batch, [])
            rows = plain_data.rows_of(self.dataset, indices)
        if rows is not None and self._live_generators.collate is None:
            return FetchResult(self.collate_fn(rows if self.batched else rows[0]), [])
        return self._seeded(request, rows)

    def _seeded(self, request: MapRequest, rows: list[Any] | None) -> FetchResult:
        """Fetch with seeds. `rows` are given if they are plain data, and only the collating is left to do.

        The user's code may make a generator while it reads the batch, and draw from it before we have seeded
        it. The batch is then read again, so that it does not matter which batch came first in this worker.
        """
        generators = self._live_generators
        routes = generators.members.routes(request.step.indices)
        distinct = set(routes)
        used = generators.sets_on(distinct)
        roots = {**generators.first_roots(), "collate_fn": self.collate_fn}
        for _ in range(_MOST_ATTEMPTS):
            attempt, seeded = _Attempt(request, self.batches_to_watch > 0), generators.for_batch(distinct)
            # Without workers, the model and the user's other code draw from the same generators.
            with Saved(seeded if self.worker is None else ()), self.reading(roots, seeded):
                try:
                    batch = self._load(attempt, routes, rows and list(rows))
                except StopIteration as error:  # it would end the epoch in silence
                    raise RuntimeError("The dataset or collate function raised StopIteration.") from error
            if not (any(each.is_outdated() for each in used) and generators.refresh()):
                break
        self.batches_to_watch -= 1
        return FetchResult(batch, self.search_context.take_warnings(), drawn=frozenset(attempt.drawn))

    def _tree(self, attempt: _Attempt, scope: str) -> SeedTree:
        """What `current_seeds(scope)` returns at this point of the batch."""
        request, root = attempt.request, self.search_context.settings.root("augment")
        loader_id = self.loader_id.for_micro_batch(request.micro_batch)
        tree = root.child("current", scope, *self._live_seeds.key(scope, request, loader_id))
        if scope == "sample":
            counter = self._live_seeds.counter(attempt.index, request.epoch)
            return tree.child(counter, attempt.repeat, attempt.use)
        return tree.child(request.number, attempt.use) if scope == "worker" else tree

    def _context(self, attempt: _Attempt) -> SeedContext:
        def tree(scope: str) -> SeedTree:
            attempt.asked_for_sample |= scope == "sample"
            return self._tree(attempt, scope)

        def entropy() -> SeedTree | None:
            scope = self.search_context.settings.scopes.get("*", "sample")
            return None if scope == "off" else self._tree(attempt, scope).child(*attempt.entropy_variant)

        return SeedContext("a map-style dataset", _SCOPES, tree, entropy)

    def _load(self, attempt: _Attempt, routes: list[Route], rows: Any) -> Any:
        request = attempt.request
        self._live_seeds.prepare(request)
        plans = {route: self._live_seeds.for_sample(route, request) for route in set(routes)}
        for plan in plans.values():
            plan.batch.apply(request.number)
        if self._getitems and not self._draws_in_getitems:
            rows = self._whole_batch(attempt)
        context = self._context(attempt)
        with context:
            if rows is None:
                rows = self._one_by_one(attempt, plans, routes)
            batch = self._collate(attempt, rows)
        if attempt.is_watched and context.was_used:
            attempt.drawn.add("")
        return batch

    def _seed_as_first_sample(self, attempt: _Attempt, plan: Plan) -> None:
        """Seed for code that gets the whole batch. Its draws are keyed by the batch's first sample."""
        indices, repeats, _ = attempt.request.step
        attempt.index, attempt.repeat = (indices[0], repeats[0]) if indices else (None, 0)
        plan.sample.apply(self._live_seeds.counter(attempt.index, attempt.request.epoch), attempt.repeat)
        plan.batch.apply(attempt.request.number)
        plan.fixed.apply()

    def _watched(self, attempt: _Attempt, function: Callable[[Any], Any], argument: Any) -> Any:
        """Call `function`, and record which generators it draws from if this batch is watched."""
        if not attempt.is_watched:
            return function(argument)
        activity = Activity(ref for generators in self.sets for ref in generators.refs)
        result = function(argument)
        attempt.drawn.update(ref.path for ref in activity.drawn())
        return result

    def _whole_batch(self, attempt: _Attempt) -> Any:
        """The rows from one call of `__getitems__`, or None if it draws and must get one index at a time."""
        indices, plan = attempt.request.step.indices, self._live_seeds.for_sample(Route(), attempt.request)
        default_scope, context = self.search_context.settings.scopes.get("*"), self._context(attempt)
        self._seed_as_first_sample(attempt, plan)
        before = self._states()
        with context:
            rows = self._watched(attempt, self.dataset.__getitems__, indices)
        draws = attempt.asked_for_sample or before != self._states()
        has_sample_entropy = context.gave_entropy and default_scope in (None, "sample")
        if has_sample_entropy and not (draws or self._ignores_entropy):
            # `RandomState(k)` asks for entropy too, and then drops it. A second call with other entropy
            # shows whether the rows depend on it.
            other = _Attempt(attempt.request, is_watched=False, entropy_variant=(1,))
            self._seed_as_first_sample(other, plan)
            with self._context(other):
                draws = content_digest(self.dataset.__getitems__(indices)) != content_digest(rows)
            self._ignores_entropy = not draws
        if not (draws and self._can_split(rows, len(indices))):
            return rows
        self._draws_in_getitems = True
        if default_scope is None:
            self.search_context.warnings.append(f"{_SPLIT} If not, declare scopes={{'*': 'sample'}}.")
        plan.batch.apply(attempt.request.number)
        return None

    def _one_by_one(self, attempt: _Attempt, plans: dict[Route, Plan], routes: list[Route]) -> list[Any]:
        """Seed and read each sample. This loop is what a sample costs, so it does as little as it can."""
        (indices, repeats, _), dataset = attempt.request.step, self.dataset
        spreads = self._live_seeds.spreads(attempt.request, [plan.sample for plan in plans.values()])
        has_fixed = any(plan.fixed for plan in plans.values())
        is_direct = not (self._getitems or attempt.is_watched)

        def get(index: Any) -> Any:
            return dataset.__getitems__([index])[0] if self._getitems else dataset[index]

        rows: list[Any] = []
        for attempt.index, attempt.repeat, values, route in zip(
            indices, repeats, spreads, routes, strict=True
        ):
            plan = plans[route]
            plan.sample.apply_spread(values)
            if has_fixed:
                plan.fixed.apply()
            if is_direct:
                rows.append(dataset[attempt.index])
            else:  # watching is slow, so only the batch's first sample is watched
                rows.append(get(attempt.index) if rows else self._watched(attempt, get, attempt.index))
        return rows

    def _collate(self, attempt: _Attempt, rows: Any) -> Any:
        """torch's own collate function draws nothing, so it gets no seeds of its own."""
        if self._live_generators.collate:
            attempt.use = "collate"
            self._seed_as_first_sample(attempt, self._live_seeds.for_collate(attempt.request))
        try:
            return self._watched(attempt, self.collate_fn, rows if self.batched else rows[0])
        except Exception as error:
            if self._draws_in_getitems:
                raise SeedError(f"Collating failed: {error!r}. {_SPLIT}") from error
            raise

    def _states(self) -> list[bytes | None]:
        """A digest of each generator whose draws in `__getitems__` would depend on the batch's size."""
        refs = self._live_generators.for_sample(Route()) + self._live_generators.for_all_samples()
        return [state_digest(ref) for ref in refs if ref.scope != "worker"]

    def _can_split(self, rows: Any, count: int) -> bool:
        """Whether `__getitems__` returns a row for each index. If not, this warns."""
        if isinstance(rows, list) and len(rows) == count:
            return True
        self.search_context.warnings.append(
            "dataset.__getitems__ draws random numbers and returns a whole batch, so its draws are seeded "
            "for each batch. They repeat from run to run, but depend on batch size and world size. Return "
            "a list of samples, or declare scopes={'*': 'worker'}."
        )
        return False
