"""Supplies the seed of a generator that is made with none, such as `default_rng()` or `random.Random()`.

Only the two points at which NumPy and `random` ask the system for a seed are replaced. `os.urandom`, and so
`secrets` and `uuid`, are never touched.
"""

import functools
import os
import random
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

# The system gives NumPy 128 bits. With fewer, `origins.seed_of` can tell that a seed is not the system's.
BITS = 96


def _maker(caller: FrameType | None) -> str | None:
    """The package that makes the generator. None if that needs real entropy, for names or ids.

    That holds for those of the standard library, such as `tempfile`'s, and for one made during an import:
    it outlives the context, and the import happens in whichever sample comes first.
    """
    packages = []
    while (
        caller and (package := str(caller.f_globals.get("__name__")).partition(".")[0]) != "lightning_seeds"
    ):
        packages.append(package)
        caller = caller.f_back
    maker = next((package for package in packages if package not in ("random", "dataclasses")), "__main__")
    is_standard = maker != "__main__" and maker in sys.stdlib_module_names
    return None if is_standard or "importlib" in packages else maker


class EntropyHooks:
    """The replacements. They are set while any thread holds them, and `supply(package)` gives a seed."""

    def __init__(self, supply: Callable[[str], int | None]) -> None:
        self._holders, self._lock = 0, threading.Lock()
        numpy: Any = np.random.bit_generator
        randbits, seed_method, seed_global = numpy.randbits, random.Random.seed, random.seed

        def supplied() -> int | None:
            maker = _maker(sys._getframe(2))
            return None if maker is None else supply(maker)

        def our_randbits(bits: int) -> int:
            return int(randbits(bits)) if (value := supplied()) is None else value

        @functools.wraps(seed_method)
        def our_seed_method(rng: random.Random, a: Any = None, version: int = 2) -> None:
            seed_method(rng, supplied() if a is None else a, version)

        @functools.wraps(seed_global)
        def our_seed_global(a: Any = None, version: int = 2) -> None:
            seed_global(supplied() if a is None else a, version)

        self._hooks = [
            (numpy, "randbits", randbits, our_randbits),
            (random.Random, "seed", seed_method, our_seed_method),
            (random, "seed", seed_global, our_seed_global),
        ]
        if hasattr(os, "register_at_fork"):  # another thread may hold the lock at a fork
            os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    @property
    def are_held(self) -> bool:
        return self._holders > 0

    def hold(self) -> None:
        with self._lock:
            self._holders += 1
            if self._holders == 1:
                for owner, name, original, ours in self._hooks:
                    if getattr(owner, name) is original:  # a test's mock stays
                        setattr(owner, name, ours)

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                for owner, name, original, ours in self._hooks:
                    if getattr(owner, name) is ours:
                        setattr(owner, name, original)
