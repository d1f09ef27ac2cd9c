"""Sees which generators some code draws from."""

from collections.abc import Iterable
from typing import Any

from lightning_seeds.generators.origins import words_drawn
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.keys.digest import digest, is_tensor


def _is_same(a: Any, b: Any) -> bool:
    try:
        return bool(a.equal(b) if is_tensor(a) else a == b)
    except ValueError:  # it holds arrays
        return digest(a) == digest(b)


class Activity:
    """Reading states is slow next to a sample's seeding, so use this on a few samples or steps only."""

    def __init__(self, refs: Iterable[GeneratorRef]) -> None:
        self._states = {s: read(s.obj) for s in refs if (read := s.adapter.get_state)}

    def moved(self) -> dict[GeneratorRef, tuple[Any, Any]]:
        """The earlier and the present state of each generator whose state has changed since the last call."""
        before, self._states = self._states, Activity(self._states)._states
        return {s: (before[s], now) for s, now in self._states.items() if not _is_same(before[s], now)}

    def changes(self) -> dict[GeneratorRef, bool]:
        """For each one that has moved, whether it was reseeded. It is quick, and starts no new span.

        torch's state begins with its seed. Any other that has run on very far counts as reseeded too.
        """
        states = self._states
        moved, self._states = self.moved(), states
        return {
            ref: not before[:8].equal(now[:8])
            if is_tensor(now)
            else words_drawn(ref, before, now, 2**20) is None
            for ref, (before, now) in moved.items()
        }

    def drawn(self, most: int = 2**22) -> list[GeneratorRef]:
        """Those of `moved` that have run on, by at most `most` words. The others were reseeded."""
        return [s for s, states in self.moved().items() if words_drawn(s, *states, most) is not None]
