"""Large datasets and models that do not change. Each may take five times stock's CPU time, and a second."""

import collections
import dataclasses
import gc
import time

import lightning.pytorch as L
import numpy as np
import psutil
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset

from tests.benchmarks import pipelines as P
from tests.benchmarks.measures import Figure
from tests.kit import trainer


@dataclasses.dataclass
class Record:
    path: str
    label: int


class Idle(L.LightningModule):
    def __init__(self, parts=0):
        super().__init__()
        self.weight, self.batches = torch.nn.Parameter(torch.zeros(())), []
        self.parts = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(parts))

    def training_step(self, batch):
        self.batches.append(batch)
        return self.weight.square()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], 0.1)


class Joined(ConcatDataset):
    pass


def large_objects():
    nested, members = P.Masked(320), [P.Masked(10) for _ in range(1000)]
    nested.records = {a: {b: [Record(str(c), c) for c in range(40)] for b in range(50)} for a in range(50)}
    often = {"val_check_interval": 1, "limit_val_batches": 2, "max_epochs": 1}
    few = {"limit_train_batches": 20, "max_epochs": 2}
    cases = {
        "10⁵ nested records, 3 epochs": (0, nested, P.Masked(0), {"max_epochs": 3}),
        "5,000 submodules, 10 validations": (5000, P.Masked(320), P.Masked(4), often),
        "1,000 datasets, 10 validations": (0, P.Masked(320), ConcatDataset(members), often),
        "1,000 datasets in a subclass of ConcatDataset, 2 epochs": (0, Joined(members), P.Masked(0), few),
    }
    gc.freeze()
    for name, (parts, train, val, options) in cases.items():
        seconds = {False: [], True: []}
        for plugin in [False, True] * 3:
            model, start = Idle(parts), time.process_time()
            loaders = (DataLoader(rows, 32) for rows in (train, val) if len(rows))
            trainer(plugin and {"seed": 1}, **options).fit(model, *loaders)
            seconds[plugin].append(time.process_time() - start)
        limit = 5 * min(seconds[False]) + 1
        yield Figure(name, min(seconds[True]) * 1e3, limit * 1e3, "ms", "five times stock's and 1 s", 1)


class Holding(Dataset):
    def __init__(self, records):
        self.records = records

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return psutil.Process().memory_full_info().uss / 2**20


def worker_memory():
    cases = {
        "an object array": lambda: np.array([f"images/{n}.jpg" for n in range(10**6)], dtype=object),
        "a dict": lambda: collections.defaultdict(list, {str(n): [n] for n in range(10**6)}),
    }
    for name, make in cases.items():
        loader, used = DataLoader(Holding(make()), num_workers=1, multiprocessing_context="fork"), {}
        gc.collect()
        gc.freeze()  # or the worker's own collector would touch the records
        for plugin in (False, True):
            L.seed_everything(1, workers=True, verbose=False)
            trainer(plugin, max_epochs=1).fit(model := Idle(), loader)
            used[plugin] = model.batches[0].item()
        work = f"A worker's private memory, 10⁶ records in {name}"
        yield Figure(work, used[True], used[False] + 20, "MiB", "stock's and 20 MiB", 1)
