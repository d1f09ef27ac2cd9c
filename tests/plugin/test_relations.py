"""What the user's seeds relate stays related: loaders in step, twins parted, ranks apart."""

import pickle
import random

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from lightning_seeds import SeededDataModule, SeedTree, replay, seed_loader
from tests.data import Draws, all_distinct, row, rows_of, values_of
from tests.kit import Model, data, ddp, fit, loader, rank, warned
from tests.plugin.test_resume import failures_from_every_checkpoint

both = pytest.mark.parametrize("plugin", [True, False], ids=["holds", "holds-without"])
SHARED = {"scopes": {"dataset.rng": "shared"}}


def generator(seed=0):
    return torch.Generator().manual_seed(seed)


class Flips(Dataset):
    def __init__(self, seed=None):
        self.transform = random.Random(seed).random

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return row(index, [self.transform()])


class OwnSampler:
    def __init__(self):
        self.rng = np.random.default_rng(3)

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(self.rng.permutation(12).tolist())


class Subclassed(DistributedSampler):
    pass


class Shuffled(IterableDataset):
    def __init__(self, seed=0):
        self.rng = random.Random(seed)

    def __len__(self):
        return 12

    def __iter__(self):
        yield from (row(index, [0]) for index in self.rng.sample(range(12), 12))


def each(make):
    return lambda: [make() for _ in "xy"]


def one_sampler(make):
    return lambda: [DataLoader(Flips(), 4, sampler=sampler) for sampler in [make()] * 2]


PAIRS = {
    "equal generators": each(lambda: DataLoader(Flips(), 4, shuffle=True, generator=generator())),
    "weighted": each(
        lambda: DataLoader(Flips(), 4, sampler=WeightedRandomSampler([1] * 12, 12, generator=generator()))
    ),
    "own samplers": each(lambda: DataLoader(Flips(), 4, sampler=OwnSampler())),
    "equal integer seeds": each(lambda: DataLoader(Flips(), 4, sampler=Subclassed(range(12), 1, 0, seed=5))),
    "one DistributedSampler": one_sampler(lambda: DistributedSampler(range(12), 1, 0)),
    "one subclass of it": one_sampler(lambda: Subclassed(range(12), 1, 0)),
    "iterables": each(lambda: DataLoader(Shuffled(), 4)),
}


