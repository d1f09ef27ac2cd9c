"""The loader is the user's, and Lightning iterates what it holds."""

import contextlib
import copy
import functools
import gc
import itertools

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset, RandomSampler
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

from lightning_seeds import SeedWarning, seed_loader
from tests.data import Draws, Stream, all_distinct, row, rows_of, values_of
from tests.kit import Model, assert_continues, ddp, fit, global_steps, loader, trainer, warned
from tests.plugin.test_resume import SHARED, SaveEverywhere, failures_from_every_checkpoint

both = pytest.mark.parametrize("plugin", [True, False], ids=["holds", "holds-without"])


class Curriculum(DataLoader):
    level = 0

    def harder(self):
        self.level += 1

    def __iter__(self):
        return (batch * 0 + self.level for batch in super().__iter__())


@both
def test_a_hook_gets_the_users_class_with_its_methods_and_attributes(plugin):
    own = Curriculum(Draws(), 4)

    class Raising(Model):
        def on_train_epoch_end(self):
            assert isinstance(self.trainer.train_dataloader, Curriculum)
            assert issubclass(type(self.trainer.val_dataloaders), Curriculum)
            self.trainer.train_dataloader.harder()

    run = fit(lambda: own, lambda: Curriculum(Draws(), 4), model=Raising, plugin=plugin)
    assert run.indices() == [0] * 12 + [1] * 12 and own.level == 2


def test_so_does_a_loader_that_is_no_dataloader():
    dataset = Stream()
    seeded = seed_loader(dataset, 1, **SHARED)
    seeded.size = 5
    assert isinstance(seeded, Stream) and len(rows_of(seeded)) == dataset.size == 5


def test_del_runs_once_when_the_users_own_object_goes():
    calls = []

    class Closing(Curriculum):
        def __del__(self):
            calls.append(len(self.dataset.loaded))

    own = Closing(Draws(), 4)
    fit(lambda own=own: own)
    gc.collect()
    assert calls == []
    del own
    fit()  # Lightning's caches hold the last run
    gc.collect()
    assert calls == [24]


class Shifted:
    def __init__(self, inner):
        self.inner, self.size = inner, len(inner)

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.inner) + 100


class WrapsIterator(DataLoader):
    def _get_iterator(self):
        return Shifted(super()._get_iterator())


class BuildsIterator(DataLoader):
    def _get_iterator(self):
        return _SingleProcessDataLoaderIter(self)


def test_an_iterator_that_wraps_torchs_gets_seeded_batches_on_any_layout():
    def train(size, **options):
        return lambda: WrapsIterator(Draws(), size, shuffle=True, **options)

    run = fit(train(4))
    assert run.rows() == [tuple(value + 100 for value in r) for r in fit().rows()]
    assert global_steps(ddp(2, train(2, num_workers=1, persistent_workers=True))) == global_steps([run])
    assert failures_from_every_checkpoint(train=train(4)) == [[]]


def test_a_state_of_release_0_1_0_for_such_a_loader_goes_on_as_it_began():
    def plain():
        made = WrapsIterator(Draws(), 4, shuffle=True)
        vars(made).pop("__dataset", None)  # Lightning goes on adding it once any test's hook has raised
        return made

    def opaque():  # how that release read it
        return seed_loader(plain(), 1, streams={"loader.dataset": 1})

    with pytest.warns(SeedWarning, match="iterator of its own"):
        first = opaque()
    next(batches := iter(first))
    state = {**first.state_dict(), "streams": {}}
    del state["loaders"]["0"]["is_opaque"]
    second = seed_loader(plain(), 1)
    second.load_state_dict(state)
    assert rows_of(second) == rows_of(batches)


def test_a_pattern_that_release_0_1_0_printed_for_such_a_loader_still_matches():
    plugin = {"scopes": {"loader.__dataset.transform.rng": "shared"}}
    [run], said = warned(1, lambda: WrapsIterator(Draws(), 4), plugin=plugin)
    assert len(run.rows()) == 24 and "iterator of its own" in said[0]


