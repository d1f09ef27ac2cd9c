import itertools

import pytest
import torch
from torch.utils.data import DataLoader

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


def test_one_batch_for_one_resumes_by_loading_one_skipped_batch():
    first, second = (seed_loader(Jitters(Draws(), 4), 1) for _ in "ab")
    batches = iter(first)
    next(batches), next(batches)
    second.load_state_dict(first.state_dict())
    assert len(rows_of(second)) == 4 and second.dataset.loaded == list(range(4, 12))


def test_an_iter_that_bypasses_the_loader_warns_or_is_refused():
    with pytest.warns(SeedWarning, match="never calls DataLoader.__iter__"):
        assert len(rows_of(seed_loader(Bypasses(Draws(), 4), 1))) == 12
    with pytest.raises(SeedError, match="cannot be dealt out"):
        rows_of(seed_loader(Bypasses(Draws(), 4), 1, rank=0, world_size=2))


def test_an_override_of_len_alone_counts():
    class Short(DataLoader):
        def __len__(self):
            return 2

    assert len(fit(lambda: Short(Draws(), 2)).steps()) == 4
