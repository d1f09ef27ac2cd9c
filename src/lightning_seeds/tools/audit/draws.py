"""Judges the draws: whether workers, ranks or epochs repeat each other's, and whether two runs of one seed
differ.

It compares the generators' states and not the samples, so a repeat shows even though the samples differ.
"""

import itertools
from collections.abc import Iterator

from lightning_seeds.tools.audit.records import Draw, Fetch, LoaderLog, Run, WorkerEpoch
from lightning_seeds.tools.audit.report import Reporter
from lightning_seeds.tools.audit.shards import fixed_fields
from lightning_seeds.tools.runs.comparison import ADD_PLUGIN

Draws = dict[WorkerEpoch, list[tuple[Fetch, Draw]]]
_AXES = ("workers", "ranks", "epochs")


def _with_plugin(log: LoaderLog, fix: str) -> str:
    """`fix`, which helps only with the plugin, and the advice to add that if it does not run the loader."""
    return fix if log.seeded else f"{fix} {ADD_PLUGIN}"


def _unseeded_fix(path: str, log: LoaderLog) -> str:
    return f"Remove the scope that is declared for {path}." if log.seeded else ADD_PLUGIN


def _by_path(run: Run, loader: str) -> dict[str, Draws]:
    paths: dict[str, Draws] = {}
    for worker, fetches in run.by_worker(loader).items():
        for fetch in fetches:
            for path, draw in fetch.draws.items():
                paths.setdefault(path, {}).setdefault(worker, []).append((fetch, draw))
    return dict(sorted(paths.items()))


def _axis(a: WorkerEpoch, b: WorkerEpoch) -> str:
    return "epochs" if a.epoch != b.epoch else "ranks" if a.rank != b.rank else "workers"


def _repeats(
    draws: Draws, is_training: bool, lengths: dict[WorkerEpoch, int]
) -> Iterator[tuple[WorkerEpoch, WorkerEpoch]]:
    """Pairs of workers whose generator started from the same state, or came to the same state.

    `lengths` has each worker's number of fetches, including those that did not draw.
    """
    states, is_continuous = {}, {}
    for worker, seen in draws.items():
        first = seen[0][1]
        is_continuous[worker] = seen[-1][1].is_continuous
        if not is_training and len(seen) == 1 and lengths[worker] > 1:
            is_continuous[worker] = False  # each later fetch has reseeded it, and ended in the same state
        states[worker] = {("after", draw.after) for _, draw in seen}
        if is_continuous[worker] and first.before:
            states[worker].add(("before", first.before))
    constant = len(set().union(*states.values())) == 1
    for a, b in itertools.combinations(draws, 2):
        # Code that reseeds in each call shares draws on purpose, as for a mask that is fixed for each file
        # or for validation. That is a fault only if training then draws the same in each epoch or sample.
        meant = not (is_continuous[a] and is_continuous[b]) and not (
            is_training and (constant or a.epoch != b.epoch)
        )
        if states[a] & states[b] and not meant:
            yield a, b


def _stream_numbers(
    workers: list[WorkerEpoch], pairs: list[tuple[WorkerEpoch, WorkerEpoch]]
) -> list[list[int]]:
    """The entry of `Report.streams` for one generator. Workers that repeat each other get the same number."""
    number = {worker: n for n, worker in enumerate(workers)}
    for a, b in pairs:
        low, high = sorted((number[a], number[b]))
        number = {worker: low if n == high else n for worker, n in number.items()}
    dense = {n: i for i, n in enumerate(sorted(set(number.values())))}
    return [[*worker, dense[number[worker]]] for worker in workers]


def _fix(path: str, log: LoaderLog, draws: Draws, across: tuple[str, ...]) -> str:
    latest = [seen[-1][1] for seen in draws.values()]
    if not all(draw.is_continuous for draw in latest):
        return _with_plugin(log, "Remove the fixed seed that the code sets at each call.")
    if (
        latest[0].may_order
        and not path.startswith("global")
        and across != ("epochs",)
        and not latest[0].scope
    ):
        return f"Use SeedCallback(scopes={{{path!r}: 'worker'}})."
    return _unseeded_fix(path, log)


