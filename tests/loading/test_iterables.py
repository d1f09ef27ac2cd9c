import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info

from lightning_seeds import SeedError, SeedWarning, current_seeds, seed_loader
from tests.data import (
    Noise,
    SizedStream,
    StatefulStream,
    Stream,
    all_distinct,
    row,
    rows_of,
    shard,
    values_of,
)
from tests.kit import ddp, fit, seed_warnings

SHARED = {"scopes": {"dataset.rng": "shared"}}
WORKERS = [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


@pytest.mark.slow
@pytest.mark.parametrize("workers", WORKERS, ids=str)
@pytest.mark.parametrize("cls", [Stream, SizedStream, StatefulStream])
def test_each_row_comes_once_in_a_new_order_with_distinct_draws(cls, workers):
    def run(plugin):
        return ddp(2, lambda: DataLoader(cls(), 3, **workers), plugin=plugin)

    a, b = runs = run(SHARED)
    assert all(sorted(a.indices(epoch=e) + b.indices(epoch=e)) == list(range(24)) for e in (0, 1))
    assert a.indices(epoch=0) != a.indices(epoch=1) and all_distinct(values_of(a.rows() + b.rows()))
    assert runs == run(SHARED)


def test_stock_lightning_loses_rows_there():
    a, b = ddp(2, lambda: DataLoader(Stream(), 3, num_workers=2), plugin=False)
    assert sorted(a.indices(epoch=0) + b.indices(epoch=0)) != list(range(24))


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Stream, StatefulStream])
def test_persistent_and_spawned_workers_give_the_same(cls):
    def run(**options):
        batches = seed_loader(DataLoader(cls(), 5, **options), 1, **SHARED)
        return [rows_of(batches) for _ in range(3)]

    assert run(num_workers=2) == run(num_workers=2, persistent_workers=True)
    assert run() == run(
        num_workers=1, persistent_workers=True, multiprocessing_context="spawn" if cls is Stream else "fork"
    )


@pytest.mark.parametrize("drop_last", [False, True])
def test_uneven_workers_are_interleaved_as_in_a_stock_loader(drop_last):
    class Uneven(IterableDataset):
        def __iter__(self):
            worker = get_worker_info().id
            return (row(100 * worker + i, [0]) for i in range([7, 0, 2][worker]))

    plain = DataLoader(Uneven(), 2, num_workers=3, drop_last=drop_last)
    assert [b.tolist() for b in seed_loader(plain, 1)] == [b.tolist() for b in plain]


def test_an_own_generator_is_shared_until_declared_with_one_warning():
    with seed_warnings() as said:
        run = fit(lambda: DataLoader(Stream(), 3, num_workers=2))
    assert len(said) == 1 and "scopes={'dataset.rng': 'shared'}" in said[0]
    assert run == fit(lambda: DataLoader(Stream(), 3, num_workers=2), plugin=SHARED)


@pytest.mark.slow
def test_a_bare_star_never_moves_what_may_decide_order():
    with seed_warnings():
        run = fit(lambda: DataLoader(Stream(), 3, num_workers=2), plugin={"scopes": {"*": "worker"}})
    assert sorted(run.indices(epoch=0)) == list(range(24))


def test_order_and_augment_streams_stay_apart():
    def run(streams):
        rows = rows_of(seed_loader(DataLoader(Stream(), 3), 1, streams=streams, **SHARED))
        return [r[0] for r in rows], values_of(rows)

    base, order, augment = run({}), run({"order": 2}), run({"augment": 2})
    assert (order[0] != base[0], order[1] == base[1], augment[0] == base[0], augment[1] != base[1]) == (
        True,
    ) * 4


class Shuffler:
    def __init__(self):
        self.rng = random.Random()

    def __call__(self, items):
        return self.rng.sample(items, len(items))


class Helped(IterableDataset):
    def __init__(self):
        self.helper = Shuffler()

    def __iter__(self):
        mine, count = shard()
        return (row(i, [0]) for i in self.helper(range(24))[mine::count])


class SeedsItself(IterableDataset):
    """Seeds the global generator, then draws from it row after row before it shards."""

    def __iter__(self):
        random.seed(3)
        mine, count = shard()
        left = list(range(24))
        picks = (left.pop(random.randrange(len(left))) for _ in range(24))
        return (row(i, [0]) for i in itertools.islice(picks, mine, None, count))


@pytest.mark.parametrize("cls", [Helped, SeedsItself])
def test_no_guess_loses_a_row(cls):
    with seed_warnings():
        assert sorted(r[0] for r in rows_of(seed_loader(DataLoader(cls(), 2, num_workers=3), 1))) == list(
            range(24)
        )


