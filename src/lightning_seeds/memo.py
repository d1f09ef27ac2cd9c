"""Remembers a value for each of the user's objects, without changing them or keeping them alive."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class ObjectMemo(Generic[T]):
    """Objects are told apart by identity, so they need not be hashable.

    Nothing is remembered for an object that takes no weak reference, such as a list.
    """

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def get(self, obj: object, make: Callable[[], T]) -> T:
        """The value for `obj`, which `make` gives the first time."""
        if id(obj) in self._values:
            return self._values[id(obj)]
        value = make()
        try:
            weakref.finalize(obj, self._values.pop, id(obj), None)
        except TypeError:
            return value
        self._values[id(obj)] = value
        return value
