"""Works out which member of a `ConcatDataset` an index leads to.

A dataset may be joined from thousands of members that each hold a generator. A sample comes from one of them,
so only that member's generators need its seeds.
"""

import bisect
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from lightning_seeds.loading.sequences import position_of

_JOINS = (Subset, ConcatDataset)


class Route(NamedTuple):
    """Where an index leads."""

    leaf: int | None = None  # its number in `Members.leaves`, or None if it could be any of them
    member: int | None = None  # a key of `Members.within`, if the leaf is a ConcatDataset subclass


def _reads_like_concat(dataset: Any) -> bool:
    """Whether torch's own code reads it. A subclass that overrides that code may read any member."""
    return (
        issubclass(type(dataset), ConcatDataset)
        and type(dataset).__getitem__ is ConcatDataset.__getitem__
        and not hasattr(type(dataset), "__getitems__")
        and "cumulative_sizes" in vars(dataset)
        and type(vars(dataset).get("datasets")) in (list, tuple)  # Another kind may open a member when asked.
    )


def _reads_like_subset(dataset: Any) -> bool:
    cls = type(dataset)
    return issubclass(cls, Subset) and cls.__getitem__ is Subset.__getitem__ and not _has_own_batches(cls)


def _has_own_batches(cls: type[Subset[Any]]) -> bool:
    return cls.__getitems__ is not Subset.__getitems__


def _step_into(dataset: Subset[Any] | ConcatDataset[Any], index: Any) -> tuple[Any, Any, str]:
    """The dataset that has `index`, the index there, and the path to it. The index is None if none has it."""
    size = len(dataset) if isinstance(dataset, Subset) else dataset.cumulative_sizes[-1]
    if (position := position_of(index, size)) is None:
        return dataset, None, ""
    if isinstance(dataset, Subset):
        return dataset.dataset, dataset.indices[position], ".dataset"
    ends = dataset.cumulative_sizes
    member = bisect.bisect_right(ends, position)
    return dataset.datasets[member], position - (ends[member - 1] if member else 0), f".datasets[{member}]"


class Members:
    """Takes a dataset apart at each `Subset` and `ConcatDataset`. What remains are the `leaves`, by path.

    Each leaf is searched for generators by itself. A subclass of those two classes is one leaf, because the
    paths from a search of the whole subclass are part of its generators' seeds. Under `sample_ids` those
    paths do not count, and `opens_subclasses` takes apart each subclass that torch's own code reads.
    """

    def __init__(self, dataset: Any, *, opens_subclasses: bool = False) -> None:
        self._root = dataset
        self._numbers: dict[int, int] = {}  # of the leaves, by their ids
        self.leaves: dict[str, Any] = {}
        pending = [("dataset", dataset)]
        while pending:
            path, node = pending.pop()
            if type(node) is Subset or (opens_subclasses and _reads_like_subset(node)):
                pending.append((f"{path}.dataset", node.dataset))
            elif type(node) is ConcatDataset or (opens_subclasses and _reads_like_concat(node)):
                pending += reversed([(f"{path}.datasets[{i}]", m) for i, m in enumerate(node.datasets)])
            elif id(node) not in self._numbers:
                self._numbers[id(node)] = len(self.leaves)
                self.leaves[path] = node
        self._subclasses = {id(leaf): path for path, leaf in self.leaves.items() if _reads_like_concat(leaf)}
        # The innermost members of those subclasses that an index has led to, by id, each with its path.
        self.within: dict[int, tuple[str, Any]] = {}

    def keep_whole(self, subclass: Any) -> None:
        """From now on, an index leads to this leaf and no further."""
        self._subclasses.pop(id(subclass), None)

    def routes(self, indices: list[Any]) -> list[Route]:
        if len(self.leaves) == 1 and not self._subclasses:
            return [Route(0)] * len(indices)
        return list(map(self.route, indices))

    def locate(self, index: Any) -> tuple[Any, Any]:
        """The leaf that `index` leads to, and the index there. That is None if it cannot be followed."""
        node: Any = self._root
        while id(node) not in self._numbers and index is not None:
            node, index, _ = _step_into(node, index) if isinstance(node, _JOINS) else (node, None, "")
        return node, index

    def route(self, index: Any) -> Route:
        node, index = self.locate(index)
        leaf = None if index is None else self._numbers[id(node)]
        if leaf is None or (path := self._subclasses.get(id(node))) is None:
            return Route(leaf)
        while (type(node) is Subset or _reads_like_concat(node)) and index is not None:
            node, index, step = _step_into(node, index)
            path += step
        if index is None:
            return Route(leaf)
        self.within[id(node)] = path, node
        return Route(leaf, id(node))


def fetches_batches(dataset: Any) -> bool:
    """Whether the user's dataset has a `__getitems__` that a loader would reach."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if isinstance(dataset, Subset) and not _has_own_batches(type(dataset)):
        return fetches_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))
