"""Several calls of a Trainer in one process differ, or are equal, as they are in stock on one device."""

import os
import pickle
import random
import re

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader, random_split

from lightning_seeds import SeedCallback, SeededDataModule, TraceCallback, replay
from tests.data import Draws, all_distinct
from tests.kit import QUIET, Model, Run, assert_continues, data, fit, global_steps, loader, on_ranks, trainer
from tests.kit import seed_warnings as caught
from tests.plugin.test_no_trace import LastWins
from tests.plugin.test_predict import Passing


def again(model=None, train=None, val=None, ckpt=None, **options):
    """A fit with no seeding before it."""
    model = model or Model()
    model.seen, model.hooks = [], []
    source = data(train=train or loader(seed=0), val=val)
    trainer(**{"max_epochs": 1, **options}).fit(model, datamodule=source, ckpt_path=ckpt)
    return Run.of(model)


def pattern(values):
    values = list(map(str, values))
    return "".join("ABCDEF"[list(dict.fromkeys(values)).index(value)] for value in values)


def kinds(runs):
    """Which runs have the same order, the same augmentations and the same draws in their steps."""
    parts = [(run.indices(), sorted(row[3] for row in run.rows()), run.draws()[::4]) for run in runs]
    return [pattern(kind) for kind in zip(*parts, strict=True)]


class Wide(Model):
    def __init__(self):
        super().__init__()
        torch.rand(5000)


class SeedsItself(Model):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def on_fit_start(self):
        torch.manual_seed(self.seed)


class SeedsAndDraws(SeedsItself):
    def on_fit_start(self):
        super().on_fit_start()
        torch.rand(3)


def rounds(run):
    model = Model()
    return [run(model) for _ in range(3)]


def ensemble(run):
    return [run(Model()) for _ in range(3)]


def built_first(run):
    return [run(model) for model in [Model() for _ in range(3)]]


def seeded_anew(run):
    return [(L.seed_everything(1), run(Model()), run(Model()))[n] for n in (1, 2, 1, 2)]


def torch_seeds(run):
    return [(torch.manual_seed(seed), run(Model()))[1] for seed in (5, 6, 5, 6)]


def hook_seeds(run):
    return [run(SeedsItself(seed)) for seed in (5, 6, 5)]


def hook_seeds_and_draws(run):
    return [run(SeedsAndDraws(seed)) for seed in (5, 5, 6)]


def with_tests_between(run):
    model, runs = Model(), []
    for _ in range(3):
        runs.append(run(model))
        model.trainer.test(Model(), loader(shuffle=False)(), verbose=False)
    return runs


PROGRAMS = {
    rounds: "ABC",
    ensemble: "ABC",
    built_first: "ABC",
    seeded_anew: "ABAB",
    torch_seeds: "ABAB",
    hook_seeds: "ABA",
    hook_seeds_and_draws: "AAB",
    with_tests_between: "ABC",
}


def played(program, plugin=True, batch_size=4):
    L.seed_everything(1)
    return program(lambda model: again(model, loader(12, batch_size, 0), plugin=plugin))


@pytest.mark.parametrize("program", PROGRAMS)
def test_fits_differ_where_stocks_do_and_the_first_keeps_its_draws(program):
    runs = played(program)
    assert kinds(runs) == kinds(played(program, False)) == [PROGRAMS[program]] * 3
    assert runs[0].steps() == fit(loader(seed=0), max_epochs=1).steps()
    assert played(program) == runs


def test_two_ranks_get_the_fits_of_one_device():
    ranks = on_ranks(2, lambda: [played(program, batch_size=2) for program in PROGRAMS])
    for program, first, second in zip(PROGRAMS, *ranks, strict=True):
        assert kinds(first) == [PROGRAMS[program]] * 3
        together = [global_steps(pair) for pair in zip(first, second, strict=True)]
        assert together == [global_steps([run]) for run in played(program)], program


def test_logical_ranks_give_each_member_the_same_weights_on_any_number_of_devices():
    def job():
        return [run.weights for run in played(ensemble, {"logical_ranks": 2, "exact_weights": True}, 2)]

    assert on_ranks(2, job) == [job()] * 2 and pattern(job()) == "ABC"


@pytest.mark.parametrize("plugin", [False, True])
def test_a_trainer_whose_epochs_are_reset_begins_a_new_run(plugin):
    L.seed_everything(1)
    host, model, orders = trainer(plugin, max_epochs=1), Model(), []
    for _ in range(3):
        model.seen = []
        host.fit(model, loader()())
        orders.append(Run.of(model).indices())
        host.fit_loop.epoch_progress.reset()
    assert pattern(orders) == "ABC"


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_programs_own_draws_go_on_between_fits(ranks):
    def job():
        L.seed_everything(1)
        return [
            (again(plugin={"logical_ranks": 2}), (random.random(), np.random.rand()))[1] for _ in range(3)
        ]

    draws, *others = on_ranks(ranks, job)
    assert [pattern(kind) for kind in zip(*draws, strict=True)] == ["ABC"] * 2 and others in ([], [draws])


