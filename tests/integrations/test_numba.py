import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from numba.core import event
from torch.utils.data import DataLoader

from lightning_seeds import seed_loader
from tests.data import Stream, all_distinct, row, rows_of, values_of
from tests.integrations.pipelines import Images

pytestmark = pytest.mark.slow


@numba.njit
def jitter(image=None):
    return np.random.random(2)


def test_seeding_compiles_nothing_and_leaves_the_main_thread_alone():
    @numba.njit
    def seeded_draw(seed):
        if seed:
            np.random.seed(seed)
        return np.random.random()

    expected = seeded_draw(3), seeded_draw(0)
    dataset = Images(lambda image: jitter())
    dataset[0]
    first = seeded_draw(3)
    with event.install_recorder("numba:compile") as compiles:
        batches = seed_loader(DataLoader(dataset, 8), 1)
        assert all_distinct(values_of(rows_of(batches) + rows_of(batches)))
    assert not compiles.buffer and (first, seeded_draw(0)) == expected


def test_jitted_transforms_of_an_iterable_dataset():
    class Jitted(Stream):
        def __iter__(self):
            return (row(sample[0], jitter()) for sample in super().__iter__())

    def run(workers):
        return rows_of(
            seed_loader(DataLoader(Jitted(), 4, num_workers=workers), 1, scopes={"dataset.rng": "shared"})
        )

    assert run(0) == run(1) and all_distinct(values_of(run(2)))


PRANGE = """
import numba, numpy as np
from torch.utils.data import DataLoader
from lightning_seeds import current_seeds, seed_loader

@numba.njit(parallel=True)
def noise(seeds, seeded):
    out = np.empty(len(seeds))
    for i in numba.prange(len(seeds)):
        if seeded:
            np.random.seed(seeds[i])
        out[i] = np.random.random()
    return out

def draws(threads, seeded):
    numba.set_num_threads(threads)
    collate = lambda rows: noise(current_seeds().numpy().choice(2**32, 16, replace=False), seeded).tolist()
    return sum(seed_loader(DataLoader(range(4), collate_fn=collate), 1), [])

assert draws(1, True) == draws(2, True) == draws(3, True) and len(set(draws(3, True))) == 64
assert draws(1, False) != draws(3, False)
"""


def test_the_prange_recipe_gives_one_result_for_any_thread_count():
    environment = {**os.environ, "NUMBA_NUM_THREADS": "3", "NUMBA_THREADING_LAYER": "workqueue"}
    assert subprocess.run([sys.executable, "-c", PRANGE], env=environment).returncode == 0
