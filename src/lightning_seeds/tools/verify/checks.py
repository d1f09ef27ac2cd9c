"""The four checks of `verify`. Each makes further runs of the script, and compares them with the first."""

import dataclasses
import importlib.util
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from lightning_seeds.errors import SeedError, check_count
from lightning_seeds.tools.config import find_modules_here
from lightning_seeds.tools.runs.comparison import Change, evidence_of, fix_for
from lightning_seeds.tools.runs.processes import Failure, check_call
from lightning_seeds.tools.trace.diff import diff
from lightning_seeds.tools.verify.launch import Fit, Plan, launch
from lightning_seeds.tools.verify.report import Check, Report

_NEEDS_LOGICAL_WORKERS = (
    "An iterable dataset's batches depend on num_workers, unless you pass SeedCallback(logical_workers=N)."
)


class Run(NamedTuple):
    plan: Plan
    fit: Fit


class Skipped(Exception):
    """The plugin does not promise what a check would compare. The message says what would."""


class Failed(Exception):
    """A run crashed, hung or did not train. `output` is what it printed."""

    def __init__(self, name: str, failure: Failure, output: str) -> None:
        self.has_hung, self.output = failure.kind == "hang", output
        advice = " If it is only slow, raise --timeout." if self.has_hung else ""
        super().__init__(f"The {name} failed. {failure}{advice}")


class Runner:
    """Makes the runs of one script, and collects their warnings. `common` is what all their plans share."""

    def __init__(self, command: Sequence[str], common: Plan, timeout: float) -> None:
        self._command, self._common, self._timeout = command, common, timeout
        self.warnings: list[str] = []

    def __call__(self, name: str, **changes: Any) -> Run:
        folder = self._common.folder / name.replace(" ", "-")
        plan = dataclasses.replace(self._common, **{"folder": folder, "trace": folder / "trace", **changes})
        print(f"Making the {name}", file=sys.stderr)
        try:
            with tqdm(bar_format="  {desc} [{elapsed}]", leave=False, disable=None) as bar:
                return Run(plan, launch(self._command, plan, self._timeout, bar.set_description_str))
        except Failure as failure:
            raise Failed(name, failure, plan.output()) from None
        finally:
            self.warnings += plan.warnings()


# A check returns the two runs to compare, and words for how they were set up.
Pair = tuple[Run, Run, str]


def _rerun(run: Runner, first: Run) -> Pair:
    return first, run("second run", hash_seed=2), "A second run, with another PYTHONHASHSEED."


def _workers(run: Runner, first: Run) -> Pair:
    if not first.fit.workers:
        raise Skipped(
            _NEEDS_LOGICAL_WORKERS
            if first.fit.has_iterable
            else "The Trainer gets no torch DataLoader for training, so there is no num_workers to change."
        )
    own = max(first.fit.workers)
    count = 0 if own else 2
    notes = f" One loader kept its count. {_NEEDS_LOGICAL_WORKERS}" if first.fit.has_iterable else ""
    try:
        other = run(f"run with {count} workers", workers=count)
    except Failed as failure:
        if count or failure.has_hung:
            raise
        # A dataset may need its `worker_init_fn`, which never runs without workers.
        count, notes = 2 if own == 1 else 1, f" The script does not run with 0.{notes}"
        other = run("run with other workers", workers=count)
    return first, other, f"num_workers={own} against {count}.{notes}"


def _resume(run: Runner, first: Run) -> Pair:
    steps = first.fit.steps
    # If each epoch is one step long, the stop can only fall at an epoch's end.
    places = [step for step in first.fit.within_epoch if step < steps] or range(1, steps)
    if not places:
        raise Skipped("A resume needs at least 2 steps. Raise --steps, or the Trainer's limits.")
    stop = min(places, key=lambda step: abs(step - steps / 2))
    stopped = run("run that stops", steps=stop, saves=True).plan
    # As in a real restart, the resumed run goes on in the stopped one's trace.
    rest = first.plan.steps - stop
    resumed = run("resumed run", steps=rest, trace=stopped.trace, resumes=stopped.checkpoint)
    return first, resumed, f"Stopped after {stop} steps, and resumed in a new process."


def _other_devices(fit: Fit) -> tuple[dict[str, Any], dict[str, Any]]:
    """The Trainer's arguments for the two sides of the check. Empty ones keep the script's own."""
    if len(fit.device_ids) > 1:
        return {}, {"devices": 1 if fit.device_type == "cpu" else fit.device_ids[:1]}
    count = next(n for n in range(2, fit.layout.size + 1) if fit.layout.size % n == 0)
    # A model that has only run on one device may have parameters that get no gradient.
    several = {"devices": count, "strategy": "ddp_find_unused_parameters_true"}
    if fit.device_type == "cpu" or fit.cards >= count:
        return {}, several
    return {"accelerator": "cpu", "devices": 1, "strategy": "auto"}, {"accelerator": "cpu", **several}


