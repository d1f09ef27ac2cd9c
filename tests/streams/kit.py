"""Iterable datasets that shard by `get_worker_info()` alone."""

import os
import random
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from tests.data import Noise, row

SHARED = {"scopes": {"dataset.rng": "shared"}}


def place():
    info = get_worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def note(path):
    """Count a call, from any process."""
    with open(path, "a") as file:
        file.write(f"{os.getpid()}\n")


def noted(path):
    """The process of each call since the last look."""
    calls = Path(path).read_text().split() if os.path.exists(path) else []
    Path(path).write_text("")
    return calls


class Rows(IterableDataset):
    """Shuffles, then shards. With `lengths`, worker w has that many rows."""

    def __init__(self, size=48, lengths=None, log=None):
        self.size, self.lengths, self.log = sum(lengths) if lengths else size, lengths, log
        self.rng, self.transform = np.random.default_rng(), Noise()

    def own(self):
        worker, workers = place()
        order = self.rng.permutation(self.size)
        if self.lengths is None:
            return order[worker::workers]
        assert workers == len(self.lengths)
        return np.split(order, np.cumsum(self.lengths))[worker]

    def row(self, index):
        if self.log:
            note(self.log)
        return row(index, self.transform())

    def __iter__(self):
        return map(self.row, self.own())


class SizedRows(Rows):
    def __len__(self):
        return self.size


class StatefulRows(Rows):
    position = 0

    def __iter__(self):
        own = self.own()
        while self.position < len(own):
            self.position += 1
            yield self.row(own[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def noisy_collate(rows):
    return torch.stack(rows) + torch.tensor([0.0] + [random.random()] * (len(rows[0]) - 1))


def stream(workers=0, batch_size=2, cls=Rows, size=48, lengths=None, log=None, **options):
    return lambda: DataLoader(cls(size, lengths, log), batch_size, num_workers=workers, **options)


def saving(step):
    """Callbacks that write `{step}.ckpt`, and one at each multiple of it."""
    options = {"every_n_train_steps": step, "save_top_k": -1, "auto_insert_metric_name": False}
    return [L.callbacks.ModelCheckpoint(".", "{step}", enable_version_counter=False, **options)]


def everything(runs, stage="train", epoch=None):
    """The steps of all devices, in an order that does not depend on which took them."""
    steps = (step for run in runs for step in run.steps(stage, epoch))
    return sorted((s.epoch, s.batch if stage == "train" else 0, s.rows, s.draws) for s in steps)


def indices(runs, stage="train", epoch=0):
    return sorted(index for run in runs for index in run.indices(stage, epoch))