def judge_repeats(tell: Reporter, run: Run, reference: Run, loader: str, rows_overlap: bool) -> None:
    """Report each generator whose draws repeat, unless a scope or a shared shuffle accounts for that."""
    log = run.loaders[loader]
    lengths = {worker: len(fetches) for worker, fetches in run.by_worker(loader).items()}
    for path, draws in _by_path(run, loader).items():
        pairs = list(_repeats(draws, loader.startswith("train"), lengths))
        cells = tell.report.streams.setdefault(loader, {})[path] = _stream_numbers(list(draws), pairs)
        first = next(iter(draws.values()))[0][1]
        scope = log.scopes.get(path) or first.scope
        # These are the axes across which the generator is meant to repeat.
        meant = {"shared": {"workers", "ranks"}, "rank": {"workers"}}.get(scope or "", set())
        if first.may_order and not rows_overlap and not meant:
            only_at_start = all(fetch.number == 0 for seen in draws.values() for fetch, _ in seen)
            if only_at_start:
                meant = {"workers", "ranks"}  # a shuffle before sharding
            elif not path.startswith("global") and not fixed_fields(reference, loader):
                meant = {"workers", "ranks"}
                if any(_axis(*pair) in meant for pair in pairs):
                    tell.unchecked(
                        f"workers or ranks share the draws of {path}, row after row. That is right "
                        "if it only shuffles, and a fault if it also augments."
                    )
        faults = {_axis(*pair): pair for pair in reversed(pairs) if _axis(*pair) not in meant}
        if across := tuple(axis for axis in _AXES if axis in faults):
            a, b = faults[across[0]]
            streams = len({stream for *_, stream in cells})
            evidence = (
                f"Its draws repeat across {', '.join(across)}: {a} and {b} draw the same numbers. "
                f"{len(draws)} combinations of rank, worker and epoch have {streams} distinct "
                f"stream{'s' * (streams > 1)}."
            )
            tell.fault("repeated", evidence, _fix(path, log, draws, across), *across, path=path)


def first_difference(a: Run, b: Run, loader: str) -> str | None:
    """Where the batches of two runs first differ, in words, or None if they are equal."""
    for rank, (ours, theirs) in enumerate(zip(a.ranks, b.ranks, strict=True)):
        epochs = zip(ours.loaders[loader].batches, theirs.loaders[loader].batches, strict=True)
        for epoch, (left, right) in enumerate(epochs):
            for number, (x, y) in enumerate(itertools.zip_longest(left, right)):
                if x != y:
                    return f"batch {number} of rank {rank} in epoch {epoch}"
    return None


def blame_rerun(tell: Reporter, run: Run, rerun: Run, loader: str, where: str) -> None:
    """Two runs of one seed differ from `where` on. Name the generators to blame, or else the likely cause."""
    evidence = f"Two runs with one seed differ from {where} on."
    log, again, is_explained = run.loaders[loader], _by_path(rerun, loader), False
    for path, draws in _by_path(run, loader).items():
        worker, seen = next(iter(draws.items()))
        ours, theirs = seen[0][1], again.get(path, {}).get(worker, seen)[0][1]
        # If the fetch has itself seeded or created the generator, only the state after it shows the seed.
        is_seeded_within = not (ours.is_continuous and ours.before)
        if ours.before != theirs.before or (is_seeded_within and ours.after != theirs.after):
            detail, is_explained = f"{evidence} This generator does not start from the seed.", True
            reseeds = _with_plugin(log, "Remove the code that seeds it at each call.")
            fix = _unseeded_fix(path, log) if ours.is_continuous else reseeds
            tell.fault("unrepeatable", detail, fix, "runs", path=path)
    if is_explained:
        return
    if run.loaders[loader].indices != rerun.loaders[loader].indices:
        detail = f"{evidence} The sampler gives another order."
        fix = "Let the sampler draw from a generator that it holds."
    else:
        unseeded = "" if log.seeded else "default_rng() or Random() with no seed inside a method, "
        detail = (
            f"{evidence} No generator that can be reached explains it: look for {unseeded}the clock, hash(), "
            "or the order of a set."
        )
        fix = "Sort any set that you iterate over, and take random numbers from current_seeds().numpy()."
    tell.fault("unrepeatable", detail, _with_plugin(log, fix), "runs")
