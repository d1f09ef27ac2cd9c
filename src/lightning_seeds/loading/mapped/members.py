"""Follows an index through Subset and ConcatDataset, so a sample reseeds only its own member's generators."""

import bisect
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from lightning_seeds.loading.sequences import position_of


class Members:
    """The datasets at the leaves, by path. A subclass may draw for itself, so it counts as a leaf."""

    def __init__(self, dataset: Any) -> None:
        self._root = dataset
        self._numbers: dict[int, int] = {}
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

    def number(self, index: Any) -> int | None:
        """Which leaf serves `index`, or None if that cannot be told."""
        node = self._root
        while (kind := type(node)) is Subset or kind is ConcatDataset:
            if (index := position_of(index, len(node))) is None:
                return None
            if kind is Subset:
                node, index = node.dataset, node.indices[index]
            else:
                member = bisect.bisect_right(node.cumulative_sizes, index)
                node, index = node.datasets[member], index - (member and node.cumulative_sizes[member - 1])
        return self._numbers.get(id(node))


def fetches_batches(dataset: Any) -> bool:
    """Whether the user's dataset has a `__getitems__` that a loader would reach."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if isinstance(dataset, Subset) and type(dataset).__getitems__ is Subset.__getitems__:
        return fetches_batches(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))
