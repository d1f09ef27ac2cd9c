"""The generators of a map-style dataset and its collate function, and which of them a sample can use."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils.data import default_collate, default_convert

from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.loading.mapped.members import Members, Route

_FEW_GENERATORS = 16  # a dataset with no more than this has all of them seeded for each sample


def _rule(ref: GeneratorRef) -> Rule:
    return Rule("augment", "sample")


class DatasetGenerators:
    """The result of searching a dataset before a pass, kept up to date during that pass.

    `sets` has a set for each of the dataset's leaves, then the global generators, then those of the user's
    modules, and last the collate function's, unless that function is torch's own.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[Any], Any], context: SearchContext) -> None:
        # Under `sample_ids`, a generator's key must not depend on the subsets and concatenations above it.
        has_ids = context.settings.sample_ids is not None
        self._context, self.members = context, Members(dataset, opens_subclasses=has_ids)
        self._roots = list(self.members.leaves.items())
        name = "dataset" if has_ids else None
        self._leaves = [GeneratorSet(context, dict([root]), _rule, root_name=name) for root in self._roots]
        self._globals = GeneratorSet(context, {}, _rule, globals_as="global")
        self._modules = GeneratorSet(context, {}, _rule, modules_as="modules")
        self.collate: GeneratorSet | None = None
        if collate_fn not in (default_collate, default_convert):
            self.collate = GeneratorSet(context, {"collate_fn": collate_fn}, _rule, skip_data=True)
        self._outside_dataset = [self._globals, self._modules, *filter(None, [self.collate])]
        self.sets = [*self._leaves, *self._outside_dataset]
        self.version = 0  # grows at each `refresh`
        self._member_sets: dict[Route, GeneratorSet] = {}
        self._sort_generators()

    def _sort_generators(self) -> None:
        """Work out what `for_sample` and `for_collate` need.

        A module's generator may be held by the dataset or the collate function too. There it has the seeds
        and the scope of that path. It is seeded under the module's path only for leaves that do not hold it.
        """
        of_leaves = [ref for leaf in self._leaves for ref in leaf.listed]
        held = [*of_leaves, *(self.collate.listed if self.collate else ())]
        leaves_holding = Counter(id(ref.obj) for ref in of_leaves)
        left_out = {id(ref.obj) for ref in held if ref.scope != "sample"}
        left_out |= {key for key, count in leaves_holding.items() if count == len(self._leaves)}
        self._modules.refs = [ref for ref in self._modules.refs if id(ref.obj) not in left_out]
        self._held = {id(ref.obj) for ref in held}
        self._by_identity: dict[int, dict[int, GeneratorRef]] = {}  # a leaf's generators, filled in on demand
        self._beyond_members: dict[int, list[int]] = {}

    def first_roots(self) -> dict[str, Any]:
        """A few leaves. They show as well as thousands would where their class keeps its generators."""
        return dict(self._roots[:8])

    def for_all_samples(self) -> list[GeneratorRef]:
        """The generators that any code can reach: the global ones, and those of the user's modules."""
        return self._globals.refs + self._modules.refs

    def for_sample(self, route: Route) -> list[GeneratorRef]:
        """The dataset's own generators that a sample on `route` can reach."""
        if route.leaf is None:
            return [ref for leaf in self._leaves for ref in leaf.refs]
        refs = self._leaves[route.leaf].refs
        if route.member is None or len(refs) <= _FEW_GENERATORS:
            return refs
        if route.leaf not in self._by_identity:
            self._by_identity[route.leaf] = {id(ref.obj): ref for ref in refs}
            self._beyond_members[route.leaf] = self._reached_beyond_members(route.leaf)
        known = self._by_identity[route.leaf]
        reached = dict.fromkeys([*self._member_set(route).search.found, *self._beyond_members[route.leaf]])
        return [known[key] for key in reached if key in known]

    def _reached_beyond_members(self, leaf: int) -> list[int]:
        """The ids of the generators in a ConcatDataset subclass that any of its batches may draw from.

        These are the subclass's own, and those that a module or the collate function can reach.
        """
        in_members = f"{self._roots[leaf][0]}.datasets["
        own = [ref for ref in self._leaves[leaf].refs if not all(p.startswith(in_members) for p in ref.paths)]
        of_collate = self._reach(self.collate.roots, leaf).listed if self.collate else []
        return [id(ref.obj) for ref in (*own, *of_collate, *self._modules.listed)]

    def _reach(self, roots: Mapping[str, Any], leaf: int) -> GeneratorSet:
        """A set that only says which generators `roots` reach, and whether that has changed.

        Their names and scopes come from the search of the whole leaf, so this one gets a context of its own.
        """
        context = SearchContext(self._context.settings, self._context.known_data, prepare=False)
        return GeneratorSet(context, roots, _rule, skipped=self._leaves[leaf].search.data)

    def for_collate(self) -> list[GeneratorRef]:
        assert self.collate
        of_modules = [ref for ref in self._modules.refs if id(ref.obj) not in self._held]
        return self._globals.refs + of_modules + self.collate.refs

    def for_batch(self, routes: Iterable[Route]) -> list[GeneratorRef]:
        """Every generator that is seeded for a batch on `routes`."""
        outside = (generators.refs for generators in self._outside_dataset)
        return list(itertools.chain(*outside, *map(self.for_sample, routes)))

    def _member_set(self, route: Route) -> GeneratorSet:
        """What one member of a ConcatDataset subclass holds. It is searched when a sample first needs it."""
        if (member := self._member_sets.get(route)) is None:
            assert route.leaf is not None and route.member is not None
            (_, dataset), whole = self._roots[route.leaf], self._leaves[route.leaf]
            member = self._member_sets[route] = self._reach(
                dict([self.members.within[route.member]]), route.leaf
            )
            if member.search.has_seen(dataset):  # It may draw from any other, and so may they.
                self.members.keep_whole(dataset)
            if not member.search.found.keys() <= whole.search.found.keys():
                self.refresh()  # the member has got a generator since the pass began
        return member

    def sets_on(self, routes: set[Route]) -> list[GeneratorSet]:
        """The sets that a batch on `routes` may change. Call it before the batch runs."""
        if Route() in routes:
            return self.sets
        return self._outside_dataset + [
            self._leaves[route.leaf or 0] if route.member is None else self._member_set(route)
            for route in routes
        ]

    def refresh(self) -> bool:
        """Bring all sets up to date, and return whether they have a generator that is new.

        The leaves are taken in order, so that a generator which several hold gets one name in all workers.
        """
        new = [ref for generators in self.sets for ref in generators.refresh()]
        for route, member in self._member_sets.items():
            whole, made = self._leaves[route.leaf or 0], member.refresh()
            if any(id(ref.obj) not in whole.search.found for ref in made):
                whole.rescan()  # a set with very many members does not watch them all
            new += made
        self._sort_generators()
        self.version += 1
        return bool(new)
