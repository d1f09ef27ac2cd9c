"""scikit-learn's digits, augmented and then undersampled in k-space, as in accelerated MRI.

The images are the test part of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak, from the UCI Machine Learning Repository.
"""

import functools
import random
from typing import Any

import lightning.pytorch
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, random_split

from lightning_seeds import SeededDataMixin

SIZE = 32


@functools.cache
def images() -> torch.Tensor:
    from sklearn.datasets import load_digits

    small = torch.from_numpy(load_digits().images).float()[:, None] / 16
    return torch.nn.functional.interpolate(small, SIZE, mode="bilinear")


class RandomMask:
    """Keeps the centre of k-space and a random part of its columns. It holds a generator, as fastMRI's do."""

    def __init__(self) -> None:
        self.rng = np.random.RandomState(0)

    def __call__(self) -> torch.Tensor:
        mask = self.rng.uniform(size=SIZE) < 0.4
        mask[[0, 1, -1]] = True
        return torch.from_numpy(mask)


class Slices(Dataset[dict[str, Any]]):
    """The digits as slices, each undersampled with a random mask."""

    def __init__(self) -> None:
        self.images = images()
        self.mask_func = RandomMask()

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        target = self.images[index].roll((random.randint(-2, 2), random.randint(-2, 2)), (1, 2))
        target = target * np.random.uniform(0.8, 1.2)
        mask = self.mask_func()
        kspace = torch.fft.fft2(target + 0.05 * torch.randn_like(target))
        return {"image": torch.fft.ifft2(kspace * mask).abs(), "target": target, "mask": mask, "index": index}


class StockDigits(lightning.pytorch.LightningDataModule):
    """The DataModule as one would write it without the plugin.

    Args:
        global_batch_size: Samples in a step, over all ranks.
        num_workers: For each rank.
        batch_size: Samples of each rank, real or logical. It takes the place of `global_batch_size`.
    """

    def __init__(
        self, global_batch_size: int = 32, num_workers: int = 0, batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.global_batch_size, self.num_workers, self.batch_size = global_batch_size, num_workers, batch_size

    def setup(self, stage: str) -> None:
        self.train, self.val = random_split(Slices(), [1600, 197])

    def _loader(self, dataset: Dataset[dict[str, Any]], shuffle: bool) -> DataLoader[dict[str, Any]]:
        ranks = self.trainer.world_size if self.trainer else 1
        size = self.batch_size or self.global_batch_size // ranks
        return DataLoader(dataset, size, shuffle=shuffle, num_workers=self.num_workers)

    def train_dataloader(self) -> DataLoader[dict[str, Any]]:
        return self._loader(self.train, shuffle=True)

    def val_dataloader(self) -> DataLoader[dict[str, Any]]:
        return self._loader(self.val, shuffle=False)


class Digits(SeededDataMixin, StockDigits):
    """The same DataModule, seeded."""
