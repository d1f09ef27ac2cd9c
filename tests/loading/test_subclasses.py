import itertools

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_seeds import SeedError, SeedWarning, seed_loader
from tests.data import Draws, all_distinct, rows_of, values_of
from tests.kit import ddp, fit, loader
from tests.plugin.test_resume import failures_from_every_checkpoint


class OwnConstructor(DataLoader):
    def __init__(self, size, batch_size):
        super().__init__(Draws(size), batch_size, shuffle=True)


class Jitters(DataLoader):
    def __iter__(self):
        assert type(self.dataset) is Draws
        for batch in super().__iter__():
            batch[:, 1] += torch.rand(len(batch))
            yield batch


class ReadsAhead(DataLoader):
    def __iter__(self):
        for batch, _ in itertools.pairwise(itertools.chain(super().__iter__(), [None])):
            yield batch


class Twice(DataLoader):
    def __len__(self):
        return 2 * super().__len__()

    def __iter__(self):
        yield from super().__iter__()
        yield from super().__iter__()


class Bypasses(DataLoader):
    def __iter__(self):
        return (self.collate_fn([self.dataset[i] for i in batch]) for batch in self.batch_sampler)


def test_a_subclass_is_not_built_again():
    assert ddp(2, lambda: OwnConstructor(12, 2)) == ddp(2, loader(12, 2))


@pytest.mark.parametrize("cls", [Jitters, ReadsAhead, Twice])
def test_its_own_iter_runs_seeded_sharded_and_resumable(cls):
    def train(workers=0):
        return lambda: cls(Draws(), 3, shuffle=True, num_workers=workers)

    a, b = ddp(2, train(), plugin={"scopes": {"loader.global": "rank"}})
    assert sorted(a.indices(epoch=0) + b.indices(epoch=0)) == sorted(list(range(12)) * (1 + (cls is Twice)))
    assert all_distinct(values_of(a.rows() + b.rows())) and fit(train()) == fit(train(2))
    assert failures_from_every_checkpoint(pattern="*batch_end*", train=train()) == [[]]


class Maps(DataLoader):
    def __iter__(self):
        return map(torch.clone, super().__iter__())


@pytest.mark.parametrize(("cls", "first_loaded"), [(Maps, 4), (Jitters, 0)])
def test_a_resume_skips_batches_unless_iter_is_a_generator(cls, first_loaded):
    first, second = (seed_loader(cls(Draws(), 4), 1) for _ in "ab")
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert rows_of(second) == rows_of(batches) and second.dataset.loaded == list(range(first_loaded, 12))


class Counts(DataLoader):
    def __iter__(self):
        for number, batch in enumerate(super().__iter__()):
            yield batch + 100 * (number // 2)


class Endless(IterableDataset):
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield torch.tensor([float(self.position)])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("dataset", [Draws, Endless])
@pytest.mark.parametrize("done", [1, 3, 4])
def test_a_generator_gets_its_counter_back_in_a_later_epoch(dataset, done):
    first, second = (seed_loader(Counts(dataset(), 2), 1) for _ in "ab")
    list(itertools.islice(first, 5))
    batches = iter(first)
    list(itertools.islice(batches, done))
    second.load_state_dict(first.state_dict())
    assert rows_of(itertools.islice(second, 2)) == rows_of(itertools.islice(batches, 2))


class Counting(Dataset):
    reads = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([index, self.reads])

    def state_dict(self):
        return {"reads": self.reads}

    def load_state_dict(self, state):
        self.reads = state["reads"]


def test_a_fast_forward_that_moves_a_restored_dataset_is_reported():
    first, second = (seed_loader(Counts(Counting(), 2), 1) for _ in "ab")
    list(itertools.islice(first, 3))
    second.dataset.load_state_dict(first.dataset.state_dict())
    second.load_state_dict(first.state_dict())
    with pytest.warns(SeedWarning, match="came out differently"):
        next(iter(second))


def test_an_iter_that_bypasses_the_loader_warns_or_is_refused():
    with pytest.warns(SeedWarning, match="never calls DataLoader.__iter__"):
        assert len(rows_of(seed_loader(Bypasses(Draws(), 4), 1))) == 12
    with pytest.raises(SeedError, match="cannot be sharded"):
        rows_of(seed_loader(Bypasses(Draws(), 4), 1, rank=0, world_size=2))


def test_an_override_of_len_alone_counts():
    class Short(DataLoader):
        def __len__(self):
            return 2

    assert len(fit(lambda: Short(Draws(), 2)).steps()) == 4
