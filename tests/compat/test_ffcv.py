"""A real FFCV Loader with Cutout. Each threading layer needs an interpreter of its own."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.data import all_distinct
from tests.kit import ROOT, Model, fit, on_ranks, seed_warnings

SIZE, SIDE = 32, 64


def loader(workers):
    # Importing FFCV starts numba's threads, so it must wait until the ranks have forked.
    from ffcv.fields.decoders import IntDecoder, SimpleRGBImageDecoder
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import Cutout, ToTensor

    pipelines = {
        "image": [SimpleRGBImageDecoder(), Cutout(2), ToTensor()],
        "index": [IntDecoder(), ToTensor()],
    }
    return Loader("white.beton", 8, workers, order=OrderOption.RANDOM, distributed=True, pipelines=pipelines)


class Holes(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        images, indices = batch
        holes = images.flatten(1).argmin(1, keepdim=True)
        return super().on_before_batch_transfer(torch.cat([indices, holes], 1).double(), dataloader_idx)


def in_new_interpreter(layer, workers, plugin):
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter

    white = np.full((SIDE, SIDE, 3), 255, dtype=np.uint8)
    if not Path("white.beton").exists():
        fields = {"image": RGBImageField(), "index": IntField()}
        DatasetWriter("white.beton", fields, num_workers=1).from_indexed_dataset(
            [(white, i) for i in range(SIZE)]
        )
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        "NUMBA_THREADING_LAYER": layer,
        "NUMBA_NUM_THREADS": "2",
    }
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(
        filter(None, [f"{sys.prefix}/lib", os.environ.get("LD_LIBRARY_PATH")])
    )
    subprocess.run(
        [sys.executable, "-m", __name__, str(workers), str(int(plugin))], env=environment, check=True
    )
    return pickle.loads(Path("ranks.pickle").read_bytes())


@pytest.mark.parametrize(("layer", "workers"), [("tbb", 1), ("omp", 2), ("workqueue", 2)])
def test_cutout_repeats_by_run_and_differs_by_batch_epoch_and_rank(layer, workers):
    (a, said), (b, _) = ranks = in_new_interpreter(layer, workers, plugin=True)
    assert ranks == in_new_interpreter(layer, workers, plugin=True) and not said
    assert all(sorted(a.indices(epoch=e) + b.indices(epoch=e)) == list(range(SIZE)) for e in (0, 1))
    assert a.indices(epoch=0) != a.indices(epoch=1)
    halves = [step.rows[first : first + 4] for step in a.steps() + b.steps() for first in (0, 4)]
    assert all_distinct(tuple(hole for _, hole in half) for half in halves)


def test_without_the_plugin_it_does_not_repeat():
    assert in_new_interpreter("omp", 1, plugin=False) != in_new_interpreter("omp", 1, plugin=False)


def test_tbb_with_several_workers_names_the_setting_that_works():
    [said] = in_new_interpreter("tbb", 2, plugin=True)[0][1]
    assert "NUMBA_THREADING_LAYER=omp" in said


def job():
    with seed_warnings() as said:
        run = fit(lambda: loader(int(sys.argv[1])), model=Holes, plugin=sys.argv[2] == "1")
    return run, said


if __name__ == "__main__":
    Path("ranks.pickle").write_bytes(pickle.dumps(on_ranks(2, job)))
