"""The generators that the user's own modules and classes hold.

A dataset can get to `augment.rng` through an imported function, a dotted name, a registry or an import inside
a method. Following names through code would always miss one of those ways. So these generators are treated
like the global ones, and are seeded whether or not the code at hand uses them.
"""

import sys
from collections.abc import Container, Iterator, Mapping
from typing import Any

from lightning_seeds.generators import edges, own_code
from lightning_seeds.generators.adapters.torch import is_lost_in_fork
from lightning_seeds.generators.module_walk import ModuleWalk, Node, generators_below
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import adapted_packages, adapter_for, package_of
from lightning_seeds.generators.search import Watch, changed

_MOST_UNSET = 256  # so many variables that are None are watched, in case they get a generator


def _refs(nodes: list[Node], prefix: str) -> list[GeneratorRef]:
    """A reference for each generator among `nodes`, with all its paths."""
    refs: dict[int, GeneratorRef] = {}
    for path, obj, _ in nodes:
        if (adapter := adapter_for(type(obj))) and not is_lost_in_fork(obj):
            holder = path.rpartition(".")[0]
            new = GeneratorRef([], obj, adapter, False, holder, is_global=True, in_module=path)
            refs.setdefault(id(obj), new).paths.append(prefix + path)
    return list(refs.values())


class ModuleGenerators:
    """The generators of the user's modules. A process has one such object, `MODULES`, for all its loaders."""

    def __init__(self) -> None:
        self.version = 0  # grows whenever the generators or the watches may have changed
        self._walks: dict[str, ModuleWalk] = {}  # by the module's key in `sys.modules`
        self._own: list[ModuleWalk] = []  # the walks of the user's own modules
        self._watches: list[Watch] = []
        self._imported = 0  # the length of `sys.modules` at the latest refresh

    def _current(self, modules: Mapping[str, object]) -> Iterator[ModuleWalk]:
        """A walk of each module, made anew if the module has changed."""
        for key, module in modules.items():
            if key not in self._walks or not self._walks[key].still_holds(module):
                self._walks[key] = ModuleWalk(key, module)
            yield self._walks[key]

    def refresh(self) -> None:
        """Walk each module that is new or has changed."""
        imported, own = len(sys.modules), list(self._current(own_code.own_modules()))
        if own != self._own:
            ways = [watch for walk in own for node in walk.generators for watch in node.way]
            unset = sorted((watch for walk in own for watch in walk.unset), key=lambda w: len(w.path))
            self._own, self._watches, self.version = own, ways + unset[:_MOST_UNSET], self.version + 1
        self._imported = imported

    def look_up(self, prefix: str) -> tuple[list[GeneratorRef], list[Watch]]:
        """The generators, and the places where one may appear or be replaced. Paths begin with `prefix`."""
        if self._imported != len(sys.modules) or changed(self._watches):
            self.refresh()
        refs = _refs([node for walk in self._own for node in walk.generators], f"{prefix}.")
        return refs, [Watch(f"{prefix}.{path}", *rest) for path, *rest in self._watches]

    def hidden(self, roots: Mapping[str, Any], data: Container[int]) -> list[GeneratorRef]:
        """All generators that a dataset may draw from, including those that cannot be seeded.

        This looks below `roots`, in the modules' caches, and in the installed packages that define `roots`,
        since the user's project may be installed with pip. It skips the containers whose ids are in `data`.
        """
        packages = {package_of(type(root)) for root in roots.values()} - adapted_packages()
        prefixes = tuple(f"{package}." for package in packages if not edges.is_framework(package))
        installed = {key: m for key, m in sys.modules.copy().items() if f"{key}.".startswith(prefixes)}
        walks = [*self._own, *self._current({k: m for k, m in installed.items() if not own_code.is_own(k)})]
        places = [node for walk in walks for node in (*walk.generators, *walk.caches)]
        return _refs(generators_below([*(Node(*root) for root in roots.items()), *places], data), "")


MODULES = ModuleGenerators()
