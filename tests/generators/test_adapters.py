import random
import subprocess
import sys

import numpy as np
import pytest
from torch.utils.data import DataLoader

from lightning_seeds import SeedError, SeedWarning, register_adapter, seed_loader
from lightning_seeds.generators.registry import adapter_for
from tests.data import all_distinct, rows_of, values_of
from tests.generators.test_search import Holder, draws


class Dice:
    """A library's own generator: one integer of state."""

    def __init__(self):
        self.state = random.SystemRandom().getrandbits(64)

    def reseed(self, value):
        self.state = value

    def __call__(self):
        self.state = (self.state * 6364136223846793005 + 1) % 2**64
        return self.state / 2**64


@pytest.mark.slow
def test_an_adapter_registered_at_run_time_reaches_spawned_workers():
    assert draws(Holder(Dice())) != draws(Holder(Dice()))
    register_adapter(Dice, seed=Dice.reseed)
    spawned = seed_loader(DataLoader(Holder(Dice()), 2, num_workers=1, multiprocessing_context="spawn"), 1)
    assert rows_of(spawned) == draws(Holder(Dice())) and all_distinct(values_of(draws(Holder(Dice()))))


def test_an_unknown_version_warns():
    cls = type("Thing", (Dice,), {"__module__": "pytest"})
    register_adapter("pytest.Thing", seed=Dice.reseed, versions=("0.1", "0.2"))
    with pytest.warns(SeedWarning, match=r"pytest \S+ is outside the versions"):
        assert draws(Holder(cls())) == draws(Holder(cls()))


@pytest.mark.parametrize(
    "options", [{}, {"seed": print, "bits": 8}, {"seed": print, "get_state": print}, {"scope": "wrker"}]
)
def test_a_bad_adapter(options):
    with pytest.raises(SeedError):
        register_adapter("nothing.Here", **options)


def test_importing_the_package_imports_no_other_library():
    libraries = {
        "lightning",
        "numba",
        "cv2",
        "monai",
        "albumentations",
        "datasets",
        "ffcv",
        "webdataset",
        "litdata",
    }
    code = f"import sys, lightning_seeds; print(sorted({libraries} & set(sys.modules)))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )


@pytest.mark.parametrize("gaussians", range(4))
def test_saving_a_random_state_changes_nothing_and_restores_all(gaussians):
    for uniforms in (0, 1, 310, 311, 312):  # around the point where the twister refills
        rng, untouched = np.random.RandomState(3), np.random.RandomState(3)
        for each in (rng, untouched):
            each.rand(uniforms), each.randn(gaussians)
        adapter, expected = adapter_for(type(rng)), untouched.randn(5).tolist()
        state = adapter.get_state(rng)
        assert rng.randn(5).tolist() == expected
        adapter.set_state(rng, state)
        assert rng.randn(5).tolist() == expected
