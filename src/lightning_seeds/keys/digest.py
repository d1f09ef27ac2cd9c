"""A fingerprint of nested data that is equal in every process: indices, states and batches."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np


def is_tensor(value: object) -> bool:
    """Whether it is a torch tensor. This goes by its methods, so that `keys` need not import torch."""
    return hasattr(type(value), "detach") and hasattr(type(value), "numpy")


def parts(value: Any) -> Iterator[tuple[str, Any]] | None:
    """The labelled members of a container, or None for a leaf."""
    if isinstance(value, Mapping):
        return ((str(key), item) for key, item in value.items())
    if isinstance(value, (list, tuple)):
        return ((str(i), item) for i, item in enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    return None


def _leaf(value: Any, unread: set[str]) -> bytes:
    """The bytes that stand for a value which is not a container."""
    if is_tensor(value):
        value = value.detach().cpu()
        value = value.to_dense() if value.is_sparse else value
        try:
            value = value.numpy()
        except TypeError:  # NumPy has no bfloat16
            value = value.float().numpy()
    elif hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        value = np.asarray(value)
    if isinstance(value, np.ndarray):
        if value.dtype == object:
            return digest(value.tolist(), unread)
        if value.ndim:
            return f"{value.dtype.str}{value.shape}".encode() + value.tobytes()
        value = value.item()
    if isinstance(value, (set, frozenset)):
        return b"".join(sorted(digest(item, unread) for item in value))
    if isinstance(value, bytes):
        return value
    if value is None or isinstance(value, (str, int, float, complex, slice, range, os.PathLike)):
        return ascii(value).encode()
    unread.add(type(value).__name__)
    return b"?"


def digest(value: Any, unread: set[str] | None = None) -> bytes:
    """Sixteen bytes for `value`. Types that it cannot read count as equal, and are named in `unread`."""
    unread = set() if unread is None else unread
    if type(value) in (list, tuple) and set(map(type, value)) <= {int, float, str}:
        data = b"f" + ascii(list(value)).encode()
    elif (members := parts(value)) is not None:
        data = b"c" + b"".join(ascii(key).encode() + digest(item, unread) for key, item in members)
    else:
        data = b"l" + _leaf(value, unread)
    return hashlib.blake2b(data, digest_size=16).digest()
