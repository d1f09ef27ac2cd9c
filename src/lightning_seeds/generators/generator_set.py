"""A `GeneratorSet` is the generators that some objects hold, each with a name and a scope.

The user's code may make or replace a generator at any time. A set watches the places where that is likely,
so that its owner can ask cheaply after each batch or step whether it must search again.
"""

import sys
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.adapters.torch import is_lost_in_fork
from lightning_seeds.generators.modules import MODULES
from lightning_seeds.generators.naming import Names
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import adapter_version_warning
from lightning_seeds.generators.search import Search, Watch, changed, device_generators, global_generators
from lightning_seeds.generators.settings import SCOPES, Settings

# A place that has changed so often without bringing a generator is taken for a cache, and no longer watched.
_MOST_FUTILE_SEARCHES = 3


class Rule(NamedTuple):
    """The stream and the scope that a generator gets unless the user declares otherwise."""

    stream: str
    scope: str
    allowed: tuple[str, ...] = SCOPES  # the scopes that the user may declare for it
    guessed: bool = False  # see `GeneratorRef.guessed`
    may_part: bool = True  # whether "shared" becomes "rank" if the user seeded it differently on each rank


@dataclass
class Relations:
    """How the user has related a loader's generators to those of other loaders and of other ranks.

    Equal seeds in two loaders keep their rows paired, and `seed + rank` makes ranks differ. Our seeds replace
    the user's, and must keep both relations. They are worked out before a pass, and sent to the workers.
    """

    # For a generator that is linked to one of an earlier loader: that loader's name and that generator's.
    linked: dict[str, tuple[str, str]] = field(default_factory=dict)
    # For a generator that the user seeded by rank: the lowest rank that gave it the same seed as this one.
    by_rank: dict[str, int] = field(default_factory=dict)


@dataclass
class SearchContext:
    """What the generator sets of one loader or model share. It is sent to the workers."""

    settings: Settings
    known_data: set[tuple[str, int]] = field(default_factory=set)  # see `Search`
    names: Names = field(default_factory=Names)
    warnings: list[str] = field(default_factory=list)  # that have not been issued yet
    prepare: bool = True  # whether adapters may change the objects that a search meets
    relations: Relations = field(default_factory=Relations)
    ranks: int = 1  # the data-parallel ranks of the run
    spared: set[int] = field(default_factory=set)  # the ids of modules' generators that are to be left out

    def take_warnings(self) -> list[str]:
        warnings, self.warnings = self.warnings, []
        return warnings


def _process_state() -> tuple[int, bool, int]:
    """While this stays the same, so do the generators that belong to the whole process."""
    return len(sys.modules), torch.cuda.is_initialized(), MODULES.version


def _places(search: Search) -> dict[int, list[str]]:
    return {key: ref.paths for key, ref in search.found.items()}