class Reports(Model):
    def on_train_end(self):
        torch.save(Run.of(self).indices(), f"rank{self.global_rank}.pt")


@pytest.mark.parametrize("strategy", ["ddp_fork", pytest.param("ddp_spawn", marks=pytest.mark.slow)])
def test_fits_differ_when_each_runs_in_new_processes(strategy):
    def order():
        os.environ.pop("MASTER_PORT", None)
        trainer(devices=2, strategy=strategy, max_epochs=1).fit(model, loader()())
        return torch.load("rank0.pt")

    model = Reports()
    L.seed_everything(1)
    orders = [order(), order()]
    for seed_again in (torch.manual_seed, L.seed_everything)[: 2 if strategy == "ddp_fork" else 1]:
        seed_again(1)
        orders.append(order())
    assert pattern(orders) == "ABAA"[: len(orders)]


def test_a_larger_model_after_seed_everything_is_a_first_fit():
    assert fit().steps() == fit(model=Wide).steps()


def test_a_fit_changes_no_draw_that_follows_it():
    def following(between, count):
        L.seed_everything(1, workers=True)
        model, _ = Model(), torch.rand(count)
        between(model)
        drawn = torch.rand(2000).tolist(), random.random(), np.random.rand()
        return drawn, torch.initial_seed(), int(os.environ["PL_SEED_WORKERS"])

    def fresh(model):
        torch.manual_seed(3)

    for count in (0, 603, 604, 605):  # around a refill of the Mersenne Twister
        assert following(again, count) == following(lambda model: None, count)
    assert following(lambda model: (fresh(model), again(model)), 0) == following(fresh, 0)


def test_the_split_validation_and_test_stay_in_later_fits():
    class Splitting(SeededDataModule):
        def setup(self, stage):
            self.parts = random_split(Draws(20), [12, 4, 4])

        def train_dataloader(self):
            return DataLoader(self.parts[0], 4, shuffle=True)

        def val_dataloader(self):
            return DataLoader(self.parts[1], 4)

        def test_dataloader(self):
            return DataLoader(self.parts[2], 4)

    def run():
        host = trainer(max_epochs=1, callbacks=[L.callbacks.ModelCheckpoint(save_last=True)])
        host.fit(model := Model(), datamodule=Splitting())
        host.test(model, datamodule=Splitting(), verbose=False, ckpt_path="best")
        return Run.of(model)

    L.seed_everything(1)
    first, second = run(), run()
    assert sorted(first.indices()) == sorted(second.indices()) and first.indices() != second.indices()
    assert all(first.steps(stage) == second.steps(stage) != [] for stage in ("val", "test"))


@pytest.mark.parametrize("earlier_fits", [0, 1])
def test_a_fit_that_goes_on_in_later_epochs_is_the_same_run(earlier_fits):
    def run(*limits):
        L.seed_everything(1)
        [again() for _ in range(earlier_fits)]
        model, host = Model(), trainer()
        for host.fit_loop.max_epochs in limits:
            host.fit(model, loader()())
        return model.seen

    assert run(1, 2) == run(2)


def test_the_tuner_is_no_fit():
    L.seed_everything(1)
    model, host = Model(), trainer()
    model.lr = 0.1
    Tuner(host).lr_find(model, loader()(), num_training=3)
    model.seen = []
    host.fit(model, loader()())
    assert Run.of(model).steps() == fit().steps()


@pytest.mark.parametrize("schedule", [None, "step"])  # the second builds the loaders early
def test_a_later_fit_resumes_replays_and_leads_on_to_the_same_next_one(schedule):
    saver = L.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    L.seed_everything(1)
    again(model := Model(schedule))
    whole, following = again(model, callbacks=[saver, TraceCallback("trace")]), again(model)
    L.seed_everything(1)
    assert_continues(whole, again(model := Model(schedule), ckpt="step=2.ckpt"), 2)
    assert again(model).steps() == following.steps()
    for source in ({"checkpoint": "step=2.ckpt"}, {"trace": "trace"}):
        [batch] = replay(data(train=loader(seed=0)), step=1, **source)
        assert list(map(tuple, batch.data.tolist())) == whole.steps()[1].rows


