"""Puts what `predict` returns into the order that it has without logical ranks."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

OUT_OF_ORDER = (
    "predict returns a batch for each logical rank, whose samples lie {0} apart, and its outputs are not "
    "plain rows that could be put back in order. To match them with the samples, return each sample's index "
    "too, or predict with a Trainer that has no logical_ranks."
)


class _NoRows(Exception):
    pass


def _undealt(parts: list[Any], sizes: list[int]) -> list[Any]:
    """One round's outputs, with their rows taken from each in turn, and cut to the same sizes again."""
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise _NoRows
    if first is None:
        return parts
    if isinstance(first, Mapping) and all(part.keys() == first.keys() for part in parts):
        columns = {key: _undealt([part[key] for part in parts], sizes) for key in first}
        if type(first) is dict:
            return [{key: column[n] for key, column in columns.items()} for n in range(len(parts))]
    if isinstance(first, (tuple, list)) and first and all(len(part) == len(first) for part in parts):
        try:
            rows = zip(*(_undealt(list(column), sizes) for column in zip(*parts, strict=True)), strict=True)
            return [getattr(type(first), "_make", type(first))(row) for row in rows]
        except _NoRows:
            pass  # it has an item for each sample, if anything
    is_array = isinstance(first, (torch.Tensor, np.ndarray))
    if not (type(first) in (tuple, list) or (is_array and first.ndim)) or list(map(len, parts)) != sizes:
        raise _NoRows
    if is_array and any(part.shape[1:] != first.shape[1:] for part in parts):
        raise _NoRows
    join: Any = torch.stack if isinstance(first, torch.Tensor) else np.stack if is_array else type(first)
    items = iter([part[row] for row in range(sizes[0]) for part in parts if row < len(part)])
    return [join([next(items) for _ in range(size)]) for size in sizes]


def in_order(outputs: list[Any], sizes: list[int], plays: int) -> list[Any] | None:
    """`outputs` has one loader's, and `sizes` counts the samples of each. None if they are not by sample."""
    result: list[Any] = []
    for start in range(0, len(outputs), plays):
        parts = outputs[start : start + plays]
        counts = sizes[start : start + len(parts)]
        try:
            result += parts if len(parts) == 1 or counts[0] == 1 else _undealt(parts, counts)
        except _NoRows:
            return None
    return result
