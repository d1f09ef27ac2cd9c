"""An iterable that orders its rows with a generator and then shards never loses rows in silence."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, get_worker_info

from lightning_seeds import current_seeds, seed_loader
from tests.data import Noise, row, rows_of, shard
from tests.kit import ddp, fit, seed_warnings, warned

SIZE = 96


class Ordered(IterableDataset):
    def __init__(self, order, augment=lambda: 0):
        self.order, self.augment = order, augment

    def __iter__(self):
        mine, count = shard()
        for index in itertools.islice(self.order(), mine, None, count):
            yield row(index, [self.augment()])


def buffered():
    """Draws as much for each row as for the first."""
    buffer = []
    for index in range(SIZE):
        buffer.append(index)
        if len(buffer) == 16:
            yield buffer.pop(random.randrange(16))
    yield from buffer


def from_seed(seed):
    return np.random.default_rng(seed).permutation(SIZE)


class Picker:
    """A callable with a generator, which passes for a transform."""

    def __init__(self):
        self.rng = random.Random(0)

    def __call__(self):
        return self.rng.sample(range(SIZE), SIZE)


ORDERS = {
    "sorted by a random key": (lambda: sorted(range(SIZE), key=lambda _: random.random()), "global.python"),
    "argsort": (lambda: np.random.rand(SIZE).argsort(), "global.numpy"),
    "a sampler": (lambda: list(RandomSampler(range(SIZE))), "global.torch"),
    "a drawn seed": (lambda: from_seed(np.random.randint(1000)), "global.numpy"),
    "initial_seed": (lambda: from_seed(torch.initial_seed()), "global.torch"),
    "a helper": (Picker(), "dataset.order.rng"),
}


def is_whole(runs):
    return sorted(index for run in runs for index in run.indices(epoch=0)) == list(range(SIZE))


@pytest.mark.parametrize("way", ORDERS)
def test_a_shuffle_at_the_start_is_named_with_the_declaration_that_keeps_the_rows(way):
    order, path = ORDERS[way]

    def train():
        return DataLoader(Ordered(order), 8)

    assert is_whole(ddp(2, train, plugin=False))
    _, [text] = warned(2, train)
    assert f"scopes={{{path!r}: 'shared'}}" in text
    assert is_whole(ddp(2, train, plugin={"scopes": {path: "shared"}}))


def test_it_is_seen_beside_an_augmentation_from_the_same_generator():
    dataset = Ordered(lambda: torch.randperm(SIZE).tolist(), lambda: torch.rand(3).sum())
    with seed_warnings() as said:
        rows_of(seed_loader(DataLoader(dataset, 4), 1, rank=0, world_size=2))
    assert len(said) == 1 and "global.torch" in said[0]


class Files(IterableDataset):
    """The shuffle takes only a few words, and the rows draw from another generator."""

    def __iter__(self):
        mine, count = shard()
        for file in random.sample(range(4), 4)[mine::count]:
            for index in range(24):
                yield torch.tensor([24 * file + index + np.random.rand()])


@pytest.mark.parametrize("seed", range(4))
def test_a_shuffle_of_a_few_files_is_seen(seed):
    with seed_warnings() as said:
        rows_of(seed_loader(DataLoader(Files(), 4, num_workers=2), seed))
    assert len(said) == 1 and "probably shuffles with global.python" in said[0]


def test_a_shuffle_is_seen_where_no_field_names_a_row():
    class Images(IterableDataset):
        def __iter__(self):
            mine, count = shard()
            return ((index + torch.rand(5), index % 2) for index in torch.randperm(200)[mine::count].tolist())

    with seed_warnings() as said:
        list(seed_loader(DataLoader(Images(), 4, num_workers=2), 1))
    assert len(said) == 1 and "probably shuffles with global.torch" in said[0]


def test_a_generator_that_a_worker_init_fn_parts_may_shuffle_its_own_shard():
    class Own(IterableDataset):
        rng = random.Random(0)

        def __iter__(self):
            yield from (row(i, [0]) for i in self.rng.sample(range(get_worker_info().id, SIZE, 2), SIZE // 2))

    def init(worker):
        get_worker_info().dataset.rng = random.Random(get_worker_info().seed)

    assert is_whole([fit(lambda: DataLoader(Own(), 4, num_workers=2, worker_init_fn=init))])


def base_seed():
    info = get_worker_info()
    return from_seed(info.seed - info.id)


@pytest.mark.parametrize(
    ("order", "ranks", "workers"),
    [(buffered, 2, 0), (buffered, 1, 2), (base_seed, 2, 1), (lambda: from_seed(None), 1, 2)],
)
def test_any_other_way_shows_in_the_rows_that_two_shards_have_in_common(order, ranks, workers):
    runs, [text] = warned(ranks, lambda: DataLoader(Ordered(order, random.random), 8, num_workers=workers))
    assert not is_whole(runs) and "more than one rank or worker" in text


def seeds_itself():
    random.seed(3)
    return random.sample(range(SIZE), SIZE)


def sometimes():
    return np.random.randn(500).sum() if np.random.rand() < 0.3 else 0


SOUND = {
    "augments": lambda: Ordered(lambda: range(SIZE), functools.partial(lambda noise: sum(noise()), Noise())),
    "augments some rows": lambda: Ordered(lambda: range(SIZE), sometimes),
    "seeds itself": lambda: Ordered(seeds_itself),
    "shared seeds": lambda: Ordered(lambda: current_seeds("shared").numpy().permutation(SIZE)),
    "samples with replacement": lambda: Ordered(lambda: (random.randrange(SIZE) for _ in range(SIZE))),
}


@pytest.mark.parametrize("kind", SOUND)
def test_property_a_sound_iterable_gets_no_warning_under_any_seed(kind):
    with seed_warnings() as said:
        counts = [
            len(rows_of(seed_loader(DataLoader(SOUND[kind](), 8, num_workers=2), seed))) for seed in range(6)
        ]
    assert said == [] and counts == [SIZE] * 6
