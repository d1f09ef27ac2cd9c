import gc
import io
import itertools
import pickle
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

from lightning_seeds import SeedError, SeedWarning, current_seeds, seed_loader
from tests.data import Draws, Noise, StatefulStream, Stream, all_distinct, row, rows_of, values_of
from tests.kit import fit, loader

SHARED = {"dataset.rng": "shared"}


def test_it_gives_the_batches_of_a_trainer():
    batches = seed_loader(loader()(), 1)
    assert rows_of(batches) + rows_of(batches) == fit().rows()
    batches.set_epoch(0)
    assert rows_of(pickle.loads(pickle.dumps(batches))) == rows_of(batches) == fit().rows(epoch=0)


@pytest.mark.parametrize("case", range(60))
def test_property_ranks_partition_one_process_and_resume_anywhere(case):
    rng = random.Random(case)
    size, ranks, batch_size = rng.randint(1, 40), rng.randint(1, 5), rng.randint(1, 4)
    drop_last, kind = rng.random() < 0.3, rng.choice(["shuffle", "in order", "weighted"])

    def build(batch_size, **layout):
        sampler = WeightedRandomSampler([1] * size, size) if kind == "weighted" else None
        plain = DataLoader(Draws(size), batch_size, kind == "shuffle", sampler, drop_last=drop_last)
        return seed_loader(plain, case, **layout)

    single = [rows_of([batch]) for batch in build(batch_size * ranks)]
    shares = [build(batch_size, rank=rank, world_size=ranks) for rank in range(ranks)]
    steps = list(zip(*shares, strict=True))
    assert len(steps) == len(single) == len(shares[0])
    for step, expected in zip(steps, single, strict=True):
        assert len({len(batch) for batch in step}) == 1
        dealt = [tuple(r.tolist()) for rows in zip(*step, strict=True) for r in rows]
        assert dealt[: len(expected)] == expected and len(dealt) - len(expected) < ranks
    assert not steps or all_distinct(values_of(r for step in steps for r in rows_of(step)))

    done = rng.randint(0, len(single))
    first, second = build(batch_size, rank=ranks - 1, world_size=ranks), build(batch_size * ranks)
    list(itertools.islice(first, done))
    second.load_state_dict(first.state_dict())
    assert [rows_of([batch]) for batch in second] == single[done:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cls", [Draws, Stream, StatefulStream])
def test_state_dict_resumes_within_a_later_epoch(cls, workers):
    def build():
        plain = DataLoader(cls(22), 3, shuffle=cls is Draws, num_workers=workers)
        return seed_loader(plain, 1, scopes=None if cls is Draws else SHARED)

    first = build()
    first.set_epoch(4)
    iterator = iter(first)
    list(itertools.islice(iterator, 5))
    buffer = io.BytesIO()
    torch.save(first.state_dict(), buffer)
    second = build()
    second.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    second.set_epoch(4)
    assert rows_of(second) == rows_of(iterator) and rows_of(second) == rows_of(first)


def test_a_state_that_does_not_fit_is_refused():
    first = seed_loader(loader()(), 1)
    next(iter(first))
    for other, message in [
        (seed_loader(loader()(), 2), "seed 1"),
        (seed_loader(loader(13)(), 1), "length 12"),
        (seed_loader(loader(12, 3)(), 1), "batch size"),
        (seed_loader(loader()(), 1, name="b"), "another loader"),
    ]:
        with pytest.raises(SeedError, match=message):
            other.load_state_dict(first.state_dict())


@pytest.mark.parametrize(
    "options",
    [{"stage": "fit"}, {"rank": 1}, {"rank": 2, "world_size": 2}, {"scopes": {"dataset.x": "off"}}],
    ids=str,
)
def test_bad_arguments(options):
    with pytest.raises(SeedError):
        seed_loader(loader()(), 1, **options)


def test_a_billion_samples_start_and_resume_without_listing_them():
    batches = seed_loader(DataLoader(Draws(10**9), 4, shuffle=True), 1)
    state = {**batches.state_dict(), "batches": 225_000_000}
    batches.load_state_dict(state)
    assert len(rows_of([next(iter(batches))])) == len(batches.dataset.loaded) == 4


def test_no_batching():
    assert rows_of(seed_loader(loader(batch_size=None)(), 1)) == rows_of(seed_loader(loader()(), 1))


class Keyed(Dataset):
    def __init__(self):
        self.noise = Noise()

    def __getitem__(self, key):
        return row(0, self.noise())


@pytest.mark.parametrize(
    "keys",
    [
        ["a", "b", "a"],
        [(1, 2), (2, 1), (1, 2)],
        [-1, 0, -1],
        [[0, 1], [0, 1], [2]],
        [object(), object(), object()],
    ],
)
def test_indices_of_any_kind(keys):
    def run(workers):
        return rows_of(seed_loader(DataLoader(Keyed(), None, sampler=keys, num_workers=workers), 1))

    assert run(0) == run(2) and all_distinct(values_of(run(0)))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_array_indices_are_the_same_samples(kind):
    def run(indices):
        return rows_of(seed_loader(DataLoader(Draws(), 2, sampler=indices), 1))

    assert run(kind([3, 1, 3])) == run([3, 1, 3])


def test_a_batch_sampler_passed_as_sampler_fetches_whole_batches():
    class Sliced(Keyed):
        def __len__(self):
            return 12

        def __getitem__(self, indices):
            return torch.stack([row(index, self.noise()) for index in indices])

    def run():
        return rows_of(
            seed_loader(
                DataLoader(Sliced(), None, sampler=BatchSampler(RandomSampler(range(12)), 4, False)), 1
            )
        )

    assert run() == run() and sorted(r[0] for r in run()) == list(range(12))


class Batched(Draws):
    def __getitems__(self, indices):
        self.calls = [*getattr(self, "calls", ()), len(indices)]
        return [self[index] for index in indices]


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: Subset(d, range(12))])
def test_getitems_that_draws_is_seeded_for_each_sample(wrap):
    def run(dataset, batch_size):
        return rows_of(seed_loader(DataLoader(wrap(dataset), batch_size), 1))

    with pytest.warns(SeedWarning, match="one index at a time"):
        assert run(Batched(), 4) == run(Batched(), 3) == run(Draws(), 4)


