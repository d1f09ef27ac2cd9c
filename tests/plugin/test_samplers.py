import random
from collections import Counter

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_seeds import SeedError
from tests.data import Draws, all_distinct, row, values_of
from tests.kit import ddp, fit, global_steps, loader, on_ranks, seed_warnings, warned
from tests.plugin.test_resume import InPlace


class Custom(Sampler):
    """Rotates by the epoch, and draws lazily from the global generator and from its own."""

    def __init__(self):
        self.rng, self.epoch = np.random.default_rng(), None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12

    def __iter__(self):
        yield self.epoch
        for _ in range(11):
            yield self.rng.integers(3) + random.randrange(3)


class Buckets:
    """A batch sampler whose batches must stay whole."""

    def __init__(self, count=6):
        self.rng, self.count = random.Random(), count

    def __len__(self):
        return self.count

    def __iter__(self):
        batches = [[2 * b, 2 * b + 1][: 1 + b % 2] for b in range(self.count)]
        self.rng.shuffle(batches)
        return iter(batches)


SAMPLERS = {
    "weighted": lambda: WeightedRandomSampler([0] * 9 + [1, 1, 8], 24),
    "replacement": lambda: RandomSampler(range(12), replacement=True, num_samples=18),
    "few": lambda: RandomSampler(range(12), num_samples=6, generator=torch.Generator()),
    "subset": lambda: SubsetRandomSampler([1, 3, 5, 7, 9, 11]),
    "custom": Custom,
}


@pytest.mark.slow
@pytest.mark.parametrize("plugin", [True, False], ids=["holds", "fails-without"])
@pytest.mark.parametrize("name", SAMPLERS)
def test_ranks_partition_the_draw_of_one_process(name, plugin):
    def train(batch_size, workers):
        sampler = SAMPLERS[name]()
        if name == "custom":
            sampler.set_epoch(0)
        return lambda: DataLoader(Draws(seed=0), batch_size, sampler=sampler, num_workers=workers)

    one, three = ddp(1, train(6, 0), plugin=plugin), ddp(3, train(2, 1), plugin=plugin)
    equal = global_steps(one) == global_steps(three)
    assert (equal and all_distinct(values_of(one[0].rows()))) == plugin


def test_samplers_keep_their_meaning():
    runs = {
        name: fit(lambda make=make: DataLoader(Draws(), 6, sampler=make()), max_epochs=3)
        for name, make in SAMPLERS.items()
    }
    weighted = Counter(runs["weighted"].indices())
    assert set(weighted) == {9, 10, 11} and weighted.total() == 72 and weighted[11] > 45
    assert len(runs["replacement"].indices(epoch=0)) == 18
    assert len(set(runs["few"].indices(epoch=0))) == 6
    assert sorted(runs["subset"].indices(epoch=1)) == [1, 3, 5, 7, 9, 11]
    assert [runs["custom"].indices(epoch=e)[0] for e in range(3)] == [0, 1, 2]
    assert all(run.indices(epoch=0) != run.indices(epoch=1) for run in runs.values())


@pytest.mark.parametrize("count", [6, 5])
def test_a_batch_sampler_is_sharded_in_whole_batches(count):
    def train():
        return DataLoader(Draws(), batch_sampler=Buckets(count))

    whole = [step.rows for step in fit(train, max_epochs=1).steps()]
    a, b = ddp(2, train, max_epochs=1)
    dealt = [step.rows for pair in zip(a.steps(), b.steps(), strict=True) for step in pair]
    assert dealt[:count] == whole and len(dealt) == 6
    assert all_distinct(values_of(a.rows() + b.rows()))


def test_a_stock_batch_sampler_equals_batch_size():
    def train():
        dataset = Draws()
        return DataLoader(dataset, batch_sampler=BatchSampler(RandomSampler(dataset), 2, False))

    assert ddp(2, train) == ddp(2, loader(12, 2))


