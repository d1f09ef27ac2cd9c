"""The public `audit` function. It makes a few short runs of a pipeline, and has their records judged."""

import functools
import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, TensorDataset
from tqdm.auto import tqdm

from lightning_seeds.errors import check_count
from lightning_seeds.generators.search import Search
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.tools.audit import draws, shards, splits, stock, training
from lightning_seeds.tools.audit.launch import launch
from lightning_seeds.tools.audit.records import Job, Run
from lightning_seeds.tools.audit.report import Report, Reporter
from lightning_seeds.tools.config import Config, read_config
from lightning_seeds.tools.runs.comparison import NO_MEMORY
from lightning_seeds.tools.runs.processes import Failure, check_call
from lightning_seeds.tools.targets import split_target

# The runs that read the data, by the names that the user sees. The one-process run is the reference.
FIRST, SECOND, REFERENCE = "first run", "second run", "one-process run"
NO_WORKERS, STOCK = "run without workers", "run without the plugin"
_FAILURE_FIXES = {
    "crash": "Correct that error. If the pipeline needs no workers or ranks, pass --workers 0 or --ranks 1.",
    "hang": "Look for a wait or an endless loop there. If it is only slow, raise --timeout.",
}
_ASKS_FOR_MODEL = ("'Idle' object", ".lightning_module", ".trainer.model")


def _was_probed(run: Run, loader: str) -> bool:
    """Whether the probe saw the loader's fetches. A list or a tensor needs no probe, as it cannot draw."""
    log = run.loaders[loader]
    return (
        log.is_plain
        or not any(log.batches)
        or any(f.loader == loader and (f.key or f.rows) for f in run.fetches)
    )


def _judge_loader(tell: Reporter, job: Job, runs: Mapping[str, Run], loader: str) -> None:
    run, reference, inline = runs[FIRST], runs[REFERENCE], runs.get(NO_WORKERS)
    log, overlap = run.loaders[loader], False
    if log.kind == "map":
        shards.judge_indices(tell, run, reference, loader)
    elif log.kind == "iterable":
        overlap = shards.judge_iterable(tell, run, reference, loader)
        shards.judge_dropped_batches(tell, run, reference, loader)
    else:
        tell.unchecked("its draws and shards, as it is no DataLoader. Only a rerun was compared.")
    if log.kind != "other" and not _was_probed(run, loader):
        tell.unchecked("its draws, as no fetch of it could be watched.")
    # With the plugin, the batches of a map-style dataset must not depend on the worker count.
    is_promised = log.seeded and log.kind == "map"
    if inline is None and job.workers and is_promised:
        tell.unchecked("whether it depends on the worker count.")
    draws.judge_repeats(tell, run, reference, loader, overlap)
    if where := draws.first_difference(run, runs[SECOND], loader):
        draws.blame_rerun(tell, run, runs[SECOND], loader, where)
    elif inline and (where := draws.first_difference(run, inline, loader)):
        if is_promised:
            evidence = f"With no workers its batches differ, from {where} on. They would after a resume too."
            tell.fault("unrepeatable", evidence, NO_MEMORY, "workers")
        else:
            tell.report.notes.append(f"{loader}: its batches depend on the worker count.")


def judge_data(report: Report, job: Job, runs: Mapping[str, Run]) -> None:
    """Add the findings on the data to `report`. `runs` may lack NO_WORKERS and STOCK."""
    run, reference = runs[FIRST], runs[REFERENCE]
    for loader in run.loaders:
        _judge_loader(Reporter(report, loader), job, runs, loader)
    if job.use_distributed_sampler:  # without it, each rank may rightly hold rows of its own
        splits.judge_ranks(report, [run, runs[SECOND]])
    splits.judge_leaks(report, run, reference)
    for rank in (*run.ranks, *reference.ranks):
        report.unchecked += rank.unchecked
    report.notes += run.ranks[0].warnings
    for axis, count in (("ranks", job.ranks), ("workers", job.workers), ("epochs", job.epochs)):
        if count < 2:
            report.unchecked.append(f"Faults between {axis}, as the audit ran with {axis}={count}.")
    if STOCK in runs:
        stock.judge(report, run, runs[STOCK], reference)


def _was_built_with_generators(target: Any) -> bool:
    """Whether the target is an instance that holds generators. Every run gets a copy of their states."""
    if target is None or isinstance(target, str) or callable(target):
        return False
    return bool(Search(Settings(0), set(), prepare=False).run({"target": target}).found)


