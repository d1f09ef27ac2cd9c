"""A plain loop with `seed_loader` and `seed_step`. Resumed within an epoch, it ends with the same weights."""

import hashlib
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import seed_loader, seed_step


class Noisy(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        clean = torch.full((4,), index / 32)
        return clean + 0.1 * torch.randn(4), clean


def train(checkpoint, stop_at=None):
    """Goes on from `checkpoint` if that exists. After `stop_at` steps, it saves there and gives up."""
    torch.manual_seed(42)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = seed_loader(DataLoader(Noisy(), batch_size=4, shuffle=True), 42)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(loader.state_dict()["epoch"], 3):
        loader.set_epoch(epoch)
        for step, (noisy, clean) in enumerate(loader, loader.state_dict()["batches"]):
            with seed_step(42, epoch=epoch, step=step):  # for dropout
                optimizer.zero_grad()
                nn.functional.mse_loss(model(noisy), clean).backward()
                optimizer.step()
            total = epoch * len(loader) + step + 1
            if total == stop_at:
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
                return f"stopped after {total} steps"
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    return f"weights {hashlib.sha256(weights).hexdigest()[:12]} after {total} steps"


def main():
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "run.pt")
        print("whole:  ", train(checkpoint))
        print("cut:    ", train(checkpoint, stop_at=11))
        print("resumed:", train(checkpoint))


if __name__ == "__main__":
    main()
