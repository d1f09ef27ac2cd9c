"""An ordinary script with the faults that its arguments name. No warning shows any of them on one device."""

import sys

import lightning as L
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedCallback

FAULTS = sys.argv[1:]


class Rows(Dataset):
    fetched = 0

    def __len__(self):
        return 32

    def __getitem__(self, index):
        self.fetched += 1
        return torch.randn(4) + index + self.fetched * ("memory" in FAULTS)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.unused, self.seen = torch.nn.Linear(4, 4), torch.nn.Linear(1, 1), 0

    def training_step(self, batch):
        output = self.net(torch.nn.functional.dropout(batch, 0.1))
        if "gather" in FAULTS and self.trainer.world_size > 1:
            output = output - self.all_gather(output).mean()
        if "hash" in FAULTS and self.global_step >= 6:
            output = output * (1 + hash("text") % 1000 / 1000)
        return output.square().mean() * (min(1, (self.seen + 1) / 4) if "counter" in FAULTS else 1)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen += 1

    def train_dataloader(self):
        size = 4 // self.trainer.world_size if "batch" in FAULTS else 4
        return DataLoader(Rows(), size, shuffle=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)


L.seed_everything(1)
seeds = SeedCallback(logical_ranks=2, exact_weights="inexact" not in FAULTS)
L.Trainer(max_epochs=100, accelerator="cpu", callbacks=[seeds]).fit(Model())
