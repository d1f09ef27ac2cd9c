"""A sound LightningCLI project that logs, saves and cleans up in every usual way."""

import warnings
from pathlib import Path

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedWarning, TraceCallback


class Noisy(Dataset):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return torch.tensor(self.rng.normal(index / 32, size=4), dtype=torch.float32)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.teacher = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).requires_grad_(False)

    def training_step(self, batch):
        loss = (self.net(batch) - self.teacher(batch + torch.randn_like(batch))).square().mean()
        self.log("loss", loss)
        self.logger.experiment.add_scalar("own", loss)
        Path(self.logger.experiment.log_dir).mkdir(exist_ok=True, parents=True)
        return loss

    def validation_step(self, batch):
        self.log("val", self.net(batch).square().mean(), sync_dist=True)

    def on_train_start(self):
        assert self.trainer.estimated_stepping_batches == 200, "The schedule is not that of the full run."
        warnings.warn("One warning of the plugin's.", SeedWarning, stacklevel=1)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.teacher.weight.lerp_(self.net.weight.detach(), 0.1)

    def on_train_epoch_end(self):
        self.trainer.save_checkpoint("saved/last.ckpt")
        self.trainer.strategy.remove_checkpoint("saved/old.ckpt")

    def configure_callbacks(self):
        return [ModelCheckpoint("saved", monitor="val", save_last="link"), TraceCallback("trace")]

    def train_dataloader(self):
        return DataLoader(Noisy(), 2, shuffle=True, num_workers=1, persistent_workers=True)

    def val_dataloader(self):
        return DataLoader(Noisy(), 8)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, 0.1, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    TensorBoardLogger("early").log_hyperparams({"size": 4})
    try:
        LightningCLI(Model)
    finally:
        Path("finished").touch()
