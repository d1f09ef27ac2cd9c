"""The run of docs/tutorial.md: a tiny model fills in masked signals, and the mask function has a fault."""

import argparse
import hashlib
import os
import signal

import lightning as L
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedCallback, SeededDataMixin, TraceCallback


class RandomMask:
    def __init__(self):
        self.rng = np.random.RandomState()

    def __call__(self, size):
        return torch.from_numpy(self.rng.uniform(size=size) < 0.5)


class Signals(Dataset):
    def __init__(self, damaged=None):
        self.signals = torch.sin(torch.arange(1, 65)[:, None] * torch.linspace(0, 0.5, 32))
        self.mask_func = RandomMask()
        if damaged is not None:
            self.signals[damaged] *= 10

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        target = self.signals[index]
        return {"masked": target * self.mask_func(len(target)), "target": target}


class Data(L.LightningDataModule):
    def __init__(self, workers=0, damaged=None):
        super().__init__()
        self.workers, self.damaged = workers, damaged

    def train_dataloader(self):
        return DataLoader(Signals(self.damaged), batch_size=4, shuffle=True, num_workers=self.workers)


class SeededData(SeededDataMixin, Data): ...


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 32))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch["masked"]), batch["target"])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Kill(L.Callback):
    """Ends the process with no chance to clean up, as `kill -9` does."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step == self.step:
            os.kill(os.getpid(), signal.SIGKILL)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plugin", action="store_true", help="use lightning-seeds")
    parser.add_argument("--workers", type=int, default=0, help="the loader's num_workers")
    parser.add_argument("--devices", type=int, default=1, help="the number of CPU ranks")
    parser.add_argument("--logical-ranks", type=int, help="with --plugin; it also sets exact_weights")
    parser.add_argument("--kill-at", type=int, metavar="STEP", help="save every 5 steps, and die at this one")
    parser.add_argument("--resume", metavar="CHECKPOINT", help="go on from this file")
    parser.add_argument("--trace", metavar="FOLDER", help="record each step")
    parser.add_argument("--damage", type=int, metavar="INDEX", help="spoil this sample")
    args = parser.parse_args(argv)

    callbacks, saves = [], bool(args.resume) or args.kill_at is not None
    if args.plugin and args.logical_ranks is not None:
        callbacks.append(SeedCallback(logical_ranks=args.logical_ranks, exact_weights=True))
    elif args.plugin:
        callbacks.append(SeedCallback())
    if args.trace:
        callbacks.append(TraceCallback(args.trace))
    if saves:
        saver = ModelCheckpoint("checkpoints", "latest", every_n_train_steps=5, enable_version_counter=False)
        callbacks += [saver, Kill(args.kill_at)]

    L.seed_everything(42, workers=True)
    model, data = Model(), (SeededData if args.plugin else Data)(args.workers, args.damage)
    trainer = L.Trainer(
        max_epochs=3,
        accelerator="cpu",
        devices=args.devices,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=saves,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, datamodule=data, ckpt_path=args.resume)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    trainer.print(f"weights {hashlib.sha256(weights).hexdigest()[:12]} after {trainer.global_step} steps")


if __name__ == "__main__":
    main()
