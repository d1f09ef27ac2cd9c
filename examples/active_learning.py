"""Rounds of active learning. A row keeps its augmentations as the labelled set grows, and the study repeats.

Each round trains a new model, and then labels the rows of the pool that it is least sure about.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_seeds import SeedCallback, SeedTree

X = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] * X[:, 1] > 0).float()


class Pool(Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        return X[row] + 0.1 * torch.randn(2), Y[row], row


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(2, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1), nn.Flatten(0)
        )
        self.jitter = {}  # by epoch and row, only to show that it stays

    def training_step(self, batch, batch_idx):
        points, labels, rows = batch
        for row, point in zip(rows.tolist(), points.cpu(), strict=True):
            self.jitter[self.current_epoch, row] = (point - X[row]).tolist()
        return nn.functional.binary_cross_entropy_with_logits(self.net(points), labels)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def train(labelled):
    L.seed_everything(42, verbose=False)
    seeds = SeedCallback(seed=42, sample_ids=lambda pool, row: row, verbose=False)
    model, trainer = (
        Classifier(),
        L.Trainer(max_epochs=5, accelerator="cpu", callbacks=[seeds], barebones=True),
    )
    trainer.fit(model, DataLoader(Subset(Pool(), labelled), batch_size=4, shuffle=True))
    return model


def study(rounds=3):
    """Yields each round's labelled rows and its model."""
    labelled = SeedTree(42).child("first rows").python().sample(range(len(X)), 8)
    for _ in range(rounds):
        model = train(labelled)
        yield labelled, model
        least_sure = model.net.eval()(X).abs().argsort(stable=True).tolist()
        labelled = labelled + [row for row in least_sure if row not in labelled][:4]


def main():
    for labelled, model in study():
        jitter = model.jitter[0, labelled[0]][0]
        print(
            f"{len(labelled):2} rows, jitter of row {labelled[0]}: {jitter:+.4f}, newest rows {labelled[-4:]}"
        )


if __name__ == "__main__":
    main()
