"""Starts the processes of one run, watches for a crash or a hang, and ends every process that it started.

Each process reports through files in the run's folder, which outlast a process that dies:

    NUMBER.doing      what it is doing, for the progress bar and for the message if it fails
    NUMBER.outcome    its result, or its error
    NUMBER.output     what it has printed
"""

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from lightning_seeds.errors import SeedError
from lightning_seeds.tools.config import TargetError


class Failure(Exception):
    """The user's code crashed or hung. `kind` is "crash" or "hang"."""

    def __init__(self, kind: str, evidence: str) -> None:
        super().__init__(evidence)
        self.kind = kind


@dataclass(frozen=True)
class Channel:
    """The files by which one process reports. `name` is what messages call it, such as "Rank 1"."""

    folder: Path
    number: int
    name: str

    def file(self, kind: str) -> Path:
        return self.folder / f"{self.number}.{kind}"

    def read(self, kind: str) -> Any:
        return pickle.loads(self.file(kind).read_bytes()) if self.file(kind).exists() else None

    def _write(self, kind: str, value: object) -> None:
        """Write through a draft, so that the reader never sees half a file."""
        draft = self.file(f"{os.getpid()}.draft")
        draft.write_bytes(pickle.dumps(value))
        draft.replace(self.file(kind))

    def say(self, doing: str) -> None:
        self._write("doing", doing)

    def finish(self, outcome: object) -> NoReturn:
        self._write("outcome", outcome)
        self.wait_for_the_end()

    def wait_for_the_end(self) -> NoReturn:
        """Wait to be ended, since to leave would break the other ranks' connections.

        A process that a launcher has taken out of our process group leaves when the run's folder is gone.
        """
        while self.folder.exists():
            time.sleep(0.5)
        os._exit(0)


def check_call(timeout: float) -> None:
    """Refuse, before any run starts, a timeout or a platform that cannot work."""
    if not timeout > 0:
        raise SeedError(f"timeout is {timeout!r}. Pass a number of seconds above 0.")
    if sys.platform == "win32":
        raise SeedError("This command needs fork, which Windows lacks. Run it on Linux, macOS or WSL.")


def _die_with(parent: int) -> None:
    """End this process and all that it has started if the command itself is killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _main(work: Callable[[Channel], object], channel: Channel, parent: int) -> None:
    os.setsid()  # The processes that it starts join this group, so one signal ends them all.
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    # Whatever the user's code prints would garble the report, so it goes to a file.
    log = os.open(channel.file("output"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    sys.stdout = sys.stderr = os.fdopen(log, "w")
    try:
        outcome = work(channel)
    except TargetError as error:
        outcome = error
    except BaseException:
        outcome = traceback.format_exc()
    channel.finish(outcome)


def _wait(
    processes: dict[Channel, BaseProcess], timeout: float, show: Callable[[str], None], growing: str
) -> list[Any]:
    outcomes: dict[Channel, Any] = {}
    activity, deadline, first = None, 0.0, next(iter(processes))
    while True:
        doing = {channel: channel.read("doing") for channel in processes}
        where = {channel: text or "its start" for channel, text in doing.items()}
        for channel, process in processes.items():
            outcome = outcomes[channel] if channel in outcomes else channel.read("outcome")
            if isinstance(outcome, TargetError):
                raise outcome
            if isinstance(outcome, str):
                last = "\n".join(outcome.strip().splitlines()[-12:])
                raise Failure("crash", f"{channel.name} crashed in {where[channel]}:\n{last}")
            if outcome is not None:
                outcomes[channel] = outcome
            elif (code := process.exitcode) is not None:
                raise Failure("crash", f"{channel.name} died with exit code {code} in {where[channel]}.")
        if not (busy := [channel for channel in processes if channel not in outcomes]):
            return [outcomes[channel] for channel in processes]
        now = doing, sum(path.stat().st_size for path in first.folder.glob(growing))
        if now != activity:
            # A process that has reported nothing yet is importing torch, which is no fault of the user's.
            patience = max(timeout, 120) if None in doing.values() else timeout
            activity, deadline = now, time.monotonic() + patience
            show(doing[first] or "starting")
        elif time.monotonic() > deadline:
            raise Failure("hang", f"{busy[0].name} made no progress for {timeout:g} s in {where[busy[0]]}.")
        wait([process.sentinel for process in processes.values()], 0.03)


def supervise(
    work: Callable[[Channel], object],
    channels: Sequence[Channel],
    timeout: float,
    show: Callable[[str], None],
    *,
    growing: str,
    fresh: bool = False,
) -> list[Any]:
    """Call `work` in a process for each channel, and return their outcomes, which must not be strings.

    Raises `Failure` if one crashes, or if nothing happens for `timeout` seconds.

    Args:
        show: Is called with what the first process is doing.
        fresh: Start new interpreters, whose string hashes differ from this one's, in place of forks.
        growing: A pattern for the files in the folder whose growth counts as progress.
    """
    context: Any = multiprocessing.get_context("spawn" if fresh else "fork")
    started: dict[Channel, Any] = {}
    try:
        for channel in channels:
            process = context.Process(target=_main, args=(work, channel, os.getpid()))
            process.start()
            started[channel] = process
        return _wait(started, timeout, show, growing)
    finally:
        for process in started.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
