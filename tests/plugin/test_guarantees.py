"""The guarantees, on drawn values. Each `holds` test also runs without the plugin, where it must fail."""

import os
import random

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from torch.utils.data import ConcatDataset, DataLoader, Dataset, get_worker_info, random_split

from lightning_seeds import SeededDataMixin, current_seeds
from tests.data import Draws, all_distinct, row, values_of
from tests.kit import Model, Run, data, ddp, fit, global_steps, loader, on_ranks, trainer

both = pytest.mark.parametrize("plugin", [True, False], ids=["holds", "fails-without"])


@both
def test_two_runs_are_equal_despite_os_entropy(plugin):
    assert (fit(plugin=plugin) == fit(plugin=plugin)) == plugin


@both
def test_another_seed_changes_every_stream(plugin):
    a, b = (fit(loader(seed=0), seed=seed, plugin=plugin) for seed in (1, 2))
    assert set(values_of(a.rows()) + a.draws()).isdisjoint(values_of(b.rows()) + b.draws()) == plugin


@both
def test_nearby_seeds_share_no_epoch(plugin):
    runs = [ddp(2, loader(24), seed=seed, plugin=plugin, max_epochs=3)[0] for seed in (1, 2)]
    assert all_distinct(tuple(run.indices(epoch=e)) for run in runs for e in range(3)) == plugin


@both
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("scopes", [{}, {"*": "worker"}], ids=str)
def test_no_stream_repeats(plugin, workers, scopes):
    def loaders():
        members = ConcatDataset([Draws(8, seed=0), Draws(8, seed=0)])
        return [
            DataLoader(d, batch_size=2, shuffle=True, num_workers=workers) for d in (members, Draws(16, 0))
        ]

    runs = ddp(2, loaders, plugin=plugin and {"scopes": scopes})
    assert all_distinct(value for run in runs for value in values_of(run.rows())) == plugin


