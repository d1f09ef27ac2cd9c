"""Quick looks at containers that are too large to walk item by item."""

import gc
import itertools
from typing import Any

import numpy as np

from lightning_seeds.generators.edges import is_inert

PROBES = 256
_MOST_VALUES = 2_000_000
_MOST_LEVELS = 8


def is_plain_data(items: Any) -> bool:
    """Whether `items` provably holds only numbers, text, arrays and built-in containers of those.

    It reads a whole level of nesting at a time, in C, and gives up with False.
    """
    level = [items]
    for _ in range(_MOST_LEVELS):
        if sum(map(len, level)) > _MOST_VALUES:
            return False
        level = gc.get_referents(*level)
        kinds = set(map(type, level))
        if np.ndarray in kinds and any(type(v) is np.ndarray and v.dtype == object for v in level):
            return False
        nested = {kind for kind in kinds if kind is not np.ndarray and not is_inert(kind)}
        if not nested:
            return True
        if not all(kind in (list, dict, set) or issubclass(kind, tuple) for kind in nested):
            return False
        level = [value for value in level if type(value) in nested]
    return False


def probes(items: Any) -> list[Any]:
    """Evenly spaced items."""
    stride = max(1, len(items) // PROBES)
    if isinstance(items, (list, tuple)):
        return [*items[::stride], items[-1]]
    return list(itertools.islice(items.values() if isinstance(items, dict) else items, 0, None, stride))
