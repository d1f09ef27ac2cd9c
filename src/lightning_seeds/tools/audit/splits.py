"""Judges the split: the same rows on all ranks, and no training row in the evaluation data."""

import numpy as np

from lightning_seeds.loading.inspection.copies import differences
from lightning_seeds.tools.audit import identity
from lightning_seeds.tools.audit.identity import Seen
from lightning_seeds.tools.audit.records import Members, Run
from lightning_seeds.tools.audit.report import Finding, Report

_FIX = "Subclass SeededDataModule, and split in setup() with the global generators, from a sorted list."
_FIX_LEAK = "Take both from one split, made from a fixed seed. Cut a stream before you shuffle or shard it."


def _differ(ours: Members, theirs: Members) -> bool | None:
    """None if nothing shows which rows they hold."""
    if ours.order != theirs.order or any(differences(ours.columns, theirs.columns)):
        return True
    leaves = (ours.samples[0].keys() if ours.samples and theirs.samples else set()) - ours.unsteady
    columns = [[[row.get(leaf) for row in side.samples] for side in (ours, theirs)] for leaf in leaves]
    # One part that tells the rows apart must agree. Another may well name the rank.
    most = max((len(set(left)) for left, _ in columns), default=0)
    if telling := [left == right for left, right in columns if len(set(left)) == most > 1]:
        return not any(telling)
    return False if any(column.has_a_row_a_sample for column in ours.columns.values()) else None


def judge_ranks(report: Report, runs: list[Run], is_sharded: bool) -> None:
    """Unless the samples are dealt out by index, each rank may hold rows of its own."""
    for loader, log in runs[0].ranks[0].loaders.items() if is_sharded else ():
        verdicts = [
            (number, _differ(first, theirs) if first and theirs else None)
            for run in (runs if log.kind == "map" else ())
            for number, rank in enumerate(run.ranks[1:], 1)
            for first, theirs in [(run.ranks[0].loaders[loader].members, rank.loaders[loader].members)]
        ]
        if others := [number for number, verdict in verdicts if verdict]:
            evidence = (
                f"Ranks 0 and {others[0]} hold other rows in this dataset, or hold them in another order."
            )
            report.findings.append(Finding("split", loader, None, evidence, _FIX, ("ranks",)))
        elif any(verdict is None for _, verdict in verdicts):
            report.unchecked.append(
                f"{loader}: whether the ranks hold the same rows, as nothing tells its rows apart."
            )


def _shared_by_value(trained: Seen, held_out: Seen) -> int | None:
    """None if the values cannot tell. Two datasets may each number their rows from 0."""
    if not (leaves := trained.leaves & held_out.leaves):
        return None
    leaves = leaves - trained.numbering - held_out.numbering or leaves  # a row may come with its own position
    ours, theirs = trained.identities(leaves), held_out.identities(leaves)
    is_cut = trained.is_stream and held_out.is_stream and ours != theirs
    return None if leaves <= trained.numbering & held_out.numbering and not is_cut else len(ours & theirs)


def _shared_by_index(trained: Members | None, held_out: Members | None) -> int | None:
    """None unless indices select both from one dataset, or both list their rows."""
    if trained is None or held_out is None:
        return None
    pairs = [(a, b) for a in trained.parts for b in held_out.parts if a.base == b.base]
    if chosen := [(a, b) for a, b in pairs if a.positions is not None or b.positions is not None]:
        return sum(
            min(a.count, b.count)
            if a.positions is None or b.positions is None
            else len(np.intersect1d(a.positions, b.positions))
            for a, b in chosen
        )
    return len(trained.listed & held_out.listed) if trained.listed and held_out.listed else None


def judge_leaks(report: Report, runs: list[Run], reference: Run) -> None:
    """Only `reference` has the loaders of later stages. In `runs`, sharding may have moved rows."""
    logs = reference.ranks[0].loaders
    training = [name for name in logs if name.startswith("train")]
    for loader, source in ((name, source) for name in logs if name not in training for source in training):
        both = [
            (identity.seen(run, reference, source), identity.seen(run, reference, loader))
            for run in (reference, *runs)
            if loader in run.ranks[0].loaders
        ]
        counts, (trained, held_out) = [_shared_by_value(*pair) for pair in both], both[0]
        is_read = trained.is_whole and held_out.is_whole
        shared = max(filter(None, counts), default=0 if is_read and counts[0] == 0 else None)
        by_index = _shared_by_index(logs[source].members, logs[loader].members)
        shared = by_index if shared is None else max(shared, by_index or 0)
        if shared:
            evidence = f"At least {shared} of its rows are ones that `fit` trains on, through the {source}."
            fix = _FIX if "after" in loader or loader.startswith("test") else _FIX_LEAK
            report.findings.append(Finding("split", loader, None, evidence, fix, ("stages",)))
        elif (
            shared is None
            and trained.numbering
            and held_out.numbering
            and trained.leaves | held_out.leaves == trained.numbering | held_out.numbering
        ):
            report.notes.append(
                f"{loader}: its rows and the {source}'s are only numbered from 0, and count as other data."
            )
        elif shared is None:
            cause = "no part of a row tells which it is" if is_read else "they did not end within --batches"
            report.unchecked.append(f"{loader}: whether it holds rows of the {source}, as {cause}.")
