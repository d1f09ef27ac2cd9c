"""A Fabric loop with `seed_loader` and `seed_step`. Resumed within an epoch, it ends with the same weights.

Try `--devices 2`. It writes fabric.ckpt to the current folder.
"""

import argparse
import hashlib

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import seed_loader, seed_step


class Noisy(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        clean = torch.full((4,), index / 64)
        return clean + 0.1 * torch.randn(4), clean


def train(fabric, stop_at=None, resume=False):
    fabric.seed_everything(42, verbose=False)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), 0.01))
    seeded = seed_loader(DataLoader(Noisy(), batch_size=4, shuffle=True), 42)  # after fabric.launch()
    loader = fabric.setup_dataloaders(seeded)
    state = {"model": model, "optimizer": optimizer, "loader": seeded}
    if resume:
        fabric.load("fabric.ckpt", state)

    for epoch in range(seeded.state_dict()["epoch"], 3):
        seeded.set_epoch(epoch)
        for step, (noisy, clean) in enumerate(loader, seeded.state_dict()["batches"]):
            with seed_step(42, epoch=epoch, step=step):  # for dropout
                optimizer.zero_grad()
                fabric.backward(nn.functional.mse_loss(model(noisy), clean))
                optimizer.step()
            total = epoch * len(loader) + step + 1
            if total == stop_at:
                fabric.save("fabric.ckpt", state)
                return f"stopped after {stop_at} steps"
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    return f"weights {hashlib.sha256(weights).hexdigest()[:12]} after {total} steps"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, choices=(1, 2))
    fabric = L.Fabric(accelerator="cpu", devices=parser.parse_args(argv).devices)
    fabric.launch()
    fabric.print("whole:  ", train(fabric))
    fabric.print("cut:    ", train(fabric, stop_at=19))
    fabric.print("resumed:", train(fabric, resume=True))


if __name__ == "__main__":
    main()