@dataclass(eq=False, repr=False)
class GeneratorSet:
    """The generators below `roots`. `listed` has all of them, and `refs` those whose scope is not "off"."""

    context: SearchContext
    roots: Mapping[str, Any]  # the objects to search, by their paths
    rule: Callable[[GeneratorRef], Rule]  # gives a generator's default stream and scope
    globals_as: str | None = None  # if given, the set also has the global generators, under this path
    modules_as: str | None = None  # likewise for the generators that the user's modules hold
    extra: tuple[GeneratorRef, ...] = ()  # further generators that the caller knows of
    skip_data: bool = False  # stay out of datasets, samplers and loaders, other than the roots
    skipped: Container[int] = ()  # the ids of containers whose items are known to hold no generator
    most_watches: int = 4096  # how many places to watch for a generator that is not there yet
    root_name: str | None = None  # if given, it takes the place of the one root's path in keys

    def __post_init__(self) -> None:
        self._futile_searches: Counter[str] = Counter()  # by the path of the change that caused them
        self._replaced: set[str] = set()  # the paths whose objects the latest `refresh` found replaced
        self.rescan()

    def _search(self) -> Search:
        context, limits = self.context, (self.skip_data, self.most_watches, self.skipped)
        search = Search(context.settings, context.known_data, context.prepare, context.ranks, *limits)
        return search.run(self.roots)

    def _process_wide(self) -> list[GeneratorRef]:
        """The global generators. Only a dataset gets those of all GPUs.

        A model has the generator of its own device among `extra`, and a sampler draws on the CPU.
        """
        if not (prefix := self.globals_as):
            return []
        return global_generators(prefix) + (device_generators(prefix) if prefix == "global" else [])

    def _of_modules(self) -> tuple[list[GeneratorRef], list[Watch]]:
        """The modules' generators, but for those below the roots, whose seeds depend on their path there."""
        if not self.modules_as:
            return [], []
        refs, watches = MODULES.look_up(self.modules_as)
        left_out = self.search.found.keys() | self.context.spared
        return [ref for ref in refs if id(ref.obj) not in left_out], watches

    def rescan(self) -> None:
        """Search again, whether or not a watched place has changed."""
        self._adopt(self._search())

    def _adopt(self, search: Search) -> None:
        """Take over the results of `search`, and give its generators their scopes and names."""
        context, self.search = self.context, search
        context.warnings += search.warnings
        process_wide, (of_modules, in_modules) = self._process_wide(), self._of_modules()
        for ref in process_wide:
            context.warnings += filter(None, [adapter_version_warning(ref.path.rpartition(".")[2])])
        if self.globals_as or self.modules_as:
            self._process = _process_state()
            self._outside = [id(ref.obj) for ref in process_wide + of_modules]  # those not below the roots

        self._watches = [*search.trail.values(), *search.watches[: self.most_watches], *in_modules]
        if futile := self._futile_searches:
            self._watches = [watch for watch in self._watches if futile[watch.path] < _MOST_FUTILE_SEARCHES]
        self._unset = [watch.path for watch in in_modules if watch.expected is None]

        generators = [*search.found.values(), *self.extra, *process_wide, *of_modules]
        self._scoped = [(ref, *self._scope(ref)) for ref in generators if not is_lost_in_fork(ref.obj)]
        owner, groups = next(iter(self.roots.values()), None), self._groups()
        context.names.assign(owner, [group for group in groups if not group[0].in_module])
        if self.modules_as:
            context.names.assign(MODULES, [group for group in groups if group[0].in_module])
        self._list()

    def _groups(self) -> list[tuple[GeneratorRef, object]]:
        """Each generator with its declaration. Two can be linked only if theirs are equal."""
        return [(ref, (pattern, rule)) for ref, pattern, rule in self._scoped]

    def _list(self) -> None:
        """Fill in what each generator's key is made of."""
        names, relations = self.context.names, self.context.relations
        self.listed: list[GeneratorRef] = []
        first_here: dict[str, str] = {}  # a leader may lie below another root, so this has its first follower
        for ref, pattern, rule in self._scoped:
            name = names.by_path[ref.path]
            ref.root = self.context.settings.root(rule.stream, names.paths[name])
            in_key = name
            if self.root_name:
                [root] = self.roots
                in_key = self.root_name + first_here.setdefault(name, ref.path).removeprefix(root)
            ref.loader, ref.name = relations.linked.get(ref.path, (None, in_key))
            ref.leader = ref.name if ref.loader else name
            ref.scope, ref.guessed, ref.pattern = rule.scope, rule.guessed, pattern
            if pattern is None and rule.scope == "shared" and "rank" in rule.allowed and rule.may_part:
                ref.rank = relations.by_rank.get(ref.rank_key)
                ref.scope = ref.scope if ref.rank is None else "rank"
            self.listed.append(ref)
        self.refs = [ref for ref in self.listed if ref.scope != "off"]

    @staticmethod
    def regroup(sets: Iterable["GeneratorSet"], before: Mapping[str, bytes | None]) -> None:
        """Decide again which generators are linked, as a `worker_init_fn` may have reseeded some."""
        for generators in sets:
            generators.context.names.regroup(generators._groups(), before)
            generators._list()

    def _scope(self, ref: GeneratorRef) -> tuple[str | None, Rule]:
        """The user's pattern that applies to `ref`, if any, and the rule that results.

        A pattern of the user's comes first, then what an adapter declares, and then the default rule.
        """
        settings, rule = self.context.settings, self.rule(ref)
        pattern = settings.declaration(ref.paths)
        if ref.declared == "off" and not (pattern and pattern in ref.paths):
            return None, Rule(rule.stream, "off")  # a broad pattern is not meant for what a library needs
        if pattern is None:
            scope = ref.declared if ref.declared in rule.allowed else None
            if (scope or rule.scope) == "sample":
                scope = settings.scopes.get("*")
        elif (scope := settings.scopes[pattern]) not in rule.allowed:
            if "*" not in pattern:
                raise SeedError(
                    f"scopes={{{pattern!r}: {scope!r}}} cannot apply to {ref.path}. "
                    f"There, use one of {', '.join(rule.allowed)}."
                )
            pattern = scope = None
        if scope is None:
            return pattern, rule
        # A generator that differs between workers cannot decide the order that they share, so it augments.
        stream = "augment" if rule.stream == "order" and scope == "worker" else rule.stream
        return pattern, Rule(stream, scope, rule.allowed, may_part=rule.may_part)

    def paths(self) -> list[str]:
        """Every path that a pattern may name."""
        return [*(path for ref in self.listed for path in ref.paths), *self.search.unset, *self._unset]

    def changes(self) -> list[Watch]:
        """The watched places that have changed. The generators of the whole process count as one place."""
        changes = changed(self._watches)
        if (self.globals_as or self.modules_as) and _process_state() != self._process:
            if [id(ref.obj) for ref in (*self._process_wide(), *self._of_modules()[0])] == self._outside:
                self._process = _process_state()
            else:
                changes.append(Watch("", None, None, None))
        return changes

    def is_outdated(self) -> bool:
        """Whether the set needs a `refresh`, because its generators may no longer be the same ones.

        Most changes bring no generator, as when a dataset loads its data on first use. This deals with those
        by itself, so that the owner of many sets need not go through them all.
        """
        if not (changes := self.changes()):
            return False
        if self.globals_as or self.modules_as:
            return True
        search = self._search()
        if _places(search) != _places(self.search):
            return True
        self._futile_searches.update(watch.path for watch in changes)
        self._adopt(search)
        return False

    def refresh(self) -> list[GeneratorRef]:
        """Search again if a watched place has changed, and return the generators that are new.

        A generator that is replaced twice in a row is one that the user's code builds for each call, with a
        seed of its own. It does not count as new, and its place is no longer watched.
        """
        changes = self.changes()
        replaced = {watch.path for watch in changes if watch.key is not None and watch.expected is not None}
        replaced_twice, self._replaced = replaced & self._replaced, replaced
        if not changes:
            return []
        for path in replaced_twice:
            self._futile_searches[path] = _MOST_FUTILE_SEARCHES
        before = {id(ref.obj): ref for ref in self.refs}  # it holds them, so that no id is used again
        self.rescan()
        new = [ref for ref in self.refs if id(ref.obj) not in before]
        if not new:
            self._futile_searches.update(watch.path for watch in changes)
        return [ref for ref in new if self._futile_searches[ref.path] < _MOST_FUTILE_SEARCHES]
