"""Which rows a map-style dataset holds, told without fetching any."""

from typing import Any

import numpy as np
from torch.utils.data import Subset, TensorDataset

from lightning_seeds.keys.digest import digest, is_tensor
from lightning_seeds.loading.sequences import length_of, plain_index
from lightning_seeds.tools.audit.records import Rows

_MOST_ROWS = 50_000
_MOST_ELEMENTS = 50_000_000


def _is_column(value: Any, size: int) -> bool:
    if is_tensor(value) or isinstance(value, np.ndarray):
        return bool(value.ndim and len(value) == size and np.prod(value.shape) <= _MOST_ELEMENTS)
    return isinstance(value, (list, tuple, range)) and len(value) == size


def rows_of(dataset: Any) -> Rows:
    """A Subset's positions in its base, and a digest of each row of the base's lists and arrays."""
    positions = None
    while isinstance(dataset, Subset):
        indices = list(map(plain_index, dataset.indices))
        positions = indices if positions is None else [indices[position] for position in positions]
        dataset = dataset.dataset
    size = length_of(dataset)
    if size is None or any(type(position) is not int for position in positions or ()):
        return Rows(positions)
    held = (
        dataset.tensors if isinstance(dataset, TensorDataset) else getattr(dataset, "__dict__", {}).values()
    )
    columns = [value for value in (dataset, *held) if _is_column(value, size)]
    unread: set[str] = set()
    chosen = (range(size) if positions is None else positions)[: _MOST_ROWS if columns else 0]
    contents = [digest([column[row] for column in columns], unread) for row in chosen]
    return Rows(positions, contents if len(set(contents)) > 1 or (contents and not unread) else None)
