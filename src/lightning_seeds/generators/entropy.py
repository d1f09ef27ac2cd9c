"""Supplies the seed of a generator that is made with none, such as `default_rng()` or `random.Random()`.

Such a generator is often a local variable, which no search can find. The only way to make its draws follow
the run's seed is to answer when it asks the system for entropy, so this module replaces the functions through
which NumPy and `random` ask. Released draws depend on it. `os.urandom`, and so `secrets` and `uuid`, are
never touched.
"""

import functools
import os
import random
import secrets
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from lightning_seeds.errors import SeedError

# The system gives NumPy 128 bits. With fewer, `origins.seed_of` can tell that a seed is not the system's.
BITS = 96


def _maker(caller: FrameType | None) -> str | None:
    """The package that makes the generator. None if that needs real entropy, for names or ids.

    The standard library's generators need it, or `tempfile` would give all ranks one file name. So does one
    that is made during an import: it outlives the context, and the import happens in whichever sample comes
    first. The request itself does not say who makes it, so this reads the module's name from each calling
    frame. It reads nothing else of them.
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


def _check_numpy() -> None:
    """`randbits` is not a documented name. If NumPy stopped calling it, draws would ignore the seed."""
    numpy: Any = np.random.bit_generator
    original, calls = getattr(numpy, "randbits", secrets.randbits), []

    def counting(bits: int) -> int:
        calls.append(bits)
        return original(bits)

    numpy.randbits = counting
    try:
        np.random.SeedSequence()
    finally:
        numpy.randbits = original
    if not calls:
        raise SeedError(
            f"NumPy {np.__version__} gets its entropy in an unknown way. Upgrade lightning-seeds."
        )


class EntropyHooks:
    """The replacements. They are in place while any thread holds them.

    `supply(package)` gives the seed for a generator that this package makes, or None for real entropy.
    """

    def __init__(self, supply: Callable[[str], int | None]) -> None:
        self._holders, self._lock = 0, threading.Lock()
        _check_numpy()
        numpy: Any = np.random.bit_generator
        randbits, seed_method, seed_global = numpy.randbits, random.Random.seed, random.seed

        def supplied() -> int | None:
            maker = _maker(sys._getframe(2))  # the caller of our replacement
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
                    if getattr(owner, name) is original:  # if other code has replaced it, that stays
                        setattr(owner, name, ours)

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders == 0:
                for owner, name, original, ours in self._hooks:
                    if getattr(owner, name) is ours:
                        setattr(owner, name, original)
