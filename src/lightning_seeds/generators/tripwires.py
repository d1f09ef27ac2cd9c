"""Calls back just before a generator is used, so that seeding it can wait until then.

Seeding afterwards and fetching again would not do: the first attempt may have filled a cache, and code that
saves a state, draws and restores it leaves no trace. torch's generator cannot be watched like this, and is
the cheapest to seed.
"""

import contextlib
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np

from lightning_seeds.generators.search import GLOBALS

_DRAWN_IN_C = ("random", "getrandbits")  # all other functions of `random` look at the generator's attributes
_twister_state = random.Random.__mro__[1].getstate  # type: ignore[attr-defined]
_set_bit_generator = vars(np.random)["set_bit_generator"]


class Tripwire(Protocol):
    """On one global generator. Only one caller may have it armed."""

    def is_tight(self) -> bool:
        """Whether all ways to the generator lead over the wire."""

    def arm(self, tripped: Callable[[bool], None]) -> None:
        """The first use disarms it and calls `tripped`, with False if that use replaces the whole state."""

    def disarm(self) -> bool:
        """Returns False if the generator was used, and the wire did not trip in time."""


def _holders(namespace: dict[str, Any], name: str) -> int:
    return sys.getrefcount(namespace[name])


_ONE_HOLDER = _holders({"held": object()}, "held")


class _Python:
    """While it is armed, the module and its generator are of classes that notice an attribute's use."""

    def __init__(self) -> None:
        self._rng, self._tripped, self._was_late = GLOBALS["python"], None, False
        trip = self._trip

        class Module(types.ModuleType):
            def __getattribute__(self, name: str) -> Any:
                if name in _DRAWN_IN_C:
                    trip(True)
                return types.ModuleType.__getattribute__(self, name)

            def __reduce__(self) -> Any:  # cloudpickle and dill know a module by its exact class
                return __import__, ("random",)

        class Generator(random.Random):
            def __getattribute__(self, name: str) -> Any:
                trip(True)
                return object.__getattribute__(self, name)

            def __setattr__(self, name: str, value: Any) -> None:  # `seed` and `setstate` come here first
                trip(False)
                object.__setattr__(self, name, value)

        self._classes = Module, Generator

    def is_tight(self) -> bool:
        """`from random import random` goes round it. rich does that for its ids, and `disarm` sees those."""
        own, rich = vars(random), getattr(sys.modules.get("rich.style"), "__dict__", {})
        is_stock = type(self._rng) is random.Random and type(random) is types.ModuleType
        return is_stock and all(
            getattr(own[name], "__self__", None) is self._rng
            and _holders(own, name) == _ONE_HOLDER + (rich.get(name) is own[name])
            for name in _DRAWN_IN_C
        )

    def arm(self, tripped: Any) -> None:
        self._tripped, self._state, self._was_late = tripped, _twister_state(self._rng), False
        random.__class__, self._rng.__class__ = self._classes

    def _take_off(self, *, checks: bool) -> Any:
        tripped, self._tripped = self._tripped, None
        if tripped:
            random.__class__ = types.ModuleType
            object.__setattr__(self._rng, "__class__", random.Random)
            self._was_late = checks and _twister_state(self._rng) != self._state
        return tripped

    def _trip(self, needs_seed: bool) -> None:
        if tripped := self._take_off(checks=needs_seed):
            tripped(needs_seed)

    def disarm(self) -> bool:
        self._take_off(checks=True)
        return not self._was_late


class _Lock:
    """A `RandomState` takes its bit generator's lock for each draw."""

    def __init__(self, trip: Callable[[], None], real: Any) -> None:
        self._trip, self._real = trip, real

    def __enter__(self) -> Any:
        self._trip()
        return self._real.__enter__()

    def __exit__(self, *error: object) -> Any:
        return self._real.__exit__(*error)


class _NumPy:
    """While it is armed, the global `RandomState` has a stand-in for its bit generator.

    Arming drops a cached normal draw, so save the state first if it is to be restored.
    """

    def __init__(self) -> None:
        self._rng, self._tripped, self._was_late = GLOBALS["numpy"], None, False
        self._real: Any = None
        self._at_hand: dict[str, Any] = {}  # what the `RandomState` reads as it takes the stand-in
        wire = self

        class StandIn(np.random.MT19937):
            def __new__(cls, *args: Any, **kwargs: Any) -> Any:
                return np.random.MT19937(*args, **kwargs)

            def __getattribute__(self, name: str) -> Any:
                return wire._at_hand[name] if name in wire._at_hand else getattr(wire._reach(), name)

            def __setattr__(self, name: str, value: Any) -> None:
                setattr(wire._reach(), name, value)

        self._stand_in = np.random.MT19937.__new__(StandIn)
        self._alone = self._holders(np.random.RandomState(0)), sys.getrefcount(self._stand_in)

    @staticmethod
    def _holders(rng: Any) -> int:
        return sys.getrefcount(rng._bit_generator)

    def is_tight(self) -> bool:
        """Code may hold what `get_bit_generator` has given it."""
        is_stock = type(self._rng._bit_generator) is np.random.MT19937
        return is_stock and (self._holders(self._rng), sys.getrefcount(self._stand_in)) == self._alone

    def arm(self, tripped: Any) -> None:
        self._real = real = self._rng._bit_generator
        self._at_hand = {"capsule": real.capsule, "lock": _Lock(self._trip, real.lock)}
        _set_bit_generator(self._stand_in)
        self._at_hand, self._tripped, self._was_late = {}, tripped, False

    def _take_off(self) -> Any:
        tripped, self._tripped = self._tripped, None
        if tripped:
            self._was_late = self._rng._bit_generator is not self._stand_in  # code has put in another
            if not self._was_late:
                _set_bit_generator(self._real)
            self._real = None
        return tripped

    def _trip(self) -> None:
        if tripped := self._take_off():
            tripped(True)

    def _reach(self) -> Any:
        self._trip()
        return self._rng._bit_generator

    def disarm(self) -> bool:
        self._take_off()
        return not self._was_late


@functools.cache
def _wires() -> dict[int, Tripwire]:
    return {id(GLOBALS["python"]): _Python(), id(GLOBALS["numpy"]): _NumPy()}


def wire_on(generator: object) -> Tripwire | None:
    return _wires().get(id(generator))


@contextlib.contextmanager
def on_attributes(classes: Iterable[type], used: Callable[[object], None]) -> Iterator[None]:
    """Within this, `used` gets an instance of `classes` before any attribute of that is read."""

    def watching(original: Callable[[Any, str], Any]) -> Callable[[Any, str], Any]:
        def read(obj: Any, name: str) -> Any:
            used(obj)
            return original(obj, name)

        return read

    name = "__getattribute__"
    before = {cls: (vars(cls).get(name), watching(getattr(cls, name))) for cls in classes}
    for cls, (_, read) in before.items():
        type.__setattr__(cls, name, read)
    try:
        yield
    finally:
        for cls, (own, _) in before.items():
            type.__setattr__(cls, name, own) if own else type.__delattr__(cls, name)