def test_getitems_that_pads_and_draws_is_told_the_fix():
    class Padding(Draws):
        def __getitems__(self, indices):
            return [torch.rand(1 + max(indices)) for _ in indices]

    with pytest.raises(SeedError, match="to pad or to mix"):
        list(seed_loader(DataLoader(Padding(), 4), 1))
    assert len(list(seed_loader(DataLoader(Padding(), 4), 1, scopes={"*": "worker"}))) == 3


def test_a_batch_size_that_changes_between_epochs():
    batches = seed_loader(loader()(), 1)
    list(batches)
    batches.batch_sampler.batch_size = 6
    assert [len(batch) for batch in batches] == [6, 6] and len(batches) == 2


def test_a_subset_with_string_keys_has_a_state():
    assert seed_loader(DataLoader(Subset(Keyed(), ["a", "b"])), 1).state_dict()["loaders"]["0"]["split"]


def test_getitems_keeps_whole_batches_if_it_draws_nothing_or_by_worker():
    class Quiet(Batched):
        def __getitem__(self, index):
            return row(index, [0])

    for dataset, scopes in ((Quiet(), None), (Batched(), {"*": "worker"})):
        list(seed_loader(DataLoader(dataset, 4), 1, scopes=scopes))
        assert dataset.calls == [4, 4, 4]


def test_getitems_that_draws_a_whole_batch_warns():
    class Stacked(Batched):
        def __getitems__(self, indices):
            return torch.stack(super().__getitems__(indices))

    with pytest.warns(SeedWarning, match="depend on batch size"):
        a, b = (rows_of(seed_loader(DataLoader(Stacked(), 4, collate_fn=lambda x: x), 1)) for _ in "ab")
    assert a == b and all_distinct(values_of(a))


class Mixing:
    def __init__(self):
        self.noise = Noise()

    def __call__(self, rows):
        return torch.stack([*rows, row(-1, self.noise()), row(-1, current_seeds().numpy().random(7))])


def test_collate_and_current_seeds():
    class Explicit(Draws):
        def __getitem__(self, index):
            return row(index, current_seeds().child("noise").numpy().random(7))

    def run(workers, batch_size=4):
        batches = seed_loader(DataLoader(Explicit(), batch_size, num_workers=workers, collate_fn=Mixing()), 1)
        return rows_of(batches) + rows_of(batches)

    assert run(0) == run(2) and all_distinct(values_of(run(0)))
    assert [r for r in run(0) if r[0] >= 0] == [r for r in run(0, 5) if r[0] >= 0]


def test_a_sample_reseeds_only_its_own_member():
    class Counting(random.Random):
        seeded = 0

        def seed(self, value=None):
            Counting.seeded += 1
            super().seed(value)

    members = [Draws(2) for _ in range(50)]
    for member in members:
        member.extra = Counting()
    Counting.seeded = 0
    nested = Subset(ConcatDataset([ConcatDataset(members[:20]), *members[20:]]), range(99, -1, -1))
    assert all_distinct(values_of(rows_of(seed_loader(DataLoader(nested, 8), 1)))) and Counting.seeded == 100


def replace_generator(worker):
    torch.utils.data.get_worker_info().dataset.transform.rng = np.random.default_rng(worker)


def test_a_generator_that_worker_init_fn_replaces_is_seeded():
    plain = loader(num_workers=2, worker_init_fn=replace_generator)()
    assert rows_of(seed_loader(plain, 1)) == rows_of(seed_loader(loader()(), 1))


def test_out_of_order_delivery_is_turned_off():
    plain = loader(num_workers=2)()
    plain.in_order = False
    with pytest.warns(SeedWarning, match="in_order=False"):
        assert rows_of(seed_loader(plain, 1)) == rows_of(seed_loader(loader()(), 1))


def test_pin_memory_keeps_the_batches():
    assert rows_of(seed_loader(loader(pin_memory=True)(), 1)) == rows_of(seed_loader(loader()(), 1))


class Forwarding(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize("cls", [DataLoader, Forwarding])
@pytest.mark.parametrize("dataset", [Draws, Stream])
@pytest.mark.parametrize(
    "wrap",
    [lambda plain: plain, lambda plain: seed_loader(plain, 1, scopes={"*.rng": "shared"})],
    ids=["stock", "seeded"],
)
def test_persistent_workers_end_with_the_loader_and_its_last_pass(wrap, dataset, cls, request, children):
    gc.disable()
    request.addfinalizer(gc.enable)
    batches = wrap(cls(dataset(), 2, num_workers=2, persistent_workers=True))
    count, last = sum(1 for _ in batches), iter(batches)
    next(last)
    del batches
    assert len(children()) == 2
    assert sum(1 for _ in last) == count - 1
    del last
    assert not children()