def test_an_iterator_of_the_loaders_own_gets_its_share_with_a_warning():
    (a, b), [text] = warned(2, lambda: BuildsIterator(Draws(), 2, shuffle=True))
    assert "iterator of its own" in text and a.indices(epoch=0) != a.indices(epoch=1)
    assert sorted(a.indices(epoch=1) + b.indices(epoch=1)) == list(range(12))


class OwnGenerator(DataLoader):
    def __iter__(self):
        return (batch * 0 + torch.rand((), generator=self.generator) for batch in super().__iter__())


def test_the_loaders_generator_is_seeded_alike_on_all_ranks_and_across_a_resume():
    def train():
        return OwnGenerator(Draws(), 2, shuffle=True, generator=torch.Generator().manual_seed(3))

    a, b = ddp(2, train)
    assert a.rows() == b.rows() and all_distinct(step.rows[0] for step in a.steps())
    assert failures_from_every_checkpoint(pattern="*batch_end*", train=train) == [[]]


class Forever:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class KeepsIterator(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        vars(self).update(batch_sampler=Forever(self.batch_sampler), running=None)

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        self.running = self.running or super().__iter__()
        return (next(self.running) for _ in range(len(self)))


@pytest.mark.parametrize("checkpoint", ["03-epoch_end", "05-batch_end"])
def test_a_loader_that_keeps_its_iterator_works_and_its_resume_says_that_it_is_not_exact(
    checkpoint, children
):
    def train():
        return KeepsIterator(Draws(), 4, shuffle=True, num_workers=1)

    run = fit(train, callbacks=[SaveEverywhere()])
    assert sorted(run.indices(epoch=1)) == list(range(12)) and all_distinct(values_of(run.rows()))
    assert not children()
    _, [text] = warned(1, train, ckpt=f"all/{checkpoint}.ckpt")
    assert "one iterator in each epoch" in text


class OneCorrupt(Draws):
    def __getitem__(self, index):
        if index == 5:
            raise OSError("corrupt")
        return super().__getitem__(index)


class CorruptStream(IterableDataset):
    def __iter__(self):
        return map(OneCorrupt().__getitem__, range(12))


class Skipping(DataLoader):
    def __iter__(self):
        return skipping(super().__iter__())


def skipping(batches):
    while True:
        try:
            yield next(batches)
        except StopIteration:
            return
        except OSError:
            continue


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [OneCorrupt, CorruptStream])
def test_a_pass_goes_on_after_an_exception_as_torchs_does(dataset, workers):
    def indices(batches):
        return [r[0] for r in rows_of(batches)]

    plain = DataLoader(dataset(), 2, num_workers=workers)
    expected = indices(skipping(iter(plain)))
    assert len(expected) >= 10 and indices(skipping(iter(seed_loader(plain, 1)))) == expected
    assert fit(lambda: Skipping(dataset(), 2, num_workers=workers)).indices(epoch=1) == expected


def test_a_loader_that_skips_batches_resumes_exactly():
    def train():
        return Skipping(OneCorrupt(), 2, shuffle=True)

    assert failures_from_every_checkpoint(pattern="*batch_end*", train=train) == [[]]


class Prefetching:
    """As a strategy's wrapper: it reads its first batch at once, and shows the samplers."""

    def __init__(self, inner):
        self.inner, self.sampler, self.batch_sampler = inner, inner.sampler, inner.batch_sampler

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        batches = iter(self.inner)
        first = next(batches)
        return (-batch for part in ([first], batches) for batch in part)


class Wrapping(SingleDeviceStrategy):
    def process_dataloader(self, dataloader):
        return Prefetching(dataloader)


class DrawsWhenTold(list):
    def set_epoch(self, epoch):
        self[:] = torch.randperm(12).tolist()


@pytest.mark.parametrize(
    "train", [loader(), lambda: DataLoader(Draws(), 4, sampler=DrawsWhenTold(range(12)))]
)
def test_batches_pass_through_a_strategys_wrapper_also_after_a_resume(train):
    whole = fit(train, strategy=Wrapping(), callbacks=[SaveEverywhere()])
    assert whole.rows() == [tuple(-value for value in r) for r in fit(train).rows()]
    assert_continues(whole, fit(train, strategy=Wrapping(), ckpt="all/04-batch_end.ckpt"), 4)


