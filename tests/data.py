"""Datasets whose samples are their draws. No Lightning here, so spawned workers start quickly."""

import random

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

COLUMNS = ("python", "numpy", "torch", "RandomState", "Generator", "Random", "torch.Generator")


class Noise:
    """Draws from the three global generators and from four of its own. With no seed, from OS entropy."""

    def __init__(self, seed=None):
        self.legacy = np.random.RandomState(seed)
        self.rng = np.random.default_rng(seed)
        self.python = random.Random(seed)
        self.torch = torch.Generator().manual_seed(
            random.SystemRandom().getrandbits(32) if seed is None else seed
        )

    def __call__(self):
        return [
            random.gauss(0, 1),
            np.random.standard_normal(),  # leaves a second Gaussian in the cache
            torch.rand((), dtype=torch.float64).item(),
            self.legacy.standard_normal(),
            self.rng.random(),
            self.python.random(),
            torch.rand((), dtype=torch.float64, generator=self.torch).item(),
        ]


def row(index, draws):
    return torch.tensor([index, *draws], dtype=torch.float64)


class Draws(Dataset):
    """Each sample is its index, then its draws."""

    def __init__(self, size=12, seed=None, offset=0):
        self.size, self.offset, self.transform = size, offset, Noise(seed)
        self.loaded = []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(int(index))
        return row(self.offset + index, self.transform())


class Mosaic(Draws):
    """Mixes each sample with one that it has read before, as YOLO's augmentation does."""

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        sample[1] += sum(self.loaded[-4:-1]) / 10
        return sample


def shard():
    """This worker's number among those of all ranks, and their count."""
    info = get_worker_info()
    worker, workers = (info.id, info.num_workers) if info else (0, 1)
    distributed = torch.distributed.is_initialized()
    rank, ranks = (
        (torch.distributed.get_rank(), torch.distributed.get_world_size()) if distributed else (0, 1)
    )
    return rank * workers + worker, ranks * workers


class Stream(IterableDataset):
    """Shuffles with its own generator, then shards."""

    def __init__(self, size=24, seed=None):
        self.size, self.rng, self.transform = size, np.random.default_rng(seed), Noise(seed)
        self.loaded = []

    def __iter__(self):
        mine, count = shard()
        for index in self.rng.permutation(self.size)[mine::count]:
            self.loaded.append(int(index))
            yield row(index, self.transform())


class SizedStream(Stream):
    def __len__(self):
        return self.size // (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1)


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        mine, count = shard()
        order = self.rng.permutation(self.size)[mine::count]
        while self.position < len(order):
            index = order[self.position]
            self.position += 1
            self.loaded.append(int(index))
            yield row(index, self.transform())
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def rows_of(loader):
    return [tuple(r) for batch in loader for r in batch.reshape(-1, batch.shape[-1]).tolist()]


def values_of(rows):
    return [value for r in rows for value in r[1:]]


def all_distinct(values):
    values = list(values)
    return len(values) > 1 and len(set(values)) == len(values)


class Named(Draws):
    """Each sample is the number in its file's name, then its draws."""

    def __init__(self, numbers=range(12), seed=None):
        super().__init__(len(numbers), seed)
        self.numbers = list(numbers)
        self.files = [f"images/{number}.png" for number in numbers]

    def file_of(self, index):
        return self.files[index]

    def __getitem__(self, index):
        return row(self.numbers[index], self.transform())


def file_of(dataset, index):
    return dataset.files[index]
