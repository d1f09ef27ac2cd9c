"""The generators below some roots, kept current while user code creates or replaces them."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.naming import Names
from lightning_seeds.generators.registry import version_doubt
from lightning_seeds.generators.relations import Relations, rank_key
from lightning_seeds.generators.search import Found, Search, Watch, global_generators
from lightning_seeds.generators.settings import SCOPES, Settings
from lightning_seeds.generators.sources import Source

_FUTILE_SEARCHES = 3  # after these, a place that keeps changing is taken for a cache and not watched


class Rule(NamedTuple):
    """How one kind of place scopes a generator that the user has not declared, and what it may be given."""

    stream: str
    scope: str
    allowed: tuple[str, ...] = SCOPES
    guessed: bool = False
    may_part: bool = True  # whether it stays apart if the user seeded it by rank


@dataclass
class Survey:
    """What the banks of one loader or model share. It travels to the workers."""

    settings: Settings
    barren: set[tuple[str, int]] = field(default_factory=set)
    names: Names = field(default_factory=Names)
    notes: list[str] = field(default_factory=list)
    prepare: bool = True
    relations: Relations = field(default_factory=Relations)
    ranks: int = 1

    def take_notes(self) -> list[str]:
        notes, self.notes = self.notes, []
        return notes


class Bank:
    """The sources below `roots`, and the global generators too if `globals_as` gives their path."""

    def __init__(
        self,
        survey: Survey,
        roots: Mapping[str, Any],
        rule: Callable[[Found], Rule],
        *,
        globals_as: str | None = None,
        extra: tuple[Found, ...] = (),
        skip_data: bool = False,
        most_watches: int = 4096,
    ) -> None:
        self._survey, self._roots, self._rule = survey, roots, rule
        self._globals_as, self._extra = globals_as, extra
        self._skip_data, self._most_watches = skip_data, most_watches
        self._strikes: Counter[str] = Counter()
        self._replaced: set[str] = set()
        self.rescan()

    def rescan(self) -> None:
        survey = self._survey
        self.search = Search(survey.settings, survey.barren, self._skip_data, survey.prepare, survey.ranks)
        self.search.run(self._roots)
        survey.notes += self.search.notes
        generators = [*self.search.found.values(), *self._extra]
        watches = [*self.search.trail.values(), *self.search.watches[: self._most_watches]]
        if self._globals_as:
            process_wide = global_generators(self._globals_as)
            generators += process_wide
            survey.notes += filter(None, (version_doubt(g.paths[0].split(".")[-1]) for g in process_wide))
        self._modules = len(sys.modules)
        live = [watch for watch in watches if self._strikes[watch.path] < _FUTILE_SEARCHES]
        self._lengths = [watch for watch in live if watch.key is None]
        self._values = [watch for watch in live if watch.key is not None]
        self._scoped = [(found, *self._scope(found)) for found in generators]
        survey.names.assign(next(iter(self._roots.values()), None), self._groups())
        self._list()

    def _groups(self) -> list[tuple[Found, object]]:
        return [(found, (pattern, rule)) for found, pattern, rule in self._scoped]

    def _list(self) -> None:
        names, relations = self._survey.names, self._survey.relations
        self.listed = []
        for found, pattern, rule in self._scoped:
            name = names.by_path[found.paths[0]]
            root = self._survey.settings.root(rule.stream, names.paths[name])
            loader, name = relations.twins.get(found.paths[0], (None, name))
            source = Source(found, name, rule.scope, root, rule.guessed, pattern, loader)
            if pattern is None and rule.scope == "shared" and "rank" in rule.allowed and rule.may_part:
                source.rank = relations.by_rank.get(rank_key(found))
                source.scope = source.scope if source.rank is None else "rank"
            self.listed.append(source)
        self.sources = [source for source in self.listed if source.scope != "off"]

    @staticmethod
    def regroup(banks: Iterable["Bank"], before: Mapping[str, bytes | None]) -> None:
        """Let twins follow what a `worker_init_fn` did to the states in `before`."""
        for bank in banks:
            bank._survey.names.regroup(bank._groups(), before)
            bank._list()

    def _scope(self, found: Found) -> tuple[str | None, Rule]:
        settings, rule = self._survey.settings, self._rule(found)
        pattern = settings.declaration(found.paths)
        if found.scope == "off" and not (pattern and pattern in found.paths):
            return None, Rule(rule.stream, "off")  # a broad pattern is not meant for what a library needs
        if pattern is None:
            scope = found.scope if found.scope in rule.allowed else None
            if (scope or rule.scope) == "sample":
                scope = settings.scopes.get("*")
        elif (scope := settings.scopes[pattern]) not in rule.allowed:
            if "*" not in pattern:
                raise SeedError(
                    f"scopes={{{pattern!r}: {scope!r}}} cannot apply to {found.paths[0]}. "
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
        return [*(path for source in self.listed for path in source.found.paths), *self.search.vacant]

    def tripped(self) -> list[Watch]:
        changed = [watch for watch in self._values if watch.holder.get(watch.key) is not watch.expected]
        changed += [watch for watch in self._lengths if len(watch.holder) != watch.expected]
        if self._globals_as and len(sys.modules) != self._modules:
            self._modules = len(sys.modules)
            if len(global_generators("")) != sum(source.found.is_global for source in self.listed):
                changed.append(Watch("", None, None, None))
        return changed

    def refresh(self) -> list[Source]:
        """Search again if anything has changed, and return the sources that are new.

        A generator that is replaced twice in a row is one that the user's code seeds for each call.
        """
        tripped = self.tripped()
        replaced = {watch.path for watch in tripped if watch.key is not None and watch.expected is not None}
        volatile, self._replaced = replaced & self._replaced, replaced
        if not tripped:
            return []
        for path in volatile:
            self._strikes[path] = _FUTILE_SEARCHES
        before = {id(source.found.obj): source for source in self.sources}
        self.rescan()
        new = [source for source in self.sources if id(source.found.obj) not in before]
        if not new:
            self._strikes.update(watch.path for watch in tripped)
        return [source for source in new if self._strikes[source.path] < _FUTILE_SEARCHES]
