"""State that Lightning does not save, or spoils at a resume, is exact or is named in a warning."""

import os

import lightning.pytorch as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from torch.utils.data import DataLoader

from lightning_seeds import SeedError, SeedWarning
from lightning_seeds.plugin.resume import unsaved
from tests.data import Draws
from tests.kit import Counting, Model, Run, assert_continues, data, fit, loader, on_ranks, trainer
from tests.plugin.drawn_resumes import Stopper
from tests.plugin.test_resume import VAL, SaveEverywhere

KEY = "lightning_seeds.SeedCallback"


class Measuring(Model):
    """Its metrics depend on the rows alone, and so on no layout."""

    def __init__(self):
        super().__init__()
        self.mean, self.best = torchmetrics.MeanMetric(), torchmetrics.MinMetric()
        self.parts = torchmetrics.MetricCollection([torchmetrics.CatMetric(), torchmetrics.SumMetric()])
        self.results = []

    def training_step(self, batch, batch_idx):
        self.mean.update(batch[:, 1])
        self.parts.update(batch[:, 1])
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.best.update(mean := self.trainer.callback_metrics["mean"] + self.current_epoch)
        rows, total = self.parts.compute().values()
        self.results.append([mean.item(), self.best.compute().item(), total.item(), *sorted(rows.tolist())])


def results(ranks, **options):
    def job():
        model = Measuring()
        fit(loader(24, 4 // ranks), model=lambda: model, max_epochs=3, **options)
        return model.results

    return on_ranks(ranks, job)[0]


@pytest.mark.slow
@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (2, 1), (1, 2)])
def test_metrics_go_on_with_any_number_of_ranks(before, after):
    whole = results(before, callbacks=[SaveEverywhere()])
    for name in ("08-batch_end", "12-batch_end"):
        resumed = results(after, ckpt=f"all/{name}.ckpt")
        assert resumed == [pytest.approx(epoch, rel=1e-6) for epoch in whole[1:]]


@pytest.mark.parametrize("built_in", ["__init__", "on_train_start"])
def test_metrics_in_a_plain_dict_and_those_that_keep_a_state_through_reset(built_in):
    class Lasting(torchmetrics.SumMetric):
        def reset(self):
            total = self.sum_value
            super().reset()
            self.sum_value = total

    class Holding(Model):
        def __init__(self):
            super().__init__()
            self.build("__init__")

        def on_train_start(self):
            self.build("on_train_start")

        def build(self, where):
            if where == built_in:
                self.metrics = {"epoch": torchmetrics.SumMetric(), "run": Lasting()}

        def on_train_batch_end(self, outputs, batch, batch_idx):
            self.metrics["epoch"].update(batch[:, 1])
            if self.current_epoch == 0:
                self.metrics["run"].update(batch[:, 1])

        def on_train_epoch_end(self):
            self.hooks.append([metric.sum_value.item() for metric in self.metrics.values()])
            for metric in self.metrics.values():
                metric.reset()

    whole = fit(model=Holding, callbacks=[SaveEverywhere()])
    assert fit(model=Holding, ckpt="all/04-batch_end.ckpt").hooks[-1] == whole.hooks[-1]


def test_a_metric_that_does_not_exist_yet_is_named():
    class Tracking(Model):
        def __init__(self):
            super().__init__()
            self.tracker = torchmetrics.MetricTracker(torchmetrics.MeanMetric(), maximize=True)

        def on_train_epoch_start(self):
            self.tracker.increment()
            self.tracker.update(1.0)

    fit(model=Tracking, callbacks=[SaveEverywhere()])
    with pytest.warns(SeedWarning, match="LightningModule.tracker.*starts afresh"):
        fit(model=Tracking, ckpt="all/04-batch_end.ckpt")


def test_without_the_plugin_a_running_best_is_forgotten():
    whole = results(1, callbacks=[SaveEverywhere()], plugin=False)
    assert results(1, ckpt="all/06-epoch_end.ckpt", plugin=False)[-1][1] > whole[-1][1]


