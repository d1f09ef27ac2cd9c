"""The plugin leaves Lightning, its loggers and other Trainers as they were."""

import inspect
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader

from lightning_seeds import SeedCallback, SeedError
from tests.data import Draws
from tests.kit import Model, Run, data, fit, loader, seed_warnings, trainer, warned
from tests.plugin.test_resume import InPlace


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_importing_it_leaves_lightnings_logging_alone(package):
    code = f"""
import {package}, lightning_utilities.core.rank_zero as shared
before = shared.log, shared.rank_zero_deprecation_category
from lightning_seeds import SeedCallback, audit
print(before == (shared.log, shared.rank_zero_deprecation_category))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "True\n"


def patched(host):
    """The names of Lightning's functions, and of this Trainer's methods, that are ours."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("lightning.")]
    epoch = host.fit_loop.epoch_loop
    loops = [host.fit_loop, epoch, epoch.val_loop, host.validate_loop, host.test_loop, host.predict_loop]
    parts = [
        host._data_connector,
        host._checkpoint_connector,
        host.strategy,
        host.datamodule,
        *host.callbacks,
    ]
    sources = [loop._data_source for loop in loops if loop is not epoch]
    return [
        name
        for owner in (*modules, host, *loops, *parts, *sources)
        for name, value in list(getattr(owner, "__dict__", {}).items())
        if type(value).__module__ == "lightning_seeds.patching" and not inspect.isclass(value)
    ]


@pytest.mark.parametrize(("stage", "count"), [("fit", 20), ("test", 9), ("predict", 9)])
def test_only_the_running_stage_is_patched(stage, count):
    class Looking(L.Callback):
        def setup(self, trainer, module, stage):
            module.hooks.append(len(patched(trainer)))

    L.seed_everything(1)
    getattr(host := trainer(callbacks=[Looking()], max_epochs=1), stage)(model := Model(), loader()())
    assert model.hooks[0] == count and patched(host) == []


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_batch_start"])
@pytest.mark.parametrize("order", ["ours first", "ours last", "mixin alone"])
def test_patches_are_undone_even_if_on_exception_raises(order, hook):
    def fail(error):
        def raising(*args):
            raise error

        return raising

    failing = L.callbacks.LambdaCallback(**{hook: fail(KeyError())}, on_exception=fail(OSError()))
    callbacks = [failing, SeedCallback(verbose=False)] if order == "ours last" else [failing]
    L.seed_everything(1)
    host = trainer(order == "ours first", callbacks)
    with pytest.raises(OSError):
        host.fit(Model(), datamodule=data(order == "mixin alone", train=loader()))
    assert patched(host) == []


def test_two_trainers_in_two_threads_keep_their_own_runs():
    """They take turns, as they share the global generators. The first to start is the first to end."""

    def train():
        return DataLoader(Draws(), 4, sampler=InPlace())

    def run(began, go_on):
        def wait(*args):
            began.set()
            assert go_on.wait(30)

        host = trainer({"seed": 1}, [L.callbacks.LambdaCallback(on_train_start=wait)])
        host.fit(model := Model(), train())
        return host, Run.of(model).rows()

    first_began, second_began, first_ended = (threading.Event() for _ in range(3))
    with ThreadPoolExecutor(2) as pool, seed_warnings() as said:
        first = pool.submit(run, first_began, second_began)
        assert first_began.wait(30)
        second = pool.submit(run, second_began, first_ended)
        first.result()
        first_ended.set()
        second.result()
    assert len(said) == 1 and "Another fit is running in a thread" in said[0]
    for host, rows in (first.result(), second.result()):
        assert rows == fit(train).rows() and patched(host) == []


def test_a_trainer_without_the_plugin_inside_a_hook_still_tells_its_own_sampler():
    class Probing(Model):
        def on_train_epoch_end(self):
            sampler = torch.utils.data.DistributedSampler(range(4), 1, 0)
            trainer(False).fit(Model(), DataLoader(Draws(4), 4, sampler=sampler))
            self.hooks.append(sampler.epoch)

    assert fit(model=Probing, max_epochs=1).hooks[-1] == 1


@pytest.mark.parametrize("missing", ["a method", "a counter", "a function"])
def test_a_missing_private_name_is_named_before_anything_is_patched(missing, monkeypatch):
    L.seed_everything(1)
    host = trainer()
    if missing == "a method":
        monkeypatch.delattr(type(host.fit_loop), "on_advance_end")
    elif missing == "a counter":
        del host.fit_loop.epoch_loop._batches_that_stepped
    else:
        monkeypatch.delattr(sys.modules[type(host.fit_loop).__module__], "_set_sampler_epoch")
    with pytest.raises(SeedError, match=r"Lightning \S+ has no .*tested with Lightning 2\.4 to"):
        host.fit(Model(), loader()())
    assert patched(host) == []


def test_a_newer_minor_release_gets_one_warning(monkeypatch):
    monkeypatch.setattr(L, "__version__", "2.6.99rc1")
    assert warned(1)[1] == []
    monkeypatch.setattr(L, "__version__", "2.70.0.dev0")
    with seed_warnings() as said:
        (host := trainer()).fit(model := Model(), loader()())
        host.test(model, loader()(), verbose=False)
    assert len(said) == 1 and "Lightning is at 2.70.0.dev0" in said[0]


class LastWins(Logger):
    name, version, logged = "last", 0, None

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, params):
        self.logged = dict(params)


def test_a_logger_gets_the_seed_before_the_users_own_hyperparameters():
    class Wide(Model):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters({"width": 7})

    fit(logger=(ours := LastWins()))
    fit(logger=(theirs := LastWins()), model=Wide)
    assert (ours.logged, theirs.logged) == ({"lightning_seeds/seed": 1}, {"width": 7})


def test_a_logger_that_shows_one_record_takes_any_form_of_call():
    class Collecting(LastWins):
        def __init__(self):
            self.hparams, self.calls = {}, []

        def log_hyperparams(self, values):
            self.calls.append(dict(values))

    class Keeping(Model):
        def on_train_start(self):
            log = self.logger.log_hyperparams
            log(values={"a": 1})
            log({"b": 2})

    fit(logger=(logger := Collecting()), model=Keeping)
    assert logger.calls == [{"a": 1, "lightning_seeds/seed": 1}, {"b": 2}]


class SavesItsDict(L.Callback):
    def __init__(self):
        self.started = self.ended = 0

    def on_train_batch_start(self, trainer, *_):
        self.started = trainer.global_step

    def on_train_batch_end(self, trainer, *_):
        self.ended += 1

    def state_dict(self):
        return {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("plugin", [False, {}, {"logical_ranks": 2}])
def test_a_callback_that_saves_its_dict_saves_nothing_of_ours(plugin):
    def run(*others, ckpt=None):
        callbacks = [own := SavesItsDict(), *others, *([] if plugin is False else [SeedCallback(**plugin)])]
        with seed_warnings() as said:
            fit(loader(16, 2), plugin=False, max_epochs=1, callbacks=callbacks, ckpt=ckpt)
        return (own.started, own.ended), said

    whole = run(L.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1))
    assert torch.load("step=2.ckpt")["callbacks"]["SavesItsDict"] == {"started": 1, "ended": 2}
    takes_one_step_too_many = plugin is False and L.__version__.startswith("2.4.")
    assert run(ckpt="step=2.ckpt") == (((8, 9), []) if takes_one_step_too_many else whole) and not whole[1]
