"""Repeated K-fold: each run has its own seed, while the folds of one round share one split."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset, random_split

from lightning_seeds import SeedCallback, SeededDataModule, SeedTree

ROUNDS, FOLDS = 2, 3


class Folds(SeededDataModule):
    def __init__(self, fold):
        super().__init__()
        self.fold = fold

    def setup(self, stage):
        x = torch.linspace(-1, 1, 12)[:, None]
        parts = random_split(TensorDataset(x, x.exp()), [1 / FOLDS] * FOLDS)  # from the `split` stream
        self.held_out = parts.pop(self.fold)
        self.rest = ConcatDataset(parts)

    def train_dataloader(self):
        return DataLoader(self.rest, batch_size=2, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.held_out, batch_size=4)


class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def test_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


def main():
    study = SeedTree(42)
    for round_ in range(ROUNDS):
        for fold in range(FOLDS):
            L.seed_everything(study.child("run", round_, fold).seed())
            seeds = SeedCallback(streams={"split": study.child("split", round_).seed()}, verbose=False)
            trainer = L.Trainer(
                max_epochs=5,
                accelerator="cpu",
                callbacks=[seeds],
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            model, data = Line(), Folds(fold)
            trainer.fit(model, datamodule=data)
            [result] = trainer.test(model, datamodule=data, verbose=False)
            print(
                f"round {round_}, fold {fold}: loss {result['loss']:.3f} on {sorted(data.held_out.indices)}"
            )


if __name__ == "__main__":
    main()