def data_jobs(job: Job) -> dict[str, Job]:
    """The runs that read the data, by name, in the order in which they are made."""
    batches = (job.batches + 1) * job.ranks  # the reference reads as much as all ranks together
    reference = replace(job, ranks=1, workers=0, epochs=2, batches=batches, is_reference=True)
    jobs = {FIRST: job, SECOND: job, REFERENCE: reference}
    if job.workers:
        jobs[NO_WORKERS] = replace(job, workers=0)
    if job.with_plugin:
        jobs[STOCK] = replace(job, with_plugin=False, config=replace(job.config, options=None))
    return jobs


def _sound_loader() -> DataLoader[Any]:
    return DataLoader(TensorDataset(torch.arange(8)), 2)


def _is_audits_fault(failure: Failure, job: Job, timeout: float) -> bool:
    """Whether the audit has caused a failure, and the pipeline has not.

    That is so if the pipeline runs without the probe, or if even a pipeline that is known to be sound fails.
    """

    def fails(other: Job) -> bool:
        try:
            launch(other, timeout, lambda doing: None)
        except Failure:
            return True
        return False

    if not job.work and any(words in str(failure) for words in _ASKS_FOR_MODEL):
        return True  # the DataModule has asked for the model, and found the audit's dummy
    control = replace(job, target=_sound_loader, config=Config(), work=None)
    return fails(control) or (failure.kind == "crash" and not fails(replace(job, is_bare=True)))


def _run_all(report: Report, jobs: dict[str, Job], timeout: float, bar: Any) -> dict[str, Run]:
    """Make the runs in order. Stop at the first that fails, unless the audit can do without it."""

    def show(name: str, doing: str) -> None:
        if not bar.disable and bar.postfix != f"{name}: {doing}":
            bar.set_postfix_str(f"{name}: {doing}")

    runs: dict[str, Run] = {}
    for name, job in jobs.items():
        # A fresh interpreter can build only a target that is given by name or by the config.
        fresh = name == SECOND and (job.target is None or isinstance(job.target, str))
        try:
            runs[name] = launch(job, timeout, functools.partial(show, name), fresh=fresh)
        except Failure as failure:
            if name == NO_WORKERS:
                report.notes.append(f"It does not run without workers. {failure}")
                continue
            if name == STOCK:
                report.unchecked.append(
                    f"The comparison with stock Lightning, where it does not run. {failure}"
                )
                continue
            rest = "The model" if job.work else "Everything else"
            if _is_audits_fault(failure, job, timeout):
                report.unchecked.append(f"{rest}, as the audit itself failed in its {name}. {failure}")
                break
            evidence, fix = f"In the audit's {name}: {failure}", _FAILURE_FIXES[failure.kind]
            Reporter(report, "model" if job.work else "pipeline").fault(failure.kind, evidence, fix)
            report.unchecked.append(f"{rest}, as the pipeline did not run to its end.")
            break
        bar.update()
    return runs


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
    model: Any = None,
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
        model: A LightningModule, its class or factory, or "file.py:name". It trains a few steps, twice
            and across a resume. With no other data, its own loaders are audited.
    """
    check_count("ranks", ranks, 1)
    check_count("workers", workers, 0)
    check_count("epochs", epochs, 1)
    check_count("batches", batches, 1)
    check_call(timeout)
    for name in (target, model):
        if isinstance(name, str):
            split_target(name)
    file = read_config(config)
    target = model if target is None and not file.data_keys() else target
    root = check_seed((file.seed or 0) if seed is None else seed)
    if use_distributed_sampler is None:
        use_distributed_sampler = file.trainer.get("use_distributed_sampler") is not False
    job = Job(target, file, root, ranks, workers, epochs, batches, with_plugin, use_distributed_sampler)
    shown = ("seed", "ranks", "workers", "epochs", "batches", "with_plugin")
    report = Report({name: getattr(job, name) for name in shown})
    with (
        tempfile.TemporaryDirectory(prefix="lightning-seeds-") as work,
        tqdm(desc="Auditing", unit="run", leave=False, disable=None if progress else True) as bar,
    ):
        jobs = data_jobs(job) | ({} if model is None else training.jobs(job, model, Path(work)))
        bar.reset(len(jobs))
        runs = _run_all(report, jobs, timeout, bar)
        if REFERENCE not in runs:
            return report
        judge_data(report, job, runs)
        if training.RESUMED in runs:
            training.judge(report, jobs[training.FIRST])
            for name in (training.FIRST, training.SECOND, training.RESUMED):
                report.notes += runs[name].ranks[0].warnings
    if _was_built_with_generators(target) and not all(log.seeded for log in runs[FIRST].loaders.values()):
        report.unchecked.append(
            "Whether the generators that the target already holds follow the seed, as every run got a copy "
            "of them. Pass its class, or a function that builds it."
        )
    report.unchecked, report.notes = list(dict.fromkeys(report.unchecked)), list(dict.fromkeys(report.notes))
    return report
