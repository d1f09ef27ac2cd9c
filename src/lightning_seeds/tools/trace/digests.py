"""Digests of a batch, by sample and by field, and of a model's weights. They read every byte.

Traces store these digests and users commit traces as golden files, so the way they are computed must not
change within a version of the trace format.
"""

import collections
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from lightning_seeds.keys.digest import digest, parts
from lightning_seeds.loading.sequences import plain_index
from lightning_seeds.plugin.checks.replicas import bit_sums
from lightning_seeds.tools.trace.format import Data

_DEPTH = 8


def plain_indices(indices: list[Any]) -> list[Any]:
    """The indices in a form that JSON can hold. Any key but an integer or a text becomes its digest."""
    plain = map(plain_index, indices)
    return [index if type(index) in (int, str) else digest(index).hex()[:16] for index in plain]


def _is_array(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, np.ndarray)) and not getattr(value, "is_nested", False)


def _members(value: Any) -> Iterator[tuple[str, Any]] | None:
    """The labelled items of a container or the attributes of an object. None if it is digested whole."""
    if getattr(value, "is_nested", None) is True:
        return parts(value.unbind())
    is_leaf = isinstance(value, type) or hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    return parts(value) or (None if is_leaf or not getattr(value, "__dict__", None) else parts(vars(value)))


def _has_rows(value: Any, size: int) -> bool:
    """Whether `value` is a batch of `size`, or a container of such."""
    if _is_array(value):
        return bool(value.ndim and len(value) == size)
    if isinstance(value, (list, tuple)) and len(value) == size:
        return True
    return any(_has_rows(member, size) for _, member in parts(value) or ())


def _fields(value: Any, size: int, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Split a batch of `size` samples into its fields, with their paths."""
    is_column = isinstance(value, (list, tuple)) and len(value) == size
    # A list of the batch's length is ambiguous. The default collate function gives a list of fields, which
    # may have that length by chance. One for a detection model gives a tuple of samples or a list of images.
    is_inner = is_column and depth < _DEPTH
    has_samples = is_inner and (
        type(value) is tuple or all(getattr(member, "ndim", 0) == 3 for member in value)
    )
    if has_samples or (is_column and not all(_has_rows(member, size) for member in value)):
        yield path, value
    elif depth and (members := _members(value)) is not None:
        for key, member in members:
            yield from _fields(member, size, f"{path}[{key}]", depth - 1)
    else:
        yield path, value


def _size_of(batch: Any) -> int:
    """The number of samples in a batch with no indices, taken to be the commonest length of its arrays."""
    found = (value for _, value in _fields(batch, -1, "", _DEPTH) if _is_array(value) and value.ndim)
    lengths = collections.Counter(map(len, found))
    return lengths.most_common(1)[0][0] if lengths else len(batch) if isinstance(batch, (list, tuple)) else 1


def _rows(array: Any) -> tuple[int, Any]:
    """A checksum of the type and shape of a row, and the rows as bytes."""
    if isinstance(array, np.ndarray):
        kind, raw = array.dtype.name, np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    else:
        array = array.detach().cpu().to_dense().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        flat = array.reshape(-1)
        if flat.stride() != (1,):
            flat = torch.empty(len(flat), dtype=flat.dtype, device="cpu").copy_(flat)
        kind, raw = str(array.dtype).removeprefix("torch."), flat.view(torch.uint8).numpy()
    return zlib.crc32(f"{kind}{tuple(array.shape[1:])}".encode()), raw.reshape(len(array), -1)


def _holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and (value.dtype.hasobject or value.dtype.kind == "T")


def _is_raw(value: Any) -> bool:
    return _is_array(value) and not _holds_objects(value) and value.ndim > 0 and 0 not in value.shape


def _checksum(value: Any, unread: set[str], depth: int = _DEPTH) -> int:
    if _is_raw(value):
        kind, rows = _rows(value)
        return zlib.crc32(rows, kind)
    value = value.tolist() if _holds_objects(value) else value
    if depth and (members := _members(value)) is not None:
        return zlib.crc32(
            repr([(key, _checksum(member, unread, depth - 1)) for key, member in members]).encode()
        )
    return zlib.crc32(digest(value, unread))


def _row_checksums(column: Any, unread: set[str]) -> list[int]:
    if _is_raw(column):
        kind, rows = _rows(column)
        return [zlib.crc32(row, kind) for row in rows]
    return [_checksum(row, unread) for row in (column.tolist() if _holds_objects(column) else column)]


def data_of(batch: Any, indices: list[Any] | None, *, is_batched: bool = True) -> Data:
    """The digests of one loader's batch. Unless `is_batched`, the loader gives single samples."""
    try:
        return _data_of(batch, indices, is_batched)
    except Exception:  # a batch can hold anything, and a trace must not end a run
        return Data(" ".join(["0"] * len(indices or [0])), {}, {}, [], [type(batch).__name__])


def _data_of(batch: Any, indices: list[Any] | None, is_batched: bool) -> Data:
    size, unread = len(indices) if indices else _size_of(batch), set[str]()
    is_batched = is_batched or not indices
    columns, whole, floats = {}, {}, set()
    for path, value in _fields(batch, size if is_batched else -1, "batch", _DEPTH):
        has_rows = isinstance(value, (list, tuple)) or (_is_array(value) and value.ndim)
        if "float" in str(getattr(value, "dtype", "")):
            floats.add(path)
        if not is_batched:
            columns[path] = [_checksum(value, unread)]
        elif has_rows and len(value) == size:
            columns[path] = _row_checksums(value, unread)
        else:
            whole[path] = _checksum(value, unread)
    # With each index mixed in, a field's sum changes when two samples swap their values.
    keys = [zlib.crc32(repr(index).encode()) for index in indices] if indices else [0] * size
    fields = {
        path: sum((value ^ key) ** 2 % 4_294_967_291 for value, key in zip(column, keys, strict=True)) % 2**32
        for path, column in columns.items()
    }
    rows = np.array(list(columns.values()), dtype="<u4").reshape(len(columns), size).T.copy()
    samples = " ".join(f"{zlib.crc32(row):08x}" for row in rows)
    labels = [
        path for path, column in columns.items() if path not in floats and (size == 1 or len(set(column)) > 1)
    ]
    return Data(samples, fields, whole, labels, sorted(unread))


def weights_of(module: torch.nn.Module) -> str:
    """A digest of this rank's parameters. They are summed on their device, which is waited for once."""
    built = (p for p in module.parameters() if not torch.nn.parameter.is_lazy(p))
    local = (p.to_local().data if hasattr(p, "to_local") else p.data for p in built)
    sums = [bit_sums(p) for p in local if p.layout == torch.strided and p.numel() and not p.is_meta]
    return digest(torch.cat([each.to(sums[0].device) for each in sums]) if sums else None).hex()[:16]
