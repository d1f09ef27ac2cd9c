"""A resumed run against the run that never stopped."""

import functools
import random
import shutil
import warnings
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, GradientAccumulationScheduler, ModelCheckpoint
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, Sampler, WeightedRandomSampler

from lightning_seeds import SeedWarning
from tests.data import Draws, SizedStream, StatefulStream, Stream, row, shard
from tests.kit import Model, assert_continues, ddp, fit, global_steps, loader, on_ranks, seed_warnings

VAL = loader(4, 2, shuffle=False)
SHARED = {"scopes": {"dataset.rng": "shared"}}


class SaveEverywhere(L.callbacks.Checkpoint):
    """Saves at every hook, named by the count of training batches so far."""

    def __init__(self, folder="all"):
        self.folder = folder

    def save(self, trainer, hook):
        done = trainer.fit_loop.epoch_loop.batch_progress.total.processed
        if not trainer.sanity_checking:
            trainer.save_checkpoint(f"{self.folder}/{done:02}-{hook}.ckpt")

    def on_train_batch_end(self, trainer, *args):
        self.save(trainer, "batch_end")

    def on_validation_batch_end(self, trainer, *args):
        self.save(trainer, "in_validation")

    def on_validation_end(self, trainer, module):
        self.save(trainer, "validation_end")

    def on_train_epoch_start(self, trainer, module):
        self.save(trainer, "epoch_start")

    def on_train_epoch_end(self, trainer, module):
        self.save(trainer, "epoch_end")


def difference(whole, resumed, done):
    """How `resumed` fails to be the rest of `whole`, or None."""
    try:
        assert_continues(whole, resumed, done)
    except AssertionError as error:
        return str(error)
    return None


def weighted():
    return DataLoader(Draws(), 4, sampler=WeightedRandomSampler(range(1, 13), 14))


def cycling():
    return {
        "long": loader(20)(),
        "short": loader(7)(),
        "drawn": DataLoader(Draws(), 4, sampler=WeightedRandomSampler([1] * 12, 8)),
    }


def stream(cls, size=14, **options):
    return lambda: DataLoader(cls(size), 3, **options)


class InPlace(Sampler):
    """Each order builds on the last, in all three methods."""

    def __init__(self):
        self.indices, self.built = list(range(12)), None

    def set_epoch(self, epoch):
        random.shuffle(self.indices)

    def __len__(self):
        self.built = self.built or random.sample(self.indices, 12)
        return 12

    def __iter__(self):
        len(self)
        self.indices, self.built = self.built, None
        return iter(list(self.indices))


class InPlaceStream(Stream):
    def __init__(self, size):
        super().__init__(size)
        self.files = list(range(size))

    def __iter__(self):
        self.rng.shuffle(self.files)
        mine, count = shard()
        return (row(index, self.transform()) for index in self.files[mine::count])


