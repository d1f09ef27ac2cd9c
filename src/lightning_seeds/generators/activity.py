"""Sees which generators some code draws from."""

from collections.abc import Iterable
from typing import Any

from lightning_seeds.generators.origins import words_drawn
from lightning_seeds.generators.sources import Source
from lightning_seeds.keys.digest import digest


class Activity:
    """Reading states is slow next to a sample's seeding, so use this on a few samples or steps only."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._marks = {source: self._read(source) for source in sources if source.found.adapter.get_state}

    @staticmethod
    def _read(source: Source) -> tuple[Any, bytes]:
        assert source.found.adapter.get_state
        state = source.found.adapter.get_state(source.found.obj)
        return state, digest(state)

    def drawn(self, most: int = 2**22) -> dict[Source, int]:
        """The words that each source has given since the last call, unless the code reseeded it."""
        counts = {}
        for source, (before, was) in self._marks.items():
            after, now = self._marks[source] = self._read(source)
            if now != was and (count := words_drawn(source.found, before, after, most)):
                counts[source] = count
        return counts
