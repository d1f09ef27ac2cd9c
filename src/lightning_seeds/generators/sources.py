"""Generators with their name and scope, and the three things done to them: reseed, save and swap."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from lightning_seeds.generators.search import Found
from lightning_seeds.keys.counter import spread
from lightning_seeds.keys.tree import SeedTree

Reseed = Callable[[int], object]


@dataclass(eq=False)
class Source:
    """A generator, with what its key is made of."""

    found: Found
    name: str
    scope: str
    root: SeedTree
    guessed: bool  # the scope is the safe one, and perhaps not the one that the user wants
    pattern: str | None = None  # the user's pattern that gave the scope
    loader: str | None = None  # the loader whose key it takes, if that is not its own
    rank: int | None = None  # likewise the rank, if the user seeded it by rank

    @property
    def path(self) -> str:
        return self.found.paths[0]


class Reseeder:
    """Sources bound to their keys. `where(source)` gives the part of the key that follows its name."""

    def __init__(self, sources: Iterable[Source], where: Callable[[Source], tuple[str | int, ...]]) -> None:
        self._narrow: list[tuple[Reseed, int]] = []
        self._wide: list[tuple[Reseed, int]] = []
        for source in sources:
            adapter = source.found.adapter
            assert adapter.seed
            key = source.root.child(source.name, source.scope, *where(source)).seed(adapter.bits)
            calls = self._narrow if adapter.bits == 32 else self._wide
            calls.append((functools.partial(adapter.seed, source.found.obj), key))

    def __bool__(self) -> bool:
        return bool(self._narrow or self._wide)

    def __add__(self, other: Reseeder) -> Reseeder:
        both = Reseeder((), lambda source: ())
        both._narrow, both._wide = self._narrow + other._narrow, self._wide + other._wide
        return both

    def apply(self, counter: int = 0, repeat: int = 0) -> None:
        self.apply_spread(spread(counter, repeat))

    def apply_spread(self, values: tuple[int, int]) -> None:
        narrow, wide = values
        for reseed, key in self._narrow:
            reseed(narrow ^ key)
        for reseed, key in self._wide:
            reseed(wide ^ key)


class Saved:
    """The states of some sources at one moment. As a context, it puts them back on the way out."""

    def __init__(self, sources: Iterable[Source]) -> None:
        self._states: list[tuple[Any, Any, Any]] = [
            (found.adapter.set_state, found.obj, found.adapter.get_state(found.obj))
            for source in sources
            if (found := source.found).adapter.get_state
        ]

    def restore(self) -> None:
        for set_state, obj, state in self._states:
            set_state(obj, state)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.restore()


class Swap:
    """A context in which sources carry on from where its last use left them, unseen by the code outside."""

    def __init__(self, sources: Callable[[], Iterable[Source]]) -> None:
        self._sources = sources
        self._inside = self._outside = Saved(())

    def __enter__(self) -> None:
        self._outside = Saved(self._sources())
        self._inside.restore()

    def __exit__(self, *error: object) -> None:
        self._inside = Saved(self._sources())
        self._outside.restore()
