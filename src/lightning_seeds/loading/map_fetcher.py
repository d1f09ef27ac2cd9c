"""Fetches batches of a map-style dataset, reseeding before each sample."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import default_collate, default_convert

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.reseeding import Reseeder, Saved
from lightning_seeds.keys.counter import narrow_spreads, spread, wide_spreads
from lightning_seeds.keys.digest import digest
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading import plain_data
from lightning_seeds.loading.contents import content_digest
from lightning_seeds.loading.dealing import Step
from lightning_seeds.loading.deferred import Deferred, DeferredBatch
from lightning_seeds.loading.fetcher import Fetcher, FetchResult
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.members import Members, fetches_batches
from lightning_seeds.loading.sequences import length_of, position_of

_RULE = Rule("augment", "sample")
_SCOPES = ("sample", "worker", "rank", "shared")
_MOST_ATTEMPTS = 8
_MANY_SPREADS = 24  # from here on, NumPy works them out faster
_SPLIT = (
    "dataset.__getitems__ draws random numbers, so it gets one index at a time. If it must see the whole "
    "batch, to pad or to mix, declare scopes={'*': 'worker'}."
)


class MapRequest(NamedTuple):
    """Asks for one batch. It holds all that the seeds depend on, so any worker can serve it."""

    epoch: int
    cycle: int
    number: int
    step: Step
    turn: int = 0  # which of the device's logical ranks it is for


class _Plan(NamedTuple):
    """Some generators, bound for one pass."""

    sample: Reseeder  # counts samples
    batch: Reseeder  # counts batches, so that the worker count does not matter
    fixed: Reseeder | None  # starts afresh for each sample, for the same reason

    def __add__(self, other: Any) -> "_Plan":
        fixed = self.fixed + other.fixed if self.fixed and other.fixed else self.fixed or other.fixed
        return _Plan(self.sample + other.sample, self.batch + other.batch, fixed)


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
        self._live_members = Members(self.dataset)
        self._size = length_of(self.dataset) or 0
        leaves = self._live_members.leaves.items()
        self.sets = [
            GeneratorSet(self.search_context, {path: leaf}, lambda ref: _RULE) for path, leaf in leaves
        ]
        self._live_leaves = len(self.sets)
        self._live_globals = GeneratorSet(self.search_context, {}, lambda ref: _RULE, globals_as="global")
        self._live_collate = None
        self.sets.append(self._live_globals)
        if self.collate_fn not in (default_collate, default_convert):
            roots = {"collate_fn": self.collate_fn}
            self._live_collate = GeneratorSet(self.search_context, roots, lambda ref: _RULE, skip_data=True)
            self.sets.append(self._live_collate)
        self._live_is_plain = plain_data.is_plain(self.dataset)
        self._live_pass, self._live_deferred = (-1, -1), Deferred()
        self._note_generators()

    def _note_generators(self) -> None:
        self._live_plans: dict[Any, _Plan] = {}
        self._live_saved: dict[Any, list[GeneratorRef]] = {}
        # One that the collate function or several leaves hold can be reached past its member.
        holders = Counter(id(ref.obj) for generators in self.sets for ref in generators.listed)
        held = [
            s
            for generators in self.sets[: self._live_leaves]
            for s in generators.refs
            if holders[id(s.obj)] == 1
        ]
        self._live_deferred.assign(self._live_globals.refs, held)

    def renew(self, dataset: Any, collate_fn: Any) -> bool:
        """Make it as good as a new one for these, unless they have changed."""
        if not (
            dataset is self.dataset
            and collate_fn is self.collate_fn
            and (length_of(dataset) or 0) == self._size
        ):
            return False
        self._draws_in_getitems, self._wastes_entropy, self.batches_to_watch = False, False, 0
        was, self._live_members = self._live_members.leaves, Members(dataset)
        now, self._live_is_plain = self._live_members.leaves, plain_data.is_plain(dataset)
        is_same = was.keys() == now.keys() and all(was[path] is leaf for path, leaf in now.items())
        return is_same and all(generators.renew() for generators in self.sets)

    def fetch(self, request: MapRequest) -> FetchResult:
        indices, rows = request.step.indices, None
        if self._live_is_plain:
            is_default = self._batched and self.collate_fn is default_collate
            if is_default and (batch := plain_data.collated(self.dataset, indices)) is not None:
                return FetchResult(batch, [])
            rows = plain_data.rows_of(self.dataset, indices)
        if rows is not None and self._live_collate is None:
            return FetchResult(self.collate_fn(rows if self._batched else rows[0]), [])
        return self._seeded(request, rows)

    def _seeded(self, request: MapRequest, rows: list[Any] | None) -> FetchResult:
        """`rows` are given if they needed no seeds."""
        if self._live_pass != request[:2]:
            self._live_pass, self._live_plans = request[:2], {}
        indices = request.step.indices
        members: list[int | None] = [0] * len(indices)
        if self._live_leaves > 1:
            members = [self._live_members.number(index) for index in indices]
        touched = set(members)
        sets = self.sets[self._live_leaves :]
        sets += self.sets[: self._live_leaves] if None in touched else [self.sets[m or 0] for m in touched]
        for _ in range(_MOST_ATTEMPTS):
            load = _Load(request, self.batches_to_watch > 0)
            may_defer = rows is None and not (load.is_watched or self._getitems)
            with (
                self._live_deferred.batch(len(indices))
                if may_defer
                else contextlib.nullcontext() as load.deferred,
                Saved(
                    ()
                    if self.worker is not None
                    else itertools.chain(*(self._to_save(s, load) for s in sets))
                ),
            ):
                try:
                    batch = self._load(load, members, rows and list(rows))
                except StopIteration as error:  # it would end the epoch in silence
                    raise RuntimeError("The dataset or collate function raised StopIteration.") from error
            is_late = load.deferred is not None and load.deferred.was_late
            if not (is_late or any(generators.tripped() for generators in sets)):
                break
            # All sets, in order, so that a generator of several members is named alike in each worker.
            new = [ref for generators in self.sets for ref in generators.refresh()]
            self._note_generators()
            if not (new or is_late):
                break
        self.batches_to_watch -= 1
        return FetchResult(batch, self.search_context.take_notes(), drawn=frozenset(load.drawn))

    def _to_save(self, generators: GeneratorSet, load: _Load) -> list[GeneratorRef]:
        """A member's deferred generators are saved when they are reached."""
        if load.deferred is None or generators is self._live_globals:
            return generators.refs
        if (refs := self._live_saved.get(generators)) is None:
            refs = self._live_saved[generators] = [s for s in generators.refs if not load.deferred.defers(s)]
        return refs

    def _key(self, scope: str, request: MapRequest, loader_id: LoaderId) -> tuple[str | int, ...]:
        if scope != "sample":
            return loader_id.key(scope, request.epoch, request.cycle)
        return (
            loader_id.stage,
            loader_id.name,
            self._size,
            request.cycle,
            loader_id.rank if self._per_rank else -1,
        )

    def _bind(self, refs: list[GeneratorRef], request: MapRequest, use: str) -> _Plan:
        loader_id = self.loader_id.playing(request.turn)

        def bound(*scopes: str) -> Reseeder:
            chosen = (ref for ref in refs if ref.scope in scopes)
            return Reseeder(chosen, lambda s: (*self._key(s.scope, request, loader_id.of(s)), use))

        return _Plan(bound("sample"), bound("worker"), bound("rank", "shared") or None)

    def _plan(self, member: int | str | None, load: _Load) -> _Plan:
        """For a leaf's number, None for all leaves, "global" or "collate"."""
        request, deferred = load.request, None if member == "collate" else load.deferred
        if (plan := self._live_plans.get(key := (member, request.turn, deferred and deferred.key))) is None:
            if member == "collate":
                assert self._live_collate
                plan = self._bind(self._live_globals.refs + self._live_collate.refs, request, "collate")
            else:
                leaves = [self.sets[member]] if isinstance(member, int) else self.sets[: self._live_leaves]
                sets = [self._live_globals] if member == "global" else leaves
                refs = [
                    s for generators in sets for s in generators.refs if not (deferred and deferred.defers(s))
                ]
                plan = self._bind(refs, request, "fetch")
                plan = plan if member == "global" else self._plan("global", load) + plan
            self._live_plans[key] = plan
        return plan

    def _late_seeds(self, request: MapRequest, refs: list[GeneratorRef]) -> Reseeder:
        if (plan := self._live_plans.get(key := (refs[0], request.turn))) is None:
            plan = self._live_plans[key] = self._bind(refs, request, "fetch")
        return plan.sample

    def _counter(self, index: Any, epoch: int) -> int:
        if (position := position_of(index, self._size)) is not None:
            return epoch * self._size + position
        return int.from_bytes(digest((epoch, index))[:8], "little")

    def _tree(self, load: _Load, scope: str) -> SeedTree:
        request, root = load.request, self.search_context.settings.root("augment")
        tree = root.child("current", scope, *self._key(scope, request, self.loader_id.playing(request.turn)))
        if scope == "sample":
            return tree.child(self._counter(load.index, request.epoch), load.repeat, load.use)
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
        with context, contextlib.ExitStack() as wires:
            if deferred:
                indices, repeats, _ = request.step
                deferred.bind = lambda refs: self._late_seeds(request, refs)
                deferred.counts = lambda at: (self._counter(indices[at], request.epoch), repeats[at])
                wires.enter_context(deferred.on_members())
            with deferred.on_globals() if deferred else contextlib.nullcontext():
                if rows is None:
                    rows = self._one_by_one(load, plans, members)
                # torch's collate function gets no seeds of its own, and a row's code may run in it.
                batch = None if self._live_collate else self._collate(load, rows)
            batch = self._collate(load, rows) if self._live_collate else batch
        if load.is_watched and context.was_used:
            load.drawn.add("")
        return batch

    def _seed_as_first_sample(self, load: _Load, plan: _Plan) -> None:
        indices, repeats, _ = load.request.step
        load.index, load.repeat = (indices[0], repeats[0]) if indices else (None, 0)
        plan.sample.apply(self._counter(load.index, load.request.epoch), load.repeat)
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
            self.search_context.notes.append(f"{_SPLIT} If not, declare scopes={{'*': 'sample'}}.")
        plan.batch.apply(load.request.number)
        return None

    def _spreads(self, request: MapRequest, seeds: list[Reseeder]) -> Iterable[tuple[int, int]]:
        """Between two samples the caches are cold, so these are worked out beforehand."""
        (indices, repeats, _), epoch, size = request.step, request.epoch, self._size
        if not any(seeds):
            return [(0, 0)] * len(indices)
        first = epoch * size
        counters = [
            first + i if type(i) is int and 0 <= i < size else self._counter(i, epoch) for i in indices
        ]
        if len(indices) < _MANY_SPREADS or any(repeats):
            return list(map(spread, counters, repeats))
        wide = wide_spreads(counters) if any(each.is_wide for each in seeds) else [0] * len(counters)
        return zip(narrow_spreads(counters), wide, strict=True)

    def _one_by_one(
        self, load: _Load, plans: dict[int | None, _Plan], members: list[int | None]
    ) -> list[Any]:
        (indices, repeats, _), dataset, deferred = load.request.step, self.dataset, load.deferred
        spreads = self._spreads(load.request, [plan.sample for plan in plans.values()])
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
                deferred.position = len(rows)
                for seeds in deferred.woken:
                    seeds.apply(*deferred.counts(len(rows)))
            if is_direct:
                rows.append(dataset[load.index])
            else:
                rows.append(get(load.index) if rows else self._watched(load, get, load.index))
        return rows

    def _collate(self, load: _Load, rows: Any) -> Any:
        if self._live_collate:
            load.use = "collate"
            self._seed_as_first_sample(load, self._plan("collate", load))
        try:
            return self._watched(load, self.collate_fn, rows if self._batched else rows[0])
        except Exception as error:
            if self._draws_in_getitems:
                raise SeedError(f"Collating failed: {error!r}. {_SPLIT}") from error
            raise

    def _states(self) -> list[bytes | None]:
        sets = self.sets[: self._live_leaves + 1]
        return [state_digest(s) for generators in sets for s in generators.refs if s.scope != "worker"]

    def _can_split(self, rows: Any, count: int) -> bool:
        if isinstance(rows, list) and len(rows) == count:
            return True
        self.search_context.notes.append(
            "dataset.__getitems__ draws random numbers and returns a whole batch, so its draws are seeded "
            "for each batch. They repeat from run to run, but depend on batch size and world size."
        )
        return False