class Curriculum(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(Draws(8, offset=100 * self.trainer.current_epoch), 4)


CASES = {
    "sampler that shuffles in place": {
        "train": lambda: DataLoader(Draws(), 4, sampler=InPlace()),
        "max_epochs": 3,
    },
    "the same, built early": {
        "train": lambda: DataLoader(Draws(), 4, sampler=InPlace()),
        "max_epochs": 3,
        "model": functools.partial(Model, "step"),
    },
    "stream that shuffles in place": {"train": stream(InPlaceStream), "plugin": SHARED, "max_epochs": 3},
    "that stream in persistent workers": {
        "train": stream(InPlaceStream, 12, num_workers=2, persistent_workers=True),
        "plugin": SHARED,
        "val": None,
    },
    "hook that reads the epoch": {
        "datamodule": Curriculum,
        "reload_dataloaders_every_n_epochs": 2,
        "max_epochs": 4,
    },
    "plain": {},
    "no validation": {"val": None},
    "validation within epochs": {"val_check_interval": 2},
    "validation across epochs": {"val_check_interval": 2, "check_val_every_n_epoch": None},
    "by steps": {"max_epochs": -1, "max_steps": 8},
    "limited": {"limit_train_batches": 2},
    "step scheduler": {"model": functools.partial(Model, "step")},
    "epoch scheduler": {"model": functools.partial(Model, "epoch"), "max_epochs": 3},
    "plateau": {"model": functools.partial(Model, "plateau"), "max_epochs": 4, "train": loader(8)},
    "persistent workers": {"train": loader(num_workers=2, persistent_workers=True)},
    "weighted": {"train": weighted},
    "cycling": {"train": cycling},
    "max_size": {"train": lambda: CombinedLoader(cycling(), "max_size")},
    "min_size": {"train": lambda: CombinedLoader(cycling(), "min_size")},
    "reloading": {
        "train": lambda: loader(8 + int(torch.randint(8, ())))(),
        "reload_dataloaders_every_n_epochs": 2,
        "max_epochs": 4,
    },
    "worker scope": {"train": loader(num_workers=2), "plugin": {"scopes": {"*": "worker"}}},
    "stream": {"train": stream(Stream), "plugin": SHARED},
    "sized stream": {"train": stream(SizedStream), "plugin": SHARED},
    "stream in workers": {"train": stream(Stream, num_workers=2, persistent_workers=True), "plugin": SHARED},
    "stateful stream": {"train": stream(StatefulStream), "plugin": SHARED},
    "stateful stream in workers": {
        "train": stream(StatefulStream, 19, num_workers=2),
        "plugin": SHARED,
        "val": None,
    },
    "stream that goes on across epochs": {
        "train": stream(StatefulStream, 90),
        "plugin": SHARED,
        "limit_train_batches": 3,
        "max_epochs": 3,
    },
    "the same in persistent workers": {
        "train": stream(StatefulStream, 200, num_workers=2, persistent_workers=True),
        "plugin": SHARED,
        "limit_train_batches": 5,
        "val": None,
    },
    "cycling streams": {
        "train": lambda: [stream(Stream)(), stream(StatefulStream, 5)(), loader(6)()],
        "plugin": SHARED,
    },
}


def failures_from_every_checkpoint(ranks=1, pattern="*", **options):
    def job():
        whole = fit(callbacks=[SaveEverywhere()], **options)
        paths = sorted(Path("all").glob(pattern))
        assert len(paths) > 3
        last = len(whole.steps())
        paths = [path for path in paths if int(path.name[:2]) < last]
        found = (
            (path.name, difference(whole, fit(ckpt=path, **options), int(path.name[:2]))) for path in paths
        )
        return [f"{name}: {text}" for name, text in found if text]

    return on_ranks(ranks, job)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_resume_from_every_hook_of_every_step(case):
    assert failures_from_every_checkpoint(**{"val": VAL, **CASES[case]}) == [[]]


def test_stock_lightning_fails_that():
    [failures] = failures_from_every_checkpoint(train=loader(seed=0), plugin=False)
    assert len(failures) > 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "case"), [(2, "plain"), (2, "weighted"), (2, "stateful stream"), (3, "cycling")]
)
def test_resume_from_every_step_on_several_ranks(ranks, case):
    options = {
        "train": loader(12, 2),
        "val": VAL,
        **CASES[case],
        "strategy": "ddp_find_unused_parameters_true",
    }
    if case == "stateful stream":
        options["train"] = stream(StatefulStream, 24)
    assert failures_from_every_checkpoint(ranks, "*_end.ckpt", **options) == [[]] * ranks


def test_three_ranks_are_warned_about_the_reduction_order():
    def job():
        whole = fit(loader(18, 2), callbacks=[SaveEverywhere()])
        with seed_warnings() as said:
            resumed = fit(loader(18, 2), ckpt="all/02-batch_end.ckpt")
        return said, resumed.steps() == whole.steps()[2:]

    said, same_data = on_ranks(3, job)[0]
    assert same_data and len(said) == 1 and "ddp_find_unused_parameters_true" in said[0]


@pytest.mark.parametrize(
    ("train", "plugin"),
    [(loader(20), True), (stream(StatefulStream), SHARED)],
    ids=["map", "stateful stream"],
)
def test_accumulation_resumes_from_the_last_optimizer_step(train, plugin):
    options = {"train": train, "accumulate_grad_batches": 2, "plugin": plugin}
    whole = fit(callbacks=[SaveEverywhere()], **options)
    for done, expected in enumerate([0, 2, 2, 4, 5, 5, 7, 7, 9], 1):
        assert_continues(whole, fit(ckpt=f"all/{done:02}-batch_end.ckpt", **options), expected)


