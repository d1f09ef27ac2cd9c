"""A SeedCallback that an earlier release pickled keeps its arguments."""

import pickle
from functools import partial

import pytest
from torch.utils.data import DataLoader

from lightning_seeds import SeedCallback
from tests.released.draws import PICKLED, evaluations
from tests.released.golden import FIXTURES
from tests.released.parts import StatefulStream, fit, shuffled


def unpickled(name):
    return pickle.loads((FIXTURES / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_callback_runs_as_a_new_one(name):
    arguments = PICKLED[name]
    run = partial(evaluations, predictions=2 if arguments.get("vary_predict") else 1)
    loaded = run(unpickled(name))
    assert loaded == run(SeedCallback(**arguments))
    assert loaded["events"]["train"] != evaluations({"seed": arguments["seed"]})["events"]["train"]


def test_a_pickled_callback_keeps_its_logical_workers():
    run = partial(fit, partial(shuffled, 8, 2), lambda: DataLoader(StatefulStream(8), batch_size=2))
    assert run(plugin=unpickled("callback_0_2_0")) == run(plugin=SeedCallback(**PICKLED["callback_0_2_0"]))
