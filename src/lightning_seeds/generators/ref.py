"""A `GeneratorRef` describes one generator: where it was found, and what its seeds are derived from."""

from dataclasses import dataclass, field
from typing import Any

from lightning_seeds.generators.registry import Adapter
from lightning_seeds.keys.tree import SeedTree


@dataclass(eq=False)
class GeneratorRef:
    """The search fills in the first group of fields, and a `GeneratorSet` the second."""

    paths: list[str]  # all that lead to it, the shortest first
    obj: Any
    adapter: Adapter
    in_transform: bool = True  # if not, an iterable dataset may use it to decide its order
    pipeline: str = ""  # the path of its dataset or other root. Generators are linked only within a pipeline
    declared: str | None = None  # the scope that an adapter gives it
    is_global: bool = False  # it belongs to the process or to a module, and not to a dataset or a model
    in_module: str = ""  # if a module of the user's holds it, its path from that module
    is_steady: bool = False  # it gets one seed for all epochs
    may_be_cut: bool = False  # it orders a library's iterable dataset, which may be read only in part
    library: str = ""  # the path of the outermost object of an adapted library that holds it

    leader: str = ""  # its path, or that of the first generator that it is linked to. See `naming.py`
    name: str = ""  # what stands for it in its keys. That is `leader`, unless its set has a `root_name`
    scope: str = "off"
    root: SeedTree = field(init=False)  # the tree of its stream
    guessed: bool = False  # the scope is the safe one, and perhaps not the one that the user wants
    pattern: str | None = None  # the user's pattern that gave the scope
    loader: str | None = None  # if it is linked to a generator of another loader, that loader's name
    rank: int | None = None  # if the user seeded it by rank, the rank whose key it takes

    @property
    def path(self) -> str:
        return self.paths[0]

    @property
    def rank_key(self) -> str:
        """Its key in `Relations.by_rank`. A global generator has the same key wherever it is used."""
        if self.in_module:
            return f"modules.{self.in_module}"
        return "global." + self.path.rpartition(".")[2] if self.is_global else self.path

    @property
    def may_be_linked(self) -> bool:
        """Equal seeds say something only about generators that the user has made."""
        return not self.is_global or bool(self.in_module)
