"""The generators below some roots, kept current while user code creates or replaces them."""

import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.adapters.torch import is_lost_in_fork
from lightning_seeds.generators.modules import MODULES
from lightning_seeds.generators.naming import Names
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import adapter_version_warning
from lightning_seeds.generators.relations import Relations, rank_key
from lightning_seeds.generators.search import Search, Watch, device_generators, global_generators
from lightning_seeds.generators.settings import SCOPES, Settings

_FUTILE_SEARCHES = 3  # after these, an attribute that keeps changing is taken for a cache and not watched


class Rule(NamedTuple):
    """How one kind of code scopes a generator that the user has not declared, and what it may be given."""

    stream: str
    scope: str
    allowed: tuple[str, ...] = SCOPES
    guessed: bool = False
    may_part: bool = True  # whether it stays apart if the user seeded it by rank


@dataclass
class SearchContext:
    """What the generator sets of one loader or model share. It travels to the workers."""

    settings: Settings
    barren: set[tuple[str, int]] = field(default_factory=set)
    names: Names = field(default_factory=Names)
    warnings: list[str] = field(default_factory=list)
    prepare: bool = True
    relations: Relations = field(default_factory=Relations)
    ranks: int = 1
    spared: set[int] = field(default_factory=set)  # the ids of modules' generators that are to be left out
    searches: dict[tuple[str, ...], tuple[list[Any], Search]] = field(default_factory=dict)  # by their roots

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "searches": {}}

    def take_warnings(self) -> list[str]:
        warnings, self.warnings = self.warnings, []
        return warnings


def _process_state() -> tuple[int, bool, int]:
    """While this stays the same, so do the generators that belong to the whole process."""
    return len(sys.modules), torch.cuda.is_initialized(), MODULES.version


