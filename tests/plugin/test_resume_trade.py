"""Devices, batch size and accumulation may change within an epoch, if a step keeps its samples."""

import functools

import lightning.pytorch as L
import pytest
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_seeds import SeedError, SeedWarning, replay
from tests.data import Draws, Stream
from tests.kit import Model, data, ddp, fit, loader, warned
from tests.plugin.test_resume import SHARED, VAL, SaveEverywhere

STEP = 4  # samples


class Noting(Model):
    def __init__(self):
        super().__init__("step")

    def training_step(self, batch, batch_idx):
        self.hooks.append((self.global_step, self.optimizers().param_groups[0]["lr"], batch.tolist()))
        return super().training_step(batch, batch_idx)

    def on_validation_start(self):
        self.hooks.append(self.global_step)


def run(layout, is_weighted=False, every=None, **options):
    """By optimizer step, the rate and the rows; the steps at which it validated; and the last counters."""
    ranks, batch_size = layout
    accumulate = STEP // (ranks * batch_size)
    order = {"sampler": WeightedRandomSampler(range(1, 17), 16), "shuffle": False} if is_weighted else {}
    if every:
        options |= {"val_check_interval": every * accumulate, "check_val_every_n_epoch": None}
    runs = ddp(
        ranks,
        loader(16, batch_size, **order),
        VAL,
        model=Noting,
        accumulate_grad_batches=accumulate,
        max_epochs=3,
        **options,
    )
    steps = {}
    for step, rate, rows in (
        hook for one in runs for hook in one.hooks if type(hook) is tuple and type(hook[0]) is int
    ):
        steps[step, rate] = sorted(steps.get((step, rate), []) + rows)
    return steps, [hook for hook in runs[0].hooks if type(hook) is int], runs[0].counters


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"), [((1, 4), (1, 1)), ((1, 1), (1, 2)), ((2, 2), (1, 2)), ((1, 1), (2, 1))], ids=str
)
@pytest.mark.parametrize("options", [{}, {"is_weighted": True, "every": 3}], ids=str)
def test_the_rest_is_that_of_a_run_with_the_new_layout(before, after, options):
    run(before, callbacks=[SaveEverywhere()], **options)
    steps, validations, counters = run(after, **options)
    accumulate = STEP // (before[0] * before[1])
    for batches in {5 * accumulate, 6 * accumulate, 8 * accumulate, 6 * accumulate + accumulate // 2}:
        done = batches // accumulate
        due = [step for step in validations if step > done or step * accumulate == batches]
        rest = {key: rows for key, rows in steps.items() if key[0] >= done}
        assert run(after, ckpt=f"all/{batches:02}-batch_end.ckpt", **options) == (rest, due, counters)


def test_replay_follows_the_change():
    fit(loader(16, 4), callbacks=[SaveEverywhere()])
    options = {"accumulate_grad_batches": 2, "callbacks": [SaveEverywhere("later")]}
    resumed = fit(loader(16, 2), ckpt="all/02-batch_end.ckpt", **options)
    rebuild = functools.partial(replay, data(train=loader(16, 2)), checkpoint="later/10-batch_end.ckpt")
    rows = [tuple(row) for step in range(2, 8) for batch in rebuild(step=step) for row in batch.data.tolist()]
    assert rows == resumed.rows()
    with pytest.raises(SeedError, match="from step 2"):
        rebuild(step=1)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [(18, {}, "5 steps, where it had 4"), (16, {"val_check_interval": 2}, "val_check_interval=4")],
)
def test_counts_of_batches_that_now_fall_elsewhere_are_warned_about(size, options, message):
    fit(loader(size, 4, drop_last=True), VAL, callbacks=[SaveEverywhere()], **options)
    with pytest.warns(SeedWarning, match=message):
        fit(
            loader(size, 2, drop_last=True),
            VAL,
            ckpt="all/02-batch_end.ckpt",
            accumulate_grad_batches=2,
            **options,
        )


def test_the_accumulation_may_come_from_a_scheduler():
    whole = fit(loader(16, 4), callbacks=[SaveEverywhere()])
    scheduler = L.callbacks.GradientAccumulationScheduler({0: 2})
    assert fit(loader(16, 2), ckpt="all/02-batch_end.ckpt", callbacks=[scheduler]).rows() == whole.rows()[8:]


@pytest.mark.parametrize(
    ("train", "accumulate", "message"),
    [
        (lambda size: loader(16, size)(), 3, "accumulate_grad_batches at 4"),
        (lambda size: DataLoader(Stream(16), size), 2, "global batch size"),
        (lambda size: [loader(16, size)(), DataLoader(Draws(6), size)], 2, "global batch size"),
    ],
    ids=["other samples", "a stream", "a short loader's uneven passes"],
)
def test_a_change_that_moves_samples_between_steps_is_refused(train, accumulate, message):
    plugin = SHARED if isinstance(getattr(train(4), "dataset", None), Stream) else True
    fit(lambda: train(4), plugin=plugin, callbacks=[SaveEverywhere()])
    with pytest.raises(SeedError, match=message):
        fit(lambda: train(2), plugin=plugin, ckpt="all/02-batch_end.ckpt", accumulate_grad_batches=accumulate)


@pytest.mark.slow
def test_other_devices_at_an_epochs_end_warn_if_they_change_the_steps():
    wholes = ddp(2, loader(16, 2), callbacks=[SaveEverywhere()])
    saved = "all/04-epoch_end.ckpt"
    with pytest.warns(SeedWarning, match=r"has 2 samples .* had 4.*logical_ranks=2.*grad_batches at 4"):
        fit(loader(16, 2), ckpt=saved)
    # Each fix that the warning names ends it, and keeps the samples.
    rest = sorted(row for whole in wholes for row in whole.rows(epoch=1))
    for resumed in (
        fit(loader(16, 2), ckpt=saved, plugin={"logical_ranks": 2}),
        fit(loader(16, 2), ckpt=saved, accumulate_grad_batches=2),
        fit(loader(16, 4), ckpt=saved),
    ):
        assert (sorted(resumed.rows()), resumed.counters[0]) == (rest, 8)


@pytest.mark.slow
def test_more_devices_at_an_epochs_end_warn_but_another_batch_size_does_not():
    fit(loader(16, 4), callbacks=[SaveEverywhere()])
    _, said = warned(2, loader(16, 4), ckpt="all/04-epoch_end.ckpt")
    assert "has 8 samples" in said[0] and "logical_ranks" not in said[0]
    assert len(fit(loader(16, 8), ckpt="all/04-epoch_end.ckpt").steps()) == 2