@both
def test_a_prediction_writer_gets_its_indices_through_that_wrapper(plugin):
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *args):
            module.hooks.append(indices)

    L.seed_everything(1)
    trainer(plugin, [Writer()], strategy=Wrapping()).predict(model := Model(), loader(4, 2, shuffle=False)())
    assert model.hooks == [[0, 1], [2, 3]]


class Summed(CombinedLoader):
    def __next__(self):
        batches, *position = super().__next__()
        return sum(batches.values()), *position


def test_a_combined_loader_subclass_runs_and_resumes():
    def train():
        return Summed({name: loader()() for name in "ab"}, "min_size")

    assert len(fit(train).rows()) == 24 and failures_from_every_checkpoint(train=train) == [[]]


def swap_leaf(trainer, new):
    trainer.fit_loop._combined_loader.flattened = [new]


def swap_combined(trainer, new):
    trainer.fit_loop._combined_loader = CombinedLoader(new, "max_size_cycle")
    trainer.fit_loop._data_fetcher.setup(trainer.fit_loop._combined_loader)


def swap_source(trainer, new):
    trainer.fit_loop._data_source.instance, trainer.fit_loop._combined_loader = new, None
    trainer.fit_loop.setup_data()


@pytest.mark.parametrize("swap", [swap_leaf, swap_combined, swap_source])
def test_a_loader_that_a_hook_puts_there_is_read_and_seeded(swap):
    class Swapping(Model):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                swap(self.trainer, DataLoader(Draws(offset=100), 4, shuffle=True))

    run, stock = fit(model=Swapping), fit(model=Swapping, plugin=False)
    assert sorted(run.indices(epoch=1)) == sorted(stock.indices(epoch=1)) == list(range(100, 112))
    assert values_of(run.rows()) == values_of(fit().rows())


@both
def test_set_epoch_by_hand_where_lightning_would_have_put_its_sampler(plugin):
    class ByHand(Model):
        def on_train_epoch_start(self):
            shown = self.trainer.train_dataloader
            shown.sampler.set_epoch(self.current_epoch)
            shown.batch_sampler.sampler.set_epoch(self.current_epoch)
            assert shown.sampler.num_replicas == 2 and isinstance(shown.sampler, RandomSampler) == plugin

    a, b = ddp(2, model=ByHand, plugin=plugin)
    assert sorted(a.indices(epoch=1) + b.indices(epoch=1)) == list(range(12))


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield row(0, [0])


LOADERS = {
    "plain": functools.partial(DataLoader, Draws(32)),
    "persistent": functools.partial(DataLoader, Draws(32), persistent_workers=True),
    "iterable": functools.partial(DataLoader, Endless()),
    "own __iter__": functools.partial(Curriculum, Draws(32)),
    "wrapped iterator": functools.partial(WrapsIterator, Draws(32)),
}


@pytest.mark.slow
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("kind", LOADERS)
def test_no_worker_outlives_its_pass_or_the_run(kind, fails, children):
    alive = []

    class Counting(Model):
        def on_train_epoch_end(self):
            alive.append(len(children()))

        def on_train_batch_end(self, *args):
            assert not (fails and self.global_step == 3)

    make = functools.partial(LOADERS[kind], num_workers=1)
    gc.collect()
    gc.disable()  # or the result would depend on when the collector runs
    try:
        with pytest.raises(AssertionError) if fails else contextlib.nullcontext():
            fit(make, make, model=Counting, limit_train_batches=2, limit_val_batches=1)
        assert set(alive) == {2 if kind == "persistent" else 0} and not children()
    finally:
        gc.enable()


