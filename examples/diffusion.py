"""A diffusion model that draws times and noise in its step, and gets the same weights on 1, 2 or 4 devices.

Try `--devices 2`, and compare the last line.
"""

import argparse
import hashlib

import lightning as L
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

from lightning_seeds import SeedCallback


class Diffusion(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), nn.Linear(64, 2))
        self.average = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.9)).requires_grad_(False)

    def training_step(self, points, batch_idx):
        t, noise = torch.rand(len(points), 1, device=self.device), torch.randn_like(points)
        noisy = (1 - t).sqrt() * points + t.sqrt() * noise
        return nn.functional.mse_loss(self.net(torch.cat([noisy, t], dim=1)), noise)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        # Here it runs once a step. In training_step it would run once for each logical rank.
        self.average.update_parameters(self.net)

    def configure_optimizers(self):
        return torch.optim.Adam(self.net.parameters(), 0.01)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, choices=(1, 2, 4))
    args = parser.parse_args(argv)

    angles = torch.linspace(0, 2 * torch.pi, 256)
    circle = torch.stack([angles.cos(), angles.sin()], dim=1)
    loader = DataLoader(circle, batch_size=8, shuffle=True)  # for one logical rank, so 32 points a step

    L.seed_everything(42)
    model, seeds = Diffusion(), SeedCallback(logical_ranks=4, exact_weights=True)
    trainer = L.Trainer(
        max_epochs=3, accelerator="cpu", devices=args.devices, callbacks=[seeds], barebones=True
    )
    trainer.fit(model, loader)
    weights = nn.utils.parameters_to_vector(model.average.parameters()).numpy()
    trainer.print(
        f"averaged weights {hashlib.sha256(weights).hexdigest()[:12]} after {trainer.global_step} steps"
    )


if __name__ == "__main__":
    main()
