"""The generators of a map-style dataset, and the seeds that each batch and sample gives them."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.utils.data import default_collate, default_convert

from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.reseeding import Reseeder, Saved
from lightning_seeds.keys.counter import narrow_spreads, spread, wide_spreads
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.mapped.deferred import Deferred, DeferredBatch
from lightning_seeds.loading.mapped.members import Members
from lightning_seeds.loading.order.sharding import Step
from lightning_seeds.loading.sequences import length_of, position_of

_RULE = Rule("augment", "sample")
_MANY_SPREADS = 24  # from here on, NumPy works them out faster


class MapRequest(NamedTuple):
    """Asks for one batch. It holds all that the seeds depend on, so any worker can serve it."""

    epoch: int
    cycle: int
    number: int
    step: Step
    micro_batch: int = 0  # which of the device's logical ranks it is for


class Plan(NamedTuple):
    """Some generators, bound for one pass."""

    sample: Reseeder  # counts samples
    batch: Reseeder  # counts batches, so that the worker count does not matter
    fixed: Reseeder | None  # starts afresh for each sample, for the same reason

    def __add__(self, other: Any) -> "Plan":
        fixed = self.fixed + other.fixed if self.fixed and other.fixed else self.fixed or other.fixed
        return Plan(self.sample + other.sample, self.batch + other.batch, fixed)


class SampleSeeds:
    """`sets` has one for each leaf of the dataset, then those of the process, then the collate function's."""

    def __init__(
        self, dataset: Any, collate_fn: Any, context: SearchContext, loader_id: LoaderId, *, per_rank: bool
    ) -> None:
        def found(roots: dict[str, Any], **options: Any) -> GeneratorSet:
            return GeneratorSet(context, roots, lambda ref: _RULE, **options)

        self._loader_id, self._per_rank = loader_id, per_rank
        self._members, self._size = Members(dataset), length_of(dataset) or 0
        self.leaves = [found({path: leaf}) for path, leaf in self._members.leaves.items()]
        self.globals = found({}, globals_as="global")
        self.modules = found({}, modules_as="modules")
        is_stock = collate_fn in (default_collate, default_convert)
        self.collate = None if is_stock else found({"collate_fn": collate_fn}, skip_data=True)
        self.sets = [*self.leaves, self.globals, self.modules, *filter(None, [self.collate])]
        # A few members show as well as thousands would where a dataset's class keeps its generators.
        self.roots = dict(itertools.islice(self._members.leaves.items(), 8), collate_fn=collate_fn)
        self._pass, self._deferred = (-1, -1), Deferred()
        self._note_generators()

    def _note_generators(self) -> None:
        self._plans: dict[Any, Plan] = {}
        self._saved: dict[Any, list[GeneratorRef]] = {}
        # One that the collate function or several leaves hold can be reached past its member.
        holders = Counter(id(ref.obj) for generators in self.sets for ref in generators.listed)
        held = [ref for generators in self.leaves for ref in generators.refs if holders[id(ref.obj)] == 1]
        self._deferred.assign(self.globals.refs, held)
        # A module's generator that the dataset or the collate function holds too keeps the draws and the
        # scope of that path. It is seeded as the module's only for the leaves that do not hold it.
        of_leaves = [ref for generators in self.leaves for ref in generators.listed]
        others = [*of_leaves, *(self.collate.listed if self.collate else ())]
        known, counts = {id(ref.obj) for ref in others}, Counter(id(ref.obj) for ref in of_leaves)
        settled = {id(ref.obj) for ref in others if ref.scope != "sample"}
        settled |= {key for key, count in counts.items() if count == len(self.leaves)}
        self.modules.refs = [ref for ref in self.modules.refs if id(ref.obj) not in settled]
        self._for_samples = self.globals.refs + self.modules.refs
        self._for_collate = self.globals.refs + [r for r in self.modules.refs if id(r.obj) not in known]

    def renew(self, dataset: Any) -> bool:
        """Get ready for another pass, unless the dataset has changed."""
        was, self._members = self._members.leaves, Members(dataset)
        now = self._members.leaves
        is_same = list(was) == list(now) and all(was[path] is leaf for path, leaf in now.items())
        is_same = is_same and (length_of(dataset) or 0) == self._size
        return is_same and all(generators.renew() for generators in self.sets)

    def refresh(self) -> bool:
        """Search where something has changed. Returns whether a generator is new."""
        # All sets, in order, so that a generator of several members is named alike in each worker.
        new = [ref for generators in self.sets for ref in generators.refresh()]
        self._note_generators()
        return bool(new)

    def open(self, request: MapRequest) -> tuple[list[int | None], list[GeneratorSet]]:
        """The leaf of each index, or None if that cannot be told, and the sets that the batch may use."""
        if self._pass != request[:2]:
            self._pass, self._plans = request[:2], {}
        indices = request.step.indices
        if len(self.leaves) == 1:
            return [0] * len(indices), self.sets
        members = list(map(self._members.number, indices))
        leaves = self.leaves if None in members else [self.leaves[member or 0] for member in set(members)]
        return members, self.sets[len(self.leaves) :] + leaves

    def deferring(self, request: MapRequest) -> contextlib.AbstractContextManager[DeferredBatch | None]:
        indices, repeats, _ = request.step

        def bind(refs: list[GeneratorRef]) -> Reseeder:
            if (key := (refs[0], request.micro_batch)) not in self._plans:
                self._plans[key] = self._bind(refs, request, "fetch")
            return self._plans[key].sample

        def counts(position: int) -> tuple[int, int]:
            return self.counter(indices[position], request.epoch), repeats[position]

        return self._deferred.batch(len(indices), bind, counts)

    def saved(self, sets: list[GeneratorSet], deferred: DeferredBatch | None) -> Saved:
        """A member's deferred generators are left out, and saved when they are reached."""

        def due(generators: GeneratorSet) -> list[GeneratorRef]:
            if deferred is None or generators is self.globals:
                return generators.refs
            if (key := (generators, deferred.key)) not in self._saved:
                self._saved[key] = [ref for ref in generators.refs if not deferred.defers(ref)]
            return self._saved[key]

        return Saved(itertools.chain.from_iterable(map(due, sets)))

    def key(self, scope: str, request: MapRequest, loader_id: LoaderId) -> tuple[str | int, ...]:
        if scope != "sample":
            return loader_id.key(scope, request.epoch, request.cycle)
        rank = loader_id.rank if self._per_rank else -1
        return loader_id.stage, loader_id.name, self._size, request.cycle, rank

    def _bind(self, refs: list[GeneratorRef], request: MapRequest, use: str) -> Plan:
        loader_id = self._loader_id.for_micro_batch(request.micro_batch)

        def bound(*scopes: str) -> Reseeder:
            chosen = (ref for ref in refs if ref.scope in scopes)
            return Reseeder(chosen, lambda ref: (*self.key(ref.scope, request, loader_id.of(ref)), use))

        return Plan(bound("sample"), bound("worker"), bound("rank", "shared") or None)

    def plan(self, member: int | str | None, request: MapRequest, deferred: DeferredBatch | None) -> Plan:
        """For a leaf's number, None for all leaves, "global" or "collate"."""
        if (plan := self._plans.get(key := (member, request.micro_batch, deferred and deferred.key))) is None:
            if member == "collate":
                assert self.collate
                plan = self._bind(self._for_collate + self.collate.refs, request, "collate")
            else:
                leaves = [self.leaves[member]] if isinstance(member, int) else self.leaves
                refs = self._for_samples if member == "global" else [r for each in leaves for r in each.refs]
                plan = self._bind(
                    [s for s in refs if not (deferred and deferred.defers(s))], request, "fetch"
                )
                plan = plan if member == "global" else self.plan("global", request, deferred) + plan
            self._plans[key] = plan
        return plan

    def counter(self, index: Any, epoch: int) -> int:
        if (position := position_of(index, self._size)) is not None:
            return epoch * self._size + position
        return int.from_bytes(digest((epoch, index))[:8], "little")

    def spreads(self, request: MapRequest, seeds: list[Reseeder]) -> Iterable[tuple[int, int]]:
        """Between two samples the caches are cold, so these are worked out beforehand."""
        (indices, repeats, _), epoch, size = request.step, request.epoch, self._size
        if not any(seeds):
            return [(0, 0)] * len(indices)
        first = epoch * size
        counters = [
            first + i if type(i) is int and 0 <= i < size else self.counter(i, epoch) for i in indices
        ]
        if len(indices) < _MANY_SPREADS or any(repeats):
            return list(map(spread, counters, repeats))
        wide = wide_spreads(counters) if any(each.is_wide for each in seeds) else [0] * len(counters)
        return zip(narrow_spreads(counters), wide, strict=True)
