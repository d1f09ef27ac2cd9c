"""Judges the split: all ranks must hold the same rows, and no training row may be in the evaluation data."""

import numpy as np

from lightning_seeds.loading.inspection.copies import differences
from lightning_seeds.loading.inspection.fields import values_of
from lightning_seeds.tools.audit import identity
from lightning_seeds.tools.audit.identity import RowsRead
from lightning_seeds.tools.audit.records import Contents, Run
from lightning_seeds.tools.audit.report import Report, Reporter

_FIX = (
    "Subclass SeededDataModule, and split in setup() with the global generators, from a sorted list. "
    "If you do, sort any set that the rows or their columns come from."
)
_FIX_LEAK = (
    "Take both from one split with a fixed seed. Split an iterable dataset before you shuffle or shard it."
)


def _differ(ours: Contents, theirs: Contents) -> bool | None:
    """Whether two ranks hold different rows, or None if nothing shows which rows they hold."""
    if ours.order != theirs.order or any(differences(ours.columns, theirs.columns)):
        return True
    steady = (ours.samples[0].keys() if ours.samples and theirs.samples else set()) - ours.unsteady
    columns = [(values_of(ours.samples, field), values_of(theirs.samples, field)) for field in steady]
    # Of the most varied fields, one must agree. Another may differ rightly, as by holding the rank.
    most = max((len(set(left)) for left, _ in columns), default=0)
    if telling := [left == right for left, right in columns if len(set(left)) == most > 1]:
        return not any(telling)
    return False if any(column.has_row_per_sample for column in ours.columns.values()) else None


def judge_ranks(report: Report, runs: list[Run]) -> None:
    """Check that all ranks hold the same rows in each map-style dataset."""
    for loader, log in runs[0].loaders.items():
        tell, compared = Reporter(report, loader), []
        for run in runs if log.kind == "map" else ():
            first, *rest = (rank.loaders[loader].contents for rank in run.ranks)
            for number, theirs in enumerate(rest, 1):
                compared.append((number, _differ(first, theirs) if first and theirs else None))
        if other := next((number for number, differs in compared if differs), None):
            evidence = f"Ranks 0 and {other} hold other rows in this dataset, or hold them in another order."
            tell.fault("split", evidence, _FIX, "ranks")
        elif any(differs is None for _, differs in compared):
            tell.unchecked("whether the ranks hold the same rows, as nothing tells its rows apart.")


def _shared_by_value(trained: RowsRead, held_out: RowsRead) -> int | None:
    """How many of the rows that were read are in both loaders, or None if their values cannot tell."""
    if not (naming := trained.naming & held_out.naming):
        return None
    # A row's position in its own dataset would hide that the rest of the row is shared.
    naming = naming - trained.numbering - held_out.numbering or naming
    ours, theirs = trained.names(naming), held_out.names(naming)
    # Two unrelated datasets may each number their rows from 0, so such numbers prove nothing. But two
    # iterable datasets with different numbers are taken for parts of one.
    are_parts = trained.is_iterable and held_out.is_iterable and ours != theirs
    return None if naming <= trained.numbering & held_out.numbering and not are_parts else len(ours & theirs)


def _are_only_numbered(a: RowsRead, b: RowsRead) -> bool:
    return bool(a.numbering and b.numbering) and a.naming | b.naming == a.numbering | b.numbering


def _shared_by_index(trained: Contents | None, held_out: Contents | None) -> int | None:
    """How many rows are in both datasets. It is None unless indices select both from one dataset, or both
    list their rows.
    """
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


def judge_leaks(report: Report, run: Run, reference: Run) -> None:
    """Look for training rows in each evaluation loader.

    Only the `reference` has the loaders of later stages. The sharded `run` is searched too, since sharding
    may have moved rows across the split.
    """
    logs = reference.loaders
    training = [name for name in logs if name.startswith("train")]
    for loader, source in ((name, source) for name in logs if name not in training for source in training):
        both = [
            (identity.rows_read(each, reference, source), identity.rows_read(each, reference, loader))
            for each in (reference, run)
            if loader in each.loaders
        ]
        counts, (trained, held_out) = [_shared_by_value(*pair) for pair in both], both[0]
        is_read = trained.is_whole and held_out.is_whole
        shared = max(filter(None, counts), default=0 if is_read and counts[0] == 0 else None)
        by_index = _shared_by_index(logs[source].contents, logs[loader].contents)
        shared = by_index if shared is None else max(shared, by_index or 0)
        if shared:
            evidence = f"At least {shared} of its rows are ones that `fit` trains on, through the {source}."
            fix = _FIX if "after" in loader or loader.startswith("test") else _FIX_LEAK
            Reporter(report, loader).fault("split", evidence, fix, "stages")
        elif shared is None and _are_only_numbered(trained, held_out):
            report.notes.append(
                f"{loader}: its rows and the {source}'s are only numbered from 0, and count as other data."
            )
        elif shared is None:
            cause = "no field of a row tells which it is" if is_read else "they did not end within --batches"
            report.unchecked.append(f"{loader}: whether it holds rows of the {source}, as {cause}.")
