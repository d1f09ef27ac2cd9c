"""Generators that only the search finds. Their names, and this module's, are part of the keys."""

import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from tests.released.parts import Model, digits, fit

SAMPLE_RNG = np.random.default_rng(11)
STEP_RNG = random.Random(12)


def from_global():
    return SAMPLE_RNG.random()


def from_step_global():
    return STEP_RNG.random()


def from_default(rng=np.random.RandomState(13)):  # noqa: B008
    return rng.random()


def closure(seed):
    rng = random.Random(seed)

    def draw():
        return rng.random()

    return draw


class Hidden(Dataset):
    class_rng = torch.Generator().manual_seed(14)

    def __init__(self):
        self.enclosed, self.defaulted = closure(15), from_default
        self.image_rng, self.label_rng = np.random.default_rng(16), np.random.default_rng(16)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        of_class = torch.rand((), dtype=torch.float64, generator=self.class_rng)
        twins = self.image_rng.random(), self.label_rng.random()
        return torch.tensor(
            [index, *digits(from_global(), self.enclosed(), self.defaulted(), of_class, *twins)]
        )


class HiddenModel(Model):
    class_rng = np.random.default_rng(17)

    def __init__(self):
        super().__init__()
        self.enclosed = closure(18)

    def forward(self):
        return digits(from_step_global(), self.enclosed(), self.class_rng.random())

    def draw(self):
        return self()


def run(num_workers=0):
    return fit(
        lambda: DataLoader(Hidden(), batch_size=2, shuffle=True, num_workers=num_workers), model=HiddenModel
    )
