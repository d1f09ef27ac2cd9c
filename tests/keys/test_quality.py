"""Seeded statistical tests. Each runs on the real scheme, and on a weak one that it must reject."""

import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedTree, seed_loader
from lightning_seeds.keys.shuffle import Shuffle
from tests.keys import reference

pytestmark = pytest.mark.slow

LARGE = 100_003


def ours(size, seed, epoch=0):
    return Shuffle(size, SeedTree(seed).child(epoch)).at(np.arange(size, dtype=np.uint64)).astype(np.int64)


def affine(size, seed, epoch=0):
    """A true permutation, and a poor shuffle."""
    rng = random.Random(f"{seed}/{epoch}")
    factor = next(f for f in iter(lambda: rng.randrange(1, size + 1), None) if math.gcd(f, size) == 1)
    return (np.arange(size) * factor + rng.randrange(size)) % size


def one_bit_short(size, seed, epoch=0):
    domain = 2 ** int(math.log2(max(1, size - 1)))
    return ours(domain, seed)[np.arange(size) % domain]


def added_seeds(size, seed, epoch=0):
    return ours(size, seed + epoch)


def rotated(size, seed, epoch=0):
    return np.roll(ours(size, seed), epoch)


def is_uniform(values, cells):
    """Chi-square within five standard deviations, on both sides: too even is a pattern too."""
    counts = np.bincount(values, minlength=cells)
    expected = len(values) / cells
    return abs(((counts - expected) ** 2).sum() / expected - (cells - 1)) < 5 * math.sqrt(2 * (cells - 1))


def are_independent(a, b, size):
    low = is_uniform(a % 16 * 16 + b % 16, 256)
    high = is_uniform(a * 16 // size * 16 + b * 16 // size, 256)
    return low and high and is_uniform((a - b) % size * 256 // size, 256)


def is_a_permutation(shuffle):
    sizes = [*range(1, 70), *(2**k + d for k in range(7, 21) for d in (-1, 0, 1)), 4160, 4161, 10_007]
    return all(np.array_equal(np.sort(shuffle(size, size)), np.arange(size)) for size in sizes)


def reaches_all_orders_evenly(shuffle):
    for size in (2, 3, 4, 5):
        counts = Counter(tuple(shuffle(size, seed).tolist()) for seed in range(60 * math.factorial(size)))
        if not is_uniform(np.repeat(np.arange(len(counts)), list(counts.values())), math.factorial(size)):
            return False
    return True


def hides_the_position(shuffle):
    return all(are_independent(np.arange(size), shuffle(size, 1), size) for size in (LARGE, 2**16, 2**16 + 1))


def separates_neighbours(shuffle):
    order = shuffle(LARGE, 2)
    return all(are_independent(order[:-lag], order[lag:], LARGE) for lag in (1, 2, 256, 316, 317))


def separates_epochs(shuffle):
    first, second = shuffle(LARGE, 3, 0), shuffle(LARGE, 3, 1)
    kept = set(itertools.pairwise(first)) & set(itertools.pairwise(second))
    return are_independent(first, second, LARGE) and len(kept) < 10


def separates_seeds(shuffle):
    return all(are_independent(shuffle(LARGE, 4, epoch), shuffle(LARGE, 5, 0), LARGE) for epoch in (0, 1))


@pytest.mark.parametrize(
    ("check", "weak"),
    [
        (is_a_permutation, one_bit_short),
        (reaches_all_orders_evenly, affine),
        (hides_the_position, affine),
        (separates_neighbours, affine),
        (separates_epochs, rotated),
        (separates_seeds, added_seeds),
    ],
    ids=lambda f: f.__name__,
)
def test_the_shuffle(check, weak):
    assert check(ours) and not check(weak)


def test_the_shuffle_equals_the_reference_at_random_sizes():
    rng = random.Random(0)
    for _ in range(60):
        size, tree = rng.randrange(1, 2 ** rng.randrange(1, 50) + 1), SeedTree(rng.randrange(2**32))
        positions = [0, size - 1, *(rng.randrange(size) for _ in range(20))]
        items = Shuffle(size, tree).at(np.array(positions, dtype=np.uint64))
        assert items.tolist() == reference.shuffled(size, tree.seed(512), positions)


class Openings(Dataset):
    """The first 48 bits or more of each generator's stream. The two twisters are read alike."""

    def __init__(self, size):
        self.size, self.legacy, self.rng = size, np.random.RandomState(), np.random.default_rng()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return (
            random.random(),
            np.random.random(),
            self.legacy.random(),
            self.rng.random(),
            torch.initial_seed(),
        )


ITS_OWN = {"scopes": {"modules": "off"}}  # Seeding those of the other test modules would only take time.


def test_a_million_samples_give_a_million_streams_in_each_generator():
    batches = seed_loader(DataLoader(Openings(250_000), 5000, collate_fn=np.array), 1, **ITS_OWN)
    drawn = np.concatenate([batch for _ in range(4) for batch in batches])
    assert [len(np.unique(column)) for column in drawn.T] == [10**6] * 5
    assert not (drawn[:, 1] == drawn[:, 2]).any()
    assert all(is_uniform((column * 256).astype(int), 256) for column in drawn.T[:4])
    assert are_independent(*(drawn[:, 1:3] * 2**20).astype(int).T, 2**20)


def test_repeated_indices_get_streams_of_their_own():
    sampler = torch.utils.data.RandomSampler(range(1000), replacement=True, num_samples=150_000)
    batches = seed_loader(
        DataLoader(Openings(1000), 5000, sampler=sampler, collate_fn=np.array), 1, **ITS_OWN
    )
    drawn = np.concatenate([batch for _ in range(2) for batch in batches])
    assert [len(np.unique(column)) for column in drawn.T] == [300_000] * 5
