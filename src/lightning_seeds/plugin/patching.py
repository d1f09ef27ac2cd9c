"""Wraps methods and functions for the length of a run, and puts them back."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar

Around = Callable[..., Any]  # called with the original call, ready to run, and then its positional arguments


class Patch:
    """An instance attribute over a method. In a pickle or a copy, the method is back."""

    def __init__(self, owner: object, name: str, around: Around) -> None:
        self._owner, self._name, self._around = owner, name, around
        self.original, self._was_own = getattr(owner, name), name in vars(owner)
        self._is_spent = False
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(functools.partial(self.original, *args, **kwargs), *args)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __reduce__(self) -> Any:
        return getattr, (self._owner, self._name)

    def undo(self) -> None:
        if vars(self._owner).get(self._name) is not self:  # someone has wrapped it since, and still calls it
            self._around, self._is_spent = lambda run, *args: run(), True
        elif self._was_own:
            setattr(self._owner, self._name, self.original)
            if isinstance(self.original, Patch) and self.original._is_spent:
                self.original.undo()
        else:
            delattr(self._owner, self._name)


def unpatched(owner: object, name: str) -> Any:
    method = getattr(owner, name, None)
    while isinstance(method, Patch):
        method = method.original
    return method


class SharedPatch:
    """For a module's function, which Trainers in other threads may be wrapping too.

    There is one wrapper, set by the first and removed by the last. Each sees its own thread's calls only.
    """

    _lock = threading.Lock()
    _active: ClassVar[dict[tuple[object, str], tuple[Patch, list["SharedPatch"]]]] = {}

    def __init__(self, module: object, name: str, around: Around) -> None:
        self._key, self._around, self._thread = (module, name), around, threading.current_thread()
        with self._lock:
            if self._key not in self._active:
                users: list[SharedPatch] = []
                self._active[self._key] = Patch(module, name, functools.partial(self._dispatch, users)), users
            self._active[self._key][1].append(self)

    @staticmethod
    def _dispatch(users: list["SharedPatch"], run: Callable[[], Any], *args: Any) -> Any:
        mine = [user for user in users if user._thread is threading.current_thread()]
        return mine[-1]._around(run, *args) if mine else run()

    def undo(self) -> None:
        with self._lock:
            patch, users = self._active[self._key]
            users.remove(self)
            if not users:
                patch.undo()
                del self._active[self._key]