class Endless(IterableDataset):
    def __init__(self):
        self.rng, self.epoch = np.random.default_rng(), -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        explicit, info = current_seeds().numpy(), get_worker_info()
        legacy = np.random.default_rng(info.seed) if info else explicit
        while True:
            yield row(self.epoch, [self.rng.random(), explicit.random(), legacy.random()])


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_an_endless_dataset_gets_the_epoch_and_fresh_draws(workers):
    options = {"plugin": {"scopes": {"dataset.rng": "worker"}}, "limit_train_batches": 4, "max_epochs": 3}
    a, b = ddp(2, lambda: DataLoader(Endless(), 2, **workers), **options)
    assert a.indices() == [0] * 8 + [1] * 8 + [2] * 8 and all_distinct(values_of(a.rows() + b.rows()))


def reseed_by_worker(worker):
    get_worker_info().dataset.rng = np.random.default_rng(worker)


def reseed_alike(worker):
    get_worker_info().dataset.rng = np.random.default_rng(0)


def test_what_worker_init_fn_reseeds_is_per_worker():
    a, b = ddp(
        2,
        lambda: DataLoader(Endless(), 2, num_workers=2, worker_init_fn=reseed_by_worker),
        limit_train_batches=4,
    )
    assert all_distinct(values_of(a.rows() + b.rows()))


def test_a_worker_init_fn_that_seeds_all_workers_alike_must_be_declared():
    plain = DataLoader(Stream(), 2, num_workers=2, worker_init_fn=reseed_alike)
    with pytest.raises(SeedError, match="same state in each worker"):
        rows_of(seed_loader(plain, 1))
    assert sorted(r[0] for r in rows_of(seed_loader(plain, 1, **SHARED))) == list(range(24))


def test_chained_members_are_not_linked():
    chained = ChainDataset([Stream(6, seed=0), Stream(6, seed=0)])
    assert all_distinct(
        values_of(
            rows_of(
                seed_loader(
                    DataLoader(chained, 4),
                    1,
                    scopes={"dataset.datasets[0].rng": "shared", "dataset.datasets[1].rng": "shared"},
                )
            )
        )
    )


def test_validation_on_the_same_dataset_does_not_move_training():
    shared = Stream()
    both = fit(
        lambda: DataLoader(shared, 4), lambda: DataLoader(shared, 4), plugin=SHARED, val_check_interval=2
    )
    assert both.steps() == fit(lambda: DataLoader(Stream(), 4), plugin=SHARED).steps()
    assert both.rows("val", 0) == both.rows("val", 1)


def test_a_generator_made_while_iterating_is_named():
    class Lazy(Stream):
        def __iter__(self):
            self.transform = Noise()
            return super().__iter__()

    with pytest.warns(SeedWarning, match="created or replaced while"):
        a, b = (rows_of(seed_loader(DataLoader(Lazy(), 4), 1, **SHARED)) for _ in "ab")
    assert a[4:] == b[4:]


class OwnIterator(IterableDataset):
    def __iter__(self):
        self.left = list(range(12))
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop(0)


def test_an_object_that_is_its_own_iterator_is_started_once():
    for plain in (DataLoader(OwnIterator(), 4), DataLoader(range(12), 4, sampler=OwnIterator())):
        assert [i for batch in itertools.islice(seed_loader(plain, 1), 9) for i in batch] == list(range(12))


def test_an_iterable_dataset_can_be_the_loader():
    class Batches(Stream):
        def __iter__(self):
            return (sample[None] for sample in super().__iter__())

    assert fit(Batches, plugin=SHARED).rows() == fit(lambda: DataLoader(Stream()), plugin=SHARED).rows()


class PythonShuffle(IterableDataset):
    def order(self):
        indices = list(range(24))
        random.shuffle(indices)
        return indices

    def __iter__(self):
        mine, count = shard()
        return (row(index, [0]) for index in self.order()[mine::count])


class NumpyShuffle(PythonShuffle):
    def order(self):
        return np.random.permutation(24)


class TorchShuffle(PythonShuffle):
    def order(self):
        return torch.randperm(24).tolist()


@pytest.mark.parametrize(
    ("cls", "name"), [(PythonShuffle, "python"), (NumpyShuffle, "numpy"), (TorchShuffle, "torch")]
)
def test_a_shuffle_with_a_global_generator_is_named_with_its_fix(cls, name):
    plain = DataLoader(cls(), 2, num_workers=2)
    with pytest.warns(SeedWarning, match=f"shuffles with global.{name}"):
        assert sorted(r[0] for r in rows_of(seed_loader(plain, 1))) != list(range(24))
    assert sorted(r[0] for r in rows_of(seed_loader(plain, 1, scopes={f"global.{name}": "shared"}))) == list(
        range(24)
    )
