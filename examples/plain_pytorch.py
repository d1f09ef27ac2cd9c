"""A plain PyTorch loop with `seed_loader`. Resumed within an epoch, it ends with the same weights."""

import hashlib
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedTree, seed_loader


class Noisy(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        clean = torch.full((4,), index / 32)
        return clean + 0.1 * torch.randn(4), clean


def train(checkpoint, stop_at=None):
    """Goes on from `checkpoint` if that exists. At step `stop_at`, it saves there and gives up."""
    torch.manual_seed(42)
    model = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loader = seed_loader(DataLoader(Noisy(), batch_size=4, shuffle=True), 42)
    parts, step = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]

    for epoch in range(loader.state_dict()["epoch"], 3):
        loader.set_epoch(epoch)
        for noisy, clean in loader:
            torch.manual_seed(SeedTree(42).child("step", step).seed())  # seed_loader leaves dropout to you
            optimizer.zero_grad()
            nn.functional.mse_loss(model(noisy), clean).backward()
            optimizer.step()
            step += 1
            if step == stop_at:
                torch.save({"step": step, **{name: p.state_dict() for name, p in parts.items()}}, checkpoint)
                return f"stopped after {step} steps"
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    return f"weights {hashlib.sha256(weights).hexdigest()[:12]} after {step} steps"


def main():
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "run.pt")
        print("whole:  ", train(checkpoint))
        print("cut:    ", train(checkpoint, stop_at=11))
        print("resumed:", train(checkpoint))


if __name__ == "__main__":
    main()
