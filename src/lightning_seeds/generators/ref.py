"""One generator: where it was found, and what its key is made of."""

from dataclasses import dataclass, field
from typing import Any

from lightning_seeds.generators.registry import Adapter
from lightning_seeds.keys.tree import SeedTree


@dataclass(eq=False)
class GeneratorRef:
    """The search fills in the first group of fields, and a `GeneratorSet` the second."""

    paths: list[str]  # the shortest first
    obj: Any
    adapter: Adapter
    in_transform: bool = True  # if not, an iterable dataset may use it to decide its order
    pipeline: str = ""  # generators of different pipelines are never twins
    declared: str | None = None  # the scope that an adapter gives it
    is_global: bool = False
    in_module: str = ""  # for a global one that a module of the user's holds, its path from there
    is_steady: bool = False  # it gets one seed for all epochs
    may_be_cut: bool = False  # it orders a library's stream, of which other code may read only a part
    library: str = ""  # the path of the outermost object of an adapted library that holds it

    name: str = ""  # its path, or that of its first twin
    scope: str = "off"
    root: SeedTree = field(init=False)  # the tree of its stream
    guessed: bool = False  # the scope is the safe one, and perhaps not the one that the user wants
    pattern: str | None = None  # the user's pattern that gave the scope
    loader: str | None = None  # the loader whose key it takes, if that is not its own
    rank: int | None = None  # likewise the rank, if the user seeded it by rank

    @property
    def path(self) -> str:
        return self.paths[0]

    @property
    def may_be_linked(self) -> bool:
        """Equal seeds say something only about generators that the user has made."""
        return not self.is_global or bool(self.in_module)
