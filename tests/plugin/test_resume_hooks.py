"""Callbacks, schedulers and counters across a resume, wherever its checkpoint was saved."""

import contextlib
import dataclasses
import os
import signal
import types
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, OnExceptionCheckpoint

from lightning_seeds import SeedWarning
from tests.kit import Counting, Model, assert_continues, fit, loader, on_ranks, seed_warnings
from tests.plugin import drawn_resumes as drawn
from tests.plugin.test_resume import VAL, SaveEverywhere

PLAIN = drawn.Case(1, ["shuffled"], 9, 3, 0, "plain", None, True, False, [], "", False, {"max_epochs": 3})


class SaveByHand(L.Callback):
    def __init__(self, hooks):
        self.paths = []
        for hook in hooks:
            setattr(self, hook, lambda host, *args, hook=hook: self.save(host, hook))

    def save(self, host, hook):
        self.paths.append(f"all/{len(self.paths):03}-{hook}.ckpt")
        host.save_checkpoint(self.paths[-1])


class SaveAt(SaveByHand, L.callbacks.Checkpoint):
    pass


def inexact_resumes(hooks, options=(), **changes):
    """The checkpoints from `hooks` whose resume ends otherwise than the run that saved them."""
    case = dataclasses.replace(PLAIN, options={**PLAIN.options, **dict(options)}, **changes)
    whole = drawn.fit(case, saver := SaveAt(hooks))
    assert saver.paths
    found = {path: drawn.differences(whole, drawn.fit(case, ckpt=path)) for path in saver.paths}
    return {path: what for path, what in found.items() if what}


def silent_differences(hooks, options=(), **changes):
    """As `inexact_resumes`, for saves by hand, where a resume that warns may differ."""
    case = dataclasses.replace(PLAIN, options={**PLAIN.options, **dict(options)}, **changes)
    with seed_warnings():
        whole = drawn.fit(case, saver := SaveByHand(hooks))
    assert saver.paths
    found = {}
    for path in saver.paths:
        with seed_warnings() as said:
            what = drawn.differences(whole, drawn.fit(case, ckpt=path))
        if what and not said:
            found[path] = what
    return found


ENDS = ["on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"]


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["loss_step", "loss_epoch", "val"])
def test_a_checkpoint_from_any_hook_with_a_scheduler_that_monitors(schedule):
    assert inexact_resumes(ENDS, {"max_epochs": 2}, schedule=schedule, size=6) == {}
    assert silent_differences(drawn.HOOKS, {"max_epochs": 2}, schedule=schedule, size=6) == {}


@pytest.mark.slow
def test_a_training_average_is_whole_on_two_ranks():
    assert (
        on_ranks(2, lambda: inexact_resumes(ENDS, schedule="loss_epoch", size=12, callbacks=["stop on loss"]))
        == [{}] * 2
    )


def test_a_scheduler_that_the_module_steps_itself():
    assert inexact_resumes(ENDS[1:], schedule="loss_epoch", step="manual") == {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1], ids=["saver first", "saver last"])
def test_a_callback_hears_each_hook_once_or_the_resume_warns(seed):
    case = {"options": {"max_epochs": 2}, "seed": seed, "size": 6, "callbacks": ["counting"]}
    assert inexact_resumes(ENDS, **case) == {}
    assert silent_differences(drawn.HOOKS, **case) == {}


@pytest.mark.slow
@pytest.mark.parametrize("compare", [inexact_resumes, silent_differences], ids=["safe points", "by hand"])
@pytest.mark.parametrize("name", sorted(drawn.CALLBACKS.keys() - {"counting"}))
def test_lightnings_own_callbacks(name, compare):
    hooks = ENDS[1:2] if "finder" in name else ENDS
    if compare is silent_differences and name == "ema":
        hooks = [*ENDS, "on_validation_batch_end"]
    if compare is silent_differences and name == "finetuning" and L.__version__.startswith("2.4"):
        hooks = ENDS[1:]  # it cannot load the state that it has before its first `on_train_epoch_start`
    assert compare(hooks, seed=0, size=6, callbacks=[name], options={"max_epochs": 4}) == {}


def test_a_validation_inside_an_accumulation_counts_once():
    options = {"accumulate_grad_batches": 3, "val_check_interval": 2, "max_epochs": 2}
    hooks = ["on_train_batch_end", "on_validation_batch_end", "on_validation_end"]
    assert inexact_resumes(hooks, options, size=15, callbacks=["stop on val"]) == {}