def halves(run, column=0):
    """One column of the first loader's rows, and of the second's."""
    pairs = [(step.rows[: len(step.rows) // 2], step.rows[len(step.rows) // 2 :]) for step in run.steps()]
    return [[r[column] for rows in side for r in rows] for side in zip(*pairs, strict=True)]


@both
@pytest.mark.parametrize("kind", PAIRS)
def test_paired_loaders_stay_in_step_in_a_new_order_each_epoch(kind, plugin):
    inputs, targets = halves(fit(PAIRS[kind], plugin=plugin and (SHARED if kind == "iterables" else True)))
    assert inputs == targets and inputs[:12] != inputs[12:]


def test_one_random_sampler_pairs_them_as_stock_lightning_does_under_ddp():
    train = one_sampler(lambda: RandomSampler(range(12)))
    for run in (fit(train), *ddp(2, train), *ddp(2, train, plugin=False)):
        inputs, targets = halves(run)
        assert inputs == targets


def test_the_first_of_a_pair_keeps_its_draws_and_the_pair_resumes_and_replays():
    train = PAIRS["equal generators"]
    run = fit(train)
    assert [step.rows[:4] for step in run.steps()] == [s.rows for s in fit(lambda: train()[:1]).steps()]
    assert failures_from_every_checkpoint(pattern="*batch_end*", train=train) == [[]]
    [batch] = replay(data(train=train), seed=1, step=4)
    assert rows_of(batch.data) == run.steps()[4].rows


def test_a_hook_that_is_called_by_hand_pairs_them_too():
    L.seed_everything(1)
    inputs, targets = data(True, train=PAIRS["equal generators"]).train_dataloader()
    assert [r[0] for r in rows_of(inputs)] == [r[0] for r in rows_of(targets)]


@both
@pytest.mark.parametrize("shuffle", [True, False])
def test_equal_generators_in_their_transforms_stay_in_step_too(shuffle, plugin):
    train = each(lambda: DataLoader(Flips(seed=7), 4, shuffle, generator=generator()))
    images, masks = halves(fit(train, plugin=plugin), column=1)
    assert images == masks and all_distinct(images)


def test_they_do_under_samplers_with_an_order_of_their_own_too():
    images, masks = halves(fit(each(lambda: DataLoader(Flips(seed=7), 4, sampler=[5, 3, 8, 1]))), column=1)
    assert images == masks and all_distinct(images)


def one_generator():
    shared = generator()
    return [DataLoader(Flips(), 4, shuffle=True, generator=shared) for _ in "xy"]


def other_seeds():
    return [DataLoader(Flips(), 4, shuffle=True, generator=generator(seed)) for seed in (0, 1)]


@both
@pytest.mark.parametrize("train", [one_generator, other_seeds])
def test_loaders_that_are_not_in_step_stay_apart(train, plugin):
    first, second = halves(fit(train, plugin=plugin))
    assert first != second


def test_paired_workers_that_draw_from_the_globals_are_warned_about():
    train = each(lambda: DataLoader(Draws(), 4, shuffle=True, generator=generator(), num_workers=1))
    [run], [text] = warned(1, train)
    assert (
        "scopes={'global': 'sample'}" in text and fit(train, plugin={"scopes": {"global": "sample"}}) == run
    )


class Views(Dataset):
    def __init__(self, seeds):
        self.rngs = [np.random.default_rng(seed) for seed in seeds]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return row(index, [rng.random() for rng in self.rngs])


class StreamedViews(IterableDataset):
    def __init__(self, seeds):
        self.transform = Views(seeds)
        self.rngs = self.transform.rngs

    def __iter__(self):
        return (self.transform[index] for index in range(8))


def pattern(values):
    return [values.index(value) for value in values]


@both
@pytest.mark.parametrize("cls", [Views, StreamedViews])
@pytest.mark.parametrize(
    ("built", "offsets", "expected"),
    [
        ((0, 0, 0), (0, 1, 2), [0, 1, 2]),
        ((0, 0, 0), (0, 1, 1), [0, 1, 1]),
        ((0, 0, 0), (0, 0, 0), [0, 0, 0]),
        ((0, 1, 2), (0, 0, 1), [0, 0, 2]),
    ],
)
def test_a_worker_init_fn_decides_which_are_twins(built, offsets, expected, cls, plugin):
    def init(worker):
        info = get_worker_info()
        info.dataset.rngs[:] = [np.random.default_rng([info.seed, offset]) for offset in offsets]

    rows = fit(lambda: DataLoader(cls(built), 4, num_workers=2, worker_init_fn=init), plugin=plugin).rows()
    assert all(pattern(r[1:]) == expected for r in rows) and all_distinct(r[1] for r in rows)


class Sampling(IterableDataset):
    def __init__(self, rng):
        self.rng = rng

    def __iter__(self):
        while True:
            is_torch = isinstance(self.rng, torch.Generator)
            yield row(0, [torch.rand((), generator=self.rng).item() if is_torch else self.rng.random()])


def used(rng):
    rng.shuffle(list(range(3000)))
    return rng


BY_RANK = {
    "Generator": np.random.default_rng,
    "spawned": lambda seed: np.random.default_rng(1).spawn(50)[seed],
    "RandomState": np.random.RandomState,
    "Random": random.Random,
    "Random from a text, drawn from": lambda seed: used(random.Random(f"rank {seed}")),
    "torch": generator,
    "SeedTree": lambda seed: SeedTree(0).child(seed).numpy(),
}


@pytest.mark.parametrize("kind", BY_RANK)
def test_an_iterables_generator_that_is_seeded_by_rank_stays_apart(kind):
    a, b = ddp(2, lambda: DataLoader(Sampling(BY_RANK[kind](42 + rank())), 2), limit_train_batches=2)
    assert all_distinct(values_of(a.rows() + b.rows()))


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_one_that_the_system_seeded_on_each_rank_is_still_shared(make):
    class Early(L.LightningDataModule):
        def setup(self, stage):
            self.rng = make()

        def train_dataloader(self):
            return DataLoader(Sampling(self.rng), 2)

    (a, b), [text] = warned(2, datamodule=Early, limit_train_batches=2)
    assert a.rows() == b.rows() and "all ranks and workers share" in text


def test_ranks_that_were_given_one_seed_stay_together():
    a, peer, b = ddp(3, lambda: DataLoader(Sampling(random.Random(rank() // 2)), 2), limit_train_batches=2)
    assert a.rows() == peer.rows() != b.rows()


def test_a_samplers_generator_that_is_seeded_by_rank_stays_apart():
    def train():
        sampler = OwnSampler()
        sampler.rng = np.random.default_rng(rank())
        return DataLoader(Draws(), 4, sampler=sampler)

    a, b = ddp(2, train, use_distributed_sampler=False)
    assert a.indices() != b.indices()


SEEDERS = {"torch": torch.manual_seed, "numpy": np.random.seed, "python": random.seed}


class Latents(Model):
    def on_validation_epoch_end(self):
        self.hooks.append(
            {"torch": torch.rand(()).item(), "numpy": np.random.rand(), "python": random.random()}
        )


@pytest.mark.parametrize(
    ("hook", "library"),
    [
        *(("on_fit_start", library) for library in SEEDERS),
        *(
            (hook, "torch")
            for hook in ("setup", "on_train_start", "on_train_epoch_start", "on_validation_start")
        ),
    ],
)
def test_a_global_generator_that_is_seeded_by_rank_stays_apart_between_steps_and_no_other(hook, library):
    seeding = L.callbacks.LambdaCallback(**{hook: lambda *_, **__: SEEDERS[library](1 + rank())})
    runs = ddp(2, val=loader(4, 2, shuffle=False), model=Latents, callbacks=[seeding])
    a, b = ([hook for hook in run.hooks if isinstance(hook, dict)] for run in runs)
    assert [{name for name in x if x[name] != y[name]} for x, y in zip(a, b, strict=True)] == [{library}] * 2


def test_a_seed_by_rank_from_an_earlier_epoch_still_counts_after_a_resume():
    def once(trainer, module):
        return trainer.current_epoch or torch.manual_seed(rank())

    class Once(Model):
        def configure_callbacks(self):
            return L.callbacks.LambdaCallback(on_train_epoch_start=once)

    assert failures_from_every_checkpoint(2, "0[3-9]-*_end.ckpt", train=loader(12, 2), model=Once) == [[], []]


@pytest.mark.parametrize(
    ("make", "warnings"), [(np.random.default_rng, 1), (lambda: np.random.default_rng(rank()), 0)]
)
def test_rows_that_each_rank_draws_in_a_hook_with_no_seed_are_warned_about(make, warnings):
    def train():
        return DataLoader(torch.from_numpy(make().random((8, 5))), 4)

    assert len(warned(2, train, use_distributed_sampler=False)[1]) == warnings


def test_a_rank_that_has_only_drawn_more_is_not_apart():
    def draw(*_):
        return [(torch.rand(9), np.random.rand(2000), random.random()) for _ in range(rank())]

    callbacks = [L.callbacks.LambdaCallback(on_fit_start=draw)]
    a, b = ddp(2, val=loader(4, 2, shuffle=False), model=Latents, callbacks=callbacks)
    assert a.hooks == b.hooks


@pytest.mark.parametrize("callback", [True, False])
def test_a_seed_by_rank_in_a_seeded_setup_outlasts_it(callback):
    class Source(SeededDataModule):
        def setup(self, stage):
            torch.manual_seed(42 + rank())

        def train_dataloader(self):
            return loader()()

    a, b = ddp(2, datamodule=Source, plugin=callback, use_distributed_sampler=False)
    assert a.hooks != b.hooks and a.indices() != b.indices()


def peers():
    dataset = Draws()
    return DataLoader(dataset, 2, sampler=DistributedSampler(dataset, num_replicas=1, rank=0))


def test_ranks_that_a_sampler_makes_peers_get_a_warning_whose_line_gives_them_equal_draws():
    class Layout(DDPStrategy):
        distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}

    (a, b), [text] = warned(2, peers)
    assert a.indices() == b.indices() and "ranks 0 and 1" in text and "distributed_sampler_kwargs" in text
    a, b = ddp(2, peers, strategy=Layout())
    assert a.seen == b.seen


def test_the_same_indices_into_each_ranks_own_rows_make_no_peers():
    def train():
        dataset = torch.rand(12, 5) + rank()
        return DataLoader(dataset, 2, sampler=DistributedSampler(dataset, num_replicas=1, rank=0))

    a, b = ddp(2, train)
    assert set(a.rows()).isdisjoint(b.rows())


class Group:
    def __init__(self, first):
        self.members = [first, first + 1]


class ByGroup(Dataset):
    def __getitem__(self, group):
        return torch.stack([row(member, [0]) for member in group.members])


@pytest.mark.parametrize(
    ("stride", "dealt", "expected"),
    [(2, False, []), (0, False, ["same indices"]), (2, True, ["another order"])],
)
def test_indices_that_are_objects_are_compared_by_what_they_hold(stride, dealt, expected):
    def train():
        return DataLoader(ByGroup(), None, sampler=[Group(4 * k + stride * rank()) for k in range(6)])

    _, said = warned(2, train, use_distributed_sampler=dealt)
    assert len(said) == len(expected) and all(
        words in text for words, text in zip(expected, said, strict=True)
    )


class MultiScale(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch * 0 + random.random()


def test_a_loader_subclass_that_draws_on_several_ranks_gets_a_warning_whose_line_settles_it():
    def train():
        return MultiScale(Draws(), 2, shuffle=True)

    (a, b), [text] = warned(2, train)
    assert a.rows() != b.rows() and "scopes={'loader.global.python': 'shared'}" in text
    a, b = ddp(2, train, plugin={"scopes": {"loader.global.python": "shared"}})
    assert a.rows() == b.rows() and warned(1, train)[1] == []


class SortedBatches(BatchSampler):
    def __iter__(self):
        return map(sorted, super().__iter__())


@pytest.mark.parametrize(
    ("inner", "scopes", "warnings"),
    [(SequentialSampler, {}, 1), (SequentialSampler, {"batch_sampler": "shared"}, 0), (RandomSampler, {}, 0)],
)
def test_a_batch_sampler_that_lightning_would_have_shuffled(inner, scopes, warnings):
    def train():
        return DataLoader(Draws(), batch_sampler=SortedBatches(inner(range(12)), 2, False))

    assert len(warned(2, train, plugin={"scopes": scopes})[1]) == warnings


def test_a_paired_loader_stays_paired_in_a_pickle():
    L.seed_everything(1)
    _, targets = data(True, train=PAIRS["own samplers"]).train_dataloader()
    copied = pickle.loads(pickle.dumps(targets))
    alone = seed_loader(PAIRS["own samplers"]()[0], 1)
    assert [r[0] for r in rows_of(copied)] == [r[0] for r in rows_of(alone)]
