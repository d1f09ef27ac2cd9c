"""Cheap ways to get an audit's report, for tests that are about one judge and not about the whole command.

A whole audit makes four or five runs, and nearly all its time goes into starting their processes. These
functions make only the runs that a judge needs. They are real runs, and go to the audit's own judges.
"""

import functools
from pathlib import Path

from lightning_seeds.tools.audit import run, training
from lightning_seeds.tools.audit.launch import launch
from lightning_seeds.tools.audit.records import Job
from lightning_seeds.tools.audit.report import Report
from lightning_seeds.tools.config import Config

_DEFAULTS = {
    "config": Config(),
    "seed": 0,
    "ranks": 2,
    "workers": 2,
    "epochs": 2,
    "batches": 100,
    "with_plugin": False,
    "use_distributed_sampler": True,
}
_launch = functools.partial(launch, timeout=60, show=lambda doing: None)


def judged(target, *further, **options):
    """The report from the first run, the reference run, and the `further` runs, by their names in `run`.

    If the second run is left out, the run without workers takes its place, since two runs that agree
    across worker counts are repeatable too. Without that one as well, the first is compared with itself.
    """
    job = Job(target, **_DEFAULTS | options)
    jobs = run.data_jobs(job)
    runs = {name: _launch(jobs[name]) for name in (run.FIRST, run.REFERENCE, *further)}
    runs.setdefault(run.SECOND, runs.get(run.NO_WORKERS, runs[run.FIRST]))
    run.judge_data(report := Report({"with_plugin": job.with_plugin}), job, runs)
    return report


def judged_model(model, **options):
    """The report on the model alone, which trains on its own loaders."""
    jobs = training.jobs(Job(model, **_DEFAULTS | options), model, Path.cwd())
    for job in jobs.values():
        _launch(job)
    training.judge(report := Report({"with_plugin": job.with_plugin}), jobs[training.FIRST])
    return report


def fork_every_run(monkeypatch):
    """Let a named target's second run fork as the others do. Each fresh interpreter imports for seconds."""
    monkeypatch.setattr(run, "launch", lambda *args, fresh=False: launch(*args))
