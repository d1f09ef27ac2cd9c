import os
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler, random_split

from lightning_seeds import SeededDataModule, SeedError, SeedWarning, replay
from lightning_seeds.tools.cli import main
from tests.data import Draws, Stream, rows_of
from tests.kit import ROOT, Model, data, ddp, fit, leaves, loader
from tests.plugin.test_guarantees import Split
from tests.plugin.test_resume import InPlace, SaveEverywhere, cycling


class Data(SeededDataModule):
    def setup(self, stage):
        self.base = Draws(30)
        self.train, _ = random_split(self.base, [19, 11])

    def train_dataloader(self):
        return DataLoader(self.train, 2, shuffle=True, num_workers=1)


class StepLogger(Logger):
    name = version = "steps"

    def log_hyperparams(self, *args, **kwargs): ...

    @rank_zero_only
    def log_metrics(self, metrics, step=None):
        if "last_batch" in metrics:
            with open("steps.txt", "a") as file:
                print(step, int(metrics["last_batch"]), file=file)


class Logs(Model):
    def training_step(self, batch, batch_idx):
        self.log("last_batch", float(len(self.seen)), batch_size=1)
        return super().training_step(batch, batch_idx)


def rows(batches):
    return rows_of(leaf for batch in batches for leaf in leaves(batch.data))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_every_logged_step_of_a_two_rank_run(accumulate):
    options = {"plugin": {"streams": {"split": 4, "augment": 5}}, "accumulate_grad_batches": accumulate}
    runs = ddp(
        2,
        datamodule=Data,
        model=Logs,
        callbacks=[SaveEverywhere()],
        logger=StepLogger(),
        log_every_n_steps=1,
        **options,
    )
    logged = [tuple(map(int, line.split())) for line in Path("steps.txt").read_text().splitlines()]
    assert len(logged) == {1: 10, 2: 6}[accumulate]
    given = {
        "seed": 1,
        "world_size": 2,
        "accumulate_grad_batches": accumulate,
        "streams": {"split": 4, "augment": 5},
    }
    for rank, run in enumerate(runs):
        first = 0
        for step, last in logged:
            expected = run.steps()[first : last + 1]
            for source in (
                {"checkpoint": "all/02-batch_end.ckpt"},
                {"checkpoint": "all/10-epoch_end.ckpt"},
                given,
            ):
                datamodule = Data()
                batches = replay(datamodule, step=step, rank=rank, **source)
                assert rows(batches) == [row for seen in expected for row in seen.rows]
                assert [(b.epoch, b.batch_idx) for b in batches] == [(s.epoch, s.batch) for s in expected]
                named = [datamodule.train.indices[index] for batch in batches for index in batch.indices]
                assert datamodule.base.loaded == named == [row[0] for row in rows(batches)]
            first = last + 1


@pytest.mark.parametrize(
    "options",
    [{"train": cycling}, {"train": loader(20), "limit_train_batches": 3}],
    ids=["cycling", "limited"],
)
def test_a_plain_datamodule(options):
    run = fit(callbacks=[SaveEverywhere()], **options)
    for step, seen in enumerate(run.steps()):
        assert (
            rows(replay(data(train=options["train"]), step=step, checkpoint="all/01-batch_end.ckpt"))
            == seen.rows
        )


def test_an_unseeded_split_without_a_checkpoint_warns():
    with pytest.warns(SeedWarning, match="random split may differ"):
        replay(Split, seed=1, step=0)


def test_a_sampler_that_builds_on_earlier_epochs():
    def train():
        return DataLoader(Draws(), 4, sampler=InPlace())

    assert rows(replay(train, seed=1, step=7)) == fit(train, max_epochs=3).steps()[7].rows


def test_one_sample_and_its_repeats():
    def train():
        return DataLoader(Draws(), 4, sampler=WeightedRandomSampler([0, 0, 1], 4))

    for repeat, expected in enumerate(fit(train).rows(epoch=1)):
        assert rows(replay(train, seed=1, epoch=1, index=2, repeat=repeat)) == [expected]