@pytest.mark.parametrize("inject", [True, False])
def test_a_distributed_sampler_is_not_sharded_twice(inject):
    def train():
        dataset = Draws()
        return DataLoader(dataset, 2, sampler=DistributedSampler(dataset))

    assert ddp(2, train, use_distributed_sampler=inject) == ddp(2, loader(12, 2))


class Repeated(Sampler):
    """Gives each rank the same indices on purpose, for repeated augmentation."""

    def __init__(self):
        self.rank, self.num_replicas = torch.distributed.get_rank(), torch.distributed.get_world_size()

    def __len__(self):
        return 6

    def __iter__(self):
        return iter(range(6))


def test_a_sampler_that_shards_is_left_alone_and_its_ranks_draw_apart():
    def train():
        return DataLoader(Draws(), 2, sampler=Repeated())

    def undeclared():
        with seed_warnings() as said:
            fit(train)
        return said

    assert "the same indices" in on_ranks(2, undeclared)[0][0]
    a, b = ddp(2, train, plugin={"scopes": {"sampler": "shared"}})
    assert a.indices(epoch=0) == b.indices(epoch=0) == list(range(6))
    assert all_distinct(values_of(a.rows() + b.rows()))


def test_a_distributed_sampler_subclass_follows_the_seed():
    class Mine(DistributedSampler):
        pass

    def train():
        dataset = Draws(24)
        return DataLoader(dataset, 4, sampler=Mine(dataset))

    (a, b), (c, _) = ddp(2, train), ddp(2, train, seed=2)
    assert sorted(a.indices(epoch=1) + b.indices(epoch=1)) == list(range(24)) and a.indices() != c.indices()


def test_without_injection_each_rank_reads_all_of_its_own_dataset():
    a, b = ddp(2, loader(), use_distributed_sampler=False)
    assert sorted(a.indices(epoch=0)) == sorted(b.indices(epoch=0)) == list(range(12))
    assert all_distinct(values_of(a.rows() + b.rows()))


def test_an_unshuffled_training_loader_stays_in_order_with_one_warning():
    def job():
        with seed_warnings() as said:
            run = fit(loader(shuffle=False), reload_dataloaders_every_n_epochs=1)
        return run, said

    (a, warned), (b, _) = on_ranks(2, job)
    assert len(warned) == 1 and "shuffle=False" in warned[0]
    assert a.indices(epoch=1) == [0, 2, 4, 6, 8, 10] and b.indices(epoch=1) == [1, 3, 5, 7, 9, 11]


def test_datasets_of_different_length_are_refused_on_all_ranks():
    errors = on_ranks(2, lambda: fit(lambda: loader(12 + torch.distributed.get_rank())()), errors=True)
    assert all(isinstance(e, SeedError) and "use_distributed_sampler=False" in str(e) for e in errors)


def test_a_sampler_that_draws_in_set_epoch_and_len_is_alike_on_all_ranks():
    def train(batch_size):
        return lambda: DataLoader(Draws(), batch_size, sampler=InPlace())

    assert global_steps(ddp(2, train(2), max_epochs=3)) == global_steps(ddp(1, train(4), max_epochs=3))


@pytest.mark.parametrize("hook", ["on_train_epoch_start", "on_train_epoch_end", "on_validation_end"])
def test_a_hook_that_reshuffles_the_dataset_is_alike_on_all_ranks(hook):
    items = [row(index, [0] * 7) for index in range(12)]
    callback = L.callbacks.LambdaCallback(**{hook: lambda *args: random.shuffle(items)})
    a, b = ddp(2, lambda: DataLoader(items, 2, shuffle=True), loader(shuffle=False), callbacks=[callback])
    assert sorted(a.indices(epoch=1) + b.indices(epoch=1)) == list(range(12))


class Hidden(Sampler):
    def __len__(self):
        return 6

    def __iter__(self):
        return iter(range(torch.distributed.get_rank(), 12, 2))


