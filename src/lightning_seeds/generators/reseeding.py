"""Reseeds generators, saves and restores their states, and lets two pieces of code take turns with them."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.keys.counter import spread
from lightning_seeds.keys.tree import SeedTree

Reseed = Callable[[int], object]


class Reseeder:
    """Reseeds some generators for one sample or step after another.

    Each generator's key is hashed once, here, and its seed is that key XOR the `spread` of a counter.
    `where(ref)` gives the part of the key that follows the generator's name and scope.
    """

    def __init__(
        self,
        refs: Iterable[GeneratorRef],
        where: Callable[[GeneratorRef], tuple[str | int, ...]],
        root: Callable[[GeneratorRef], SeedTree] = lambda ref: ref.root,
    ) -> None:
        self._narrow: list[tuple[Reseed, int]] = []  # those that take a seed of 32 bits, with their keys
        self._wide: list[tuple[Reseed, int]] = []  # and those that take one of 128 bits
        for ref in refs:
            adapter = ref.adapter
            assert adapter.seed
            key = root(ref).child(ref.name, ref.scope, *where(ref)).seed(adapter.bits)
            calls = self._narrow if adapter.bits == 32 else self._wide
            calls.append((functools.partial(adapter.seed, ref.obj), key))

    def __bool__(self) -> bool:
        return bool(self._narrow or self._wide)

    @property
    def is_wide(self) -> bool:
        """Whether it needs the second value of a spread."""
        return bool(self._wide)

    def apply(self, counter: int = 0, repeat: int = 0) -> None:
        self.apply_spread(spread(counter, repeat))

    def apply_spread(self, values: tuple[int, int]) -> None:
        """As `apply`, for a caller that has worked out the `spread` already."""
        narrow, wide = values
        for reseed, key in self._narrow:
            reseed(narrow ^ key)
        for reseed, key in self._wide:
            reseed(wide ^ key)


class Saved:
    """The states of some generators at one moment. As a context, it puts them back on the way out."""

    def __init__(self, refs: Iterable[GeneratorRef]) -> None:
        self._states: list[tuple[Any, Any, Any]] = [
            (ref.adapter.set_state, ref.obj, ref.adapter.get_state(ref.obj))
            for ref in refs
            if ref.adapter.get_state
        ]

    def restore(self) -> None:
        for set_state, obj, state in self._states:
            set_state(obj, state)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.restore()


class Swap:
    """A context in which generators go on from where its last use left them, unseen by the code outside."""

    def __init__(self, refs: Callable[[], Iterable[GeneratorRef]]) -> None:
        self._refs = refs
        self._inside = self._outside = Saved(())

    def __enter__(self) -> None:
        self._outside = Saved(self._refs())
        self._inside.restore()

    def __exit__(self, *error: object) -> None:
        self._inside = Saved(self._refs())
        self._outside.restore()
