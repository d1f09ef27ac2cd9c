"""One cause gives one warning."""

import random

from torch.utils.data import ChainDataset, ConcatDataset, DataLoader

from tests.data import Draws, Stream
from tests.kit import fit, warned


class Item:
    """With code of its own, it cannot be passed over as a mere record."""

    def __getitem__(self, key):
        return key


class Cached(Draws):
    def __init__(self):
        super().__init__(10**6)
        self.cache = {-key: Item() for key in range(1, 21_000)}

    def __getitem__(self, index):
        self.cache[index] = Item()
        return super().__getitem__(index)


def test_a_cache_that_grows_in_each_epoch():
    _, [text] = warned(1, lambda: DataLoader(Cached(), 4, shuffle=True), max_epochs=4, limit_train_batches=1)
    assert "cut short in dataset.cache" in text


def test_the_same_cause_in_each_member_and_each_loader():
    def train():
        members = [Draws(2) for _ in range(5)]
        for member in members:
            member.dice = random.SystemRandom()
        return DataLoader(ConcatDataset(members), 4)

    _, [text] = warned(1, train, train)
    assert "SystemRandom" in text


def test_one_line_settles_all_members():
    def train():
        return DataLoader(ChainDataset([Stream(4) for _ in range(5)]), 4)

    [run], [text] = warned(1, train, train)
    assert "scopes={'dataset.datasets[*].rng': 'shared'}" in text
    assert fit(train, train, plugin={"scopes": {"dataset.datasets[*].rng": "shared"}}) == run
