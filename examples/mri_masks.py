"""Masks as in fastMRI: a new one for each slice and epoch, and a fixed one for each validation file.

The mask function holds its own RandomState, which each worker copies. Without the plugin, masks repeat.
"""

import lightning as L
import numpy as np
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeededDataMixin


class RandomMaskFunc:
    """Keeps the centre of k-space and a quarter of the other columns."""

    def __init__(self):
        self.rng = np.random.RandomState()

    def __call__(self, columns, seed=None):
        rng = self.rng if seed is None else np.random.RandomState(seed)
        mask = rng.uniform(size=columns) < 0.25
        mask[columns // 2 - 4 : columns // 2 + 4] = True
        return mask


class Slices(Dataset):
    """4 files of 8 slices. A real one would return the masked k-space too."""

    def __init__(self, use_seed):
        self.mask_func, self.use_seed = RandomMaskFunc(), use_seed

    def __len__(self):
        return 32

    def __getitem__(self, index):
        name = f"file{index // 8}.h5"
        return self.mask_func(128, seed=list(name.encode()) if self.use_seed else None)


class Knees(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Slices(use_seed=False), batch_size=4, shuffle=True, num_workers=2)

    def val_dataloader(self):
        return DataLoader(Slices(use_seed=True), batch_size=4, num_workers=2)


class SeededKnees(SeededDataMixin, Knees): ...


def masks(loader, epochs=3):
    return [mask.numpy().tobytes() for _ in range(epochs) for batch in loader for mask in batch]


def main():
    for data in (Knees(), SeededKnees()):
        L.seed_everything(42, workers=True, verbose=False)
        train, val = masks(data.train_dataloader()), masks(data.val_dataloader())
        counts = f"{len(set(train))} distinct training masks of {len(train)}, {len(set(val))} in validation"
        print(f"{type(data).__name__}: {counts}")


if __name__ == "__main__":
    main()
