"""LISBET's endless datasets, several tasks at once."""

import types

import numpy as np
import pytest
import torch
import xarray
from lisbet.datasets import GroupConsistencyDataset, TemporalOrderDataset, TemporalShiftDataset
from lisbet.training.utils import worker_init_fn
from lisbet.transforms_extra import GaussianJitter
from torch.utils.data import DataLoader

from lightning_seeds import SeededDataModule, suggest_num_workers
from tests.data import all_distinct, row
from tests.kit import ddp

pytestmark = pytest.mark.slow

TASKS = {"cons": GroupConsistencyDataset, "order": TemporalOrderDataset, "shift": TemporalShiftDataset}
FRAMES = 4000


def records():
    names = {"time": range(FRAMES), "individuals": ["a", "b"], "keypoints": ["nose"], "space": ["x", "y"]}
    ramp = np.linspace(0.3, 0.4, FRAMES)[:, None, None, None] * np.ones((1, 2, 1, 2))
    tracks = (xarray.Dataset({"position": (list(names), ramp + offset)}, names) for offset in (0, 0.2))
    return [
        types.SimpleNamespace(id=str(n), posetracks=track, annotations=None) for n, track in enumerate(tracks)
    ]


class Measured:
    """Reports the window that `ds.g` chose apart from the noise that the transform added."""

    def __init__(self, seed):
        self.jitter = GaussianJitter(seed, 0.01)

    def __call__(self, window):
        noise = self.jitter(np.full_like(window, 0.5))
        return row(0, [window[-1, 0].sum(), noise.sum()])


def windows(samples):
    return torch.stack([window for window, _ in samples])


def task_loader(task, dataset_seed, transform_seed, **options):
    dataset = TASKS[task](
        records(), 8, transform=Measured(transform_seed), base_seed=dataset_seed, engine="numpy"
    )
    return DataLoader(dataset, 4, collate_fn=windows, **options)


@pytest.mark.parametrize("plugin", [True, False], ids=["holds", "fails-without"])
@pytest.mark.parametrize("init", [None, worker_init_fn], ids=["no init", "its init"])
def test_windows_and_noise_differ_by_task_rank_worker_and_epoch(init, plugin):
    def train():
        return {task: task_loader(task, 5, 5, num_workers=2, worker_init_fn=init) for task in TASKS}

    steps = [step for run in ddp(2, train, plugin=plugin, limit_train_batches=2) for step in run.steps()]
    batches = [step.rows[first : first + 4] for step in steps for first in (0, 4, 8)]
    assert len(batches) == 2 * 2 * 2 * 3
    for column in (1, 2):
        assert all_distinct(tuple(r[column] for r in batch) for batch in batches) == plugin


class Tasks(SeededDataModule):
    """The recipe of docs/internals/seeding.md."""

    def __init__(self, tasks):
        super().__init__()
        self.tasks = tasks

    def train_dataloader(self):
        workers = suggest_num_workers(loaders=len(self.tasks), batch_size=4, ranks_per_node=1024)
        seeds = {
            task: [self.seeds.child(use, task).seed() for use in ("dataset", "transform")]
            for task in self.tasks
        }
        return {task: task_loader(task, *seeds[task], num_workers=workers) for task in self.tasks}


def test_adding_a_task_does_not_move_the_others():
    [one], [two] = (
        ddp(1, datamodule=lambda t=t: Tasks(t), limit_train_batches=3) for t in (["shift"], ["cons", "shift"])
    )
    assert [step.rows for step in one.steps()] == [step.rows[4:] for step in two.steps()]