def test_it_leaves_this_process_as_it_was():
    state = torch.get_rng_state()
    replay(Data, seed=1, step=0)
    assert torch.equal(state, torch.get_rng_state()) and "PL_GLOBAL_SEED" not in os.environ


def test_steps_before_a_change_of_layout_are_refused_and_later_ones_right():
    fit(callbacks=[SaveEverywhere()])
    later = fit(
        loader(12, 2), max_epochs=3, ckpt="all/03-epoch_end.ckpt", callbacks=[SaveEverywhere("later")]
    )
    source = {"datamodule": loader(12, 2), "checkpoint": "later/12-batch_end.ckpt"}
    assert [rows(replay(step=step, **source)) for step in range(3, 15)] == [
        seen.rows for seen in later.steps()
    ]
    with pytest.raises(SeedError, match="knows the run from step 3"):
        replay(step=2, **source)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (loader(), {"step": 6}, "steps are 0 to 5"),
        (loader(), {"step": -1}, "out of range"),
        (loader(), {"step": 0, "rank": 1}, "1 data-parallel ranks"),
        (loader(), {}, "either step"),
        (loader(), {"step": 0, "seed": 1}, "either it or those"),
        (loader(), {"epoch": 0, "index": 12}, "0 to 11"),
        (loader(shuffle=False), {"step": 0}, "order was of another kind"),
        (loader(13), {"step": 0}, "length 12"),
        (loader(12, 3), {"step": 0}, "batch size was 4"),
        (lambda: DataLoader(Stream()), {"step": 0}, "is iterable"),
        (lambda: DataLoader(Draws(), sampler=DistributedSampler(Draws())), {"step": 0}, "process group"),
        (loader(), {"step": 0, "checkpoint": "missing.ckpt"}, "Cannot read the checkpoint"),
        (loader(), {"step": 0, "checkpoint": {"callbacks": {}}}, "without SeedCallback"),
        (loader(), {"step": 0, "checkpoint": None}, "No seed"),
    ],
)
def test_refusals(target, options, message):
    fit(callbacks=[SaveEverywhere()])
    with pytest.raises(SeedError, match=message):
        replay(target, **{"checkpoint": "all/02-batch_end.ckpt", **options})


def test_a_config_gives_the_layout_also_in_quoted_numbers():
    Path("run.yaml").write_text(
        "seed_everything: '1'\ntrainer: {devices: '2', accumulate_grad_batches: '2', max_epochs: '2'}"
    )
    expected = replay(Data, seed=1, world_size=2, accumulate_grad_batches=2, step=4, rank=1)
    assert rows(replay(Data, config="run.yaml", step=4, rank=1)) == rows(expected)
    with pytest.raises(SeedError, match="steps are 0 to 5"):
        replay(Data, config="run.yaml", step=6)


def test_the_command_saves_and_draws(capsys):
    from lightning_seeds.demo.data import Digits

    arguments = ["replay", "--config", str(ROOT / "configs" / "demo.yaml"), "--step", "51"]
    assert main([*arguments, "--save", "batch.pt", "--plot", "batch.png"]) == 0
    [saved] = torch.load("batch.pt", weights_only=True)
    L.seed_everything(42)
    source = Digits()
    source.setup("fit")
    batches = source.train_dataloader()
    batches.set_epoch(1)
    assert torch.equal(saved["data"]["image"], list(batches)[1]["image"])
    assert "epoch 1, batch 1" in capsys.readouterr().out and Path("batch.png").stat().st_size > 10_000
    assert main([*arguments, "--save", "batch.pt"]) == 2 and "exists" in capsys.readouterr().err


def test_the_command_refuses_to_draw_what_is_no_image(capsys):
    assert (
        main(["replay", "tests.tools.test_replay:Data", "--seed", "1", "--step", "0", "--plot", "x.png"]) == 2
    )
    assert "nothing to draw" in capsys.readouterr().err
