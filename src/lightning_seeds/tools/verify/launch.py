"""Runs the user's script once, as `python SCRIPT ARGS` would, under a `Plan` that says what to change."""

import functools
import json
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.tools.runs.processes import Channel, Failure, supervise

_FOLDER = "LIGHTNING_SEEDS_VERIFY"  # This variable leads the script's processes to the run's folder.
_BEFORE_FIT = "its start, before fit"


@dataclass(frozen=True)
class Plan:
    """What one run changes in the script. All of its paths lie in the command's temporary folder."""

    folder: Path  # This run has it to itself. It takes the place of the folders of loggers and checkpoints.
    trace: Path
    steps: int  # The run ends after so many optimizer steps.
    with_plugin: bool = False
    hash_seed: int = 1
    workers: int | None = None
    exact_weights: bool = False  # If true, the option is switched on in the script's SeedCallback.
    trainer: dict[str, Any] = field(default_factory=dict)  # These replace the Trainer's arguments.
    saves: bool = False  # If true, the run saves `checkpoint` after its last step.
    resumes: Path | None = None

    @classmethod
    def current(cls) -> "Plan":
        """The plan of the run that this process belongs to."""
        plan: Plan = pickle.loads(Path(os.environ[_FOLDER], "plan").read_bytes())
        return plan

    @property
    def channel(self) -> Channel:
        return Channel(self.folder, 0, "The script")

    @property
    def checkpoint(self) -> Path:
        return self.folder / "stop.ckpt"

    def add_warning(self, text: str) -> None:
        with (self.folder / "warnings").open("a") as file:
            print(json.dumps(text), file=file)

    def warnings(self) -> list[str]:
        return list(map(json.loads, (self.folder / "warnings").read_text().splitlines()))

    def output(self) -> str:
        return self.channel.file("output").read_text(errors="replace")


@dataclass
class Fit:
    """What a run has found out about the script's first `fit`."""

    has_plugin: bool
    layout: Layout
    device_type: str
    device_ids: list[int]
    cards: int  # The machine has this many CUDA devices. It is 0 unless the run uses them.
    workers: list[int] = field(default_factory=list)  # Of each training loader whose count may be changed.
    has_iterable: bool = False  # A training loader reads an iterable dataset, and so keeps its worker count.
    steps: int = 0
    within_epoch: list[int] = field(default_factory=list)  # After each of these steps, the epoch went on.

    @property
    def devices(self) -> str:
        count = len(self.device_ids)
        kind = {"cpu": "CPU rank", "cuda": "card"}.get(self.device_type, f"{self.device_type} device")
        return f"{count} {kind}{'s' * (count > 1)}"


def _script(command: Sequence[str], plan: Plan, channel: Channel) -> int:
    """Return the script's exit code. If all goes well, `ShortFit` reports first, and this never returns."""
    # Python imports a module of this name at start-up. So it also reaches the ranks that Lightning launches.
    (startup := plan.folder / "startup").mkdir()
    shutil.copy(Path(__file__).with_name("startup.py"), startup / "sitecustomize.py")
    variables = {
        _FOLDER: str(plan.folder),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")])),
        "PYTHONHASHSEED": str(plan.hash_seed),
        "PYTHONUNBUFFERED": "1",
        "SLURM_JOB_NAME": "interactive",  # With this name, Lightning ignores SLURM and starts its own ranks.
        # Many scripts call `wandb.init` themselves, and `CometLogger` starts a run as soon as it is built.
        "WANDB_MODE": "disabled",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": str(plan.folder),
    }
    channel.say(_BEFORE_FIT)
    return subprocess.call([sys.executable, *command], env=os.environ | variables, stdin=subprocess.DEVNULL)


def launch(command: Sequence[str], plan: Plan, timeout: float, show: Callable[[str], None]) -> Fit:
    """Run `python COMMAND` until the plan's last step. Raises `Failure` if it does not get so far."""
    plan.folder.mkdir()
    (plan.folder / "plan").write_bytes(pickle.dumps(plan))
    (plan.folder / "warnings").touch()
    # What the script prints counts as progress, since it may download or validate before it trains.
    work = functools.partial(_script, command, plan)
    [outcome] = supervise(work, [plan.channel], timeout, show, growing="*.output")
    if isinstance(outcome, Fit):
        return outcome
    doing = plan.channel.read("doing")
    if outcome:
        raise Failure("crash", f"The script ended with exit code {outcome} in {doing}.")
    if doing == _BEFORE_FIT:
        raise Failure(
            "crash", "The script never called Trainer.fit. Give it the arguments that make it train."
        )
    raise Failure("crash", "The script's first fit took no optimizer step. Check its limits and its loaders.")
