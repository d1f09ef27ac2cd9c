"""Puts what `predict` returns into the order that it has without logical ranks.

The logical ranks take alternate samples. With two of them, one device returns the batches [0, 2, 4] and [1,
3, 5] where a plain run returns [0, 1, 2] and [3, 4, 5]. Users match predictions to samples by position, so
the rows are moved back.
"""

import contextlib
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
    """The outputs do not clearly have one row for each sample, so they cannot be reordered."""

    pass


def _interleaved(parts: list[Any], sizes: list[int]) -> list[Any]:
    """Reorder the outputs of one batch from each logical rank, which have `sizes` samples.

    One row is taken from each part, then the next from each, and the result is cut to the same sizes again.
    """
    first = parts[0]
    if any(type(part) is not type(first) for part in parts):
        raise _NoRows
    if first is None:
        return parts
    if isinstance(first, Mapping) and all(part.keys() == first.keys() for part in parts):
        columns = {key: _interleaved([part[key] for part in parts], sizes) for key in first}
        if type(first) is dict:
            return [{key: column[n] for key, column in columns.items()} for n in range(len(parts))]
    if not isinstance(first, (tuple, list)):
        return _by_sample(parts, sizes)
    # A list or a tuple has an item either for each of the model's outputs or for each sample. If both
    # readings fit, a guess could mix the rows up, so neither is used.
    readings = []
    for read in (_by_output, _by_sample):
        with contextlib.suppress(_NoRows):
            readings.append(read(parts, sizes))
    if len(readings) != 1:
        raise _NoRows
    return readings[0]


def _by_output(parts: list[Any], sizes: list[int]) -> list[Any]:
    """Read each part as several outputs, such as `(logits, labels)`, and reorder each output."""
    first = parts[0]
    if not first or any(len(part) != len(first) for part in parts):
        raise _NoRows
    rows = zip(*(_interleaved(list(column), sizes) for column in zip(*parts, strict=True)), strict=True)
    return [getattr(type(first), "_make", type(first))(row) for row in rows]


def _has_samples(part: Any) -> bool:
    """Whether the items of `part` can be samples, which are all of one kind.

    A tuple counts only if it holds strings or numbers, as `default_collate` passes file names on.
    """
    if isinstance(part, (torch.Tensor, np.ndarray)):
        return part.ndim > 0
    if type(part) is tuple:
        return all(isinstance(item, (str, bytes, int, float)) for item in part)
    return type(part) is list and len({(type(item), getattr(item, "ndim", 0)) for item in part}) == 1


def _by_sample(parts: list[Any], sizes: list[int]) -> list[Any]:
    """Read each part as having one item for each sample, and reorder the items."""
    first, is_array = parts[0], isinstance(parts[0], (torch.Tensor, np.ndarray))
    if not all(map(_has_samples, parts)) or list(map(len, parts)) != sizes:
        raise _NoRows
    if is_array and any(part.shape[1:] != first.shape[1:] for part in parts):
        raise _NoRows
    join: Any = torch.stack if isinstance(first, torch.Tensor) else np.stack if is_array else type(first)
    items = iter([part[row] for row in range(sizes[0]) for part in parts if row < len(part)])
    return [join([next(items) for _ in range(size)]) for size in sizes]


def in_order(outputs: list[Any], sizes: list[int], ranks_per_device: int) -> list[Any] | None:
    """Reorder one loader's outputs, whose batches had `sizes` samples. None if they have no clear rows."""
    result: list[Any] = []
    for start in range(0, len(outputs), ranks_per_device):
        parts = outputs[start : start + ranks_per_device]
        counts = sizes[start : start + len(parts)]
        try:
            result += parts if len(parts) == 1 or counts[0] == 1 else _interleaved(parts, counts)
        except _NoRows:
            return None
    return result
