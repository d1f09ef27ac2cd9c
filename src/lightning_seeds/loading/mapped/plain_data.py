"""Reads datasets that run none of the user's code, such as tensors, arrays and lists of numbers.

They draw nothing, so they need no seeds, and a whole batch can be read in one call. Their samples are so
cheap that seeding each one would take longer than reading it.
"""

import contextlib
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_seeds.generators.records import are_values

_ARRAYS = (torch.Tensor, np.ndarray, range)
_STORES = (*_ARRAYS, list, tuple)


def is_plain(dataset: Any) -> bool:
    """Whether indexing it runs only code of Python, NumPy and torch."""
    cls = type(dataset)
    if cls not in (Subset, ConcatDataset, TensorDataset):
        return cls in _STORES
    if cls.__getitem__.__module__ != cls.__module__:  # other code has replaced that method
        return False
    if cls is Subset:
        return type(dataset.indices) in _STORES and is_plain(dataset.dataset)
    return all(map(is_plain, dataset.datasets if cls is ConcatDataset else dataset.tensors))


def _rows(dataset: Any, indices: Sequence[int]) -> Sequence[Any]:
    """The same as `[dataset[i] for i in indices]`, with most of the work done in C."""
    cls = type(dataset)
    if cls is Subset and list not in map(type, indices):  # a Subset takes a list for a whole batch
        return _rows(dataset.dataset, _rows(dataset.indices, indices))
    if cls is TensorDataset and dataset.tensors:
        return list(zip(*(_rows(tensor, indices) for tensor in dataset.tensors), strict=True))
    return operator.itemgetter(*indices)(dataset) if len(indices) > 1 else [dataset[i] for i in indices]


def rows_of(dataset: Any, indices: list[Any]) -> list[Any] | None:
    """The rows of a plain dataset, or None if they hold objects whose code may run as they are collated."""
    rows = list(_rows(dataset, indices))
    return rows if are_values(rows) else None


def _is_dense(tensor: object) -> bool:
    """Whether `index_select` gives the same tensor for it as stacking its rows would."""
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_quantized)


def collated(dataset: Any, indices: list[Any]) -> Any:
    """The batch that torch's collate function would give, or None unless the dataset is made of tensors."""
    subsets = []
    while type(dataset) is Subset:
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    if not all(map(_is_dense, tensors)) or list in map(type, indices):
        return None
    for chosen in subsets:
        indices = list(_rows(chosen, indices))
    if set(map(type, indices)) <= {int, np.int64} and indices:
        positions = torch.from_numpy(np.array(indices, np.int64))
        with contextlib.suppress(IndexError, RuntimeError):  # a negative index, or a rare dtype
            batch = [tensor.index_select(0, positions) for tensor in tensors]
            return batch if type(dataset) is TensorDataset else batch[0]
    return None