class GeneratorSet:
    """The generators below `roots`. It also has the global generators if `globals_as` gives their path, and
    those of the user's modules if `modules_as` does.
    """

    def __init__(
        self,
        search_context: SearchContext,
        roots: Mapping[str, Any],
        rule: Callable[[GeneratorRef], Rule],
        *,
        globals_as: str | None = None,
        modules_as: str | None = None,
        extra: tuple[GeneratorRef, ...] = (),
        skip_data: bool = False,
        most_watches: int = 4096,
    ) -> None:
        self._search_context, self._roots, self._rule = search_context, roots, rule
        self._globals_as, self._modules_as, self._extra = globals_as, modules_as, extra
        self._skip_data, self._most_watches = skip_data, most_watches
        self._strikes: Counter[str] = Counter()
        self._replaced: set[str] = set()
        self.rescan()

    def _holds(self, search: Search) -> bool:
        """Whether another search would find the same."""
        watches = [*search.trail.values(), *search.watches[: self._most_watches]]
        return not any(watch.has_tripped() for watch in watches) and search.footprint.is_unchanged()

    def _search(self) -> Search:
        context, key, roots = self._search_context, tuple(self._roots), list(self._roots.values())
        earlier, search = context.searches.get(key, ([], None))
        if search is None or any(map(operator.is_not, earlier, roots)) or not self._holds(search):
            search = Search(
                context.settings,
                context.barren,
                self._skip_data,
                context.prepare,
                context.ranks,
                self._most_watches,
            )
            context.searches[key] = roots, search.run(self._roots)
        return search

    def _process_wide(self) -> list[GeneratorRef]:
        """A model has the generator of its own device among `extra`, and a sampler draws on the CPU."""
        if not (prefix := self._globals_as):
            return []
        return global_generators(prefix) + (device_generators(prefix) if prefix == "global" else [])

    def _of_modules(self) -> tuple[list[GeneratorRef], list[Watch]]:
        """One that the search has found below the roots keeps that path, as its draws depend on it."""
        refs, watches = MODULES.look_up(self._modules_as) if self._modules_as else ([], [])
        left_out = self.search.found.keys() | self._search_context.spared
        return [ref for ref in refs if id(ref.obj) not in left_out], watches

    def renew(self) -> bool:
        """Make it as good as a new one, unless that needs a search."""
        is_whole = not (self._strikes or self.tripped()) and self.search.footprint.is_unchanged()
        self._replaced = set()
        return is_whole

    def rescan(self) -> None:
        search_context, self.search = self._search_context, self._search()
        search_context.warnings += self.search.warnings
        process_wide, (of_modules, in_modules) = self._process_wide(), self._of_modules()
        search_context.warnings += filter(
            None, (adapter_version_warning(g.path.split(".")[-1]) for g in process_wide)
        )
        generators = [*self.search.found.values(), *self._extra, *process_wide, *of_modules]
        watches = [*self.search.trail.values(), *self.search.watches[: self._most_watches], *in_modules]
        self._unset = [watch.path for watch in in_modules if watch.expected is None]
        self._process, self._outside = _process_state(), [id(ref.obj) for ref in (*process_wide, *of_modules)]
        live = [watch for watch in watches if self._strikes[watch.path] < _FUTILE_SEARCHES]
        self._lengths = [watch for watch in live if watch.key is None]
        self._values = [watch for watch in live if watch.key is not None]
        self._scoped = [(ref, *self._scope(ref)) for ref in generators if not is_lost_in_fork(ref.obj)]
        names, groups = search_context.names, self._groups()
        names.assign(next(iter(self._roots.values()), None), [g for g in groups if not g[0].in_module])
        names.assign(MODULES, [group for group in groups if group[0].in_module])
        self._list()

    def _groups(self) -> list[tuple[GeneratorRef, object]]:
        return [(ref, (pattern, rule)) for ref, pattern, rule in self._scoped]

    def _list(self) -> None:
        names, relations = self._search_context.names, self._search_context.relations
        self.listed: list[GeneratorRef] = []
        for ref, pattern, rule in self._scoped:
            name = names.by_path[ref.path]
            ref.root = self._search_context.settings.root(rule.stream, names.paths[name])
            ref.loader, ref.name = relations.linked.get(ref.path, (None, name))
            ref.scope, ref.guessed, ref.pattern = rule.scope, rule.guessed, pattern
            if pattern is None and rule.scope == "shared" and "rank" in rule.allowed and rule.may_part:
                ref.rank = relations.by_rank.get(rank_key(ref))
                ref.scope = ref.scope if ref.rank is None else "rank"
            self.listed.append(ref)
        self.refs = [ref for ref in self.listed if ref.scope != "off"]

    @staticmethod
    def regroup(sets: Iterable["GeneratorSet"], before: Mapping[str, bytes | None]) -> None:
        """Let twins follow what a `worker_init_fn` did to the states in `before`."""
        for generators in sets:
            generators._search_context.names.regroup(generators._groups(), before)
            generators._list()

    def _scope(self, ref: GeneratorRef) -> tuple[str | None, Rule]:
        settings, rule = self._search_context.settings, self._rule(ref)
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
        # What differs between workers cannot be deciding an order that they share.
        stream = "augment" if rule.stream == "order" and scope == "worker" else rule.stream
        return pattern, Rule(stream, scope, rule.allowed, may_part=rule.may_part)

    def paths(self) -> list[str]:
        """Every path that a pattern may name."""
        return [*(path for ref in self.listed for path in ref.paths), *self.search.vacant, *self._unset]

    def tripped(self) -> list[Watch]:
        changed = [watch for watch in self._values if watch.holder.get(watch.key) is not watch.expected]
        changed += [watch for watch in self._lengths if len(watch.holder) != watch.expected]
        if (self._globals_as or self._modules_as) and _process_state() != self._process:
            if [id(ref.obj) for ref in (*self._process_wide(), *self._of_modules()[0])] == self._outside:
                self._process = _process_state()
            else:
                changed.append(Watch("", None, None, None))
        return changed

    def refresh(self) -> list[GeneratorRef]:
        """Search again if anything has changed, and return the generators that are new.

        A generator that is replaced twice in a row is one that the user's code seeds for each call.
        """
        tripped = self.tripped()
        replaced = {watch.path for watch in tripped if watch.key is not None and watch.expected is not None}
        volatile, self._replaced = replaced & self._replaced, replaced
        if not tripped:
            return []
        for path in volatile:
            self._strikes[path] = _FUTILE_SEARCHES
        before = {id(ref.obj): ref for ref in self.refs}
        self.rescan()
        new = [ref for ref in self.refs if id(ref.obj) not in before]
        if not new:
            self._strikes.update(watch.path for watch in tripped)
        return [ref for ref in new if self._strikes[ref.path] < _FUTILE_SEARCHES]
