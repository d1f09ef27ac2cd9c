"""Finds out which generators some code draws from, by comparing their states before and after it."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.origins import words_drawn
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.keys.digest import digest, is_tensor


def _is_same(a: Any, b: Any) -> bool:
    try:
        return bool(a.equal(b) if is_tensor(a) else a == b)
    except ValueError:  # it holds arrays
        return digest(a) == digest(b)


def _seed_bytes(state: torch.Tensor) -> torch.Tensor:
    """The seed in a state of torch's generator, which has no public way to give it for a saved state."""
    _check_seed_comes_first()
    return state[:8]


@functools.cache
def _check_seed_comes_first() -> None:
    if torch.Generator().manual_seed(12345).get_state()[:8].view(torch.int64).item() != 12345:
        raise SeedError(f"torch {torch.__version__} has an unknown generator state. Upgrade lightning-seeds.")


class Activity:
    """Remembers the states of some generators, to compare them with later ones.

    Reading a state takes longer than seeding a sample, so use this for a few samples or steps only.
    """

    def __init__(self, refs: Iterable[GeneratorRef]) -> None:
        self._states = {ref: read(ref.obj) for ref in refs if (read := ref.adapter.get_state)}

    def moved(self) -> dict[GeneratorRef, tuple[Any, Any]]:
        """The earlier and the present state of each generator whose state has changed since the last call."""
        before, self._states = self._states, Activity(self._states)._states
        return {
            ref: (before[ref], now) for ref, now in self._states.items() if not _is_same(before[ref], now)
        }

    def changes(self) -> dict[GeneratorRef, bool]:
        """For each generator that has moved, whether it was reseeded rather than drawn from.

        Unlike `moved`, this keeps the earlier states. To be quick, it takes a generator that is not torch's
        for reseeded if that has run on very far.
        """
        states = self._states
        moved, self._states = self.moved(), states
        return {
            ref: not _seed_bytes(before).equal(_seed_bytes(now))
            if is_tensor(now)
            else words_drawn(ref, before, now, 2**20) is None
            for ref, (before, now) in moved.items()
        }

    def drawn(self, most: int = 2**22) -> list[GeneratorRef]:
        """The generators that have moved by drawing at most `most` words, and so were not reseeded."""
        return [ref for ref, states in self.moved().items() if words_drawn(ref, *states, most) is not None]
