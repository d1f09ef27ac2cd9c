"""With no seed set, a seeded DataModule takes a checkpoint's, or says which seed it needs."""

import os

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, random_split

from lightning_seeds import SeededDataModule, SeedError
from tests.data import Named, rows_of
from tests.kit import Model, Run, fit, on_ranks, trainer


class Data(SeededDataModule):
    def setup(self, stage):
        self.train, self.held_out = random_split(Named(range(24)), [16, 8])

    def train_dataloader(self):
        return DataLoader(self.train, 4, shuffle=True)

    def test_dataloader(self):
        return DataLoader(self.held_out, 4)


def evaluated(plugin, path=None, datamodule=None):
    trainer(plugin).test(model := Model(), datamodule=datamodule or Data(), ckpt_path=path, verbose=False)
    return Run.of(model).rows("test")


def train(plugin, weights_only=False):
    """Leave a checkpoint and no seed, as a new process would find it. Returns the held-out rows."""
    os.environ["PL_GLOBAL_SEED"] = "7"
    saver = ModelCheckpoint(".", "run", save_weights_only=weights_only)
    trainer(plugin, [saver], max_epochs=1).fit(Model(), Data())
    held_out = evaluated(plugin)
    del os.environ["PL_GLOBAL_SEED"]
    return held_out


@pytest.mark.parametrize("tests_with_callback", [False, True])
@pytest.mark.parametrize(
    ("plugin", "weights_only"),
    [
        (True, False),
        (True, True),
        (False, False),
        ({"streams": {"split": 3}}, False),
    ],
)
def test_a_test_gets_the_training_runs_split(plugin, weights_only, tests_with_callback):
    held_out = train(plugin, weights_only)
    assert evaluated(tests_with_callback, "run.ckpt") == held_out
    assert "PL_GLOBAL_SEED" not in os.environ


def test_on_two_ranks():
    held_out = train(True)
    assert sorted(
        row for rows in on_ranks(2, lambda: evaluated(False, "run.ckpt")) for row in rows
    ) == sorted(held_out)


def test_a_resume():
    whole = fit(datamodule=Data, seed=7)
    os.environ.pop("PL_SEED_WORKERS")
    train(True)
    trainer().fit(model := Model(), Data(), ckpt_path="run.ckpt")
    assert Run.of(model).steps() == whole.steps(epoch=1)


@pytest.mark.parametrize("plugin", [True, {"sample_ids": "files"}])
def test_a_look_at_a_batch(plugin):
    held_out = train(plugin)
    datamodule = Data.load_from_checkpoint("run.ckpt")
    datamodule.setup("test")
    assert rows_of(datamodule.test_dataloader()) == held_out == evaluated(False, datamodule=datamodule)


def test_a_seed_that_is_set_wins():
    held_out = train(True)
    os.environ["PL_GLOBAL_SEED"] = "8"
    datamodule = Data.load_from_checkpoint("run.ckpt")
    datamodule.setup("test")
    assert rows_of(datamodule.test_dataloader()) != held_out


def test_otherwise_the_error_asks_for_the_training_runs_seed():
    train(True)
    evaluated(False, "run.ckpt", datamodule := Data())
    saved = torch.load("run.ckpt")
    torch.save({**saved, "callbacks": {}}, "stock.ckpt")
    for look in (
        lambda: Data().setup("fit"),
        lambda: evaluated(False, datamodule=datamodule),
        lambda: evaluated(True, "stock.ckpt"),
    ):
        with pytest.raises(SeedError, match="The split needs the training run's seed") as error:
            look()
        assert "42" not in str(error.value)