def test_batches_that_run_again_warn_if_they_read_what_they_change():
    class Annealing(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def training_step(self, batch, batch_idx):
            self.scale = self.scale / 2
            return self.scale * super().training_step(batch, batch_idx)

    fit(model=Annealing, accumulate_grad_batches=2, callbacks=[SaveEverywhere()])
    with pytest.warns(SeedWarning, match="accumulating.*buffer scale"):
        fit(model=Annealing, accumulate_grad_batches=2, ckpt="all/01-batch_end.ckpt")


def test_a_checkpoint_callback_saves_after_the_modules_batch_end():
    assert inexact_resumes(["on_train_batch_end"], has_teacher=True) == {}


def test_a_save_by_hand_is_exact_unless_the_rest_of_its_hook_changes_the_run():
    class Centering(Model):
        def __init__(self):
            super().__init__()
            self.register_buffer("center", torch.zeros(()))

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.center += outputs["loss"] + batch.sum() + batch_idx

    class Looking(Model):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.log("sum", outputs["loss"] + batch.sum())
            self.outputs = [*getattr(self, "outputs", ()), outputs["loss"]]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["name"] = "looking"

    path = "all/001-on_train_batch_end.ckpt"
    whole = fit(model=Looking, callbacks=[SaveByHand(["on_train_batch_end"])])
    assert_continues(whole, fit(model=Looking, ckpt=path), 2)
    message = "the rest changes the buffer center.*save at a safe point.*with ModelCheckpoint"
    for options in ({"callbacks": [SaveByHand(["on_train_batch_end"])]}, {"ckpt": path}):
        with pytest.warns(SeedWarning, match=message):
            fit(model=Centering, **options)


class Shadowed(Model):
    """Keeps a noisy average of its weights in a plain object, and anneals a number of a submodule."""

    def __init__(self):
        super().__init__()
        self.average, self.layer.scale = types.SimpleNamespace(tensors=[torch.zeros(4, 4)]), 1.0

    def on_train_epoch_start(self):
        self.layer.scale /= 2

    def training_step(self, batch, batch_idx):
        return (self.layer.scale + self.average.tensors[0].sum()) * super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *args):
        self.average.tensors[0].lerp_(self.layer.weight.detach() + torch.rand(()), 0.1)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = self.average.tensors, self.layer.scale

    def on_load_checkpoint(self, checkpoint):
        self.average.tensors, self.layer.scale = checkpoint["own"]


def test_state_that_the_module_saves_by_hand_also_in_a_resume_of_a_resume():
    whole = fit(model=Shadowed, callbacks=[SaveEverywhere("0")])
    for done in range(1, 6):
        options = {"ckpt": f"{done - 1}/0{done}-batch_end.ckpt", "callbacks": [SaveEverywhere(str(done))]}
        assert_continues(whole, fit(model=Shadowed, **options), done)


def test_a_batch_end_that_needs_what_its_step_left_warns_only_of_a_save_by_hand():
    class Queueing(Shadowed):
        def on_train_batch_end(self, *args):
            if self.seen:
                super().on_train_batch_end(*args)

    whole = fit(model=Queueing, callbacks=[SaveEverywhere()])
    assert_continues(whole, fit(model=Queueing, ckpt="all/02-batch_end.ckpt"), 2)
    for options in (
        {"callbacks": [SaveByHand(["on_train_batch_end"])]},
        {"ckpt": "all/001-on_train_batch_end.ckpt"},
    ):
        with pytest.warns(SeedWarning, match="in the middle of on_train_batch_end"):
            fit(model=Queueing, **options)


def test_a_run_that_saves_nothing_never_asks_for_a_state():
    class Unready(Counting):
        def state_dict(self):
            raise AttributeError

    assert fit(model=Shadowed, callbacks=[Unready()], max_steps=4).steps()


def test_a_layer_that_an_epoch_end_has_frozen_stays_so():
    class Freezing(Model):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.eval().layer.bias.requires_grad_(False)

    whole = fit(model=Freezing, callbacks=[SaveEverywhere()])
    assert_continues(whole, fit(model=Freezing, ckpt="all/03-epoch_end.ckpt"), 3)


def test_a_hook_that_cannot_be_finished_warns():
    class Averaging(Model):
        def on_train_epoch_end(self):
            self.hooks.append(1 / len(self.seen))

    whole = fit(model=Averaging, callbacks=[SaveEverywhere()])
    with pytest.warns(SeedWarning, match="LightningModule.on_train_epoch_end.*ZeroDivisionError"):
        assert fit(model=Averaging, ckpt="all/03-batch_end.ckpt").weights == whole.weights


