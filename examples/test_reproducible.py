"""Tests for your own CI: the data has no seeding fault, and the worker count changes no step.

Put your own Data and Model in their place, and run `pytest test_reproducible.py`.
"""

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedCallback, SeededDataModule, TraceCallback, audit, diff

pytestmark = pytest.mark.filterwarnings("error::lightning_seeds.SeedWarning")


class Noisy(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return 32

    def __getitem__(self, index):
        clean = torch.full((4,), index / 32)
        return clean + self.rng.normal(scale=0.1), clean


class Data(SeededDataModule):
    def __init__(self, workers=0):
        super().__init__()
        self.workers = workers

    def train_dataloader(self):
        return DataLoader(Noisy(), batch_size=4, shuffle=True, num_workers=self.workers)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_the_data_has_no_seeding_fault():
    report = audit(Data, with_plugin=True)
    assert report.clean, report


def test_the_worker_count_changes_no_step(tmp_path):
    for workers in (0, 2):
        L.seed_everything(42)
        callbacks = [SeedCallback(), TraceCallback(tmp_path / str(workers))]
        trainer = L.Trainer(max_steps=12, accelerator="cpu", callbacks=callbacks, barebones=True)
        trainer.fit(Model(), datamodule=Data(workers))
    result = diff(tmp_path / "0", tmp_path / "2")
    assert result.equal, result
