"""Real launchers and a real kill."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.kit import ROOT, assert_continues, ddp, free_port
from tests.plugin.job import TRAIN

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def started(*arguments):
    process = subprocess.Popen(
        [sys.executable, "-m", *arguments],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(*names):
    deadline = time.monotonic() + 240
    while not all(Path(name).exists() for name in names):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def results(name):
    wait_for(f"{name}-0.pickle", f"{name}-1.pickle")
    time.sleep(0.2)
    return [pickle.loads(Path(f"{name}-{rank}.pickle").read_bytes()) for rank in (0, 1)]


def test_a_job_killed_within_an_epoch_resumes_to_the_same_weights():
    with started("tests.plugin.job", "killed", "1", "2") as job:
        wait_for("stalled-0", "stalled-1")
    assert job.returncode == -signal.SIGKILL
    with started("tests.plugin.job", "resumed", "1", "2") as job:
        assert job.wait(240) == 0
        resumed = results("resumed")
    for whole, rest in zip(ddp(2, TRAIN), resumed, strict=True):
        assert_continues(whole, rest, 8)


def test_two_nodes_get_the_batches_of_one_node_with_two_ranks():
    torchrun = ["torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", f"--master-port={free_port()}"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    script = ["-m", "tests.plugin.job", "nodes", "2", "1"]
    with started(*torchrun, "--node-rank=0", *script) as a, started(*torchrun, "--node-rank=1", *script) as b:
        assert (a.wait(240), b.wait(240)) == (0, 0)
    assert results("nodes") == ddp(2, TRAIN)
