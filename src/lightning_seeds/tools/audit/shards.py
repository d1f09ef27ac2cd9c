"""Judges the shards: all ranks and workers together must yield what one process does."""

import itertools
from collections import Counter
from collections.abc import Iterable

from lightning_seeds.tools.audit.records import Lane, Row, Run
from lightning_seeds.tools.audit.report import Finding, Report

_SHARD = "In __iter__, keep every (world_size * num_workers)-th row, from row rank * num_workers + worker id."
_SHARE = "Shuffle alike everywhere before sharding, and split the whole list: see 'shared' in `scopes`."
_SAMPLER = "Pass shuffle=True in place of the sampler, or let it take indices[rank::world_size]."


def _rows(run: Run, loader: str, epoch: int) -> dict[Lane, list[Row]]:
    lanes = {lane: fetches for lane, fetches in run.lanes(loader).items() if lane.epoch == epoch}
    return {lane: [row for fetch in fetches for row in fetch.rows] for lane, fetches in lanes.items()}


def _joined(lanes: dict[Lane, list[Row]]) -> list[Row]:
    return list(itertools.chain.from_iterable(lanes.values()))


def _column(rows: Iterable[Row], leaf: str) -> list[bytes | None]:
    return [row.get(leaf) for row in rows]


def _fixed_leaves(reference: Run, loader: str) -> list[str]:
    """The parts of a row that vary between rows, and come in the same sequence in each epoch."""
    first, second = (_joined(_rows(reference, loader, epoch)) for epoch in (0, 1))
    count = min(len(first), len(second))
    columns = {leaf: _column(first[:count], leaf) for leaf in (first[0] if count else ())}
    return [
        leaf
        for leaf, c in columns.items()
        if len(set(c)) > count // 2 + 1 and c == _column(second[:count], leaf)
    ]


def has_fixed_order(reference: Run, loader: str) -> bool:
    return bool(_fixed_leaves(reference, loader))


def _identifying_leaf(reference: Run, loader: str, seen: list[Row]) -> str | None:
    """The part of a row that tells most rows apart, among those that no augmentation touches."""
    first, second = (_joined(_rows(reference, loader, epoch)) for epoch in (0, 1))
    best, most = None, (False, min(2, len(first) - 1))
    for leaf in first[0] if first else ():
        values, now = Counter(_column(first, leaf)), set(_column(seen, leaf))
        # Sharding may bring in some rows that one process skips. Noise would share far fewer.
        is_stable = values == Counter(_column(second, leaf)) and len(now & set(values)) > 0.6 * len(now)
        if (
            is_stable
            and len(values) > min(2, len(first) - 1)
            and (score := (now <= set(values), len(values))) > most
        ):
            best, most = leaf, score
    return best


def _copies(lanes: dict[Lane, list[Row]], leaves: list[str]) -> list[tuple[Lane, Lane]]:
    """Pairs of lanes that yield the same rows in the same order."""
    pairs = []
    for a, b in itertools.combinations(lanes, 2):
        count = min(len(lanes[a]), len(lanes[b]))
        left, right = lanes[a][:count], lanes[b][:count]
        varied = len({tuple(row.values()) for row in left}) >= 4
        if varied and (left == right or any(_column(left, leaf) == _column(right, leaf) for leaf in leaves)):
            pairs.append((a, b))
    return pairs


def _across(pairs: Iterable[tuple[Lane, Lane]]) -> tuple[str, ...]:
    return tuple(sorted({"workers" if a.rank == b.rank else "ranks" for a, b in pairs}, reverse=True))


def judge_tails(report: Report, run: Run, reference: Run, loader: str) -> None:
    """Under `drop_last`, each worker of an evaluation stream drops a short batch of its own."""
    log = run.ranks[0].loaders[loader]
    if log.drop_last and not loader.startswith("train") and all(r.loaders[loader].ended for r in run.ranks):
        ours, single = (
            sum(len(rows) % log.batch_size for rows in _rows(each, loader, 0).values())
            for each in (run, reference)
        )
        if ours > single:
            evidence = (
                f"Each worker drops its last short batch: {ours} rows in all, where one process drops "
                f"{single}."
            )
            report.findings.append(
                Finding("lost", loader, None, evidence, "Pass drop_last=False.", ("workers",))
            )


