"""Starts the ranks of one run, watches for a crash or a hang, and ends every process that it started.

The ranks report through files in a temporary folder, which outlast a process that dies:

    RANK.doing      what the rank is doing, for the progress bar and for the message if it fails
    RANK.outcome    its `RankLog`, or its error
    RANK.output     what it has printed
    PID.fetches     the probe's records, from each rank and worker
"""

import contextlib
import functools
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch

from lightning_seeds.tools.audit.rank import Rank
from lightning_seeds.tools.audit.records import Fetch, Job, RankLog, Run
from lightning_seeds.tools.audit.training import train
from lightning_seeds.tools.config import TargetError

_START = "its start"  # what a rank is in until it first says what it is doing


class Failure(Exception):
    """The pipeline crashed or hung."""

    def __init__(self, kind: str, evidence: str) -> None:
        super().__init__(evidence)
        self.kind = kind


def _die_with(parent: int) -> None:
    """End this rank and its workers if the audit itself is killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _rank_main(job: Job, rank: int, folder: Path, parent: int) -> None:
    os.setsid()  # its workers join this group, so one signal ends them all
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    # On Python 3.10, a worker that is forked while gloo's threads finish a collective can deadlock.
    os.register_at_fork(before=lambda: time.sleep(0.02))
    # Whatever the pipeline prints would garble the report, so it goes to a file.
    log = os.open(folder / f"{rank}.output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    sys.stdout = sys.stderr = os.fdopen(log, "w")
    layout = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": job.ranks, "LOCAL_WORLD_SIZE": job.ranks}
    os.environ.update({name: str(value) for name, value in layout.items()}, NODE_RANK="0", GROUP_RANK="0")
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    outcome: RankLog | TargetError | str
    try:
        torch.set_num_threads(1)
        store = f"file://{folder / 'store'}"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=job.ranks)
        say = functools.partial(_write, folder / f"{rank}.doing")
        outcome = train(job, folder, say) if job.work else Rank(job, rank, folder, say).run()
    except TargetError as error:
        outcome = error
    except BaseException:
        outcome = traceback.format_exc()
    _write(folder / f"{rank}.outcome", outcome)
    signal.pause()  # to leave now would break the connections of ranks that are still at work


def _write(path: Path, value: Any) -> None:
    """Write through a draft, so that the reader never sees half a file."""
    draft = path.with_name(path.name + ".draft")
    draft.write_bytes(pickle.dumps(value))
    draft.replace(path)


def _read(path: Path) -> Any:
    return pickle.loads(path.read_bytes()) if path.exists() else None


def _records(folder: Path) -> Iterator[Any]:
    """What the probes have written. A worker may have been killed in the middle of its last record."""
    for path in sorted(folder.glob("*.fetches")):
        with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(file)


def _wait(
    processes: list[BaseProcess], folder: Path, timeout: float, show: Callable[[str], None]
) -> list[RankLog]:
    """Wait for each rank's log. Raise `Failure` if one crashes, or nothing happens for `timeout` seconds."""
    logs: dict[int, RankLog] = {}
    activity, deadline = None, 0.0
    while True:
        doing = [_read(folder / f"{rank}.doing") or _START for rank in range(len(processes))]
        for rank, process in enumerate(processes):
            outcome = logs.get(rank) or _read(folder / f"{rank}.outcome")
            if isinstance(outcome, RankLog):
                logs[rank] = outcome
            elif isinstance(outcome, TargetError):
                raise outcome
            elif outcome is not None:
                last = "\n".join(outcome.strip().splitlines()[-12:])
                raise Failure("crash", f"Rank {rank} crashed in {doing[rank]}:\n{last}")
            elif (code := process.exitcode) is not None:
                raise Failure("crash", f"Rank {rank} died with exit code {code} in {doing[rank]}.")
        if len(logs) == len(processes):
            return [logs[rank] for rank in sorted(logs)]
        now = doing, sum(path.stat().st_size for path in folder.glob("*.fetches"))
        if now != activity:
            # A rank that has reported nothing yet is importing torch, which is no fault of the pipeline.
            activity, deadline = now, time.monotonic() + (max(timeout, 120) if _START in doing else timeout)
            show("starting" if doing[0] == _START else doing[0])
        elif time.monotonic() > deadline:
            rank = min(set(range(len(processes))) - set(logs))
            raise Failure("hang", f"Rank {rank} made no progress for {timeout:g} s in {doing[rank]}.")
        wait([process.sentinel for process in processes], 0.03)


def launch(job: Job, timeout: float, show: Callable[[str], None], *, fresh: bool = False) -> Run:
    """Run `job`. If `fresh`, in new interpreters, whose string hashes differ from this one's."""
    context: Any = multiprocessing.get_context("spawn" if fresh else "fork")
    with tempfile.TemporaryDirectory(prefix="lightning-seeds-") as name:
        folder, started = Path(name), []
        try:
            for rank in range(job.ranks):
                process = context.Process(target=_rank_main, args=(job, rank, folder, os.getpid()))
                process.start()
                started.append(process)
            logs = _wait(started, folder, timeout, show)
        finally:
            for process in started:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
        records = list(_records(folder))
    # The other records are warnings of the probe's search, about generators that it may have missed.
    logs[0].unchecked += [text for record in records if not isinstance(record, Fetch) for text in record]
    return Run(logs, [record for record in records if isinstance(record, Fetch)])
