import json
import os
import time
from pathlib import Path

import jupyter_client
import lightning.pytorch as L
import numpy as np
import pytest
import torch
import yaml
from torch.utils.data import DataLoader

from lightning_seeds import SeedError, audit, seed_loader
from lightning_seeds.demo.data import images
from lightning_seeds.tools.audit.run import NO_WORKERS, SECOND, STOCK
from lightning_seeds.tools.cli import main
from tests.integrations.test_fastmri import write_volumes
from tests.kit import ROOT, data
from tests.tools import gallery
from tests.tools.recorded import fork_every_run, judged, judged_model

pytestmark = pytest.mark.slow


def has(report, kind, path=None, across=None):
    return any((f.kind, f.path) == (kind, path) and across in (None, f.across) for f in report.findings)


@pytest.fixture(scope="module", autouse=True)
def _warm_caches():
    """Do once what each forked rank and worker would do for itself: import, compile and scan the modules."""
    images()
    next(iter(seed_loader(gallery.jitted_transform(), 0)))


@pytest.mark.parametrize("name", gallery.FAULTY)
def test_a_fault_is_found(name):
    target, expected, runs, options = gallery.FAULTY[name]
    if name == "fastmri":
        write_volumes()
    report = judged(target, *runs, **options)
    assert has(report, *expected) and report.status == "faulty", report
    assert all(finding.evidence and finding.fix for finding in report.findings)


@pytest.mark.parametrize("name", gallery.SOUND)
def test_a_sound_pipeline_is_clean(name):
    target, options = gallery.SOUND[name]
    depends = name in gallery.DEPENDS_ON_WORKERS
    runs = [NO_WORKERS, *[SECOND] * depends, *[STOCK] * ("with_plugin" in options)]
    report = judged(target, *runs, **options)
    assert report.clean, report
    assert any("worker count" in note for note in report.notes) == depends


def test_dependence_on_the_worker_count_is_a_note():
    assert audit(gallery.global_generators, progress=False).notes == [
        "train loader: its batches depend on the worker count."
    ]


@pytest.mark.parametrize(
    ("target", "options", "reason"),
    [
        (gallery.sharded_iterable_of_uneven_length, {"batches": 2}, "did not end"),
        (lambda: gallery.shuffled(gallery.Rows(), collate_fn=lambda rows: object()), {}, "object objects"),
        (lambda: iter([1, 2]), {}, "no DataLoader"),
        (lambda: data(train=gallery.no_augmentation, val=lambda: iter([1])), {}, "whether it holds rows of"),
        (lambda: gallery.shuffled(gallery.Hidden([0] * 32)), {}, "whether the ranks hold the same rows"),
        (gallery.no_augmentation, {"ranks": 1}, "between ranks"),
    ],
)
def test_what_could_not_be_checked_is_not_called_clean(target, options, reason):
    report = judged(target, **options)
    assert (
        report.status == "incomplete" and reason in " ".join(report.unchecked) and "Clean" not in str(report)
    )


def test_an_instance_is_audited_and_its_limit_is_named():
    report = audit(gallery.generator_from_entropy(), progress=False)
    assert has(report, "repeated", "dataset.transform.rng") and "Pass its class" in report.unchecked[0]


@pytest.mark.parametrize(
    ("target", "evidence"), [(gallery.crashes, "ZeroDivisionError"), (gallery.dies, "exit code 9")]
)
def test_a_crash(target, evidence, children):
    [finding] = audit(target, progress=False).findings
    assert finding.kind == "crash" and evidence in finding.evidence and not children()


def test_a_failure_of_the_probe_is_no_fault_of_the_pipeline(monkeypatch):
    monkeypatch.setattr("lightning_seeds.tools.audit.probe.fields_of", None)
    report = audit(gallery.no_augmentation, progress=False)
    assert report.status == "incomplete" and "the audit itself failed" in report.unchecked[0]


def test_nor_is_a_model_that_is_not_there():
    class Asking(L.LightningDataModule):
        def train_dataloader(self):
            self.trainer.logger.experiment.add_text("any", "logger")
            return DataLoader(range(8), self.trainer.lightning_module.batch_size)

    report = audit(Asking, progress=False)
    assert report.status == "incomplete" and "batch_size" in report.unchecked[0]


def test_nor_is_a_failure_to_start(monkeypatch):
    monkeypatch.setattr("torch.distributed.init_process_group", None)
    report = audit(gallery.no_augmentation, progress=False)
    assert report.status == "incomplete" and "the audit itself failed" in report.unchecked[0]


