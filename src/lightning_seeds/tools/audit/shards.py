"""Judges the shards: all ranks and workers together must yield what one process does."""

import itertools
from collections import Counter
from collections.abc import Iterable

from lightning_seeds.loading.inspection.fields import Row, tells_rows_apart, values_of
from lightning_seeds.tools.audit.records import Run, WorkerEpoch
from lightning_seeds.tools.audit.report import Reporter

_SHARD = "In __iter__, keep every (world_size * num_workers)-th row, from row rank * num_workers + worker id."
_SHARE = "Shuffle alike everywhere before sharding, and split the whole list: see 'shared' in `scopes`."
_SAMPLER = "Pass shuffle=True in place of the sampler, or let it take indices[rank::world_size]."


def _shards(run: Run, loader: str, epoch: int) -> dict[WorkerEpoch, list[Row]]:
    """The rows that each worker has yielded in one epoch."""
    shards = {worker: fetches for worker, fetches in run.by_worker(loader).items() if worker.epoch == epoch}
    return {worker: [row for fetch in fetches for row in fetch.rows] for worker, fetches in shards.items()}


def fixed_fields(reference: Run, loader: str) -> list[str]:
    """The fields that name the rows, and come in the same sequence in each epoch.

    If there are any, the iterable dataset is seen not to shuffle.
    """
    first, second = reference.rows(loader, 0), reference.rows(loader, 1)
    count = min(len(first), len(second))
    columns = {field: values_of(first[:count], field) for field in (first[0] if count > 1 else ())}
    return [
        field
        for field, values in columns.items()
        if tells_rows_apart(values) and values == values_of(second[:count], field)
    ]


def _field_to_count(reference: Run, loader: str, seen: list[Row]) -> str | None:
    """The field by which the rows of all shards, `seen`, can be counted against those of one process.

    It need not name the rows. Any field will do that varies and has the same values in each epoch, since a
    lost or repeated row changes how often one of them comes. The most varied field shows that best.
    """
    first, second = reference.rows(loader, 0), reference.rows(loader, 1)
    scores = {}
    for field in first[0] if first else ():
        values, now = Counter(values_of(first, field)), set(values_of(seen, field))
        # Sharding may bring in some rows that one process skips. Noise would have far fewer values in common.
        is_steady = values == Counter(values_of(second, field)) and len(now & set(values)) > 0.6 * len(now)
        if is_steady and len(values) > min(2, len(first) - 1):
            scores[field] = now <= set(values), len(values)
    return max(scores, key=scores.__getitem__, default=None)


def _copies(shards: dict[WorkerEpoch, list[Row]], fixed: list[str]) -> list[tuple[WorkerEpoch, WorkerEpoch]]:
    """Pairs of workers that yield the same rows in the same order. This needs no end, so it serves for
    endless datasets.
    """
    pairs = []
    for a, b in itertools.combinations(shards, 2):
        count = min(len(shards[a]), len(shards[b]))
        left, right = shards[a][:count], shards[b][:count]
        varied = len({tuple(row.values()) for row in left}) >= 4
        if varied and (
            left == right or any(values_of(left, field) == values_of(right, field) for field in fixed)
        ):
            pairs.append((a, b))
    return pairs


def _across(pairs: Iterable[tuple[WorkerEpoch, WorkerEpoch]]) -> tuple[str, ...]:
    return tuple(sorted({"workers" if a.rank == b.rank else "ranks" for a, b in pairs}, reverse=True))


def judge_dropped_batches(tell: Reporter, run: Run, reference: Run, loader: str) -> None:
    """Under `drop_last`, each worker of an iterable dataset drops a short batch of its own. In evaluation,
    that is a fault.
    """
    log = run.loaders[loader]
    if log.drop_last and not loader.startswith("train") and run.has_ended(loader):
        ours, single = (
            sum(len(rows) % log.batch_size for rows in _shards(each, loader, 0).values())
            for each in (run, reference)
        )
        if ours > single:
            counts = f"{ours} rows in all, where one process drops {single}."
            evidence = f"Each worker drops its last short batch: {counts}"
            tell.fault("lost", evidence, "Pass drop_last=False.", "workers")


def judge_iterable(tell: Reporter, run: Run, reference: Run, loader: str) -> bool:
    """Judge the shards of an iterable dataset by their rows. Return whether some rows come more than once."""
    ended = run.has_ended(loader) and reference.has_ended(loader)
    whole = reference.rows(loader, 0)
    for epoch in range(len(run.loaders[loader].batches)):
        shards, seen = _shards(run, loader, epoch), run.rows(loader, epoch)
        field = _field_to_count(reference, loader, seen) if ended else None
        if field is None:
            if pairs := _copies(shards, fixed_fields(reference, loader)):
                evidence = f"{pairs[0][0]} and {pairs[0][1]} yield the same rows in the same order."
                fix = _SHARD + " If it samples at random, give its generator the 'worker' scope."
                tell.fault("unsharded", evidence, fix, *_across(pairs))
                return True
            cause = "no field of a row tells which it is" if ended else "it did not end within --batches"
            tell.unchecked(f"whether its shards overlap or lose rows, as {cause}.")
            return False
        expected, got = Counter(values_of(whole, field)), Counter(values_of(seen, field))
        lost, extra = (expected - got).total(), (got - expected).total()
        if not lost and not extra:
            continue
        evidence = (
            f"One process yields {len(whole)} rows. In epoch {epoch}, all ranks and workers together "
            f"yield {len(seen)}: {extra} are repeats, and {lost} are missing."
        )
        shares = {worker: Counter(values_of(rows, field)) for worker, rows in shards.items()}
        same = [(a, b) for a, b in itertools.combinations(shares, 2) if shares[a] and shares[a] == shares[b]]
        if not lost and len(seen) % len(whole) == 0:
            tell.fault("unsharded", evidence, _SHARD, *_across(same))
        else:
            tell.fault("lost" if lost else "overlap", evidence, _SHARE if lost else _SHARD)
        return bool(extra)
    return False


def judge_indices(tell: Reporter, run: Run, reference: Run, loader: str) -> None:
    """Judge the shards of a map-style dataset by the indices of a whole epoch."""
    logs, single = [rank.loaders[loader] for rank in run.ranks], reference.loaders[loader]
    if single.indices is None or any(log.indices is None for log in logs):
        tell.unchecked("whether its shards overlap or lose rows, as its sampler is too long.")
        return
    if any(log.length != single.length for log in logs):
        tell.unchecked("whether its shards overlap, as each rank has a dataset of its own.")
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
        tell.fault("unsharded", evidence, fix, "ranks")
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
        tell.fault("lost" if lost > dropped else "overlap", evidence, _SAMPLER, "ranks")
