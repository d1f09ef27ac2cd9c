"""The adapter for FFCV.

FFCV orders its rows by an integer seed. It runs its transforms under numba, in a new thread for each epoch.
numba has generators for each thread, so they can be seeded only from a method that runs in that thread.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from lightning_seeds.generators.adapters.numba import seed_thread
from lightning_seeds.generators.context import current_seeds
from lightning_seeds.generators.registry import Adapter

_SEEDS = "_lightning_seeds"  # the attribute in which a loader and its iterator keep the epoch's seed tree


@functools.cache
def _pool_seeder() -> Callable[[Any], None]:
    """A kernel that seeds each thread of numba's pool. It compiles once in a process."""
    import random

    import numba

    def seed_pool(seeds: Any) -> None:
        for thread in numba.prange(len(seeds)):
            np.random.seed(seeds[thread, 0])
            random.seed(seeds[thread, 1])

    kernel: Callable[[Any], None] = numba.njit(parallel=True, nogil=True)(seed_pool)
    return kernel


@functools.cache
def _seed_each_batch() -> None:
    """Wrap the one method that runs in FFCV's thread. Loaders that are not seeded pass through."""
    from ffcv.loader.epoch_iterator import EpochIterator

    run_pipeline = EpochIterator.run_pipeline

    def seeded(self: Any, number: int, *args: Any) -> Any:
        if epoch := vars(self).setdefault(_SEEDS, getattr(self.loader, _SEEDS, None)):
            batch = epoch.child(number)
            seed_thread(sys.modules["numba"], batch.seed())
            if self.loader.num_workers > 1:
                threads = range(self.loader.num_workers)
                _pool_seeder()(np.array([[batch.child(t, i).seed() for i in (0, 1)] for t in threads]))
        return run_pipeline(self, number, *args)

    EpochIterator.run_pipeline = seeded


def _seed(loader: Any, value: int) -> None:
    _seed_each_batch()
    loader.traversal_order.seed, loader.next_epoch = value, 0
    setattr(loader, _SEEDS, current_seeds("rank").child("ffcv"))


def _check_threads(loader: Any) -> str | None:
    if loader.num_workers > 1 and sys.modules["numba"].threading_layer() == "tbb":
        return (
            "numba's tbb layer moves samples between threads, so FFCV's augmentations differ from run "
            "to run. Set NUMBA_THREADING_LAYER=omp, or num_workers=1."
        )
    return None


Adapter(
    "ffcv.Loader",
    seed=_seed,
    prepare=_check_threads,
    scopes={"": "shared"},
    versions=("1.0", "1.1"),
    given_seed=lambda loader: loader.traversal_order.seed,
).install()