def test_what_a_start_hook_derives_from_a_saved_count_is_right():
    class Warming(Model):
        epochs = 0

        def on_train_epoch_start(self):
            self.epochs += 1
            self.layer.scale = 1 / self.epochs

        def training_step(self, batch, batch_idx):
            return self.layer.scale * super().training_step(batch, batch_idx)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["epochs"] = self.epochs

        def on_load_checkpoint(self, checkpoint):
            self.epochs = checkpoint["epochs"]

    whole = fit(model=Warming, max_epochs=3, callbacks=[SaveEverywhere()])
    assert_continues(whole, fit(model=Warming, max_epochs=3, ckpt="all/04-batch_end.ckpt"), 4)


def test_a_monitored_metric_object_goes_on():
    class Averaging(Model):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def training_step(self, batch, batch_idx):
            self.mean(loss := super().training_step(batch, batch_idx))
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return loss

    def run(*more, **options):
        return fit(model=Averaging, callbacks=[EarlyStopping("mean", patience=9), *more], **options)

    whole = run(SaveEverywhere())
    for done in (2, 3):
        assert_continues(whole, run(ckpt=f"all/0{done}-batch_end.ckpt"), done)


@pytest.mark.parametrize("step", ["reads one", "reads two"])
def test_a_step_that_takes_dataloader_iter(step):
    assert inexact_resumes(ENDS[1:], {"max_epochs": 2}, step=step, size=15, schedule="step") == {}


def test_such_a_step_gets_the_batch_numbers_and_evaluates_on_draws_of_its_own():
    class Reading(Model):
        def training_step(self, dataloader_iter):
            return self.step("train", *next(dataloader_iter)[:2])

        def validation_step(self, dataloader_iter):
            self.step("val", *next(dataloader_iter)[:2])

    Reading.transfer = ()
    whole = fit(val=loader(), model=Reading, callbacks=[SaveEverywhere()])
    assert len({step.draws for step in whole.steps("val", 0)}) == 3
    assert_continues(whole, fit(val=loader(), model=Reading, ckpt="all/04-batch_end.ckpt"), 4)


def test_such_a_step_that_keeps_a_batch_for_the_next_warns():
    class Pipelined(Model):
        transfer, held = (), None

        def training_step(self, dataloader_iter):
            batch, self.held = self.held or next(dataloader_iter), next(dataloader_iter)
            return self.step("train", *batch[:2])

    options = {"train": loader(24, 2), "model": Pipelined, "max_epochs": 1}
    fit(callbacks=[SaveEverywhere()], **options)
    with pytest.warns(SeedWarning, match="keep one for the next call"):
        fit(ckpt="all/03-batch_end.ckpt", **options)


def test_accumulation_by_hand_warns_within_it_only():
    class ByHand(Model):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    whole = fit(loader(16), model=ByHand, callbacks=[SaveEverywhere()])
    assert_continues(whole, fit(loader(16), model=ByHand, ckpt="all/02-batch_end.ckpt"), 2)
    with pytest.warns(SeedWarning, match="accumulating gradients"):
        fit(loader(16), model=ByHand, ckpt="all/03-batch_end.ckpt")


@pytest.mark.parametrize("steps", [5, 6])
def test_a_checkpoint_of_the_last_step_does_what_was_still_due(steps):
    options = {"max_epochs": -1, "max_steps": steps, "val_check_interval": 1}
    assert inexact_resumes([*ENDS[1:], "on_train_end"], options, callbacks=["counting"], schedule="val") == {}


def test_a_run_that_early_stopping_has_ended_stays_so_unless_its_limits_grow():
    def run(**options):
        return fit(
            val=VAL,
            callbacks=[EarlyStopping("val", min_delta=9, patience=1), ModelCheckpoint(".", "end")],
            **options,
        )

    assert len(run(max_epochs=5).steps()) == 6
    assert not run(max_epochs=5, ckpt="end.ckpt").steps()
    assert run(max_epochs=6, ckpt="end.ckpt").steps()


def test_early_stopping_that_only_a_stop_has_set_off_does_not_end_the_run():
    def run(*more, **options):
        stopper = EarlyStopping("val", min_delta=9, patience=1, check_on_train_epoch_end=True)
        return fit(val=VAL, max_epochs=4, callbacks=[stopper, *more], **options)

    whole = run()
    run(drawn.Stopper(4), SaveAt(["on_train_end"]))
    assert_continues(whole, run(ckpt="all/000-on_train_end.ckpt"), 4)


