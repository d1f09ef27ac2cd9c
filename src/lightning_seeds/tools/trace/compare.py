"""Compares one step of two traces, A and B, and names the earliest cause of a difference.

The runs may have had different layouts, so a step is compared by its samples, whichever rank and batch had
them.
"""

import collections
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from lightning_seeds.tools.trace.format import Batch, Part, Step
from lightning_seeds.tools.trace.reading import Ranks

Cause = Literal["order", "data", "draws", "weights"]
# Under another layout a step's loss is a mean over other batches, so it may differ by this share.
_ROUNDING = 1e-4
OTHER_START = "the weights differ before this step"


class Sample(NamedTuple):
    """One sample of a step. `key` is its index, if known. `digest` is None if the step's data was not
    digested.
    """

    key: Any
    digest: str | None
    rank: int


@dataclass(frozen=True)
class Mismatch:
    """How a step differs. `rank` is the first of trace A that shows it."""

    cause: Cause
    what: str
    rank: int = 0
    loader: str | None = None
    indices: list[Any] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)
    generators: list[str] = field(default_factory=list)


class Side:
    """One step of one trace, with the batches of all its ranks."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, (self.start, self.step) = ranks, ranks[0]
        # Model-parallel ranks share a batch, so only the first of each data-parallel rank counts.
        steps = {start.data_rank: step for start, step in reversed(ranks)}
        self.batches = [(rank, batch) for rank, step in sorted(steps.items()) for batch in step.batches]
        self.loaders = sorted({name for _, batch in self.batches for name in batch.parts})
        self.layout = [(rank, _size(batch)) for rank, batch in self.batches]
        self._samples: dict[str, list[Sample]] = {}

    def parts(self, loader: str) -> list[tuple[int, Part]]:
        return [(rank, batch.parts[loader]) for rank, batch in self.batches if loader in batch.parts]

    def has_indices(self, loader: str) -> bool:
        return all(part.indices is not None for _, part in self.parts(loader))

    def has_data(self, loader: str) -> bool:
        return all(part.data is not None for _, part in self.parts(loader))

    def samples(self, loader: str) -> list[Sample]:
        if loader not in self._samples:
            self._samples[loader] = [
                each for rank, part in self.parts(loader) for each in _samples(rank, part)
            ]
        return self._samples[loader]

    def sums(self, loader: str, kind: Literal["fields", "whole"]) -> dict[str, int]:
        """For each field, the sum of its checksums over the step. For "fields", it does not depend on the
        layout.
        """
        totals: dict[str, int] = {}
        for _, part in self.parts(loader):
            for path, value in getattr(part.data, kind).items():
                totals[path] = (totals.get(path, 0) + value) % 2**32
        return totals

    @property
    def loss(self) -> float | None:
        """The mean loss over the step's samples."""
        sized = zip(self.layout, self.batches, strict=True)
        known = [
            (size or 1, sum(map(float, batch.losses))) for (_, size), (_, batch) in sized if batch.losses
        ]
        return sum(size * loss for size, loss in known) / sum(size for size, _ in known) if known else None


def _samples(rank: int, part: Part) -> Iterator[Sample]:
    digests: list[Any] = part.data.samples.split() if part.data else [None] * len(part.indices or ())
    indices = part.indices or [None] * len(digests)
    return map(Sample, indices, digests, itertools.repeat(rank))


def _size(batch: Batch) -> int | None:
    """The number of samples that the batch's first loader gave, if that is known."""
    part = next(iter(batch.parts.values()), Part())
    return len(part.indices or (part.data.samples.split() if part.data else ())) or None


def _surplus(ours: list[Sample], theirs: list[Sample], key: Callable[[Sample], Any]) -> list[Sample]:
    """The samples of `ours` for which `theirs` has no match. Each of theirs can match only once."""
    counts, result = dict(collections.Counter(map(key, theirs))), []
    for sample, name in zip(ours, map(key, ours), strict=True):
        if counts.get(name):
            counts[name] -= 1
        else:
            result.append(sample)
    return result


def _other_fields(a: Side, b: Side, loader: str) -> list[str]:
    """The fields that differ. One with no row for each sample is compared only under the same layout."""
    ours, theirs = a.sums(loader, "fields"), b.sums(loader, "fields")
    paths = ours.keys() & theirs.keys()
    if a.layout == b.layout:
        ours, theirs = ours | a.sums(loader, "whole"), theirs | b.sums(loader, "whole")
        paths = ours.keys() | theirs.keys()
    return sorted(path for path in paths if ours.get(path) != theirs.get(path))


def _order(a: Side, b: Side, loader: str, key: Callable[[Sample], Any]) -> Mismatch | None:
    ours, theirs = a.samples(loader), b.samples(loader)
    if (extra := _surplus(ours, theirs, key)) or len(ours) != len(theirs):
        what = f"A has {len(ours)} samples and B {len(theirs)}, and they share {len(ours) - len(extra)}"
    elif a.layout == b.layout and (
        extra := [x for x, y in zip(ours, theirs, strict=True) if key(x) != key(y)]
    ):
        what = "the same samples are in other places of the step"
    else:
        return None
    indices = [sample.key for sample in extra if sample.key is not None]
    return Mismatch("order", what, extra[0].rank if extra else 0, loader, indices)


