"""The adapter for Albumentations.

`Compose(seed=k)` starts every child in one state, which would link them all, so that two flips always agree.
So each child gets a start of its own from the seed, its class and its number among that class. Two
pipelines with one seed then stay in step child by child, even if one has further transforms.
"""

from collections import Counter
from typing import Any

from lightning_seeds.generators.registry import register_adapter
from lightning_seeds.keys.tree import SeedTree


def _seed_children_apart(compose: Any) -> None:
    if getattr(compose, "seed", None) is None:
        return
    seen: Counter[str] = Counter()
    for child in compose.transforms:
        kind = type(child).__name__
        seed = SeedTree(0).child(int(compose.seed), kind, seen[kind]).seed()
        seen[kind] += 1
        if hasattr(child, "set_random_seed") and getattr(child, "seed", None) != seed:
            child.set_random_seed(seed)


# From 2.0.9 on the package is AlbumentationsX, which reseeds its children by itself in each worker.
register_adapter("albumentations.BaseCompose", prepare=_seed_children_apart, versions=("2.0", "2.0.9"))