def test_the_hooks_of_a_stop_leave_no_mark_on_a_callback_or_the_weights():
    class Shrinking(L.Callback):
        def on_train_epoch_end(self, host, module):
            module.layer.weight.data /= 2

    def counts(*more, **options):
        saver = ModelCheckpoint("saved", "end", save_on_train_epoch_end=True, enable_version_counter=False)
        run = fit(val=VAL, callbacks=[counting := Counting(), saver, *more], **options)
        return counting.counts, run.weights

    whole = counts()
    counts(drawn.Stopper(2))
    assert counts(ckpt="saved/end.ckpt") == whole
    whole = counts(Shrinking())
    counts(Shrinking(), max_steps=2)
    assert counts(Shrinking(), ckpt="saved/end.ckpt") == whole


@pytest.mark.parametrize("how", ["interrupt", "signal"])
@pytest.mark.parametrize("where", ["scheduler", "callback"])
def test_a_sudden_checkpoint_after_the_optimizer_step_warns(how, where):
    def strike(host):
        if host.global_step != 2:
            return
        if how == "interrupt":
            raise KeyboardInterrupt
        before = signal.signal(signal.SIGUSR1, lambda number, frame: host.save_checkpoint("cut.ckpt"))
        os.kill(os.getpid(), signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, before)

    class Struck(Model):
        def lr_scheduler_step(self, scheduler, metric):
            if where == "scheduler":
                strike(self.trainer)
            scheduler.step()

    class Striking(Counting):
        def on_train_batch_end(self, host, *args):
            strike(host)
            self.count("batch_end", host)

    class Calm(Counting):
        state_key = Striking().state_key

    handler = signal.getsignal(signal.SIGINT)
    callbacks = [Striking()] * (where == "callback") + [OnExceptionCheckpoint(".", "cut")] * (
        how == "interrupt"
    )
    with pytest.warns(SeedWarning, match="its schedulers" if where == "scheduler" else "in the middle of"):
        with contextlib.suppress(SystemExit, NameError):  # Lightning 2.4 calls `exit`
            fit(model=lambda: Struck("step"), callbacks=callbacks)
        signal.signal(signal.SIGINT, handler)
        fit(model=lambda: Model("step"), callbacks=[Calm()], ckpt="cut.ckpt")


def test_the_restarting_flags_and_the_counters_are_stocks():
    def looks(plugin):
        found = []

        def look(name):
            def hook(host, *args):
                loop, progress = host.fit_loop, host.fit_loop.state_dict()
                counts = {key: value for key, value in progress.items() if key.endswith("progress")}
                found.append((name, loop.restarting, loop.epoch_loop.restarting, counts))

            return hook

        options = {"train": loader(20), "model": lambda: Model("step"), "plugin": plugin}
        fit(max_steps=2, callbacks=[SaveAt(["on_train_batch_start", "on_train_batch_end"])], **options)
        hooks = {
            name: look(name) for name in ("on_train_batch_start", "on_train_batch_end", "on_train_epoch_end")
        }
        fit(
            ckpt="all/003-on_train_batch_end.ckpt", callbacks=[L.callbacks.LambdaCallback(**hooks)], **options
        )
        return found

    ours, stock = looks(True), looks(False)
    assert ours[0][1:3] == (True, True) and ours[-1][1:3] == (False, False)
    if L.__version__.startswith("2.4"):  # it runs the checkpoint's batch again, so it counts otherwise
        ours, stock = ours[0][:3], stock[0][:3]
    assert ours == stock


def test_a_checkpoint_that_is_saved_while_batches_run_again_is_as_good():
    case = dataclasses.replace(PLAIN, size=12, options={"max_epochs": 2, "accumulate_grad_batches": 4})
    whole = drawn.fit(case, SaveAt(["on_train_batch_end"]))
    Path("all/002-on_train_batch_end.ckpt").rename("third.ckpt")
    drawn.fit(case, SaveAt(["on_train_batch_end"]), ckpt="third.ckpt")
    assert drawn.differences(whole, drawn.fit(case, ckpt="all/000-on_train_batch_end.ckpt")) == []


def test_weights_that_a_callback_swaps_in_for_a_validation_are_warned_about():
    class Swapping(L.Callback):
        def on_validation_start(self, host, module):
            module.layer.weight.data *= -1

        on_validation_end = on_validation_start

    whole = fit(val=VAL, callbacks=[Swapping(), SaveEverywhere()])
    assert_continues(whole, fit(val=VAL, callbacks=[Swapping()], ckpt="all/03-validation_end.ckpt"), 3)
    with pytest.warns(SeedWarning, match="swapping in"):
        fit(val=VAL, callbacks=[Swapping()], ckpt="all/03-in_validation.ckpt")
