"""Audits the model: it trains a few steps twice, and once across a resume, and compares the traces."""

import dataclasses
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.generators.settings import Settings
from lightning_seeds.tools.audit.rank_trainer import collecting_warnings, datamodule_for, trainer_for
from lightning_seeds.tools.audit.records import Job, RankLog
from lightning_seeds.tools.audit.report import Report, Reporter
from lightning_seeds.tools.config import TargetError
from lightning_seeds.tools.runs.comparison import ADD_PLUGIN, Change, evidence_of, fix_for
from lightning_seeds.tools.targets import MODULES, OwnedLoaders, make, namespace_of
from lightning_seeds.tools.trace.callback import TraceCallback
from lightning_seeds.tools.trace.diff import Difference, diff
from lightning_seeds.tools.trace.format import IN_UPDATE
from lightning_seeds.tools.trace.reading import Ranks, Trace

FIRST, SECOND, RESUMED = "first training", "second training", "resumed training"
_BATCHES = 4  # the most that are trained on in each epoch
_FINDINGS = {
    "rerun": ("unrepeatable", "Two runs with one seed differ"),
    "resume": ("resume", "A resumed run leaves the uninterrupted one"),
}
_FIX_DRIFT = (
    "Draw noise for weights from current_seeds('shared'), and all-reduce changes that come from a batch."
)


def jobs(job: Job, model: Any, work: Path) -> dict[str, Job]:
    """The three runs, by name. They must be made in this order, as the first saves what the last resumes."""
    names = FIRST, SECOND, RESUMED
    return {name: dataclasses.replace(job, name=name, model=model, work=work) for name in names}


def train(job: Job, folder: Path, say: Callable[[str], None]) -> RankLog:
    """One rank of one of the three runs. Their traces and the checkpoint go into `job.work`."""
    assert job.work
    say("building the model")
    datamodule, log, checkpoint = datamodule_for(job), RankLog(), job.work / "stop.ckpt"
    # If the model was also the target, it has been built already, and `fit` must use its own loaders.
    owner = datamodule.module if isinstance(datamodule, OwnedLoaders) else None
    model = owner if owner is not None and job.target is job.model else make(job.model)
    if not isinstance(model, MODULES):
        raise TargetError(f"The model gave a {type(model).__name__}. It must give a LightningModule.")
    pl = namespace_of(model)

    class Saver(pl.callbacks.Checkpoint):  # type: ignore[misc,name-defined]
        """Saves the checkpoint that the resumed run starts from.

        With the plugin that is within the first epoch. Stock Lightning would start an interrupted epoch's
        data again, so without the plugin it is at that epoch's end.
        """

        def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
            say(f"training step {trainer.global_step}")
            if job.name == FIRST and job.has_plugin and trainer.current_epoch == 0 and args[-1] < 2:
                trainer.save_checkpoint(checkpoint)

        def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
            if job.name == FIRST and not job.has_plugin and trainer.current_epoch == 0:
                trainer.save_checkpoint(checkpoint)

    callbacks: list[Any] = [Saver(), *([] if job.is_bare else [TraceCallback(job.work / job.name)])]
    limits = {"max_epochs": 2, "limit_train_batches": min(job.batches, _BATCHES), "limit_val_batches": 2}
    trainer = trainer_for(job, pl, datamodule, folder, callbacks, **limits)
    data = None if model is owner else datamodule
    start = checkpoint if job.name == RESUMED else None
    with collecting_warnings(log.warnings):
        trainer.fit(model, datamodule=data, ckpt_path=start)  # type: ignore[arg-type]
    return log


def _report_difference(tell: Reporter, change: Change, result: Difference, job: Job) -> None:
    kind, what = _FINDINGS[change]
    path = result.generators[0].partition(" ")[0] if result.generators else None
    fix = fix_for(change, result, has_plugin=job.has_plugin)
    tell.fault(kind, f"{what} at step {result.step}. {evidence_of(result)}", fix, "runs", path=path)


def _judge_ranks(tell: Reporter, steps: dict[int, Ranks], job: Job) -> None:
    """Within one run, the ranks must draw different numbers, and keep equal weights."""
    repeated: dict[str, tuple[int, str]] = {}  # by path, the first step that shows it, and the draw's label
    for number, ranks in steps.items():
        scopes = Settings(0, {}, ranks[0][0].settings.get("scopes") or {})
        for (_, ours), (_, theirs) in itertools.combinations(ranks, 2):
            for a, b in zip(ours.batches, theirs.batches, strict=False):
                for where, state in a.draws.items():
                    path = where.partition(" ")[0]
                    is_meant = where.endswith(IN_UPDATE) or scopes.declaration([path]) is not None
                    if b.draws.get(where) == state and not is_meant:
                        repeated.setdefault(path, (number, where))
    for path, (number, where) in repeated.items():
        fix = "Remove the code that seeds it in a step." if job.has_plugin else ADD_PLUGIN
        evidence = f"At step {number}, two ranks draw the same numbers from {where}."
        tell.fault("repeated", f"{evidence} So their dropout or noise is the same.", fix, "ranks", path=path)
    if apart := [n for n, ranks in steps.items() if len({step.weights for _, step in ranks}) > 1]:
        evidence = f"After step {apart[0]} the ranks hold other weights, so each trains a model of its own."
        tell.fault("drift", evidence, _FIX_DRIFT, "ranks")


def judge(report: Report, job: Job) -> None:
    """Judge the traces that the three runs have left in `job.work`."""
    assert job.work
    tell, first = Reporter(report, "model"), dict(Trace(job.work / FIRST).steps())
    _judge_ranks(tell, first, job)
    rerun = diff(job.work / FIRST, job.work / SECOND)
    if not first:
        report.unchecked.append("The model, as it took no training step.")
    elif not rerun.equal:
        _report_difference(tell, "rerun", rerun, job)
        report.unchecked.append("Whether a resume is exact, as two whole runs already differ.")
    elif (resumed := diff(job.work / FIRST, job.work / RESUMED)).cause:
        _report_difference(tell, "resume", resumed, job)
    elif max(dict(Trace(job.work / RESUMED).steps()), default=None) != max(first):
        report.unchecked.append("Whether a resume is exact, as the resumed run did not reach the last step.")
    if not job.has_plugin:
        report.notes.append(
            "The resume was from an epoch's end. From within one, stock Lightning starts its data again."
        )
