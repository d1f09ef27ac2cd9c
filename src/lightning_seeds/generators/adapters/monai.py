"""The adapter for MONAI, which hands out generators differently with and without workers.

The adapter makes the two agree. The seeds that it passes do not matter, as each generator is reseeded later.
"""

import secrets
from typing import Any

from lightning_seeds.generators.registry import register_adapter


def _own_generator(transform: Any) -> None:
    """A bare transform shares the class's `R` until a worker gives it one."""
    if "R" not in vars(transform):
        transform.set_random_state(seed=secrets.randbits(31))


def _as_without_workers(loader: Any) -> None:
    """The loader's constructor does this itself when it has no workers."""
    from monai.data.utils import set_rnd

    if loader.num_workers:
        set_rnd(loader.dataset, secrets.randbits(31))


register_adapter("monai.Randomizable", prepare=_own_generator, versions=("1.3", "1.7"))
register_adapter("monai.DataLoader", prepare=_as_without_workers)
