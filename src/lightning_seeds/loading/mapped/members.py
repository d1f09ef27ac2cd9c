"""Works out which member of a `ConcatDataset` an index leads to.

A dataset may be joined from thousands of members that each hold a generator. A sample comes from one of them,
so only that member's generators need its seeds.
"""

import bisect
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from lightning_seeds.loading.sequences import position_of


class Route(NamedTuple):
    """Where an index leads."""

    leaf: int | None = None  # its number in `Members.leaves`, or None if it could be any of them
    member: int | None = None  # its place in that leaf's `datasets`, if the leaf is a ConcatDataset subclass
    identity: int | None = None  # that member's id, so that the route differs if another takes its place


def _reads_like_concat(dataset: Any) -> bool:
    """Whether torch's own code reads it. A subclass that overrides that code may read any member."""
    return (
        issubclass(type(dataset), ConcatDataset)
        and type(dataset).__getitem__ is ConcatDataset.__getitem__
        and not hasattr(type(dataset), "__getitems__")
        and {"datasets", "cumulative_sizes"} <= vars(dataset).keys()
    )


def _locate(dataset: ConcatDataset[Any], index: Any) -> tuple[int | None, int | None]:
    """The number of the member that has `index`, and the index within it. Both are None if none has it."""
    ends = dataset.cumulative_sizes
    if (position := position_of(index, ends[-1])) is None:
        return None, None
    member = bisect.bisect_right(ends, position)
    return member, position - (ends[member - 1] if member else 0)


class Members:
    """Takes a dataset apart at each `Subset` and `ConcatDataset`. What remains are the `leaves`, by path.

    Each leaf is searched for generators by itself. A subclass of those two classes is one leaf, because the
    paths from a search of the whole subclass are part of its generators' seeds.
    """

    def __init__(self, dataset: Any) -> None:
        self._root = dataset
        self._numbers: dict[int, int] = {}  # of the leaves, by their ids
        self.leaves: dict[str, Any] = {}
        pending = [("dataset", dataset)]
        while pending:
            path, node = pending.pop()
            if type(node) is Subset:
                pending.append((f"{path}.dataset", node.dataset))
            elif type(node) is ConcatDataset:
                pending += reversed([(f"{path}.datasets[{i}]", m) for i, m in enumerate(node.datasets)])
            elif id(node) not in self._numbers:
                self._numbers[id(node)] = len(self.leaves)
                self.leaves[path] = node
        self._subclasses = {id(leaf) for leaf in self.leaves.values() if _reads_like_concat(leaf)}

    def routes(self, indices: list[Any]) -> list[Route]:
        if len(self.leaves) == 1 and not self._subclasses:
            return [Route(0)] * len(indices)
        return list(map(self.route, indices))

    def route(self, index: Any) -> Route:
        """Follow `index` as the dataset's `__getitem__` will."""
        node: Any = self._root
        while type(node) in (Subset, ConcatDataset):
            if isinstance(node, Subset):
                if (position := position_of(index, len(node))) is None:
                    return Route()
                node, index = node.dataset, node.indices[position]
            else:
                member, index = _locate(node, index)
                if member is None:
                    return Route()
                node = node.datasets[member]
        leaf = self._numbers.get(id(node))
        if id(node) in self._subclasses and (member := _locate(node, index)[0]) is not None:
            return Route(leaf, member, id(node.datasets[member]))
        return Route(leaf)


def fetches_batches(dataset: Any) -> bool:
    """Whether the user's dataset has a `__getitems__` that a loader would reach."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        return fetches_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))
