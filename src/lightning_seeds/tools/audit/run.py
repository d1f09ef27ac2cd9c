"""`audit`: four short runs of a pipeline, and the judging of them."""

import dataclasses
import functools
import os
import sys
from typing import Any

from tqdm.auto import tqdm

from lightning_seeds.errors import SeedError, check_count
from lightning_seeds.generators.search import Search
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.tools.audit import draws, shards, splits
from lightning_seeds.tools.audit.launch import Failure, launch
from lightning_seeds.tools.audit.records import Job, Run
from lightning_seeds.tools.audit.report import Finding, Report
from lightning_seeds.tools.targets import read_config, split_target

_FAILURE_FIXES = {
    "crash": "Correct that error. If the pipeline needs no workers or ranks, pass --workers 0 or --ranks 1.",
    "hang": "Look for a wait or an endless loop there. If it is only slow, raise --timeout.",
}


def _judge(report: Report, job: Job, run: Run, rerun: Run, inline: Run | None, reference: Run) -> None:
    for loader, log in run.ranks[0].loaders.items():
        overlap = False
        if log.kind == "map":
            shards.judge_indices(report, run, reference, loader)
        elif log.kind == "iterable":
            overlap = shards.judge_stream(report, run, reference, loader)
        else:
            report.unchecked.append(
                f"{loader}: its draws and shards, as it is no DataLoader. Only a rerun was compared."
            )
        draws.judge_repeats(report, run, reference, loader, overlap)
        draws.judge_rerun(report, run, rerun, loader)
        repeatable = draws.first_difference(run, rerun, loader) is None
        if inline and repeatable and draws.first_difference(run, inline, loader):
            report.notes.append(f"{loader}: its batches depend on the worker count.")
    splits.judge_ranks(report, [run, rerun], job.use_distributed_sampler)
    splits.judge_stages(report, reference)
    for rank in (*run.ranks, *reference.ranks):
        report.unchecked += rank.unchecked
    report.notes += run.ranks[0].notes
    for axis, count in (("ranks", job.ranks), ("workers", job.workers), ("epochs", job.epochs)):
        if count < 2:
            report.unchecked.append(f"Faults between {axis}, as the audit ran with {axis}={count}.")


def _was_built_with_generators(target: Any) -> bool:
    if target is None or isinstance(target, str) or callable(target):
        return False
    return bool(Search(Settings(0), set(), prepare=False).run({"target": target}).found)


def audit(
    target: Any = None,
    *,
    ranks: int = 2,
    workers: int = 2,
    epochs: int = 2,
    batches: int = 100,
    seed: int | str | None = None,
    config: str | os.PathLike[str] | None = None,
    with_plugin: bool = False,
    use_distributed_sampler: bool | None = None,
    timeout: float = 60,
    progress: bool = True,
) -> Report:
    """Run a pipeline in real rank and worker processes on the CPU, and report its seeding faults.

    Pass a class or a function in place of an instance: each process then builds its own, as in a real run.

        report = audit(MRIData)
        assert report.clean, report

    Args:
        target: A DataModule, its class or factory, a function that returns a loader, or "file.py:name".
        batches: The most that each rank reads of a loader in an epoch.
        seed: By default the config's, or 0.
        config: A LightningCLI file. Its `data`, its seed and its SeedCallback are used.
        with_plugin: Judge it as it would run with SeedCallback and SeededDataMixin.
        use_distributed_sampler: As for the Trainer. By default the config's, or True.
        timeout: Seconds without progress, after which the pipeline counts as hung.
    """
    check_count("ranks", ranks, 1)
    check_count("workers", workers, 0)
    check_count("epochs", epochs, 1)
    check_count("batches", batches, 1)
    if not timeout > 0:
        raise SeedError(f"timeout is {timeout!r}. Pass a number of seconds above 0.")
    if sys.platform == "win32":
        raise SeedError("The audit needs fork, which Windows lacks. Run it on Linux, macOS or WSL.")
    if isinstance(target, str):
        split_target(target)
    file = read_config(config)
    root = check_seed((file.seed or 0) if seed is None else seed)
    if use_distributed_sampler is None:
        use_distributed_sampler = file.trainer.get("use_distributed_sampler") is not False
    job = Job(target, file, root, ranks, workers, epochs, batches, with_plugin, use_distributed_sampler)
    shown = ("seed", "ranks", "workers", "epochs", "batches", "with_plugin")
    report = Report({name: getattr(job, name) for name in shown})
    single = {"ranks": 1, "workers": 0, "epochs": 2, "batches": (batches + 1) * ranks, "other_stages": True}
    jobs = {
        "first run": job,
        "second run": job,
        "one process": dataclasses.replace(job, **single),  # type: ignore[arg-type]
        **({"no workers": dataclasses.replace(job, workers=0)} if workers else {}),
    }
    runs = {}
    with tqdm(jobs.items(), "Auditing", unit="run", leave=False, disable=not progress) as bar:
        for name, each in bar:
            show = functools.partial(_show, bar, name)
            fresh = name == "second run" and (target is None or isinstance(target, str))
            try:
                runs[name] = launch(each, timeout, show, fresh=fresh)
            except Failure as failure:
                if name == "no workers":
                    report.notes.append(f"It does not run without workers. {failure}")
                    continue
                evidence = f"In the audit's {name}{'' if 'run' in name else ' run'}: {failure}"
                report.findings.append(
                    Finding(failure.kind, "pipeline", None, evidence, _FAILURE_FIXES[failure.kind])
                )
                report.unchecked.append("Everything else, as the pipeline did not run to its end.")
                return report
    _judge(report, job, runs["first run"], runs["second run"], runs.get("no workers"), runs["one process"])
    if _was_built_with_generators(target) and not all(
        log.seeded for log in runs["first run"].ranks[0].loaders.values()
    ):
        report.unchecked.append(
            "Whether the generators that the target already holds follow the seed, as every run got a copy "
            "of them. Pass its class, or a function that builds it."
        )
    report.unchecked, report.notes = list(dict.fromkeys(report.unchecked)), list(dict.fromkeys(report.notes))
    return report


def _show(bar: Any, name: str, doing: str) -> None:
    if bar.disable or bar.postfix == f"{name}: {doing}":
        return
    bar.set_postfix_str(f"{name}: {doing}")
