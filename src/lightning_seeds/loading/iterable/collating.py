"""Sees whether a fast-forward may leave the collate function out.

It may not if that function draws, since the generators run on through a pass, or if it keeps something from
batch to batch, as one that packs sequences does.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from lightning_seeds.generators import edges, records
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import adapter_for
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.iterable.messages import IterableRequest
from lightning_seeds.loading.sequences import unchanged

_PURE = (default_collate, default_convert, unchanged)
_MOST_ITEMS = 64  # of a container or an array
_MOST_SIGNS = 1024

Sign = Callable[[], object]  # reads one thing that the collate function holds


def is_known_pure(collate_fn: Any) -> bool:
    return any(collate_fn is known for known in _PURE)


def _brief(holder: Any, key: Any) -> object:
    value = holder.get(key)
    return repr(value) if type(value) in (int, float) else id(value)


def _signs(value: Any, seen: set[int], depth: int = 5) -> Iterator[Sign | None]:
    """For all that `value` leads to. None stands for something whose state cannot be read."""
    cls = type(value)
    if id(value) in seen or not depth or adapter_for(cls):
        return
    seen.add(id(value))
    if issubclass(cls, Iterator):
        yield None
    elif issubclass(cls, torch.Tensor) and not value.is_inference():
        yield functools.partial(torch_private.writes_to, value)
    elif issubclass(cls, np.ndarray):
        yield lambda: value.flat[:_MOST_ITEMS].tobytes()
    elif not edges.is_inert(cls):
        found = list(edges.attribute_edges(value))
        if records.size_of(value) is not None:
            yield functools.partial(records.size_of, value)
            found += edges.item_edges(edges.contents(value)) if len(value) <= _MOST_ITEMS else ()
            if not isinstance(value, dict):
                yield lambda: list(map(id, itertools.islice(value, _MOST_ITEMS)))
        if (attributes := edges.instance_dict(value)) is not None:
            yield attributes.__len__
        yield from (functools.partial(_brief, e.holder, e.key) for e in found if e.holder is not None)
        for member in (edges.bound_to(value), *(edge.value for edge in found)):
            yield from _signs(member, seen, depth - 1)


class CollateWatch:
    """For one worker. Its first call is not watched: that may fill caches, and is never left out."""

    def __init__(self, collate_fn: Any) -> None:
        self.matters, self._is_known = False, is_known_pure(collate_fn)
        self._signs: list[Sign] | None = None

    def must_run(self, request: IterableRequest) -> bool:
        """For the batches that `request` passes over."""
        return request.collates and not self._is_known

    def call(
        self, collate_fn: Callable[[Any], Any], rows: Any, number: int, running: Iterable[GeneratorRef]
    ) -> Any:
        """Collate the pass's batch `number`. `running` are the generators that no batch restarts."""
        if self.matters or self._is_known or not number:
            return collate_fn(rows)
        if self._signs is None:
            found = list(itertools.islice(_signs(collate_fn, set()), _MOST_SIGNS))
            self._signs, self.matters = list(filter(None, found)), None in found or len(found) == _MOST_SIGNS
            self._first = [sign() for sign in self._signs]
        activity = Activity(running)
        batch = collate_fn(rows)
        self.matters |= bool(activity.moved()) or [sign() for sign in self._signs] != self._first
        return batch
