"""Real signals, and `ModelCheckpoint`, lead to checkpoints at safe points."""

import contextlib
import datetime
import signal
import time
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_seeds.plugin.resume import signals
from tests.kit import Counting, Model, assert_continues, fit, loader, on_ranks, rank, seed_warnings
from tests.plugin.drawn_resumes import under_slurm

OPTIONS = {"train": loader(32, 2), "val": loader(40, 2), "accumulate_grad_batches": 2, "max_epochs": 2}
SIGNALS = {"requeue": signal.SIGUSR1, "sigterm": signal.SIGTERM}


class Struck(Model):
    """Its step reads a count that it changes, so a step that ran twice would show in the weights."""

    def __init__(self, hook=None, number=None, on_rank=0):
        super().__init__("step")
        self.register_buffer("steps", torch.ones(()))
        self.strike, self.is_struck = (hook, number, on_rank), False

    def land(self, hook):
        if (
            self.strike[0] == hook
            and self.strike[2] in (rank(), "all")
            and self.global_step >= 2
            and not self.is_struck
        ):
            self.is_struck = True
            signal.raise_signal(self.strike[1])

    def training_step(self, batch, batch_idx):
        self.steps += 1
        self.land("training_step")
        return super().training_step(batch, batch_idx) / self.steps

    def lr_scheduler_step(self, scheduler, metric):
        self.land("lr_scheduler_step")
        scheduler.step()

    def validation_step(self, batch, batch_idx):
        self.land("validation_step")
        time.sleep(
            0.1 * self.is_struck * (self.strike[0] == "validation_step" and self.trainer.world_size > 1)
        )
        super().validation_step(batch, batch_idx)

    def on_train_epoch_end(self):
        self.land("on_train_epoch_end")


def interrupted(kind, hook, on_rank=0, **options):
    """Runs until the signal has been handled. Returns the model."""
    L.seed_everything(1, verbose=False)
    model = Struck(hook, SIGNALS[kind], on_rank)
    way = under_slurm() if kind == "requeue" else {}
    savers = [OnExceptionCheckpoint("job")] * (kind == "sigterm")
    with contextlib.suppress(SystemExit):
        fit(model=lambda: model, callbacks=[Counting(), *savers], **{**OPTIONS, **way, **options})
    return model


def resumes_exactly():
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    [path] = Path("job").glob("*.ckpt")
    whole = fit(model=Struck, callbacks=[expected := Counting()], **OPTIONS)
    resumed = fit(model=Struck, callbacks=[counting := Counting()], ckpt=path, **OPTIONS)
    assert_continues(whole, resumed, done := len(whole.steps()) - len(resumed.steps()))
    assert counting.counts == expected.counts
    return done


@pytest.mark.parametrize("kind", SIGNALS)
@pytest.mark.parametrize(
    ("hook", "done"),
    [("training_step", 6), ("lr_scheduler_step", 4), ("validation_step", 16), ("on_train_epoch_end", 16)],
)
def test_a_signal_is_saved_at_the_next_safe_point(kind, hook, done):
    interrupted(kind, hook)
    assert resumes_exactly() == done
    assert kind == "sigterm" or Path("requeued").read_text() == "requeue 1\n"


def test_without_the_plugin_that_checkpoint_is_inside_the_step():
    interrupted("requeue", "training_step", plugin=False)
    saved = torch.load("job/hpc_ckpt_1.ckpt", weights_only=False)
    assert (saved["global_step"], saved["state_dict"]["steps"]) == (2, 6)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SIGNALS)
@pytest.mark.parametrize(
    ("hook", "on_rank"),
    [("training_step", 0), ("training_step", 1), ("training_step", "all"), ("validation_step", 1)],
)
def test_a_signal_to_any_rank_is_saved_once_at_one_step_on_all(kind, hook, on_rank):
    def job():
        interrupted(kind, hook, on_rank)
        return resumes_exactly()

    first, second = on_ranks(2, job, timeout=60)
    assert first == second > 0
    assert kind == "sigterm" or Path("requeued").read_text() == "requeue 1\n"


def test_a_long_validation_does_not_hold_the_save_up():
    model = interrupted("sigterm", "validation_step")
    assert [step.batch for step in model.seen if step.stage == "val"] == [0]


def test_the_users_saving_hook_is_called_for_real_checkpoints_alone():
    class Exporting(Struck):
        def on_save_checkpoint(self, checkpoint):
            self.hooks.append("export")

    assert "export" not in fit(model=Exporting, **OPTIONS, **under_slurm()).hooks
    struck = fit(model=lambda: Exporting("validation_step", signal.SIGUSR1), **OPTIONS, **under_slurm())
    assert struck.hooks.count("export") == 1
    assert fit(model=Struck, ckpt="job/hpc_ckpt_1.ckpt", **OPTIONS).weights == struck.weights


def test_steps_send_nothing_while_no_signal_has_come(monkeypatch):
    def job():
        calls, store = [], signals.default_store

        class Counted:
            def __getattr__(self, name):
                calls.append(name)
                return getattr(store(), name)

        monkeypatch.setattr(signals, "default_store", Counted)
        fit(model=Struck, **OPTIONS, **under_slurm())
        return [name for name in calls if name != "check"]  # a thread asks five times a second

    assert on_ranks(2, job) == [["set"]] * 2  # when the run ends


@pytest.mark.parametrize(
    "when", [{"every_n_train_steps": 3}, {"train_time_interval": datetime.timedelta(microseconds=1)}]
)
def test_model_checkpoint_waits_for_the_optimizer_and_for_the_modules_hook(when):
    class Teaching(Struck):
        def on_train_batch_end(self, *args):
            if self.global_step % 3 == 0:
                self.layer.bias.data /= 2

    options = {"train": loader(16, 2), "model": Teaching, "accumulate_grad_batches": 2}
    whole = fit(callbacks=[ModelCheckpoint("job", "{step}", save_top_k=-1, **when)], **options)
    paths = list(Path("job").iterdir())
    assert len(paths) >= 2
    for path in paths:
        with seed_warnings() as said:
            resumed = fit(ckpt=path, **options)
        assert_continues(whole, resumed, 2 * int(path.stem.removeprefix("step=")))
        assert not said
