"""Wraps methods and functions for the length of a run, and puts them back."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ClassVar

# The original call, ready to run. A wrapper that must change its arguments uses `func` and `keywords`.
Call = functools.partial[Any]
# A wrapper. It is called with the `Call`, and then with that call's positional arguments.
Around = Callable[..., Any]


class Patch:
    """Wraps one method of one object, by an instance attribute that hides it. The class is not touched.

    The wrapper is in place from construction until `undo`, or until the end of a `with` block. A pickle or a
    copy of the owner has the plain method.
    """

    def __init__(self, owner: object, name: str, around: Around) -> None:
        self._owner, self._name, self._around = owner, name, around
        self.original, self._was_own = getattr(owner, name), name in vars(owner)
        self._is_undone = False
        # Lightning reads a hook's signature to decide what to pass, and follows this attribute to find it.
        self.__wrapped__ = unpatched(owner, name)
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
        # Someone has wrapped the method since and still calls this wrapper, so it stays, and from now on only
        # passes the call on.
        if vars(self._owner).get(self._name) is not self:
            self._around, self._is_undone = lambda run, *args: run(), True
        elif self._was_own:
            setattr(self._owner, self._name, self.original)
            if isinstance(self.original, Patch) and self.original._is_undone:
                self.original.undo()
        else:
            delattr(self._owner, self._name)


def unpatched(owner: object, name: str) -> Any:
    """The method beneath any of our wrappers, or None if `owner` has no such attribute."""
    method = getattr(owner, name, None)
    while isinstance(method, Patch):
        method = method.original
    return method


def without_patches(state: Any) -> Any:
    """A `state_dict` without our wrappers, which it has if its owner returns its `__dict__`."""
    if isinstance(state, dict) and any(isinstance(value, Patch) for value in state.values()):
        return {key: value for key, value in state.items() if not isinstance(value, Patch)}
    return state


class SharedPatch:
    """Wraps a function of a Python module, which Trainers in other threads may be wrapping too.

    Separate wrappers could be undone in the wrong order. So there is one, which the first user sets and the
    last removes. It hands each call to the newest user in the calling thread.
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
