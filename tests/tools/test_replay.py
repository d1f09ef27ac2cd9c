import contextlib
import os
from pathlib import Path
from unittest import mock

import lightning.pytorch as L
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only
from torch.utils.data import DataLoader, DistributedSampler, WeightedRandomSampler, random_split

from lightning_seeds import SeedCallback, SeededDataModule, SeedError, SeedWarning, TraceCallback, replay
from lightning_seeds.tools.cli import main
from tests.data import Draws, Stream, rows_of
from tests.kit import ROOT, Model, data, ddp, fit, leaves, loader, trainer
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


def warns_unless_checked(source):
    """Several devices are replayed with a warning, unless there is a checkpoint to check against."""
    if "checkpoint" in source:
        return contextlib.nullcontext()
    return pytest.warns(SeedWarning, match="replay has no process group")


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
                with warns_unless_checked(source):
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


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    with mock.patch.dict(os.environ):
        fit(callbacks=[SaveEverywhere(str(folder))])
    return folder / "02-batch_end.ckpt"


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (loader(), {"step": 6}, "steps are 0 to 5"),
        (loader(), {"step": -1}, "out of range"),
        (loader(), {"step": 0, "rank": 1}, "1 data-parallel ranks"),
        (loader(), {}, "either step"),
        (loader(), {"step": 0, "seed": 1}, "either the checkpoint or"),
        (loader(), {"epoch": 0, "index": 12}, "0 to 11"),
        (loader(shuffle=False), {"step": 0}, "order was of another kind"),
        (loader(13), {"step": 0}, "length 12"),
        (loader(12, 3), {"step": 0}, "batch size was 4"),
        (lambda: DataLoader(Stream()), {"step": 0}, "had length 12 and now has None"),
        (lambda: DataLoader(Draws(), sampler=DistributedSampler(Draws())), {"step": 0}, "process group"),
        (loader(), {"step": 0, "checkpoint": "missing.ckpt"}, "Cannot read the checkpoint"),
        (loader(), {"step": 0, "checkpoint": {"callbacks": {}}}, "without SeedCallback"),
        (loader(), {"step": 0, "checkpoint": None}, "No seed"),
    ],
)
def test_refusals(target, options, message, checkpoint):
    with pytest.raises(SeedError, match=message):
        replay(target, **{"checkpoint": checkpoint, **options})


@pytest.mark.filterwarnings("ignore:.*replay has no process group")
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
    source = Digits(batch_size=32)  # that of both logical ranks
    source.setup("fit")
    batches = source.train_dataloader()
    batches.set_epoch(1)
    assert torch.equal(saved["data"]["image"], list(batches)[1]["image"][::2])
    assert "epoch 1, batch 1" in capsys.readouterr().out and Path("batch.png").stat().st_size > 10_000
    assert main([*arguments, "--save", "batch.pt"]) == 2 and "exists" in capsys.readouterr().err


def test_the_command_refuses_to_draw_what_is_no_image(capsys):
    assert (
        main(["replay", "tests.tools.test_replay:Data", "--seed", "1", "--step", "0", "--plot", "x.png"]) == 2
    )
    assert "nothing to draw" in capsys.readouterr().err


class ByWorldSize(SeededDataModule):
    def train_dataloader(self):
        trainer, dataset = self.trainer, Draws(24)
        sampler = DistributedSampler(dataset, trainer.num_devices * trainer.num_nodes, trainer.global_rank)
        return DataLoader(
            dataset, 8 // trainer.world_size // trainer.accumulate_grad_batches, sampler=sampler
        )


def test_the_datamodule_has_a_trainer_with_the_runs_layout():
    run = ddp(2, datamodule=ByWorldSize, accumulate_grad_batches=2, callbacks=[SaveEverywhere()])[1]
    for source in (
        {"seed": 1, "world_size": 2, "accumulate_grad_batches": 2},
        {"checkpoint": "all/02-batch_end.ckpt"},
    ):
        datamodule = ByWorldSize()
        with warns_unless_checked(source):
            batches = replay(datamodule, step=4, rank=1, **source)
        assert rows(batches) == run.steps()[8].rows + run.steps()[9].rows
        assert datamodule.trainer is None and "WORLD_SIZE" not in os.environ