def _data(a: Side, b: Side, loader: str, *, by_index: bool) -> Mismatch | None:
    ours = a.samples(loader)
    changed = _surplus(ours, b.samples(loader), lambda sample: sample[:2] if by_index else sample.digest)
    fields = _other_fields(a, b, loader) if by_index or a.has_indices(loader) == b.has_indices(loader) else []
    if not (changed or fields):
        return None
    what = (
        f"other values in {len(changed)} of its {len(ours)} samples"
        if changed
        else "the batch has other values, in a field that cannot be told apart by sample"
    )
    keys = {sample.key for sample in changed or ours if by_index} - {None}
    indices = sorted(keys, key=lambda index: (type(index) is str, index))
    return Mismatch("data", what, changed[0].rank if changed else 0, loader, indices, fields)


def _without_indices(
    a: Side, b: Side, loader: str, is_elsewhere: Callable[[str, set[Any]], bool]
) -> Mismatch | None:
    """Tell other samples from other values, for a loader that shows no indices.

    The cause is the order if B has the missing samples at another step. Otherwise the samples count as the
    same ones, with other values, if an id or a label is equal.
    """
    order, data = _order(a, b, loader, lambda sample: sample.digest), _data(a, b, loader, by_index=False)
    ours, theirs = a.samples(loader), b.samples(loader)
    missing = {sample.digest for sample in _surplus(ours, theirs, lambda sample: sample.digest)}
    if not (order and data and missing) or len(ours) != len(theirs) or is_elsewhere(loader, missing):
        return order or data
    fields = a.sums(loader, "fields").keys()
    labels = {path for _, part in a.parts(loader) if part.data for path in part.data.labels} or set(fields)
    return data if len(fields) < 2 or labels - set(data.fields) else order


def _inputs(a: Side, b: Side, is_elsewhere: Callable[[str, set[Any]], bool]) -> Iterator[Mismatch | None]:
    """Compare what each loader gave."""
    if a.loaders != b.loaders:
        yield Mismatch("order", f"A has the loaders {a.loaders} and B {b.loaders}")
        return
    for loader in a.loaders:
        has_data = a.has_data(loader) and b.has_data(loader)
        if a.has_indices(loader) and b.has_indices(loader):
            yield _order(a, b, loader, lambda sample: sample.key)
            yield _data(a, b, loader, by_index=True) if has_data else None
        elif has_data:
            yield _without_indices(a, b, loader, is_elsewhere)


def _draws(a: Side, b: Side) -> Mismatch | None:
    ours, theirs = ([(rank, batch.draws) for rank, batch in side.batches] for side in (a, b))
    if len(ours) != len(theirs):
        paths = sorted({path for _, draws in ours + theirs for path in draws})
        what = "the model draws for each batch, and the step has other batches"
        return Mismatch("draws", what, generators=paths) if paths else None
    for (rank, x), (_, y) in zip(ours, theirs, strict=True):
        if x != y:
            paths = sorted(path for path in {**x, **y} if x.get(path) != y.get(path))
            what = "the batch is the same, and the model drew other numbers"
            return Mismatch("draws", what, rank, generators=paths)
    return None


def _have_other_losses(a: Side, b: Side) -> bool:
    if a.layout == b.layout:
        return [batch.losses for _, batch in a.batches] != [batch.losses for _, batch in b.batches]
    ours, theirs = a.loss, b.loss
    if ours is None or theirs is None or repr(ours) == repr(theirs):  # by `repr`, two NaNs are equal
        return False
    return not math.isclose(ours, theirs, rel_tol=_ROUNDING)


def _weights(a: Side, b: Side, before: tuple[str | None, str | None]) -> Mismatch | None:
    found = _outcome(a, b)
    # A step's digest is taken before the module's `on_train_batch_end`, which may move a teacher. It cannot
    # be held against the first digest of a resumed run, unless this step shows a difference too.
    both_start = a.start.step == b.start.step == a.step.step
    if None not in before and before[0] != before[1] and (found or both_start):
        return Mismatch("weights", OTHER_START)
    return found


def _outcome(a: Side, b: Side) -> Mismatch | None:
    if _have_other_losses(a, b):
        return Mismatch("weights", "equal inputs give another loss")
    for (start, ours), (_, theirs) in zip(a.ranks, b.ranks, strict=False):
        if None not in (ours.weights, theirs.weights) and ours.weights != theirs.weights:
            return Mismatch("weights", "equal inputs and an equal loss give another update", start.data_rank)
    return None


def _records(ranks: Ranks) -> list[tuple[int, Step]]:
    return [(start.data_rank, step) for start, step in ranks]


def mismatch(
    ours: Ranks,
    theirs: Ranks,
    before: tuple[str | None, str | None],
    is_elsewhere: Callable[[str, set[Any]], bool],
) -> Mismatch | None:
    """The earliest cause. `before` has each side's weights before the step, where they are known.

    `is_elsewhere(loader, digests)` says whether B has any such sample at another step.
    """
    if before[0] == before[1] and _records(ours) == _records(theirs):
        return None  # This is the usual case, and far cheaper to see.
    a, b = Side(ours), Side(theirs)
    inputs = [found for found in _inputs(a, b, is_elsewhere) if found]
    earliest = min(inputs, key=lambda found: found.cause != "order", default=None)
    return earliest or _draws(a, b) or _weights(a, b, before)