class SeedOfWorker(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return row(index, self.drawn)


def note_worker_seed(worker):
    info = get_worker_info()
    assert type(info.dataset) is SeedOfWorker and torch.initial_seed() == info.seed
    info.dataset.drawn = [np.random.default_rng(info.seed).random()]


@both
def test_the_seed_that_worker_init_fn_sees_is_distinct(plugin):
    def loaders():
        return [
            DataLoader(SeedOfWorker(), 2, shuffle=True, num_workers=2, worker_init_fn=note_worker_seed)
            for _ in "ab"
        ]

    drawn = {value for run in ddp(2, loaders, plugin=plugin) for value in values_of(run.rows())}
    assert (len(drawn) == 2 * 2 * 2 * 2) == plugin  # ranks, workers, epochs, loaders


@both
@pytest.mark.parametrize(
    "workers",
    [{"num_workers": 1}, {"num_workers": 3}, {"num_workers": 2, "persistent_workers": True}],
    ids=str,
)
def test_any_worker_count_gives_the_same_batches_and_weights(plugin, workers):
    assert (fit(loader(seed=0, **workers), plugin=plugin) == fit(loader(seed=0), plugin=plugin)) == plugin


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_any_start_method_gives_the_same(method):
    assert fit(loader(num_workers=1, multiprocessing_context=method, persistent_workers=True)) == fit()


@both
def test_fetching_leaves_the_main_process_generators_alone(plugin):
    def next_draws(fetch):
        L.seed_everything(1)
        dataset = Draws(seed=0)
        dataset.transform()  # fills the Gaussian caches
        batches = data(plugin, train=lambda: DataLoader(dataset, 4, shuffle=True)).train_dataloader()
        assert not fetch or len(list(batches)) == 3
        return dataset.transform()

    assert (next_draws(fetch=True) == next_draws(fetch=False)) == plugin


@both
def test_draws_do_not_depend_on_batch_size(plugin):
    a, b = (fit(loader(batch_size=size, seed=0), plugin=plugin) for size in (2, 5))
    assert (a.rows() == b.rows()) == plugin


@both
@pytest.mark.parametrize("ranks", [2, 3])
def test_each_step_is_the_same_on_any_number_of_ranks(plugin, ranks):
    one = ddp(1, loader(18, 6, seed=0), plugin=plugin)
    many = ddp(ranks, loader(18, 6 // ranks, seed=0), plugin=plugin)
    assert (global_steps(one) == global_steps(many)) == plugin


def test_an_uneven_tail_is_padded_with_the_first_samples_drawn_anew():
    one = fit(loader(13, 6), max_epochs=1)
    steps = global_steps(ddp(3, loader(13, 2), max_epochs=1))
    assert steps[:2] == global_steps([one])[:2]
    padding = set(steps[2]) - set(one.rows())
    assert one.rows()[12] in steps[2] and {int(r[0]) for r in padding} == set(one.indices()[:2])
    assert all_distinct(values_of(r for step in steps for r in step))


def test_drop_last_drops_the_same_tail_on_any_number_of_ranks():
    assert global_steps(ddp(3, loader(17, 2, drop_last=True))) == global_steps(
        ddp(1, loader(17, 6, drop_last=True))
    )


class StartingWeights(Model):
    def __init__(self):
        super().__init__()
        self.hooks.append(self.layer.weight.tolist())


@both
def test_ranks_start_equal_and_draw_their_own_noise(plugin):
    a, b = ddp(2, model=StartingWeights, plugin=plugin)
    assert a.hooks[0] == b.hooks[0] and a.weights == b.weights
    assert all_distinct(a.draws() + b.draws()) == plugin


def test_tensor_parallel_peers_see_and_draw_the_same():
    class Parallel(Model):
        def configure_model(self):
            pass

    def job():
        return fit(
            model=Parallel, strategy=ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=2)
        )

    a, a_peer, b, b_peer = on_ranks(4, job)
    assert a.seen == a_peer.seen and b.seen == b_peer.seen
    assert all_distinct(a.draws() + b.draws()) and sorted(a.indices(epoch=0) + b.indices(epoch=0)) == list(
        range(12)
    )


@both
def test_validation_and_sanity_check_do_not_change_training(plugin):
    shared = Draws(seed=0)
    train, val = (lambda: DataLoader(shared, 4, shuffle=True)), (lambda: DataLoader(shared, 4))
    with_val = fit(train, val, plugin=plugin, val_check_interval=1, num_sanity_val_steps=2)
    without = fit(loader(seed=0), plugin=plugin)
    assert (
        (with_val.steps(), with_val.weights, with_val.hooks)
        == (without.steps(), without.weights, without.hooks)
    ) == plugin


@pytest.mark.slow
@both
@pytest.mark.parametrize("tool", ["lr_find", "scale_batch_size"])
def test_the_tuner_does_not_change_training(plugin, tool):
    L.seed_everything(1, workers=True)
    model, source, tuned = Model(), data(train=loader(seed=0), val=loader(seed=0)), trainer(plugin)
    source.batch_size = 4
    options = {"num_training": 5, "update_attr": False} if tool == "lr_find" else {"max_trials": 2}
    getattr(Tuner(tuned), tool)(model, datamodule=source, **options)
    assert model.seen
    model.seen, model.hooks = [], []
    tuned.fit(model, datamodule=source)
    untuned = fit(loader(seed=0), loader(seed=0), plugin=plugin)
    assert ((model.seen, Run.of(model).weights) == (untuned.seen, untuned.weights)) == plugin


@both
def test_validation_draws_differ_by_batch_and_repeat_each_epoch(plugin):
    run = fit(val=loader(shuffle=False), plugin=plugin)
    first, second = (values_of(run.rows("val", e)) + run.draws("val", e) for e in (0, 1))
    assert all_distinct(first) and (first == second) == plugin


def test_vary_eval_draws_anew_each_epoch():
    run = fit(val=loader(shuffle=False), plugin={"vary_eval": True})
    assert all_distinct(values_of(run.rows("val")) + run.draws("val"))


class Split(L.LightningDataModule):
    def setup(self, stage):
        self.train, self.val = random_split(Draws(24), [16, 8])

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 4)

    test_dataloader = val_dataloader


class SeededSplit(SeededDataMixin, Split):
    pass


@both
def test_one_split_on_all_ranks_and_in_all_stages(plugin):
    class Drifts(L.Callback):
        def setup(self, trainer, module, stage):
            splits.append(list(trainer.datamodule.val.indices))

    class Preparing(SeededSplit if plugin else Split):
        def prepare_data(self):  # runs on rank 0 alone
            torch.rand(3)

    def job():
        L.seed_everything(1)
        source, model, host = Preparing(), Model(), trainer(False, [Drifts()])
        for stage in (host.fit, host.validate, host.test):
            stage(model, datamodule=source)
        return splits

    splits = []
    seen = [split for rank in on_ranks(2, job) for split in rank]
    assert len(seen) == 6 and all(split == seen[0] for split in seen) == plugin


@pytest.mark.parametrize("stream", ["augment", "order", "model", "split", "dataset.dataset.transform.rng"])
def test_a_stream_changes_its_own_part_and_nothing_else(stream):
    def parts(streams):
        run = fit(datamodule=SeededSplit, plugin={"streams": streams}, max_epochs=1)
        subset = run.indices()
        columns = list(zip(*(r[1:] for r in run.rows()), strict=True))
        return {
            "split": sorted(subset),
            "order": subset,
            "augment": [sorted(c) for i, c in enumerate(columns) if i != 4],
            "rng": sorted(columns[4]),
            "pairs": sorted(run.rows()),
            "model": run.draws(),
        }

    base, varied = parts({}), parts({stream: 7})
    expected = {
        "augment": {"augment", "rng", "pairs"},
        "order": {"order"},
        "model": {"model"},
        "split": {"split", "order", "pairs"},
    }.get(stream, {"rng", "pairs"})
    assert {name for name in base if base[name] != varied[name]} == expected


def test_a_named_generator_is_held_while_its_stream_varies():
    a, b = (fit(plugin={"streams": {"augment": n, "*.legacy": 5}}).rows() for n in (1, 2))
    assert [r[4] for r in a] == [r[4] for r in b] and {r[5] for r in a}.isdisjoint(r[5] for r in b)


class Pair(Dataset):
    def __init__(self, make):
        self.image, self.label = make(3), make(3)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return row(index, [self.image.random(), self.label.random()])


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
@pytest.mark.parametrize(
    "options", [{}, {"scopes": {"*": "worker"}}, {"streams": {"dataset.label": 9}}], ids=str
)
def test_twins_stay_in_step(make, options):
    def run(plugin):
        return fit(lambda: DataLoader(Pair(make), 2, num_workers=2), plugin=plugin).rows()

    rows = run(options or True)
    assert all(image == label for _, image, label in rows) and all_distinct(r[1] for r in rows)
    assert not all_distinct(r[1] for r in run(False))


def test_naming_a_twin_parts_them():
    run = fit(lambda: DataLoader(Pair(random.Random), 2), plugin={"scopes": {"dataset.label": "sample"}})
    assert all_distinct(values_of(run.rows()))


def test_twins_are_decided_when_first_seen():
    dataset = Pair(random.Random)
    first = fit(lambda: DataLoader(dataset, 2))
    dataset.label.random()
    assert fit(lambda: DataLoader(dataset, 2)) == first


def test_callback_mixin_and_both_give_the_same_batches():
    setups = [{"plugin": True}, {"plugin": False, "mixin": True}, {"plugin": True, "mixin": True}]
    runs = [ddp(2, loader(), loader(shuffle=False), **setup)[1] for setup in setups]
    assert len({(tuple(run.rows()), tuple(run.rows("val"))) for run in runs}) == 1


@pytest.mark.parametrize(("scope", "distinct"), [("shared", 2), ("rank", 4), ("worker", 24), ("sample", 24)])
def test_a_scope_says_who_shares_the_draws(scope, distinct):
    runs = ddp(2, loader(12, 2, num_workers=2), plugin={"scopes": {"dataset.transform.rng": scope}})
    assert len({r[5] for run in runs for r in run.rows()}) == distinct


def test_off_leaves_a_generator_untouched():
    run = fit(loader(seed=5), plugin={"scopes": {"*.rng": False}})  # YAML's `off`
    assert [r[5] for r in run.rows()] == np.random.default_rng(5).random(24).tolist()


def test_a_shared_model_generator_is_equal_on_all_ranks():
    a, b = ddp(2, plugin={"scopes": {"model.generator": "shared"}})
    assert a.draws()[1::4] == b.draws()[1::4] and all_distinct(
        a.draws()[1::4] + a.draws()[::4] + b.draws()[::4]
    )


def test_current_seeds_in_a_step():
    class Explicit(Model):
        def training_step(self, batch, batch_idx):
            self.hooks.append([current_seeds(scope).numpy().random() for scope in (None, "shared")])
            return super().training_step(batch, batch_idx)

    a, b = ([h for h in run.hooks if isinstance(h, list)] for run in ddp(2, model=Explicit))
    assert all_distinct([h[0] for h in a + b] + [h[1] for h in a]) and [h[1] for h in a] == [h[1] for h in b]


def test_a_random_subset_in_a_reloaded_hook_is_equal_on_all_ranks():
    def train():
        return DataLoader(random_split(Draws(40), [12, 28])[0], 2, shuffle=True)

    runs = ddp(2, train, reload_dataloaders_every_n_epochs=1)
    epochs = [sorted(runs[0].indices(epoch=e) + runs[1].indices(epoch=e)) for e in (0, 1)]
    assert all(map(all_distinct, epochs)) and epochs[0] != epochs[1]


def test_fit_leaves_the_global_generators_equal_on_all_ranks():
    def job():
        fit()
        return torch.rand(()).item(), os.environ["PL_GLOBAL_SEED"]

    a, b = on_ranks(2, job)
    assert a == b