class Banking(Model):
    size = 4

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.zeros(self.size, dtype=torch.uint8), persistent=False)
        self.register_buffer("table", torch.arange(1000.0), persistent=False)

    def training_step(self, batch, batch_idx):
        self.bank[batch_idx] += 1
        return super().training_step(batch, batch_idx) * self.bank[:4].sum()


def test_a_buffer_that_is_not_persistent_is_saved_once_training_has_changed_it():
    whole = fit(model=Banking, callbacks=[SaveEverywhere()])
    assert_continues(whole, fit(model=Banking, ckpt="all/04-batch_end.ckpt"), 4)
    [held] = torch.load("all/04-batch_end.ckpt", weights_only=True)["callbacks"][KEY]["unsaved"]
    assert list(held["variables"]) == ["LightningModule.bank"]


def test_one_that_is_too_large_is_named():
    large = type("Large", (Banking,), {"size": unsaved.MOST_BYTES + 1})
    fit(model=large, max_steps=1, callbacks=[SaveEverywhere()])
    with pytest.warns(SeedWarning, match="LightningModule.bank, which starts afresh"):
        fit(model=large, max_steps=2, ckpt="all/01-batch_end.ckpt")


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start"])
def test_weights_that_a_start_hook_overwrites_are_named(hook):
    model = type("Initialising", (Model,), {hook: lambda self: self.layer.bias.data.zero_()})
    fit(model=model, callbacks=[SaveEverywhere()])
    with pytest.warns(SeedWarning, match="A start hook has changed layer.bias after"):
        fit(model=model, ckpt="all/02-batch_end.ckpt")


def test_weights_that_hooks_swap_out_and_back_are_no_fault():
    class Swapping(Model):
        def on_train_start(self):
            self.layer.bias.data *= -1

        on_train_epoch_start = on_train_epoch_end = on_train_start

    whole = fit(model=Swapping, callbacks=[SaveEverywhere()])
    assert_continues(whole, fit(model=Swapping, ckpt="all/02-batch_end.ckpt"), 2)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_double_precision_keeps_its_bits_and_its_logged_values(ranks):
    class Double(Model):
        def training_step(self, batch, batch_idx):
            self.seen.append(batch_idx)
            loss = self.layer(batch[:, 1:5].tanh()).square().mean()
            self.log("loss", loss, on_epoch=True, sync_dist=True)
            return loss

    def job():
        options = {"train": loader(16, 2), "model": Double, "precision": "64-true"}
        whole = fit(callbacks=[SaveEverywhere()], **options)
        return fit(ckpt="all/02-batch_end.ckpt", **options).weights == whole.weights

    assert all(on_ranks(ranks, job))


def test_a_loader_that_is_no_dataloader_and_goes_on_across_epochs_is_exact_or_named():
    class Endless:
        def __init__(self):
            self.count = 0

        def __len__(self):
            return 3

        def __iter__(self):
            for _ in range(3):
                self.count += 1
                yield torch.full((2, 5), float(self.count))

    with pytest.warns(SeedWarning, match="is not a DataLoader"):
        fit(Endless, callbacks=[SaveEverywhere()])
    for name in ("03-epoch_end", "04-batch_end"):
        with pytest.warns(SeedWarning) as caught:
            fit(Endless, ckpt=f"all/{name}.ckpt")
        assert [w for w in caught if w.category is SeedWarning and "not a DataLoader" not in str(w.message)]


def test_a_fit_on_an_empty_loader_only_restores():
    whole = fit(callbacks=[SaveEverywhere()])
    assert fit(loader(0, shuffle=False), ckpt="all/06-epoch_end.ckpt").weights == whole.weights


def test_a_callback_whose_state_key_is_a_class():
    class Keyed(Counting):
        state_key = Counting

    whole = fit(callbacks=[Keyed(), SaveEverywhere()])
    resumed = trainer(callbacks=[keyed := Keyed()])
    resumed.fit(model := Model(), data(train=loader()), **_unsafe_load("all/02-batch_end.ckpt"))
    assert Run.of(model).weights == whole.weights and keyed.counts["batch_end"] == 6


