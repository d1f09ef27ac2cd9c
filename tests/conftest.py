import importlib.metadata
import multiprocessing
import os

os.environ.update(
    OMP_NUM_THREADS="1",  # ranks are forked, which a started thread pool does not survive
    GLOO_SOCKET_IFNAME="lo",
    NO_ALBUMENTATIONS_UPDATE="1",
    HF_HUB_OFFLINE="1",
    HF_DATASETS_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
    TOKENIZERS_PARALLELISM="false",
)
if "LIGHTNING_SEEDS_TEST_GPU" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = (
        ""  # even a Trainer on the CPU would start CUDA, which no fork survives
    )
# Each new Trainer and each process group reads the entry points of all installed packages, which takes longer
# than a small fit. So read them once, before Lightning and torch import the function.
importlib.metadata.entry_points = importlib.metadata.entry_points().select
# The tests' datasets and models are closures, which only a fork can hand to a worker. Python 3.14 defaults to
# forkserver. The tests of the other start methods ask for them by name.
multiprocessing.set_start_method("fork", force=True)

import gc
import logging

import pytest
import torch

torch.set_num_threads(1)  # a plugin of pytest may have imported torch before the line above

pytest.register_assert_rewrite("tests.kit", "tests.data")


def pytest_collection_finish():
    """Keep the collector off the imported libraries. In a forked rank it would copy all of their pages."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own folder, and starts with no seed set."""
    before = dict(os.environ)
    monkeypatch.chdir(tmp_path)
    logging.disable(logging.INFO)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def children():
    """Gives the live processes that this test has started. An earlier test's may await the collector."""
    others = set(multiprocessing.active_children())
    return lambda: set(multiprocessing.active_children()) - others