def judge_stream(report: Report, run: Run, reference: Run, loader: str) -> bool:
    """Return whether lanes yield the same rows."""
    ended = all(rank.loaders[loader].ended for rank in (*run.ranks, *reference.ranks))
    whole = _joined(_rows(reference, loader, 0))
    for epoch in range(len(run.ranks[0].loaders[loader].batches)):
        lanes = _rows(run, loader, epoch)
        seen = _joined(lanes)
        leaf = _identifying_leaf(reference, loader, seen) if ended else None
        if leaf is None:
            if pairs := _copies(lanes, _fixed_leaves(reference, loader)):
                evidence = f"{pairs[0][0]} and {pairs[0][1]} yield the same rows in the same order."
                fix = _SHARD + " If it samples at random, give its generator the 'worker' scope."
                report.findings.append(Finding("unsharded", loader, None, evidence, fix, _across(pairs)))
                return True
            cause = "no part of a row tells which it is" if ended else "it did not end within --batches"
            report.unchecked.append(f"{loader}: whether its shards overlap or lose rows, as {cause}.")
            return False
        expected, got = Counter(_column(whole, leaf)), Counter(_column(seen, leaf))
        lost, extra = (expected - got).total(), (got - expected).total()
        if not lost and not extra:
            continue
        evidence = (
            f"One process yields {len(whole)} rows. In epoch {epoch}, all ranks and workers together "
            f"yield {len(seen)}: {extra} are repeats, and {lost} are missing."
        )
        shares = {lane: Counter(_column(rows, leaf)) for lane, rows in lanes.items()}
        same = [(a, b) for a, b in itertools.combinations(shares, 2) if shares[a] and shares[a] == shares[b]]
        if not lost and len(seen) % len(whole) == 0:
            finding = Finding("unsharded", loader, None, evidence, _SHARD, _across(same))
        else:
            finding = Finding(
                "lost" if lost else "overlap", loader, None, evidence, _SHARE if lost else _SHARD
            )
        report.findings.append(finding)
        return bool(extra)
    return False


def judge_indices(report: Report, run: Run, reference: Run, loader: str) -> None:
    logs, single = [rank.loaders[loader] for rank in run.ranks], reference.ranks[0].loaders[loader]
    if single.indices is None or any(log.indices is None for log in logs):
        report.unchecked.append(
            f"{loader}: whether its shards overlap or lose rows, as its sampler is too long."
        )
        return
    if any(log.length != single.length for log in logs):
        report.unchecked.append(
            f"{loader}: whether its shards overlap, as each rank has a dataset of its own."
        )
        return
    shares = [[index for batch in log.indices or () for index in batch] for log in logs]
    whole = [index for batch in single.indices for index in batch]
    got = Counter(itertools.chain.from_iterable(shares))
    widest = max(map(len, single.indices), default=1)
    # Evening the ranks out may repeat a few rows, and drop_last may leave out one step's.
    padding = (len(logs) - 1) * widest
    dropped = len(logs) * widest if single.drop_last else 0
    if (
        len(logs) > 1
        and len(set(whole)) > len(logs)
        and all(sorted(share) == sorted(shares[0]) for share in shares)
    ):
        evidence = f"Every rank gets the same {len(shares[0])} indices."
        fix = "Leave use_distributed_sampler on, or pass a DistributedSampler."
        report.findings.append(Finding("unsharded", loader, None, evidence, fix, ("ranks",)))
        return
    if len(set(whole)) < len(whole):  # with replacement, only the count is fixed
        lost, extra = max(0, len(whole) - got.total()), 0
    else:
        lost, extra = max(0, len(whole) - len(got)), got.total() - len(got)
    evidence = (
        f"One process gets {len(whole)} indices in an epoch. The ranks together get {got.total()}, "
        f"of which {len(got)} are distinct."
    )
    if lost > dropped or extra > padding:
        report.findings.append(
            Finding("lost" if lost > dropped else "overlap", loader, None, evidence, _SAMPLER, ("ranks",))
        )
