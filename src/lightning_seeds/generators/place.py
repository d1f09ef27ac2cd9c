"""Where code is running, for `current_seeds`."""

from __future__ import annotations

import threading
from collections.abc import Callable

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import check_scope
from lightning_seeds.keys.tree import SeedTree


class Place:
    """A context in which `current_seeds(scope)` answers `tree(scope)`. The first scope is the default."""

    def __init__(self, what: str, scopes: tuple[str, ...], tree: Callable[[str], SeedTree]) -> None:
        self.what, self.scopes, self.tree = what, scopes, tree

    def __enter__(self) -> None:
        _LOCAL.places.append(self)

    def __exit__(self, *error: object) -> None:
        _LOCAL.places.pop()


class _Local(threading.local):
    def __init__(self) -> None:
        self.places: list[Place] = []


_LOCAL = _Local()


def current_seeds(scope: str | None = None) -> SeedTree:
    """The `SeedTree` of the place that this is called from.

    With no `scope` that is the sample in `__getitem__`, the batch in a collate function, the worker in
    `__iter__`, and the rank's step in a step. `"shared"` is equal on all ranks and workers.

    Two calls in one place give the same tree, so take a child for each use:

        def __getitem__(self, index):
            noise = current_seeds().child("noise").numpy().normal(size=8)
    """
    if not _LOCAL.places:
        raise SeedError(
            "current_seeds() was called outside a seeded loader, setup() or step, or from another thread. "
            "Fetch through a loader that SeedCallback, SeededDataMixin or seed_loader has seeded, "
            "or use SeedTree(seed) here."
        )
    place = _LOCAL.places[-1]
    scope = place.scopes[0] if scope is None else check_scope(scope)
    if scope not in place.scopes:
        raise SeedError(f"There is no {scope!r} scope in {place.what}. Use one of {', '.join(place.scopes)}.")
    return place.tree(scope)