def _devices(run: Runner, first: Run) -> Pair:
    layout = first.fit.layout
    if not layout.is_logical or layout.size == 1:
        raise Skipped(
            "The same run on another number of devices needs SeedCallback(logical_ranks=N, "
            "exact_weights=True), with N of 2 or more."
        )
    ours, theirs = _other_devices(first.fit)
    # Without exact weights the two sides would round differently, which hides a small real difference.
    try:
        if ours or not layout.is_exact:
            first = run("run to compare devices with", trainer=ours, exact_weights=True)
        other = run("run on other devices", trainer=theirs, exact_weights=True)
    except Failed as failure:
        if refusals := re.findall(r"SeedError: (.*(?:logical_ranks|exact_weights).*)", failure.output):
            raise Skipped(f"The plugin refuses another device count. {refusals[-1]}") from None
        raise
    if not other.fit.layout.is_exact:
        raise Skipped("The same weights on another number of devices need exact_weights=True.")
    if other.fit.layout.devices == layout.devices:
        raise Skipped("The script's strategy fixes its devices. Choose them with Trainer(devices=...).")
    words = f"{first.fit.devices} against {other.fit.devices}."
    if ours:
        words += " The machine has too few GPUs, so both sides ran on the CPU."
    if not layout.is_exact:
        words += " Both ran with exact_weights=True. Without it, the weights' last bits will differ."
    return first, other, words


_CHECKS: dict[Change, Callable[[Runner, Run], Pair]] = {
    "rerun": _rerun,
    "workers": _workers,
    "resume": _resume,
    "devices": _devices,
}


def _check(name: Change, run: Runner, first: Run, earlier: list[Check]) -> Check:
    try:
        a, b, words = _CHECKS[name](run, first)
    except Skipped as reason:
        return Check(name, "skipped", [str(reason)], cause=str(reason))
    except Failed as failure:
        return Check(name, "failed", [str(failure)], cause=str(failure), output=failure.output)
    result = diff(a.plan.trace, b.plan.trace)
    if result.equal:
        unread = [note for note in result.notes if "not compared" in note]
        return Check(name, "equal", [words, *unread])
    fix = fix_for(name, result, has_plugin=first.fit.has_plugin)
    if any(c.name == "rerun" and c.step is not None and c.step <= (result.step or 0) for c in earlier):
        fix = "Fix the rerun first, as two runs differ with nothing changed."
    lines = [words, f"They first differ at step {result.step}. {evidence_of(result)}", f"Likely fix: {fix}"]
    return Check(name, "differs", lines, result.step, result.cause or "order")


def _check_script(command: Sequence[str], *, is_module: bool) -> None:
    if not command:
        raise SeedError("Name the script and its arguments, as in: lightning-seeds verify train.py --lr 0.1")
    name = command[0]
    if is_module:
        find_modules_here()
        # Only the top package is looked for, since finding a module within it would run its code.
        if (
            name.endswith(".py")
            or not all(name.split("."))
            or not importlib.util.find_spec(name.partition(".")[0])
        ):
            raise SeedError(f"There is no module {name!r}. For a file, leave out -m.")
    elif not Path(name).is_file():
        raise SeedError(
            f"There is no file {name}. Write its path from the current folder, or -m and a module."
        )


def verify(
    command: Sequence[str], *, is_module: bool, steps: int, with_plugin: bool, timeout: float
) -> Report:
    """Run `python COMMAND`, or `python -m COMMAND`, for `steps` optimizer steps, and make each check."""
    check_count("--steps", steps, 1)
    check_call(timeout)
    _check_script(command, is_module=is_module)
    with tempfile.TemporaryDirectory(prefix="lightning-seeds-") as name:
        work = Path(name).resolve()
        run = Runner(["-m"] * is_module + list(command), Plan(work, work, steps, with_plugin), timeout)
        try:
            first = run("first run")
        except Failed as failure:
            rows = [
                Check(n, "failed", ["Nothing was compared."], cause=str(failure), output=failure.output)
                for n in _CHECKS
            ]
            return Report(str(failure), rows, run.warnings)
        rows = []
        for check in _CHECKS:
            rows.append(_check(check, run, first, rows))
    fit = first.fit
    plugin = "with SeedCallback" if fit.has_plugin else "without SeedCallback. --with-plugin would add it"
    heading = f"The first run took {fit.steps} steps on {fit.devices}, {plugin}."
    if len(fit.within_epoch) == steps:
        heading += "\nIt did not finish an epoch. Raise --steps to check an epoch's end and the next epoch."
    return Report(heading, rows, run.warnings)
