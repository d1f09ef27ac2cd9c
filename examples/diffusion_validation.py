"""A diffusion model's validation loss that does not depend on the batch size.

The dataset returns a seed with each sample, from which the step draws that sample's time and noise.
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedCallback, current_seeds


class Circle(Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        angle = torch.tensor(2 * torch.pi * index / len(self))
        point = torch.stack([angle.cos(), angle.sin()])
        return point, current_seeds().child("diffusion").seed()


class NoiseByBatch(L.LightningModule):
    """The usual way: one draw for the whole batch, so a sample's noise depends on its place in a batch."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 2))

    def draw(self, points, seeds):
        return torch.rand(len(points), 1, device=self.device), torch.randn_like(points)

    def validation_step(self, batch, batch_idx):
        points, seeds = batch
        t, noise = self.draw(points, seeds)
        noisy = (1 - t).sqrt() * points + t.sqrt() * noise
        loss = nn.functional.mse_loss(self.net(torch.cat([noisy, t], dim=1)), noise)
        self.log("loss", loss, batch_size=len(points))


class NoiseBySample(NoiseByBatch):
    def draw(self, points, seeds):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds.tolist()]
        t = torch.stack([torch.rand(1, generator=g) for g in generators])
        noise = torch.stack([torch.randn(points.shape[1:], generator=g) for g in generators])
        return t.to(points), noise.to(points)


def validate(model_class, batch_size):
    L.seed_everything(42, verbose=False)
    trainer = L.Trainer(
        accelerator="cpu", callbacks=[SeedCallback(verbose=False)], logger=False, enable_progress_bar=False
    )
    [result] = trainer.validate(model_class(), DataLoader(Circle(), batch_size), verbose=False)
    return result["loss"]


def main():
    for model_class in (NoiseByBatch, NoiseBySample):
        losses = (f"{validate(model_class, size):.4f} at batch size {size}" for size in (8, 32, 100))
        print(f"{model_class.__name__ + ':':14}", ", ".join(losses))


if __name__ == "__main__":
    main()
