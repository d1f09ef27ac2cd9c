"""Each logical rank gets the batches and the draws of a real one, and what is counted keeps its meaning."""

import functools
import random

import lightning.pytorch as L
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler, default_collate

from lightning_seeds import TraceCallback, current_seeds, diff, replay
from tests.data import Draws
from tests.kit import (
    Model,
    Recording,
    Run,
    data,
    ddp,
    fit,
    loader,
    on_ranks,
    seed_warnings,
    trainer,
)

FOUR = {"logical_ranks": 4}


def by_logical_rank(runs, stage, size=4):
    """Each rank's steps, without the `batch_idx` that only training keeps."""
    plays = size // len(runs)
    steps = [run.steps(stage)[turn::plays] for turn in range(plays) for run in runs]
    return steps if stage == "train" else [[step._replace(batch=0) for step in own] for own in steps]


def mixing(rows):
    return default_collate(rows) + torch.tensor([0, random.random(), *[0] * 6])


class Buckets:
    def __len__(self):
        return 9

    def __iter__(self):
        order = random.sample(range(26), 26)
        return (order[n : n + 3] for n in range(0, 26, 3))


class Resizing(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch + current_seeds().numpy().random()


def own_sampler():
    dataset, is_distributed = Draws(26), torch.distributed.is_initialized()
    layout = {} if is_distributed else {"num_replicas": 1, "rank": 0}
    return DataLoader(dataset, 2, sampler=DistributedSampler(dataset, **layout))


LOADERS = {
    "an uneven tail": (loader(26, 2, collate_fn=mixing), {}),
    "drop_last": (loader(26, 2, drop_last=True), {}),
    "workers": (loader(26, 2, num_workers=2, persistent_workers=True), {"*": "worker"}),
    "rank scope": (loader(26, 2), {"dataset.transform.rng": "rank"}),
    "weights": (lambda: DataLoader(Draws(26), 2, sampler=WeightedRandomSampler(range(26), 21)), {}),
    "a batch sampler": (lambda: DataLoader(Draws(26), batch_sampler=Buckets()), {}),
    "a DistributedSampler": (own_sampler, {}),
    "a subclass": (lambda: Resizing(Draws(26), 2, shuffle=True), {}),
    "a short one that cycles": (lambda: {"a": loader(26, 2)(), "b": loader(9, 2)()}, {}),
}


@pytest.mark.parametrize("name", LOADERS)
def test_each_micro_batch_gets_what_a_real_rank_gets(name):
    make, scopes = LOADERS[name]
    val = loader(11, 2, shuffle=False) if "cycles" in name else make
    saver = functools.partial(
        L.callbacks.ModelCheckpoint, ".", "{step}", every_n_train_steps=5, save_top_k=-1
    )
    real = ddp(4, make, val, plugin={"scopes": scopes}, num_sanity_val_steps=1)
    plugin = {"scopes": scopes, **FOUR}
    for devices in (2, 1):
        runs = ddp(devices, make, val, plugin=plugin, num_sanity_val_steps=1, callbacks=[saver()])
        for stage in ("train", "val", "sanity"):
            assert by_logical_rank(runs, stage) == by_logical_rank(real, stage)
        assert (runs[0].hooks, runs[0].counters) == (real[0].hooks, real[0].counters)
    assert fit(make, val, plugin=plugin, ckpt="step=5.ckpt").steps() == runs[0].steps()[20:]
    assert fit(make, plugin={"scopes": scopes}).steps()[1] != real[0].steps()[1]


class Estimating(Model):
    def on_train_start(self):
        host = self.trainer
        self.hooks.append(
            (host.estimated_stepping_batches, host.num_training_batches, len(host.train_dataloader))
        )

    def on_train_end(self):
        self.hooks.append((self.trainer.optimizers[0].param_groups[0]["lr"], self.trainer.val_check_batch))


@pytest.mark.parametrize(
    "options",
    [
        {"val_check_interval": 2, "limit_val_batches": 1, "accumulate_grad_batches": 2},
        {"val_check_interval": 0.5, "limit_train_batches": 0.7, "limit_val_batches": 0.7},
        {"limit_train_batches": 3, "max_steps": 5, "check_val_every_n_epoch": None, "val_check_interval": 4},
    ],
)
def test_what_is_counted_in_batches_keeps_its_meaning(options):
    settings = loader(50, 2), loader(21, 2, shuffle=False)
    options = {**options, "model": functools.partial(Estimating, "step")}
    real, one = ddp(4, *settings, **options), fit(*settings, plugin=FOUR, **options)
    assert (one.hooks, one.counters) == (real[0].hooks, real[0].counters)
    for stage in ("train", "val"):
        assert by_logical_rank([one], stage) == by_logical_rank(real, stage)


def evaluate(stage, plugin, size=22, model=Model, **options):
    L.seed_everything(1, verbose=False)
    module, source = model(), data(**{stage: loader(size, 2, shuffle=False)})
    result = getattr(trainer(plugin, **options), stage)(module, source)
    return Run.of(module), result


@pytest.mark.parametrize("stage", ["test", "predict"])
def test_test_and_predict_draw_by_logical_rank(stage):
    def steps(devices, plugin):
        runs = on_ranks(devices, lambda: evaluate(stage, plugin, size=18)[0])
        return sorted(step._replace(batch=0) for run in runs for step in run.seen)

    assert steps(1, FOUR) == steps(2, FOUR) == steps(4, True) != steps(1, True)


def test_predict_returns_its_rows_in_the_order_of_the_dataset():
    class Structured(Model):
        def predict_step(self, batch):
            return {"rows": batch, "more": ([str(int(n)) for n in batch[:, 0]], batch[:, 0].numpy())}

    class Summed(Model):
        def predict_step(self, batch):
            return batch.sum()

    outputs = evaluate("predict", FOUR, size=21, model=Structured)[1]
    assert torch.cat([each["rows"] for each in outputs])[:, 0].tolist() == list(range(21))
    assert [name for each in outputs for name in each["more"][0]] == list(map(str, range(21)))
    with seed_warnings() as said:
        evaluate("predict", FOUR, model=Summed)
    assert len(said) == 1 and "4 apart" in said[0]


@pytest.mark.parametrize(
    ("shape", "first", "is_clear"),
    [
        (lambda rows: (rows, rows + 100), lambda output: output[0], True),
        (lambda rows: [row[:3] for row in rows], torch.stack, True),
        (lambda rows: [rows, rows + 100], lambda output: output[0], False),  # two outputs, or two samples
        (lambda rows: (rows, rows.sum()), lambda output: output[0], False),
    ],
)
def test_predict_never_guesses_whether_items_are_samples(shape, first, is_clear):
    class Shaped(Model):
        def predict_step(self, batch):
            return shape(batch)

    with seed_warnings() as said:
        outputs = evaluate("predict", FOUR, size=16, model=Shaped)[1]
    rows = torch.cat(list(map(first, outputs)))[:, 0].tolist()
    assert sorted(rows) == list(range(16))
    assert (rows == sorted(rows), not said) == (is_clear, is_clear)


def test_a_prediction_writer_gets_each_batch_under_its_own_number():
    class Writer(L.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, host, module, prediction, indices, batch, batch_idx, dataloader_idx):
            assert prediction[:, 0].tolist() == indices
            files[batch_idx] = indices

    files = {}
    evaluate("predict", FOUR, size=21, callbacks=[Writer()])
    assert sorted(index for indices in files.values() for index in indices) == list(range(21))


def test_which_hooks_run_for_each_micro_batch():
    class Listening(L.Callback):
        each_micro_batch = True

        def on_train_batch_start(self, host, module, batch, batch_idx):
            starts.append(batch[:, 0].tolist())

        def on_train_batch_end(self, host, module, outputs, batch, batch_idx):
            ends.append((batch[:, 0].tolist(), outputs["loss"].item()))

        def on_after_backward(self, host, module):
            once.append("backward")

        def on_before_zero_grad(self, host, module, optimizer):
            once.append("zero")

    class Averaging(L.Callback):
        def on_train_batch_end(self, host, module, *args, **kwargs):
            once.append("end")

    starts, ends, once = [], [], []
    run = fit(loader(16, 2), plugin=FOUR, callbacks=[Listening(), Averaging()], max_epochs=1)
    assert starts == [rows for rows, _ in ends] == [[row[0] for row in step.rows] for step in run.steps()]
    assert len({loss for _, loss in ends}) == 8
    assert once == ["zero", "backward", "end"] * 2


class Logging(Model):
    def training_step(self, batch, batch_idx):
        first = batch[0, 0]
        self.log("own", first)
        self.log("mean", first, sync_dist=True, on_epoch=True)
        self.log("most", first, sync_dist=True, reduce_fx="max")
        return super().training_step(batch, batch_idx)

    def on_train_batch_end(self, *args):
        self.hooks.append(
            {name: round(float(value), 4) for name, value in self.trainer.callback_metrics.items()}
        )

    def on_train_end(self):
        self.hooks.append(round(float(self.trainer.callback_metrics["mean_epoch"]), 4))


def test_logged_values_are_those_of_real_ranks():
    real = ddp(4, loader(26, 2), model=Logging)[0]
    for devices in (1, 2):
        assert ddp(devices, loader(26, 2), model=Logging, plugin=FOUR)[0].hooks == real.hooks


def test_noise_in_the_update_is_that_of_real_ranks():
    class Noisy(Model):
        def on_before_optimizer_step(self, optimizer):
            self.hooks.append((torch.rand(()).item(), current_seeds().seed()))

        def on_train_batch_end(self, *args):
            self.hooks.append(torch.rand(()).item())

    assert fit(loader(16, 2), model=Noisy, plugin=FOUR).hooks == ddp(4, loader(16, 2), model=Noisy)[0].hooks


def test_traces_and_replay_speak_of_logical_ranks():
    def run(devices, folder, plugin):
        callbacks = [TraceCallback(folder), L.callbacks.ModelCheckpoint(folder, "last")]
        return ddp(devices, loader(26, 2), plugin=plugin, callbacks=callbacks, accumulate_grad_batches=2)

    exact = {"exact_weights": True}
    real, _, _ = run(4, "real", exact), run(2, "two", exact | FOUR), run(1, "one", exact | FOUR)
    assert diff("real", "one").equal and diff("two", "one").equal
    for source in ({"checkpoint": "one/last.ckpt"}, {"trace": "two"}):
        batches = replay(data(train=loader(26, 2)), step=2, rank=3, **source)
        assert [list(map(tuple, b.data.tolist())) for b in batches] == [s.rows for s in real[3].steps()[4:6]]
    run(2, "rounded", FOUR)
    assert diff("rounded", "one").cause == "weights"


def test_the_other_namespace():
    class Other(Recording, pytorch_lightning.LightningModule):
        pass

    L.seed_everything(1, verbose=False)
    source = data(pl=pytorch_lightning, train=loader(16, 2))
    trainer(FOUR, pl=pytorch_lightning).fit(module := Other(), source)
    assert Run.of(module) == fit(loader(16, 2), plugin=FOUR)
