"""Reads datasets that run none of the user's code, and so draw nothing and need no seeds."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from lightning_seeds.generators.records import are_values

_ARRAYS = (torch.Tensor, np.ndarray, range)
_STORES = (*_ARRAYS, list, tuple)


def is_plain(dataset: Any) -> bool:
    cls = type(dataset)
    if cls not in (Subset, ConcatDataset, TensorDataset):
        return cls in _STORES
    if cls.__getitem__.__module__ != cls.__module__:  # it has been patched
        return False
    if cls is Subset:
        return type(dataset.indices) in _STORES and is_plain(dataset.dataset)
    return all(map(is_plain, dataset.datasets if cls is ConcatDataset else dataset.tensors))


def rows_of(dataset: Any, indices: list[Any]) -> list[Any] | None:
    """None if they hold objects, whose code may run as they are collated."""
    rows = [dataset[index] for index in indices]
    return rows if are_values(rows) else None


def _is_dense(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_nested:
        return False
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_quantized)


def collated(dataset: Any, indices: list[Any]) -> Any:
    """What torch's collate function makes of rows of tensors, in one step. None for other datasets."""
    while type(dataset) is Subset and type(dataset.indices) in (list, tuple, range):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    tensors = dataset.tensors if type(dataset) is TensorDataset else [dataset]
    if all(map(_is_dense, tensors)) and set(map(type, indices)) == {int}:
        positions = torch.from_numpy(np.array(indices, np.int64))
        with contextlib.suppress(IndexError, RuntimeError):  # a negative index, or a rare dtype
            batch = [tensor.index_select(0, positions) for tensor in tensors]
            return batch if type(dataset) is TensorDataset else batch[0]
    return None
