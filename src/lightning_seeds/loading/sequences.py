"""Small helpers that measure, index, read and restore users' datasets, loaders and iterators."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

from lightning_seeds.errors import SeedError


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


def has_own_state(dataset: Any) -> bool:
    """Whether it keeps its own position, with `load_state_dict` and a `state_dict` that needs no argument."""
    if not callable(getattr(type(dataset), "load_state_dict", None)):
        return False
    try:
        inspect.signature(dataset.state_dict).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def load_own_state(owner: Any, state: Any) -> None:
    try:
        owner.load_state_dict(copy.deepcopy(state))
    except (LookupError, TypeError) as error:
        raise SeedError(
            f"The saved state of {type(owner).__name__} is damaged, or is that of other code: its "
            f"load_state_dict raised {error!r}. Resume from another checkpoint."
        ) from error