def _unsafe_load(path):
    """A class as a key needs the full unpickler, which Lightning 2.6 must be asked for."""
    is_older = tuple(map(int, L.__version__.split(".")[:2])) < (2, 6)
    return {"ckpt_path": path} if is_older else {"ckpt_path": path, "weights_only": False}


def test_a_subclass_of_swa_sees_no_epoch_start_but_the_real_ones():
    class Watching(StochasticWeightAveraging):
        def on_train_epoch_start(self, host, module):
            epochs.append(host.current_epoch)
            super().on_train_epoch_start(host, module)

    epochs = []
    whole = fit(max_epochs=4, callbacks=[Watching(0.02, 2), SaveEverywhere()])
    epochs.clear()
    resumed = fit(max_epochs=4, callbacks=[Watching(0.02, 2)], ckpt="all/09-epoch_end.ckpt")
    assert epochs == [3] and resumed.weights == whole.weights


def test_restoring_outside_a_run_leaves_nothing_set():
    fit(callbacks=[SaveEverywhere()])
    before, host, model = dict(os.environ), trainer(), Model()
    host.strategy.connect(model)
    host.state.fn = L.trainer.states.TrainerFn.FITTING
    host._checkpoint_connector._restore_modules_and_callbacks("all/02-batch_end.ckpt")
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    "change", [{"batches": 1}, {"epoch": 0}, {"total_batches": 9}, {"has_started": False}, {"batches": 4}]
)
def test_a_position_that_contradicts_itself_or_lightning_is_refused(change):
    fit(loader(16), callbacks=[SaveEverywhere()])
    checkpoint = torch.load("all/07-batch_end.ckpt", weights_only=True)
    checkpoint["callbacks"][KEY].update(change)
    torch.save(checkpoint, "changed.ckpt")
    with pytest.raises(SeedError, match="damaged"):
        fit(loader(16), ckpt="changed.ckpt")


class Stateless(Model):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("how", ["max_steps", "should_stop"])
def test_a_further_fit_goes_on_where_a_stop_left_off(how):
    whole = fit(val=VAL, model=Stateless)
    L.seed_everything(1, workers=True, verbose=False)
    model, stopper, source = Stateless(), Stopper(2), data(train=loader(), val=VAL)
    host = trainer(max_steps=2) if how == "max_steps" else trainer(callbacks=[stopper])
    host.fit(model, source)
    host.fit_loop.epoch_loop.max_steps, host.should_stop, stopper.step = -1, False, 99
    host.fit(model, source)
    assert Run.of(model).steps() == whole.steps() and Run.of(model).weights == whole.weights


def test_a_further_fit_starts_afresh_if_the_program_has_reset_the_epochs():
    L.seed_everything(1, verbose=False)
    host, model, rows = trainer(max_steps=2), Model(), DataLoader(Draws(12), 4, shuffle=True)
    host.fit(model, rows)
    host.fit_loop.epoch_progress.reset()
    host.fit_loop.epoch_loop.max_steps = 4
    host.fit(model, rows)
    assert [step.batch for step in model.seen] == [0, 1, 0, 1]


def test_a_further_fit_says_that_the_optimizers_state_is_gone():
    L.seed_everything(1, verbose=False)
    host, model, rows = trainer(max_steps=2), Model(), DataLoader(Draws(12), 4, shuffle=True)
    host.fit(model, rows)
    host.fit_loop.epoch_loop.max_steps = 4
    with pytest.warns(SeedWarning, match="has built the optimizers and schedulers anew"):
        host.fit(model, rows)


def test_a_stop_does_not_step_a_plateau_scheduler_an_extra_time():
    class Watching(Model):
        def training_step(self, batch, batch_idx):
            self.log("loss", loss := super().training_step(batch, batch_idx))
            return loss

        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.99)
            return [optimizer], [{"scheduler": plateau, "monitor": "loss", "interval": "step"}]

    whole = fit(val=VAL, model=Watching)
    for step in range(1, 6):
        saver = ModelCheckpoint(str(step), "end", save_on_train_epoch_end=True, enable_version_counter=False)
        fit(val=VAL, model=Watching, callbacks=[Stopper(step), saver])
        assert_continues(whole, fit(val=VAL, model=Watching, ckpt=f"{step}/end.ckpt"), step)
