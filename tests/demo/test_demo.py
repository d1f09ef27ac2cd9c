"""The demo, the configs and the README's example, as a user would run them."""

import contextlib
import io
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from lightning_seeds.demo.data import images
from tests.examples.kit import python
from tests.kit import ROOT, in_processes

pytestmark = pytest.mark.slow


def train(config, ranks, *arguments, nodes=1):
    """What each rank of `python -m lightning_seeds.demo.train fit` prints.

    The ranks are forks. tests/plugin/test_launchers.py covers the real launchers.
    """
    images()  # loaded once here, and not by each rank
    limits = ["--trainer.limit_train_batches=3", "--trainer.limit_val_batches=1"]

    def job():
        node, local = divmod(int(os.environ["LOCAL_RANK"]), ranks // nodes)
        os.environ.update(NODE_RANK=str(node), LOCAL_RANK=str(local))
        sys.argv = ["train", "fit", *limits, f"--config={ROOT}/configs/{config}.yaml", *arguments]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_module("lightning_seeds.demo.train", run_name="__main__")
        return output.getvalue()

    return "".join(in_processes(ranks, job))


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("name", "ranks", "pasted"), [("ddp", 2, ""), ("study", 1, " and SeedCallback(streams={'augment': 1})")]
)
def test_a_config(name, ranks, pasted):
    output = train(name, ranks)
    assert output.count(f"repeat this run with seed_everything(42){pasted}\n") == 1


def test_the_multi_node_config():
    train("multi_node", 2, "--trainer.limit_train_batches=7", "--ckpt_path", "last", nodes=2)
    assert Path("checkpoints/last.ckpt").exists()


def test_the_demo_and_the_readme_example_from_a_wheel_that_pip_builds_from_a_git_url():
    for name in ("src", "configs"):
        shutil.copytree(ROOT / name, f"repo/{name}", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "repo")
    git = ["git", "-C", "repo", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *command)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", f"git+{Path('repo').resolve().as_uri()}")
    run(*pip, "install", "--no-deps", "--no-index", "--target=installed", *Path().glob("*.whl"))
    shutil.rmtree("repo")
    # With -S, no .pth file brings the checkout back.
    paths = os.pathsep.join(["installed", sysconfig.get_path("purelib")])
    installed = {**os.environ, "PYTHONPATH": paths}
    output = run(sys.executable, "-S", "-m", "lightning_seeds.demo", "--plot=masks.png", env=installed)
    assert (
        output.count(": yes") == 2
        and Path("masks.png").exists()
        and Path("installed/lightning_seeds/py.typed").exists()
    )
    repeats = [int(count.replace(",", "")) for count in re.findall(r"([\d,]+) of 4,800", output)]
    assert repeats[1] > 4000 and max(repeats[0], *repeats[2:]) < 5
    before, after = map(float, re.findall(r"\b0\.\d{3}\b", output.splitlines()[-1]))
    assert after < 0.8 * before

    readme = (ROOT / "README.md").read_text()
    [example] = re.findall(r'```python title="train.py"\n(.*?)```', readme, re.DOTALL)
    Path("train.py").write_text(example)
    Path("other.py").write_text(example.replace("num_workers=2", "num_workers=0"))
    first, second = run(sys.executable, "-S", "train.py", env=installed), python("other.py")
    assert "dataset.rng" in first and first.splitlines()[-1] == second.splitlines()[-1]
