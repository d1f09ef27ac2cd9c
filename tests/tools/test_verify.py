"""`lightning-seeds verify` on real scripts. Each run is a new interpreter, so one script has many traits."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import yaml

from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.tools.cli import main
from lightning_seeds.tools.verify import checks
from lightning_seeds.tools.verify.launch import Fit, Plan

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("scripts")


@pytest.fixture
def verify(capfd):
    """Gives the exit code, the JSON rows by name, and the table with its white space evened out."""

    def call(*arguments):
        code = main(["verify", "--json", *map(str, arguments)])
        out, err = capfd.readouterr()
        rows = {row.pop("name"): tuple(row.values()) for row in json.loads(out)["checks"]}
        return code, rows, " ".join(err.split())

    return call


def results(rows):
    return [result for result, _, _ in rows.values()]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def script(text):
    Path("train.py").write_text(text)
    return "train.py"


def test_a_sound_project_is_equal_and_is_left_alone(verify, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    # Within a SLURM job, Lightning would otherwise wait for ranks that `srun` has not started.
    monkeypatch.setenv("SLURM_NTASKS", "8")
    for folder in ("package", "saved"):
        Path(folder).mkdir()
    shutil.copy(SCRIPTS / "project.py", "package/train.py")
    for name in ("last", "old"):
        Path(f"saved/{name}.ckpt").write_text("a week of work")
    seeds = {
        "class_path": "lightning_seeds.SeedCallback",
        "init_args": {"logical_ranks": 2, "exact_weights": True},
    }
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    trainer = {"max_epochs": 50, "accumulate_grad_batches": 2, "log_every_n_steps": 1, "accelerator": "cpu"}
    config = {"seed_everything": 3, "trainer": {**trainer, "callbacks": [seeds], "logger": logger}}
    Path("run.yaml").write_text(yaml.dump(config))
    before, entries = files(), set(Path().rglob("*"))
    code, rows, text = verify("--steps", 10, "-m", "package.train", "fit", "--config", "run.yaml")
    assert (code, rows) == (
        0,
        dict.fromkeys(["rerun", "workers", "resume", "devices"], ("equal", None, None)),
    )
    assert files() == before and set(Path().rglob("*")) == entries
    assert "took 10 steps" in text and "1 CPU rank against 2 CPU ranks" in text and "1 against 0" in text
    assert text.count("Warnings: - One warning of the plugin's.") == text.count(" - ") == 1


def test_each_check_finds_its_fault(verify):
    code, rows, text = verify("--steps", 8, SCRIPTS / "faulty.py", "hash", "counter", "gather")
    assert code == 1 and rows == {
        "rerun": ("differs", 6, "weights"),
        "workers": ("equal", None, None),
        "resume": ("differs", 3, "weights"),  # Step 4 would be at the end of an epoch.
        "devices": ("differs", 0, "weights"),
    }
    assert "on_save_checkpoint" in text and "gathers from other ranks" in text
    assert "Add SeedCallback" not in text and "did not finish an epoch" not in text


def test_faults_in_the_data(verify, monkeypatch):
    monkeypatch.setattr(checks, "_CHECKS", {name: checks._CHECKS[name] for name in ("workers", "devices")})
    code, rows, text = verify("--steps", 3, SCRIPTS / "faulty.py", "memory", "batch", "inexact")
    assert (code, rows["workers"][::2], rows["devices"]) == (1, ("differs", "data"), ("differs", 0, "order"))
    assert "It did not finish an epoch" in text
    assert "index alone" in text and "trainer.world_size" in text and "Both ran with exact_weights" in text


def test_a_stock_script_shows_what_the_plugin_gains(verify, monkeypatch):
    code, rows, text = verify(SCRIPTS / "stock.py", "+seed=1")
    assert (code, results(rows)) == (1, ["equal", "differs", "differs", "skipped"]), text
    assert "took 12 steps" in text and "Add SeedCallback()" in text and "logical_ranks" in rows["devices"][2]
    monkeypatch.setattr(checks, "_CHECKS", {name: checks._CHECKS[name] for name in ("workers", "resume")})
    code, rows, text = verify("--with-plugin", SCRIPTS / "stock.py", "+seed=1")
    assert (code, results(rows)) == (0, ["equal", "equal"]), text


def test_a_script_that_the_plugin_cannot_move_to_fewer_devices(verify, monkeypatch):
    """Its ranks are spawned, so all that `verify` adds must survive a pickle."""
    monkeypatch.setattr(checks, "_CHECKS", {name: checks._CHECKS[name] for name in ("workers", "devices")})
    code, rows, text = verify("--steps", 2, SCRIPTS / "manual.py")
    assert (code, results(rows)) == (0, ["skipped", "skipped"]), text
    assert "logical_workers" in rows["workers"][2] and "manual optimisation" in rows["devices"][2]
    assert "took 2 steps on 2 CPU ranks" in text and not files()


@pytest.mark.parametrize(
    ("used", "cards", "ranks", "expected"),
    [
        ([2, 3], 4, 4, ({}, {"devices": [2]})),
        ([0], 4, 6, ({}, {"devices": 2})),
        ([0], 2, 9, ({"accelerator": "cpu", "devices": 1}, {"accelerator": "cpu", "devices": 3})),
    ],
)
def test_cards_are_used_if_there_are_enough(used, cards, ranks, expected):
    sides = checks._other_devices(Fit(True, Layout(0, len(used), ranks, True), "cuda", used, cards))
    assert tuple({key: side[key] for key in side.keys() - {"strategy"}} for side in sides) == expected


def test_a_dataset_that_needs_workers_is_compared_with_another_count():
    first = checks.Run(Plan(Path(), Path(), 2), Fit(True, Layout(0, 1, 1), "cpu", [0], 0, workers=[4]))

    def run(name, workers):
        if not workers:
            raise checks.Failed(name, checks.Failure("crash", ""), "")
        return workers

    assert checks._workers(run, first)[1] == 1


def test_a_loader_that_keeps_its_workers_is_named():
    fit = Fit(True, Layout(0, 1, 1), "cpu", [0], 0, workers=[4], has_iterable=True)
    words = checks._workers(lambda name, workers: None, checks.Run(Plan(Path(), Path(), 2), fit))[2]
    assert "4 against 0" in words and "logical_workers" in words


def test_only_a_refusal_of_the_layout_skips_the_devices():
    first = checks.Run(Plan(Path(), Path(), 2), Fit(True, Layout(0, 1, 2, True, True), "cpu", [0], 0))

    def run(name, **changes):
        raise checks.Failed(name, checks.Failure("crash", ""), "SeedError: The ranks have different seeds.")

    assert checks._check("devices", run, first, []).result == "failed"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "print('last \\x1b[2Jwords'); raise KeyError('cause')",
            ["exit code 1", "last \\x1b[2Jwords", "KeyError"],
        ),
        ("print('only evaluating')", ["never called Trainer.fit", "only evaluating"]),
        ("input()", ["EOFError"]),
    ],
)
def test_a_failed_script_shows_the_end_of_its_output(verify, text, words):
    code, rows, table = verify(script(text))
    assert (code, results(rows)) == (3, ["failed"] * 4) and all(word in table for word in words), table


def test_the_script_gets_its_arguments_and_the_environments_sitecustomize(verify, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('customized')")
    monkeypatch.setenv("PYTHONPATH", "site")
    arguments = ["--steps", "a b; $HOME", "--", "--json", "-m", "--t", "-h"]
    table = verify(script("import sys; print(sys.argv, 'torch' in sys.modules)"), *arguments)[2]
    assert f"customized {['train.py', *arguments]} False" in table


HANGS = """
import pathlib, subprocess, sys, os
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
pathlib.Path("draft").write_text(f"{os.getpid()} {child.pid}")
os.rename("draft", "pids")
child.wait()
"""


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def all_have_ended():
    pids = set(map(int, Path("pids").read_text().split()))
    return all(p.info["status"] == "zombie" for p in psutil.process_iter(["status"]) if p.pid in pids)


def test_a_hang_ends_every_process(verify):
    code, _, table = verify("--timeout", 3, script(HANGS))
    assert code == 3 and "no progress for 3 s" in table and "--timeout" in table
    wait_until(all_have_ended)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupt_ends_every_process(number, code):
    # A shell starts a background job with SIGINT ignored, and its children inherit that.
    command = subprocess.Popen(
        [sys.executable, "-m", "lightning_seeds", "verify", script(HANGS)],
        env={**os.environ, "TMPDIR": os.getcwd()},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(Path("pids").exists)
    command.send_signal(number)
    assert command.wait() == code
    wait_until(all_have_ended)
    assert number == signal.SIGKILL or not list(Path().glob("lightning-seeds-*"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name the script"),
        (["absent.py"], "no file absent.py"),
        (["-m", "absent.train"], "no module 'absent.train'"),
        (["-m", "train.py"], "leave out -m"),
        (["--steps", "0", "train.py"], "--steps is 0"),
        (["--timeout", "0", "train.py"], "above 0"),
    ],
)
def test_a_wrong_call(arguments, words, capfd):
    script("")
    assert main(["verify", *arguments]) == 2 and words in capfd.readouterr().err
