"""Turns dataclasses into the plain values that a checkpoint holds, and back.

Reading checks each value against the type of its field, so a damaged state is refused here with one message.
"""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, TypeVar

import torch

from lightning_seeds.errors import SeedError

T = TypeVar("T")

_MISSING = object()


def optional(default: Any = None, *, key: str | None = None, written_with: str | None = None) -> Any:
    """A field that a state may lack.

    It is not written while it has its default, unless the field that `written_with` names is set. `key` is as
    for `stored_as`.
    """
    return dataclasses.field(default=default, metadata={"optional": True, "key": key, "with": written_with})


def stored_as(key: str, *, default: Any = dataclasses.MISSING) -> Any:
    """A field that is stored under another key than its name. A state must have it."""
    return dataclasses.field(default=default, metadata={"key": key})


def damaged(key: str, value: object = _MISSING) -> NoReturn:
    found = "missing" if value is _MISSING else repr(value)[:200]
    raise SeedError(
        f"The saved lightning-seeds state is damaged: {key!r} is {found}. Resume from another checkpoint."
    )


@functools.cache
def _fields(cls: Any) -> list[tuple[dataclasses.Field[Any], str, Any]]:
    """Each field of the dataclass `cls`, with its stored key and its type."""
    kinds = typing.get_type_hints(cls)
    return [(f, f.metadata.get("key") or f.name, kinds[f.name]) for f in dataclasses.fields(cls)]


def read(cls: type[T], state: object) -> T:
    """Make an instance of the dataclass `cls` from `state`. Keys that it does not know are ignored."""
    values = {}
    for field, key, kind in _fields(cls):  # type: ignore[arg-type]
        value = state.get(key, _MISSING) if isinstance(state, Mapping) else _MISSING
        if value is not _MISSING:
            values[field.name] = _value(kind, value, key)
        elif not (field.metadata.get("optional") and isinstance(state, Mapping)):
            damaged(key)
    return cls(**values)


def _value(kind: Any, value: Any, key: str) -> Any:
    origin, members = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or (origin is Literal and value in members):
        return value
    if origin in (typing.Union, types.UnionType):
        return _one_of(members, value, key)
    if dataclasses.is_dataclass(kind):
        return read(kind, value)  # type: ignore[arg-type]
    if origin is list and isinstance(value, list):
        return [_value(members[0], item, key) for item in value]
    if origin is dict and isinstance(value, dict):
        return {name: _value(members[1], item, key) for name, item in value.items()}
    if origin is None and isinstance(value, kind) and not (kind is int and value < 0):
        return value
    damaged(key, value)


def _one_of(kinds: tuple[Any, ...], value: Any, key: str) -> Any:
    errors = []
    for kind in kinds:
        try:
            return _value(kind, value, key)
        except SeedError as error:
            errors.append(error)
    raise errors[0]


def write(value: Any) -> Any:
    """Plain values for a dataclass. What a field of type `Any` holds is the user's, and stays as it is."""
    if isinstance(value, list):
        return list(map(write, value))
    if isinstance(value, dict):
        return {name: write(item) for name, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    result = {}
    for field, key, kind in _fields(type(value)):  # type: ignore[arg-type]
        item, partner = getattr(value, field.name), field.metadata.get("with")
        is_default = field.metadata.get("optional") and item is field.default
        if not is_default or (partner and getattr(value, partner) is not None):
            result[key] = item if kind is Any else write(item)
    return result


def is_plain(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` accepts `value`."""
    if type(value) is dict:
        return all(map(is_plain, value)) and all(map(is_plain, value.values()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return type(value) in (int, float, bool, str, type(None), torch.Tensor)