def test_a_module_with_its_own_loaders():
    class Owner(Model):
        def train_dataloader(self):
            return DataLoader(Draws(), 4 // self.trainer.world_size, shuffle=True)

    L.seed_everything(1)
    trainer().fit(model := Owner())
    assert rows(replay(Owner(), seed=1, step=4)) == model.seen[4].rows


class Curriculum(L.LightningDataModule):
    def __init__(self, offset=0):
        super().__init__()
        self.save_hyperparameters()

    def collate(self, rows):
        return torch.stack(rows) + self.trainer.current_epoch / self.trainer.max_epochs

    def train_dataloader(self):
        return DataLoader(Draws(offset=self.hparams.offset), 4, collate_fn=self.collate)


def test_a_checkpoint_gives_the_datamodules_arguments_and_the_runs_limits():
    run, source = fit(datamodule=lambda: Curriculum(5), callbacks=[SaveEverywhere()]), "all/01-batch_end.ckpt"
    assert rows(replay(Curriculum, checkpoint=source, step=4)) == run.steps()[4].rows
    with pytest.warns(SeedWarning, match="had offset=5"):
        replay(Curriculum(), checkpoint=source, step=4)


def test_what_replay_cannot_know_is_warned_about():
    class Asking(L.LightningDataModule):
        def train_dataloader(self):
            return loader(batch_size=4 if self.trainer.precision == "32-true" else 8)()

    Path("run.yaml").write_text("seed_everything: 1\ntrainer: {devices: 1, callbacks: null}")
    for target, options, message in [
        (Asking, {"seed": 1}, "trainer.precision"),
        (lambda: DataLoader(torch.rand(8, 2)), {"seed": 1}, "draws where nothing seeds it"),
        (loader(), {"config": "run.yaml"}, "no SeedCallback"),
    ]:
        with pytest.warns(SeedWarning, match=message):
            replay(target, step=0, **options)


def test_a_datamodule_that_asks_torch_for_the_layout_is_not_replayed_in_silence():
    def train():
        return DataLoader(
            Draws(),
            4 // (torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1),
            shuffle=True,
        )

    with pytest.warns(SeedWarning, match="torch.distributed .* Pass a trace to check it"):
        replay(train, seed=1, world_size=2, step=0)
    ddp(2, train, callbacks=[SaveEverywhere(), TraceCallback("trace")])
    with pytest.raises(SeedError, match="other samples"):
        replay(train, trace="trace", step=0)
    with pytest.raises(SeedError, match="batch size was 2"):
        replay(train, checkpoint="all/02-batch_end.ckpt", step=0)


@pytest.mark.parametrize("pl", [L, pytorch_lightning])
def test_the_trainer_passes_for_a_real_one_and_leaves_the_callers_rank_alone(pl):
    class Checking(pl.LightningDataModule):
        def train_dataloader(self):
            assert self.trainer and isinstance(self.trainer, pl.Trainer)
            assert (self.trainer.global_rank, self.trainer.local_rank) == (1, 1)
            return loader()()

    before = rank_zero_only.rank
    with warns_unless_checked({}):
        replay(Checking, seed=1, world_size=2, step=0, rank=1)
    assert rank_zero_only.rank == before


def test_an_accumulation_scheduler_is_followed_from_any_checkpoint():
    run = fit(
        loader(20), max_epochs=3, callbacks=[SaveEverywhere(), GradientAccumulationScheduler({1: 2, 2: 3})]
    )
    for path in ("all/01-batch_end.ckpt", "all/15-batch_end.ckpt"):
        assert (
            rows(b for step in range(10) for b in replay(loader(20), step=step, checkpoint=path))
            == run.rows()
        )


def test_a_step_behind_a_change_of_length_is_refused():
    class Growing(L.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(Draws(8 + 4 * self.trainer.current_epoch), 4)

    assert len(rows(replay(Growing, seed=1, step=1))) == 4
    fit(datamodule=Growing, reload_dataloaders_every_n_epochs=1, max_epochs=3, callbacks=[SaveEverywhere()])
    with pytest.raises(SeedError, match="length changes in epoch 1"):
        replay(Growing, step=4, checkpoint="all/01-batch_end.ckpt")


class Augmenting(SeedCallback):
    def __init__(self, strength: int = 7):
        super().__init__(streams={"augment": strength}, verbose=False)


class Tagged(L.LightningDataModule):
    def __init__(self, tag: str = "x"):
        super().__init__()

    def train_dataloader(self):
        return DataLoader(Draws(24), 2, shuffle=True)


class Fed(Model):
    def __init__(self):
        super().__init__()


HERE = "tests.tools.test_replay"
BASE = f"""
seed_everything: 042
data: {{class_path: {HERE}.Tagged, init_args: {{tag: 2024-01-05}}}}
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 2
  limit_train_batches: 5e-1
  logger: false
  enable_checkpointing: false
"""
SCHEDULER = "{class_path: GradientAccumulationScheduler, init_args: {scheduling: {1: 3}}}"
OURS = "{class_path: lightning_seeds.SeedCallback, init_args: {streams: {augment: 7}}}"


@pytest.mark.parametrize(
    "rest",
    [
        f"  callbacks+: [{OURS}]",
        f"  callbacks: [{OURS}]\ntrainer.accumulate_grad_batches: 2\ndata.init_args.tag: y",
        f"  callbacks: [{OURS.replace('init_args', 'dict_kwargs')}]",
        f"  callbacks: [{HERE}.Augmenting]",
        f"  callbacks: [{OURS}, {SCHEDULER}]",
    ],
    ids=["appended", "dotted keys", "dict_kwargs", "a subclass", "a scheduler"],
)
def test_a_config_is_read_as_lightning_cli_reads_it(rest, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    Path("run.yaml").write_text(BASE + rest)
    cli = LightningCLI(Fed, args=["--config", "run.yaml"], run=False, save_config_callback=None)
    cli.trainer.fit(cli.model, datamodule=cli.datamodule)
    batches = [
        batch for step in range(cli.trainer.global_step) for batch in replay(config="run.yaml", step=step)
    ]
    assert rows(batches) == [row for seen in cli.model.seen for row in seen.rows]


def test_a_config_may_have_sections_that_are_not_ours():
    Path("data.yaml").write_text(f"class_path: {HERE}.Tagged")
    others = "model: {class_path: no.Such}, own: 1, trainer: {devices: 1, logger: no.Such}"
    run = f"{{seed_everything: 1, data: data.yaml, {others}}}"
    Path("run.yaml").write_text(f"\ufefffit: {run}\r\ntest: {{ckpt_path: best}}", encoding="utf-8")
    assert rows(replay(config="run.yaml", step=1)) == rows(replay(Tagged, seed=1, step=1))


def unpicklable():
    return DataLoader(Draws(), 2, collate_fn=lambda rows: lambda: rows)


def broken():
    return 1 // 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "wrong.yaml"], "num_nodes"),
        (["./data:Data", "--seed", "1"], "no module's name"),
        ([f"{HERE}:Data", "--checkpoint", "weights.ckpt"], "only weights"),
        ([f"{HERE}:Data", "--checkpoint", "wrong.yaml"], "Cannot read the checkpoint"),
        ([f"{HERE}:broken", "--seed", "1"], "ZeroDivisionError"),
        ([f"{HERE}:unpicklable", "--seed", "1", "--save", "batch.pt"], "Cannot save"),
    ],
)
def test_a_wrong_call_or_file_gets_one_line(arguments, message, capsys):
    Path("wrong.yaml").write_text(BASE + "  num_nodes: two")
    torch.save({"state_dict": {}}, "weights.ckpt")
    assert main(["replay", *arguments, "--step", "0"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not Path("batch.pt").exists()
