"""Judges the split: the same rows on all ranks, and in all stages."""

from lightning_seeds.tools.audit.records import Rows, Run
from lightning_seeds.tools.audit.report import Finding, Report

_FIX = "Subclass SeededDataModule, and split in setup() with the global generators, from a sorted list."


def judge_ranks(report: Report, runs: list[Run], is_dealt: bool) -> None:
    """Unless the samples are dealt out by index, each rank may hold rows of its own."""
    for loader, rows in runs[0].ranks[0].rows.items() if is_dealt else ():
        for run in runs:
            others = [n for n, rank in enumerate(run.ranks) if rank.rows[loader] != run.ranks[0].rows[loader]]
            if others:
                evidence = (
                    f"Ranks 0 and {others[0]} hold other rows in this dataset, or hold them in another order."
                )
                report.findings.append(Finding("split", loader, None, evidence, _FIX, ("ranks",)))
                break
        if rows == Rows() and any(other != loader for other in runs[0].ranks[0].rows):
            report.notes.append(
                f"{loader}: its dataset is no Subset and holds no list of rows, so no split was seen."
            )


def _shared(a: Rows, b: Rows, by_position: bool) -> int:
    if a.contents and b.contents and not by_position:
        return len(set(a.contents) & set(b.contents))
    return len(set(a.positions or ()) & set(b.positions or ()))


def judge_stages(report: Report, reference: Run) -> None:
    log = reference.ranks[0]
    training = log.rows.get("train loader", Rows())
    for loader, later in log.later_rows.items():
        if before := log.rows.get(loader):
            by_position = before.positions != later.positions
            leaked = _shared(training, later, by_position) - _shared(training, before, by_position)
        else:
            # Equal contents may be duplicate rows, and equal positions another base: a leak shows in both.
            counts = [_shared(training, later, by_position) for by_position in (True, False)]
            leaked = min(counts) if later.positions and training.positions and later != training else 0
            leaked = leaked if training.contents and later.contents else 0
        if leaked > 0:
            evidence = f"After setup() for its stage, {leaked} of its rows are ones that `fit` trains on."
            report.findings.append(Finding("split", loader, None, evidence, _FIX, ("stages",)))