def test_a_checkpoint_of_the_first_fit_resumes_as_that_after_others():
    saver = L.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    L.seed_everything(1)
    whole = again(Model("step"), callbacks=[saver])
    again()
    assert_continues(whole, again(Model("step"), ckpt="step=2.ckpt"), 2)


def test_the_printed_line_repeats_a_later_fit_and_the_logger_has_its_stream(capsys):
    options = {"pad_eval": False, "vary_eval": True, "scopes": {"*": "worker"}, "streams": {"order": 3}}
    L.seed_everything(1)
    first = again(plugin=options, val=loader(shuffle=False))
    later = again(
        plugin={**options, "verbose": True}, val=loader(shuffle=False), logger=(logger := LastWins())
    )
    seed, call = re.search(r"with (seed_everything\(1\)) and (.*)", capsys.readouterr().out).groups()
    assert "pad_eval=False" in call and kinds([first, later]) == ["AA", "AB", "AB"]
    eval(seed, vars(L))
    callback = eval(call, {"SeedCallback": SeedCallback})
    assert again(plugin=False, callbacks=[callback], val=loader(shuffle=False)).seen == later.seen
    assert logger.logged == {"lightning_seeds/streams/run": callback.seed_options.streams["run"]}


@pytest.mark.parametrize(
    ("options", "advice"),
    [({"plugin": {"seed": 1}}, "streams={'run': n}"), ({"plugin": False}, "Add SeedCallback")],
)
def test_fits_that_cannot_differ_warn_once_for_one_model(options, advice):
    def run(model):
        model.seen = []
        trainer(**options).fit(model, datamodule=data(True, train=loader()))
        return Run.of(model)

    L.seed_everything(1)
    assert kinds(ensemble(run))[:2] == ["AAA"] * 2
    with caught() as said:
        assert kinds(rounds(run))[:2] == ["AAA"] * 2
    assert len(said) == 1 and advice in said[0]


def test_the_run_stream_varies_fits_that_have_their_own_seed():
    model = Model()
    assert kinds(again(model, plugin={"seed": 1, "streams": {"run": n}}) for n in (1, 2)) == ["AB"] * 3


@pytest.mark.parametrize("ranks", [1, 2])
def test_predict_follows_a_seed_that_torch_was_given(ranks):
    def job(plugin):
        L.seed_everything(1)
        model, host, passes = Passing(0.5), trainer(plugin), []
        for seed in (1, 2, 3, 2, 1):
            torch.manual_seed(seed)
            passes.append(host.predict(model, DataLoader(Draws(8, 0), 2))[0].tolist())
        return passes

    for passes in on_ranks(ranks, lambda: job(True)):
        assert pattern(passes) == "ABCBA"
    with caught() as said:
        assert pattern(job({"seed": 1})) == "AAAAA"
    assert "vary_predict=True" in said[0]


@pytest.mark.parametrize("hook", ["setup", "configure_model", "on_fit_start", "on_train_start"])
def test_start_hooks_and_a_plain_split_draw_alike_on_any_number_of_devices(hook):
    def draw(self, *args, **kwargs):
        self.layer.weight.data.normal_().add_(np.random.rand() + random.random())

    class Plain(L.LightningDataModule):
        def setup(self, stage):
            self.rows = random_split(Draws(20), [8, 12])[0]

        def train_dataloader(self):
            return DataLoader(self.rows, 2, shuffle=True)

    def job():
        model, plugin = type("Late", (Model,), {hook: draw}), {"logical_ranks": 2, "exact_weights": True}
        return fit(model=model, datamodule=Plain, plugin=plugin).weights

    assert on_ranks(2, job) == [job()] * 2


def test_a_pickled_callback_opens_with_one_allowed_class():
    class OnlyTheCallback(pickle.Unpickler):
        def find_class(self, module, name):
            assert name == "SeedCallback"
            return SeedCallback

    def predict(callback):
        return L.Trainer(callbacks=[callback], **QUIET).predict(Passing(0.5), DataLoader(Draws(4), 4))[0]

    callback = SeedCallback(3, streams={"model": 4}, scopes={"*": "worker"}, vary_predict=True, verbose=False)
    first = predict(callback)
    torch.save(callback, "callback.pt")
    with open("callback.pkl", "wb") as file:
        pickle.dump(callback, file)
    with open("callback.pkl", "rb") as file:
        copies = [OnlyTheCallback(file).load()]
    if hasattr(torch.serialization, "safe_globals"):  # since torch 2.5
        with torch.serialization.safe_globals([SeedCallback]):
            copies.append(torch.load("callback.pt", weights_only=True))
    second = predict(callback)
    assert all(predict(copy).equal(second) for copy in copies)
    assert all_distinct([str(first), str(second)])
