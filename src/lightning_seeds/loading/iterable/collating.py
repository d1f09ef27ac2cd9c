"""Sees whether a fast-forward may leave the collate function out.

It may not if that function draws, since the generators run on through a pass, or if it keeps something from
batch to batch, as one that packs sequences does.
"""

import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from lightning_seeds.generators import edges
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.loading.iterable.messages import IterableRequest
from lightning_seeds.loading.sequences import unchanged

_PURE = (default_collate, default_convert, unchanged)
_MOST = 32  # items of a container, or elements of an array, that are read
_FIRST_CALLS = 8  # after these, the attributes are compared at each power of two


def is_known_pure(collate_fn: Any) -> bool:
    return any(collate_fn is known for known in _PURE)


def _signs(value: Any, depth: int = 4) -> Iterator[object]:
    """What `value` holds in its attributes and closures, briefly."""
    if type(value) in (int, float, bool, str, type(None)):
        yield repr(value)
    elif isinstance(value, (np.ndarray, torch.Tensor)):
        yield id(value), repr(value.reshape(-1)[:_MOST].tolist())
    elif not depth or edges.is_inert(type(value)) or isinstance(value, torch.utils.data.IterableDataset):
        return
    elif isinstance(value, (dict, *edges.SEQUENCES)):
        yield len(value)
        for item in itertools.islice(value.values() if isinstance(value, dict) else value, _MOST):
            yield from _signs(item, depth - 1)
    else:
        namespace = value.__globals__ if type(value) is types.FunctionType else None
        held = [
            e.value for e in edges.attribute_edges(value) if namespace is None or e.holder is not namespace
        ]
        for member in (edges.bound_to(value), *held):
            yield from _signs(member, depth - 1)


class CollateWatch:
    """For one worker. Its first call is not watched: that may fill caches, and is never left out."""

    def __init__(self, collate_fn: Any) -> None:
        self.matters, self._is_known = False, is_known_pure(collate_fn)

    def must_run(self, request: IterableRequest) -> bool:
        """For the batches that `request` passes over."""
        return request.collates and not self._is_known

    def call(
        self, collate_fn: Callable[[Any], Any], rows: Any, number: int, running: Iterable[GeneratorRef]
    ) -> Any:
        """Collate the pass's batch `number`. `running` are the generators that no batch restarts."""
        if self.matters or self._is_known or not number:
            return collate_fn(rows)
        is_compared = number < _FIRST_CALLS or number.bit_count() == 1
        activity, before = Activity(running), list(_signs(collate_fn)) if is_compared else []
        batch = collate_fn(rows)
        self.matters = bool(activity.moved()) or (is_compared and before != list(_signs(collate_fn)))
        return batch
