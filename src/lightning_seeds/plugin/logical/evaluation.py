"""Validation, test and predict on a device that runs several logical ranks.

No gradients are summed here, so Lightning takes each logical rank's batch as an ordinary one. Each then has a
`batch_idx` of its own, by which a step or a writer may name its files.

The logical ranks take alternate samples. With two of them, one device returns the batches [0, 2, 4] and [1,
3, 5] where a plain run returns [0, 1, 2] and [3, 4, 5]. Users match predictions to samples by position, so
the rows are moved back.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from lightning_seeds.errors import with_cause
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.torch_private import is_saved_buffer
from lightning_seeds.plugin.checks.replicas import checksum, is_plain
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.lightning_private import steps
from lightning_seeds.plugin.logical.layout import REAL_RANKS

OUT_OF_ORDER = (
    "predict returns a batch for each logical rank, whose samples lie {0} apart, and its outputs are not "
    "plain rows that could be put back in order. To match them with the samples, return each sample's index "
    "too, or predict with a Trainer that has no logical_ranks."
)


class _NoRows(Exception):
    """The outputs do not clearly have one row for each sample, so they cannot be reordered."""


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


_MOVES_BUFFER = (
    "Validation changes the buffer {}, and a device now validates for several ranks. If it does so from the "
    "batches, as a quantisation observer does, the run depends on the number of devices. Switch that off in "
    f"on_validation_start. {REAL_RANKS}"
)


class LogicalEvaluation:
    """Does nothing where each device runs one rank."""

    def __init__(self, session: SessionCore) -> None:
        self._trainer, self._layout, self._warn = session.trainer, session.layout, session.warn
        self._runs = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wraps an evaluation. It scales the sanity check, and warns if an early one changes a buffer."""
        is_watched = self._layout.ranks_per_device > 1 and self._trainer.state.fn == "fit" and self._runs < 2
        self._runs += 1
        before = self._saved_buffers() if is_watched else {}
        with steps.scaled_sanity_check(self._trainer, self._layout.ranks_per_device):
            yield
        for name, now in self._saved_buffers().items() if is_watched else ():
            if before.get(name, now) != now:
                self._warn(with_cause(_MOVES_BUFFER.format(name), "validation changes a buffer"))

    def _saved_buffers(self) -> dict[str, bytes]:
        """A checksum of each buffer that a checkpoint would hold."""
        return {
            f"{path}.{name}": checksum(buffer)
            for path, owner in self._trainer.lightning_module.named_modules(prefix="self")
            for name, buffer in owner.named_buffers(recurse=False)
            if is_plain(buffer) and buffer.numel() and is_saved_buffer(owner, name)
        }

    def in_order(self, outputs: Any, readers: list[Reader]) -> Any:
        """Put the rows that `predict` returns into the order that they have without logical ranks.

        `outputs` is a list of each batch's output, or one such list for each loader.
        """
        if not outputs or self._layout.ranks_per_device == 1:
            return outputs
        lists = [outputs] if len(readers) == 1 else outputs
        ordered = [self._ordered(own, reader) for own, reader in zip(lists, readers, strict=True)]
        return ordered[0] if len(readers) == 1 else ordered

    def _ordered(self, outputs: list[Any], reader: Reader) -> list[Any]:
        if reader.order is None or not reader.order.splits_batches:
            return outputs
        sizes = list(map(len, reader.order.predicted_indices))
        if (ordered := in_order(outputs, sizes, reader.loader_id.ranks_per_device)) is None:
            self._warn(OUT_OF_ORDER.format(self._layout.size))
        return outputs if ordered is None else ordered
