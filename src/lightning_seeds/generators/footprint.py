"""What a search has looked at, so that it need not run again while that stays the same."""

import gc
import itertools
import operator
from typing import Any

from lightning_seeds.generators import records
from lightning_seeds.generators.edges import Edge, is_inert


class Footprint:
    """Comparing one takes a small part of a search's time, since most of that is done in C."""

    def __init__(self) -> None:
        self.holders: list[Any] = []  # objects whose references were followed
        self.sizes: list[tuple[Any, int]] = []  # of containers that were not entered
        self.records: list[Any] = []  # containers that were shown to hold nested records alone
        self.is_complete = True  # the search depended on nothing else
        self._edges: dict[tuple[int, Any], Edge] = {}
        self._referents: list[Any] = []

    def add(self, edge: Edge) -> None:
        """For one that is not a direct reference, such as a function's to a variable of its module."""
        value = None if is_inert(type(edge.value)) else edge.value
        self._edges.setdefault((id(edge.holder), edge.key), edge._replace(value=value))

    def _live_referents(self) -> list[Any]:
        found = gc.get_referents(*self.holders)
        kinds = list(map(type, found))
        live = {kind for kind in set(kinds) if not is_inert(kind)}
        return list(itertools.compress(found, map(live.__contains__, kinds)))

    def close(self) -> None:
        self._referents = self._live_referents() if self.is_complete else []

    def is_unchanged(self) -> bool:
        if not self.is_complete or any(records.size_of(held) != size for held, size in self.sizes):
            return False
        for edge in self._edges.values():
            now = edge.holder.get(edge.key)
            if now is not edge.value and not (edge.value is None and is_inert(type(now))):
                return False
        now = self._live_referents()
        is_same = len(now) == len(self._referents) and all(map(operator.is_, now, self._referents))
        return is_same and all(map(records.are_many_nested, self.records))
