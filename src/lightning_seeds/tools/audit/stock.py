"""Compares a run with the plugin to one in stock Lightning. The plugin may change draws, but it must keep the
rows, and keep together what was drawn alike, such as an image's crop and its label's.
"""

import itertools
from collections.abc import Iterator

from lightning_seeds.tools.audit import identity
from lightning_seeds.tools.audit.records import Fetch, Run, WorkerEpoch
from lightning_seeds.tools.audit.report import Report, Reporter

_FIX_LOST = (
    "If it shuffles and then shards, give that generator the 'shared' scope. See the plugin's warnings."
)
_FIX_PAIR = "Give both generators one seed and one scope, or draw for both from one generator."
_MOST_FIELDS = 64
Source = tuple[str, str]  # a loader's label, and a field of its rows, "the index" or a generator's path
Series = dict[tuple[WorkerEpoch, int], bytes]  # a source's value at each fetch of each worker


def _columns(run: Run) -> dict[Source, Series]:
    """What each source gave, by its place in the run."""
    result: dict[Source, Series] = {}
    for loader in run.loaders:
        for worker, fetches in run.by_worker(loader).items():
            for number, fetch in enumerate(fetch for fetch in fetches if fetch.rows):
                for name, value in _values(fetch):
                    result.setdefault((loader, name), {})[worker, number] = value
    return result


def _values(fetch: Fetch) -> Iterator[tuple[str, bytes]]:
    yield from (
        (f"row{field}", value) for field, value in itertools.islice(fetch.rows[0].items(), _MOST_FIELDS)
    )
    yield from ((path, draw.after) for path, draw in fetch.draws.items() if not path.startswith("global"))
    if fetch.key:
        yield "the index", fetch.key


def _judge_pairs(report: Report, run: Run, stock: Run) -> None:
    """Two sources that varied and were always equal in stock Lightning are meant to go together."""
    ours, groups = _columns(run), dict[tuple[tuple[tuple[WorkerEpoch, int], bytes], ...], list[Source]]()
    for source, column in _columns(stock).items():
        if len(set(column.values())) > 1 and len(column) >= 16:
            groups.setdefault(tuple(column.items()), []).append(source)
    # A pair may span two loaders only if both are for training, as no others are read side by side.
    broken = {
        (a[0], b[0]): (a, b)
        for group in groups.values()
        for a, b in itertools.combinations(group, 2)
        if (a[0] == b[0] or (a[0].startswith("train") and b[0].startswith("train")))
        and ours.get(a) != ours.get(b)
    }
    for a, b in broken.values():
        evidence = (
            f"Without the plugin, {a[1]} of the {a[0]} always equals {b[1]} of the {b[0]}. With it, they "
            "differ."
        )
        Reporter(report, a[0]).fault("pair", evidence, _FIX_PAIR)


def _judge_rows(report: Report, run: Run, stock: Run, reference: Run, loader: str) -> None:
    """Compare the number of distinct rows. The rows themselves may differ, as the split may be another."""
    ours, theirs = (identity.rows_read(each, reference, loader) for each in (run, stock))
    if not (ours.is_iterable and ours.is_whole and theirs.is_whole and ours.naming):
        return  # the check of the shards has judged a sampler's indices, or has said why it could not
    now, was = ours._replace(rows=run.rows(loader, 0)), theirs._replace(rows=stock.rows(loader, 0))
    count, before = len(now.names(ours.naming)), len(was.names(ours.naming))
    if count < before == len(was.rows):
        evidence = f"Without the plugin an epoch has {before} distinct rows, and with it {count}."
        Reporter(report, loader).fault("lost", evidence, _FIX_LOST)


def judge(report: Report, run: Run, stock: Run, reference: Run) -> None:
    if list(run.loaders) != list(stock.loaders):
        report.unchecked.append("The comparison with stock Lightning, which has other loaders.")
        return
    for loader in run.loaders:
        _judge_rows(report, run, stock, reference, loader)
    _judge_pairs(report, run, stock)
