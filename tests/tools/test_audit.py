import json
import multiprocessing
import os
import time
from pathlib import Path

import pytest
import yaml

from lightning_seeds import SeedError, audit
from lightning_seeds.tools.cli import main
from tests.integrations.test_fastmri import write_volumes
from tests.kit import ROOT
from tests.tools import gallery

pytestmark = pytest.mark.slow


def has(report, kind, path=None, across=None):
    return any((f.kind, f.path) == (kind, path) and across in (None, f.across) for f in report.findings)


@pytest.mark.parametrize("name", gallery.FAULTY)
def test_a_fault_is_found(name):
    target, expected, options = gallery.FAULTY[name]
    if name == "fastmri":
        write_volumes()
    report = audit(target, progress=False, **options)
    assert has(report, *expected) and report.status == "faulty", report
    assert all(finding.evidence and finding.fix for finding in report.findings)


@pytest.mark.parametrize("name", gallery.SOUND)
def test_a_sound_pipeline_is_clean(name):
    target, options = gallery.SOUND[name]
    report = audit(target, progress=False, **options)
    assert report.clean, report
    assert any("worker count" in note for note in report.notes) == (name in gallery.DEPENDS_ON_WORKERS)


def test_dependence_on_the_worker_count_is_a_note():
    assert audit(gallery.global_generators, progress=False).notes == [
        "train loader: its batches depend on the worker count."
    ]


@pytest.mark.parametrize(
    ("target", "options", "reason"),
    [
        (gallery.sharded_stream_of_uneven_length, {"batches": 2}, "did not end"),
        (lambda: gallery.shuffled(gallery.Rows(), collate_fn=lambda rows: object()), {}, "object objects"),
        (lambda: iter([1, 2]), {}, "no DataLoader"),
        (gallery.no_augmentation, {"ranks": 1}, "between ranks"),
    ],
)
def test_what_could_not_be_checked_is_not_called_clean(target, options, reason):
    report = audit(target, progress=False, **options)
    assert (
        report.status == "incomplete" and reason in " ".join(report.unchecked) and "Clean" not in str(report)
    )


def test_an_instance_is_audited_and_its_limit_is_named():
    report = audit(gallery.generator_from_entropy(), progress=False)
    assert has(report, "repeated", "dataset.transform.rng") and "Pass its class" in report.unchecked[0]


@pytest.mark.parametrize(
    ("target", "evidence"), [(gallery.crashes, "ZeroDivisionError"), (gallery.dies, "exit code 9")]
)
def test_a_crash(target, evidence):
    [finding] = audit(target, progress=False).findings
    assert finding.kind == "crash" and evidence in finding.evidence and not multiprocessing.active_children()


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
    status = main(
        ["audit", f"{ROOT}/tests/tools/gallery.py:split_by_set_order", "--json", "--plot", "plot.png"]
    )
    report = json.loads(capfd.readouterr().out)
    assert status == 1 and {f["kind"] for f in report["findings"]} == {"split", "unrepeatable"}
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_reads_a_config(capfd):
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
    assert audit(gallery.prints, progress=False).clean and "noise" not in "".join(capfd.readouterr())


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