@pytest.mark.parametrize("stage", ["train", "val"])
def test_a_sampler_that_differs_by_rank_is_never_sharded_in_silence(stage):
    options = {stage: lambda: DataLoader(Draws(), 2, sampler=Hidden())}
    errors = on_ranks(2, lambda: fit(**options), errors=True)
    assert all(isinstance(e, SeedError) and "use_distributed_sampler=False" in str(e) for e in errors)
    a, b = ddp(2, **options, use_distributed_sampler=False)
    assert sorted(a.indices(stage, 0) + b.indices(stage, 0)) == list(range(12))


@pytest.mark.parametrize(
    ("train", "scopes"),
    [
        (lambda: DataLoader(Draws(), 4, sampler=SAMPLERS["few"]()), {}),
        (loader(generator=torch.Generator()), {}),
        (loader(), {"sampler": "rank"}),
    ],
)
def test_without_injection_each_rank_can_have_its_own_order(train, scopes):
    a, b = ddp(2, train, use_distributed_sampler=False, plugin={"scopes": scopes})
    assert a.indices() != b.indices()


class Pairs(Sampler):
    """Gives the two samples of each class one after the other."""

    def __len__(self):
        return 20

    def __iter__(self):
        return (2 * pair + member for pair in torch.randperm(10).tolist() for member in (0, 1))


class Weights(WeightedRandomSampler):
    """Its order is still torch's."""

    def __init__(self):
        super().__init__([1] * 20, 20)


def batches(runs):
    """In the order of the steps, and within a step in that of the ranks."""
    steps = zip(*(run.steps() for run in runs), strict=True)
    return [[int(row[0]) for row in step.rows] for ranks in steps for step in ranks]


@pytest.mark.parametrize("sampler", [Pairs, lambda: list(range(20))], ids=["a class", "a list"])
def test_each_rank_gets_a_batch_that_the_users_sampler_has_arranged(sampler):
    def train():
        return DataLoader(Draws(20), 4, sampler=sampler())

    one = batches([fit(train, max_epochs=1)])
    two = batches(ddp(2, train, max_epochs=1))
    assert two == [*one[:4], one[4][:2], one[4][2:]]  # the last step is shared out evenly
    assert batches([fit(train, max_epochs=1, plugin={"logical_ranks": 2})]) == two


def test_torchs_own_order_and_an_evaluation_stay_interleaved():
    def train():
        return DataLoader(Draws(20), 2, sampler=Weights())

    def val():
        return DataLoader(Draws(20), 2, sampler=Pairs())

    one, (first, _) = fit(train, val, max_epochs=1), ddp(2, train, val, max_epochs=1)
    assert all(first.indices(stage) == one.indices(stage)[::2] for stage in ("train", "val"))


def test_a_list_of_indices_stays_beside_the_unshuffled_loader_that_it_is_read_with():
    def train():
        return [DataLoader(Draws(), 2, sampler=list(range(12))), DataLoader(Draws(), 2)]

    runs, _ = warned(2, train)
    assert all(batch[:2] == batch[2:] for batch in batches(runs))


class Groups(BatchSampler):
    def __init__(self, arrange):
        super().__init__(SequentialSampler(range(24)), 2, False)
        self.arrange, self.epoch = arrange, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(self.arrange(list(super().__iter__()), self.epoch))


@pytest.mark.parametrize(
    ("arrange", "epochs", "warnings"),
    [
        (lambda groups, epoch: np.random.permutation(groups).tolist(), 2, 0),
        (lambda groups, epoch: random.Random(epoch).sample(groups, 12), 2, 0),
        (lambda groups, epoch: groups, 1, 1),
        (lambda groups, epoch: groups[::-1], 2, 1),
    ],
    ids=["a global generator", "its own seed", "in order", "one order in all epochs"],
)
def test_a_batch_sampler_is_told_of_its_order_only_if_it_does_not_shuffle(arrange, epochs, warnings):
    _, said = warned(2, lambda: DataLoader(Draws(24), batch_sampler=Groups(arrange)), max_epochs=epochs)
    assert len(said) == warnings and all("takes the indices in order" in text for text in said)
