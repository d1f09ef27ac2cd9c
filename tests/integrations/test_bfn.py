"""The loader of Bayesian Flow Networks: one `generator=` on all ranks, and PyTorch's documented recipe."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.data import Draws, all_distinct
from tests.kit import ddp
from tests.plugin.test_guarantees import StartingWeights

pytestmark = pytest.mark.slow


def seed_worker(worker_id):
    seed = torch.initial_seed() % 2**32
    np.random.seed(seed)
    random.seed(seed)


def bfn_loader():
    generator = torch.Generator().manual_seed(1)
    return DataLoader(
        Draws(16), 2, shuffle=True, num_workers=2, worker_init_fn=seed_worker, generator=generator
    )


@pytest.mark.parametrize("plugin", [True, False], ids=["holds", "fails-without"])
def test_workers_differ_across_ranks_and_weights_start_equal(plugin):
    a, b = ddp(2, bfn_loader, model=StartingWeights, plugin=plugin)
    assert a.hooks[0] == b.hooks[0]
    assert all_distinct(value for r in a.rows() + b.rows() for value in r[1:4]) == plugin
