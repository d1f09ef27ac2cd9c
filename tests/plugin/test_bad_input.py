import os
import random
import traceback

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

from lightning_seeds import SeedCallback, SeedError, SeedWarning, seed_loader
from tests.data import Draws, Noise, all_distinct, row, values_of
from tests.kit import Model, data, fit, loader, on_ranks, seed_warnings, trainer


@pytest.mark.parametrize("mixin", [False, True])
def test_no_seed(mixin):
    with pytest.raises(SeedError, match=r"No seed is set.*seed_everything\(42\)"):
        trainer(not mixin).fit(Model(), datamodule=data(mixin, train=loader()))


@pytest.mark.parametrize(
    "seed", [True, np.True_, 1.5, -1, 2**32, "4 2", "", float("nan"), [1], "-1"], ids=repr
)
def test_a_bad_seed(seed):
    for make in (lambda: SeedCallback(seed), lambda: SeedCallback(streams={"order": seed})):
        with pytest.raises(SeedError, match="whole number from 0 to 4294967295"):
            make()


@pytest.mark.parametrize("seed", ["42", np.int64(42), np.uint8(42), 42.0], ids=repr)
def test_ordinary_seeds(seed):
    assert fit(plugin={"seed": seed}).rows() == fit(seed=42).rows()


@pytest.mark.parametrize("mixin", [False, True])
def test_ranks_that_disagree_all_raise(mixin):
    errors = on_ranks(2, lambda: fit(seed=1 + int(os.environ["LOCAL_RANK"]), mixin=mixin), errors=True)
    assert all(isinstance(e, SeedError) and "[1, 2]" in str(e) and "+ rank" in str(e) for e in errors)


def test_a_seed_on_one_rank_only_raises_on_all():
    def job():
        trainer({"seed": 1 if os.environ["LOCAL_RANK"] == "0" else None}).fit(Model(), loader()())

    assert all("No seed is set" in str(error) for error in on_ranks(2, job, errors=True))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"streams": {"augmnet": 1}}, "Unknown stream 'augmnet'. Did you mean 'augment'"),
        ({"streams": [1]}, "Pass a mapping"),
        ({"scopes": {"*": "workers"}}, "Unknown scope 'workers'. Did you mean 'worker'"),
        ({"scopes": {"datset.rng": "off"}}, "Did you mean 'dataset'"),
        (
            {"scopes": {"dataset.transform.rgn": "off"}},
            "matches no generator.*Did you mean 'dataset.transform.rng'",
        ),
        ({"streams": {"*.nothing": 3}}, "matches no generator"),
        ({"scopes": {"model.generator": "worker"}}, "use one of rank, shared, off"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(SeedError, match=message):
        fit(plugin=options)


def test_a_pattern_may_match_in_validation_alone_and_passes_in_other_stages():
    def val():
        dataset = Draws()
        dataset.extra = random.Random()
        return DataLoader(dataset, 4)

    options = {"seed": 1, "scopes": {"dataset.extra": "off"}}
    assert fit(val=val, plugin=options, check_val_every_n_epoch=2).steps("val")
    assert trainer(options).predict(Model(), loader()())


def test_a_sampler_that_is_dealt_out_cannot_differ_by_rank():
    def train():
        return DataLoader(
            Draws(), 2, sampler=WeightedRandomSampler([1] * 12, 12, generator=torch.Generator())
        )

    errors = on_ranks(2, lambda: fit(train, plugin={"scopes": {"sampler.generator": "rank"}}), errors=True)
    assert all("use one of shared, off" in str(error) for error in errors)


def test_two_callbacks():
    with pytest.raises(SeedError, match=r"2 SeedCallbacks\. Keep one"):
        fit(callbacks=[SeedCallback(3)])


def test_a_loader_with_another_seed_of_its_own():
    with pytest.raises(SeedError, match="Pass the plain DataLoader"):
        fit(lambda: seed_loader(loader()(), 2))


def test_a_loader_that_is_no_dataloader_gets_one_warning():
    class Batches:
        def __init__(self):
            self.noise = Noise()

        def __iter__(self):
            return (row(i, self.noise())[None] for i in range(3))

    with seed_warnings() as said:
        run = fit(Batches, reload_dataloaders_every_n_epochs=1)
    assert len(said) == 1 and "not a DataLoader" in said[0]
    with seed_warnings():
        assert fit(Batches) == run and all_distinct(values_of(run.rows()))


def test_a_generator_made_inside_a_step_is_caught_and_named():
    class Lazy(Model):
        late = None

        def training_step(self, batch, batch_idx):
            self.late = self.late or random.Random()
            self.hooks.append(self.late.random())
            return super().training_step(batch, batch_idx)

    with pytest.warns(SeedWarning, match="model.late was created"):
        a, b = fit(model=Lazy), fit(model=Lazy)
    assert a.hooks[2:] == b.hooks[2:]


class Broken(Dataset):
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 4

    def __getitem__(self, index):
        raise self.error("bad record")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("error", "raised"), [(KeyError, KeyError), (StopIteration, RuntimeError)])
def test_an_error_in_the_dataset_arrives_with_its_traceback(workers, error, raised):
    with pytest.raises(raised) as caught:
        fit(lambda: DataLoader(Broken(error), num_workers=workers))
    assert 'raise self.error("bad record")' in "".join(traceback.format_exception(caught.value))
