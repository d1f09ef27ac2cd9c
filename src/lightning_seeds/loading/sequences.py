"""Small helpers that measure, index and read users' datasets and iterators without disturbing them."""

from collections.abc import Iterator
from typing import Any


def unchanged(value: Any) -> Any:
    return value


def length_of(obj: Any) -> int | None:
    """`len(obj)`, or None if it has no length."""
    try:
        return len(obj)
    except (TypeError, NotImplementedError):
        return None


def plain_index(index: Any) -> Any:
    """`index`, but a NumPy or torch scalar as a Python one."""
    return index.item() if getattr(index, "ndim", None) == 0 else index


def position_of(index: Any, size: int) -> int | None:
    """`index` as a position in a dataset of `size` items, or None if it is some other kind of key."""
    if type(index) is not int:
        index = plain_index(index)
    return index if type(index) is int and 0 <= index < size else None


def take(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    """Like `islice`, but it never calls `iter`, which restarts an object that is its own iterator."""
    for _ in range(count):
        try:
            item = next(iterator)
        except StopIteration:
            return
        yield item