def test_it_runs_in_a_jupyter_kernel():
    cell = (
        "from torch.utils.data import DataLoader\nfrom lightning_seeds import audit\n"
        "print(audit(lambda: DataLoader(range(32), 4, shuffle=True)).status)"
    )
    os.environ.update(IPYTHONDIR=os.getcwd(), JUPYTER_RUNTIME_DIR=os.getcwd(), JUPYTER_DATA_DIR=os.getcwd())
    printed = []
    with jupyter_client.run_kernel() as kernel:
        kernel.execute_interactive(
            cell, timeout=300, output_hook=lambda message: printed.append(message["content"])
        )
    assert [part["text"] for part in printed if part.get("name") == "stdout"] == ["clean\n"], printed


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 4)

    def train_dataloader(self):
        return DataLoader(torch.arange(32.0)[:, None] / 32, 4, shuffle=True)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Dropping(Plain):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch + np.random.random()

    def training_step(self, batch, batch_idx):
        return torch.nn.functional.dropout(self.layer(batch)).square().mean()


class FromEntropy(Plain):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng()

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch + self.rng.random()


class Drifting(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        self.layer.bias.data += batch.mean()


class Forgetful(Plain):
    steps = 0

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return super().training_step(batch, batch_idx) / self.steps


@pytest.mark.parametrize(
    ("model", "with_plugin", "expected"),
    [
        (
            Dropping,
            False,
            {
                ("repeated", "model.global.torch"),
                ("repeated", "model.global.numpy"),
                ("resume", "model.global.numpy"),
            },
        ),
        (Dropping, True, set()),
        (FromEntropy, False, {("unrepeatable", "model.rng")}),
        (Drifting, True, {("drift", None), ("resume", None)}),
        (Forgetful, True, {("resume", None)}),
    ],
)
def test_the_models_side(model, with_plugin, expected):
    report = judged_model(model, with_plugin=with_plugin)
    assert {(finding.kind, finding.path) for finding in report.findings} == expected, report
    assert report.clean == (not expected), report
    assert not (with_plugin and any("Add SeedCallback" in finding.fix for finding in report.findings))


def test_a_model_alone_is_audited_with_its_own_loaders():
    report = audit(model=Plain, progress=False)
    assert report.clean and any("from an epoch's end" in note for note in report.notes), report


def test_the_command_takes_a_model_and_a_datamodule(capfd, monkeypatch):
    fork_every_run(monkeypatch)
    targets = ["lightning_seeds.demo.data:Digits", "--model", "lightning_seeds.demo.model:Reconstructor"]
    assert main(["audit", *targets, "--with-plugin", "--batches", "4"]) == 0, capfd.readouterr().out


def is_running(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and stat.read_text().rpartition(")")[2].split()[0] != "Z"


def test_a_hang_is_ended_with_all_its_processes():
    [finding] = audit(gallery.hangs, timeout=3, progress=False).findings
    assert finding.kind == "hang" and "train loader, epoch 0" in finding.evidence
    time.sleep(0.5)
    workers = [path.stem for path in Path().glob("*.pid")]
    assert len(workers) == 4 and not any(map(is_running, workers))


@pytest.mark.parametrize(
    "options", [{"ranks": 0}, {"workers": -1}, {"epochs": 1.5}, {"timeout": 0}, {"seed": -1}]
)
def test_bad_arguments(options):
    with pytest.raises(SeedError):
        audit(gallery.no_augmentation, **options)


def test_the_command_finds_a_split_by_set_order_in_fresh_interpreters(capfd):
    os.environ.pop("PYTHONHASHSEED", None)
    target = f"{ROOT}/tests/tools/gallery.py:split_by_set_order"
    status = main(["audit", target, "--workers", "0", "--json", "--plot", "plot.png"])
    report = json.loads(capfd.readouterr().out)
    assert status == 1 and {f["kind"] for f in report["findings"]} == {"split", "unrepeatable"}
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_reads_a_config(capfd, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    fork_every_run(monkeypatch)
    config = yaml.safe_load((ROOT / "configs" / "study.yaml").read_text())
    config["data"]["init_args"]["global_batch_size"] = 8
    Path("config.yaml").write_text(yaml.safe_dump(config))
    assert main(["audit", "--config", "config.yaml", "--batches", "4", "--plot", "plot.svg"]) == 0
    output = capfd.readouterr()
    assert (
        "seed=42" in output.out and "dataset.dataset.mask_func.rng" in output.out and "Auditing" in output.err
    )
    assert output.out.endswith("Clean.\n")


def test_the_targets_output_stays_off_the_terminal(capfd):
    assert judged(gallery.prints).clean and "noise" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Nothing names a DataModule"),
        (["gallery"], "file.py:name or module:name"),
        (["missing.py:x"], "no file missing.py"),
        (["no_such_module:x"], "no module"),
        (["tests.tools.gallery:coin_flop"], "Did you mean 'coin_flip'"),
        (["tests.tools.gallery:SIZE"], "must give a DataModule or a loader"),
        (["tests.tools.gallery:shuffled"], "needs arguments"),
        (["--config", "missing.yaml"], "Cannot read the config"),
        (["a:b", "--plot", "no/folder.png"], "folder does not exist"),
        (["a:b", "--plot", "plot.txt"], ".png"),
        (["\x1b[2J"], "\\x1b"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, message, capfd):
    assert main(["audit", *arguments]) == 2 and message in capfd.readouterr().err