def test_what_an_epoch_start_hook_changed_is_not_changed_twice():
    class Annealing(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def on_train_epoch_start(self):
            self.scale /= 2
            self.optimizers().param_groups[0]["lr"] /= 2

        def training_step(self, batch, batch_idx):
            return self.scale * super().training_step(batch, batch_idx)

    assert failures_from_every_checkpoint(pattern="*_end.ckpt", model=Annealing) == [[]]


def test_what_an_epoch_start_hook_sets_is_set_again():
    def run(*callbacks, **options):
        return fit(loader(16), callbacks=[GradientAccumulationScheduler({1: 2}), *callbacks], **options)

    assert_continues(run(SaveEverywhere()), run(ckpt="all/06-batch_end.ckpt"), 6)


@pytest.mark.parametrize(
    ("options", "done"),
    [
        ({"every_n_train_steps": 4}, 4),
        ({"every_n_train_steps": 3}, 3),
        ({"save_on_train_epoch_end": False}, 3),
        ({"save_on_train_epoch_end": True}, 3),
    ],
    ids=str,
)
def test_resume_from_model_checkpoint_and_save_last(options, done):
    class Crash(L.Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 4:
                raise KeyError

    with pytest.raises(KeyError):
        fit(val=VAL, callbacks=[ModelCheckpoint("saved", save_last=True, **options), Crash()])
    resumed = fit(val=VAL, ckpt="last", callbacks=[ModelCheckpoint("saved", save_last=True, **options)])
    assert_continues(fit(val=VAL), resumed, done)


@pytest.mark.parametrize("at", [0, 2, 3, 4])
@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "training_step"])
def test_resume_after_an_exception(hook, at):
    def failing(self, *args, **kwargs):
        if self.global_step == at:
            raise KeyError
        return getattr(Model, hook)(self, *args, **kwargs)

    model = type("Failing", (Model,), {hook: functools.wraps(getattr(Model, hook))(failing)})
    with pytest.raises(KeyError):
        fit(model=model, callbacks=[L.callbacks.OnExceptionCheckpoint(".", "error")])
    assert_continues(fit(), fit(ckpt="error.ckpt"), at)


def test_a_checkpoint_after_the_optimizer_has_stepped_warns():
    class Interrupted(Model):
        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            if len(self.seen) == 2:
                raise KeyError

    with pytest.raises(KeyError):
        fit(model=Interrupted, callbacks=[L.callbacks.OnExceptionCheckpoint(".", "error")])
    with pytest.warns(SeedWarning, match="inside a step"):
        assert fit(ckpt="error.ckpt").steps() == fit().steps()[1:]


@pytest.mark.parametrize("at", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("how", ["max_steps", "should_stop"])
@pytest.mark.parametrize("saved", ["saved/last.ckpt", "after.ckpt"])
def test_resume_after_a_stop(how, at, saved):
    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, *args):
            trainer.should_stop = how == "should_stop" and trainer.global_step == at

        def on_fit_end(self, trainer, module):
            trainer.save_checkpoint("after.ckpt")

    options = {"val": VAL, "model": functools.partial(Model, "epoch")}
    saver = ModelCheckpoint("saved", save_last=True, save_on_train_epoch_end=True)
    fit(callbacks=[Stop(), saver], max_steps=at if how == "max_steps" else -1, **options)
    assert_continues(fit(**options), fit(ckpt=saved, **options), at)


def test_a_resume_of_a_resume_with_other_worker_counts():
    whole = fit(val=VAL, max_epochs=3, callbacks=[SaveEverywhere("0")])
    for number, name in enumerate(
        ["01-batch_end", "03-batch_end", "03-validation_end", "03-epoch_end", "05-batch_end", "07-batch_end"]
    ):
        train, saver = loader(num_workers=number % 3), SaveEverywhere(str(number + 1))
        resumed = fit(train, VAL, max_epochs=3, ckpt=f"{number}/{name}.ckpt", callbacks=[saver])
        assert_continues(whole, resumed, int(name[:2]))