@both
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("source", ["train_dataloader", "val_dataloaders"])
def test_an_iterator_that_the_model_keeps_goes_on_across_epochs(plugin, workers, source):
    class TwoLevel(Model):
        def on_train_batch_end(self, *args):
            if self.global_step == 1:
                self.more = itertools.cycle(getattr(self.trainer, source))
            self.hooks.append(("more", rows_of([next(self.more)])[0][0]))

        def on_train_end(self):
            del self.more

    make = loader(12, 1, shuffle=False, num_workers=workers)
    limits = {"limit_train_batches": 2, "limit_val_batches": 1, "num_sanity_val_steps": 1}
    run = fit(make, make, model=TwoLevel, plugin=plugin, **limits)
    assert [hook[1] for hook in run.hooks if hook[0] == "more"] == [0, 1, 2, 3]


class Echo(Prefetching):
    def __len__(self):
        return 2 * len(self.inner)

    def __iter__(self):
        return (batch for batch in self.inner for _ in range(2))


class Probing(Prefetching):
    def __iter__(self):
        next(iter(self.inner))
        yield from self.inner


@pytest.mark.parametrize("wrapper", [Echo, Probing])
def test_a_wrapper_need_not_give_one_batch_for_each_that_it_takes(wrapper):
    class Strategy(SingleDeviceStrategy):
        def process_dataloader(self, dataloader):
            return wrapper(dataloader)

    whole = fit(strategy=Strategy(), callbacks=[SaveEverywhere()])
    for done in (2, 5):
        assert_continues(whole, fit(strategy=Strategy(), ckpt=f"all/0{done}-batch_end.ckpt"), done)


def test_a_wrapper_around_another_loader_gets_a_warning():
    class Swapping(Model):
        def on_train_start(self):
            swap_leaf(self.trainer, Prefetching(loader()()))

    _, [text] = warned(1, model=Swapping)
    assert "not seeded" in text


class Counted(DataLoader):
    def __iter__(self):
        return (batch + number for number, batch in enumerate(super().__iter__()))


class MixesWithLast(DataLoader):
    def __iter__(self):
        last = 0
        for batch in super().__iter__():
            yield batch + last
            last = batch


@pytest.mark.parametrize("cls", [Counted, MixesWithLast])
def test_an_iter_that_carries_something_from_batch_to_batch_resumes_exactly(cls):
    assert failures_from_every_checkpoint(pattern="*batch_end*", train=lambda: cls(Draws(), 4)) == [[]]


def test_hooks_reach_the_combined_loader_that_runs_and_it_is_given_back_as_it_came():
    class Weighted(CombinedLoader):
        def __next__(self):
            batches, *position = super().__next__()
            return batches[0] * 0 + self.weight, *position

    class Raising(Model):
        def on_train_epoch_start(self):
            own.weight = self.current_epoch

    own = Weighted([leaf := loader()()], "min_size")
    assert fit(lambda: own, model=Raising).indices() == [0] * 12 + [1] * 12
    assert own.flattened == [leaf] and type(own) is Weighted and "_state_dicts" not in vars(own)


@both
def test_a_copy_or_a_new_loader_of_its_type_is_another_loader(plugin):
    class Copying(Model):
        def on_train_start(self):
            shown = self.trainer.train_dataloader
            copy.copy(shown).collate_fn = None
            assert len(type(shown)(shown.dataset, batch_size=2)) == 6

    assert sorted(fit(model=Copying, plugin=plugin).indices(epoch=0)) == list(range(12))


def test_after_the_run_each_pass_is_another_epoch():
    L.seed_everything(1)
    (host := trainer(max_epochs=1)).fit(Model(), loader()())
    assert rows_of(host.train_dataloader) + rows_of(host.train_dataloader) == fit(max_epochs=3).rows()[12:]


def test_a_class_keeps_its_private_names_its_set_epoch_and_its_registry():
    registered = []

    class Registering(DataLoader):
        def __init_subclass__(cls):
            registered.append(cls)

    class Own(Registering):
        _indices, _driver = 100, 1000

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return (batch * 0 + self._indices + self._driver + self.epoch for batch in super().__iter__())

    seeded = seed_loader(Own(Draws(), 12), 1)
    seeded.set_epoch(3)
    assert rows_of(seeded)[0][0] == 1103 and seeded._driver == 1000 and registered == [Own]
