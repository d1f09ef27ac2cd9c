"""Test-time augmentation: each pass of `predict` draws anew, and a second run repeats all the passes."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedCallback


class Jittered(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((4,), index / 8) + 0.1 * torch.randn(4)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def forward(self, x):
        return self.net(x).squeeze(1)


def predict(passes):
    """A row for each pass, and a column for each sample."""
    L.seed_everything(42)
    model, loader = Model(), DataLoader(Jittered(), batch_size=4)
    seeds = SeedCallback(vary_predict=True, verbose=False)  # it counts the passes, so keep it for all
    trainer = L.Trainer(accelerator="cpu", callbacks=[seeds], barebones=True)
    return torch.stack([torch.cat(trainer.predict(model, loader)) for _ in range(passes)])


def main():
    for run in (1, 2):
        first = predict(passes=4)[:, 0]
        print(f"run {run}, sample 0:", *(f"{value:.4f}" for value in first), f"mean {first.mean():.4f}")


if __name__ == "__main__":
    main()