def test_the_validation_and_epoch_end_that_were_due_still_run():
    def callbacks():
        return [EarlyStopping("val", patience=9, check_on_train_epoch_end=True)]

    whole = fit(val=VAL, callbacks=[*callbacks(), SaveEverywhere()])
    due, past = (
        fit(val=VAL, ckpt=f"all/03-{hook}.ckpt", callbacks=callbacks())
        for hook in ("batch_end", "validation_end")
    )
    assert due.steps("val") == whole.steps("val") and past.steps("val") == whole.steps("val", 1)
    assert due.hooks == past.hooks == whole.hooks


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
@pytest.mark.parametrize("sampler", [False, True])
def test_another_world_size_gets_the_same_remaining_steps(before, after, sampler):
    def train(ranks):
        order = {"sampler": WeightedRandomSampler(range(1, 25), 24), "shuffle": False} if sampler else {}
        return loader(24, 6 // ranks, **order)

    whole = global_steps(ddp(before, train(before), callbacks=[SaveEverywhere()]))
    strategy = "ddp_find_unused_parameters_true" if after > 1 else "auto"
    assert (
        global_steps(ddp(after, train(after), ckpt="all/02-batch_end.ckpt", strategy=strategy)) == whole[2:]
    )


@pytest.mark.parametrize("hook", ["batch_end", "validation_end", "epoch_end"])
@pytest.mark.parametrize("batch_size", [2, 12])
def test_another_batch_size_at_an_epoch_boundary(hook, batch_size):
    whole = fit(val=VAL, callbacks=[SaveEverywhere()])
    resumed = fit(loader(12, batch_size), VAL, ckpt=f"all/03-{hook}.ckpt")
    assert resumed.rows() == whole.rows(epoch=1) and resumed.rows("val", 1) == whole.rows("val", 1)


def test_one_skipped_batch_is_loaded_and_lightning_does_not_warn():
    whole, dataset = fit(callbacks=[SaveEverywhere()]), Draws()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*resum")
        fit(lambda: DataLoader(dataset, 4, shuffle=True), ckpt="all/02-batch_end.ckpt")
    assert dataset.loaded == whole.indices()[4:]


def test_a_stateful_stream_reads_one_batch_again_and_no_more():
    whole, dataset = (
        fit(stream(StatefulStream, 30), plugin=SHARED, max_epochs=1, callbacks=[SaveEverywhere()]),
        StatefulStream(30),
    )
    fit(lambda: DataLoader(dataset, 3), plugin=SHARED, max_epochs=1, ckpt="all/06-batch_end.ckpt")
    assert dataset.loaded == whole.indices()[15:]


def test_a_stream_without_state_is_replayed_with_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    fit(stream(Stream), plugin=SHARED, callbacks=[SaveEverywhere()])
    fit(stream(Stream), plugin=SHARED, ckpt="all/03-batch_end.ckpt")
    assert "Replaying the train loader: 100%" in capsys.readouterr().err


def test_the_version_1_checkpoint_still_resumes_to_the_same_batches():
    fixtures = Path(__file__).parents[1] / "fixtures"
    shutil.copy(fixtures / "v1.ckpt", "v1.ckpt")
    assert (
        torch.load("v1.ckpt", weights_only=True)["callbacks"]["lightning_seeds.SeedCallback"]["version"] == 1
    )
    resumed = fit(ckpt="v1.ckpt")
    expected = torch.load(fixtures / "v1_rest.pt", weights_only=True)
    torch.testing.assert_close(resumed.rows(), expected["rows"], rtol=1e-12, atol=0)
    assert resumed.draws() == expected["draws"]


ACCUMULATING = {"train": loader(20), "val": VAL, "accumulate_grad_batches": 3, "val_check_interval": 2}


class TakeWeights(L.Callback):
    """Goes on from a checkpoint's weights and optimizer state at its step."""

    def __init__(self, path):
        self.saved = torch.load(path, weights_only=True)

    def on_train_batch_start(self, trainer, module, *args):
        if trainer.global_step == self.saved["global_step"]:
            module.load_state_dict(self.saved["state_dict"])
            trainer.optimizers[0].load_state_dict(self.saved["optimizer_states"][0])


@pytest.mark.parametrize(
    ("name", "options", "done", "validated"),
    [
        ("before_validation", ACCUMULATING, 0, 0),
        ("after_validation", ACCUMULATING, 0, 2),
        ("stream", {"train": stream(StatefulStream), "plugin": SHARED}, 3, 0),
    ],
)
def test_other_checkpoints_of_the_first_release_resume(name, options, done, validated):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / f"v1_{name}.ckpt", "old.ckpt")
    # torch 2.4 draws other dropout masks than those that the fixture's weights were trained with.
    has_other_masks = done > 0 and torch.__version__.startswith("2.4.")
    whole = fit(callbacks=[TakeWeights("old.ckpt")] if has_other_masks else [], **options)
    resumed = fit(ckpt="old.ckpt", **options)
    assert resumed.steps() == whole.steps()[done:] and resumed.steps("val") == whole.steps("val")[validated:]
    torch.testing.assert_close(resumed.weights, whole.weights)
