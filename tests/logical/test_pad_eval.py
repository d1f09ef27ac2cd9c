"""With pad_eval=False, validation and test count each sample once."""

import random

import pytest
from torch.utils.data import DataLoader, DistributedSampler, SubsetRandomSampler

from lightning_seeds.generators.generator_set import SearchContext
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.order.indices import Order
from tests.data import Draws
from tests.kit import Model, data, loader, on_ranks, seed_warnings, trainer


class Mean(Model):
    def test_step(self, batch, batch_idx):
        self.step("test", batch, batch_idx)
        self.log("index", batch[:, 0].mean(), sync_dist=True, on_step=True, on_epoch=True)


def measure(make, **plugin):
    with seed_warnings() as said:
        [metrics] = trainer({"seed": 1, **plugin}).test(module := Mean(), data(test=make), verbose=False)
    return metrics["index_epoch"], [[int(row[0]) for row in step.rows] for step in module.seen], said


def own_sampler():
    return DataLoader(dataset := Draws(13), 2, sampler=DistributedSampler(dataset, shuffle=False))


@pytest.mark.parametrize(
    ("devices", "make", "plugin"),
    [
        (3, loader(13, 2, shuffle=False), {}),
        (4, loader(13, 8, shuffle=False), {}),
        (3, own_sampler, {}),
        (2, loader(13, 2, shuffle=False), {"logical_ranks": 6}),
        (1, loader(13, 2, shuffle=False), {"logical_ranks": 4}),
    ],
)
def test_a_metric_is_that_of_the_samples(devices, make, plugin):
    runs = on_ranks(devices, lambda: (measure(make, **plugin, pad_eval=False), measure(make, **plugin)))
    means, batches, said = zip(*(once for once, _ in runs), strict=True)
    assert means == pytest.approx([6] * devices) and not any(said)
    assert sorted(index for own in batches for batch in own for index in batch) == list(range(13))
    assert len(set(map(len, batches))) == 1
    assert runs[0][1][0] != pytest.approx(6)


def test_too_few_samples_are_padded_with_a_warning():
    runs = on_ranks(3, lambda: measure(loader(2, 4, shuffle=False), pad_eval=False))
    assert [batches for _, batches, _ in runs] == [[[0]], [[1]], [[0]]]
    assert len(runs[0][2]) == 1 and "1 is counted twice" in runs[0][2][0]


@pytest.mark.parametrize("seed", range(200))
def test_any_loader_gives_all_ranks_as_many_steps_and_each_sample_once(seed):
    draw = random.Random(seed)
    size, batch_size, ranks = draw.randint(1, 40), draw.randint(1, 5), draw.randint(2, 7)
    batches = [list(range(n, min(size, n + batch_size))) for n in range(0, size, batch_size)]
    options = draw.choice(
        [
            {"batch_size": batch_size, "shuffle": draw.random() < 0.5},
            {"batch_size": batch_size, "sampler": SubsetRandomSampler(range(size))},
            {"batch_sampler": batches},
        ]
    )
    source, said = DataLoader(range(size), **options), []
    orders = [
        Order(source, lambda: SearchContext(Settings(seed)), LoaderId("val", "0", rank, ranks, pads=False))
        for rank in range(ranks)
    ]
    steps = [list(order.steps(0, 0, 0, said.append)) for order in orders]
    assert {len(own) for own in steps} == {len(order) for order in orders} == {len(steps[0])}
    assert all(1 <= len(step.indices) <= batch_size for own in steps for step in own)
    indices = sorted(index for own in steps for step in own for index in step.indices)
    assert set(indices) == set(range(size))
    assert len(indices) == max(size, ranks * len(steps[0])) and bool(said) == (len(indices) > size)
