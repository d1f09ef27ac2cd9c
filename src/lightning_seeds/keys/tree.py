"""SeedTree: a seed and a path of names, hashed into integers and generators."""

from __future__ import annotations

import hashlib
import numbers
import random
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from lightning_seeds.errors import SeedError

if TYPE_CHECKING:
    import torch

STREAM_VERSION = 1
MAX_SEED = 2**32 - 1  # the limit of seed_everything, so that every seed can be pasted there


def check_seed(value: object, what: str = "The seed") -> int:
    """Return `value` as an int. Digits in a string and NumPy integers are ordinary seeds."""
    seed = None
    if isinstance(value, str):
        text = value.strip()
        seed = int(text) if text.isdecimal() and len(text) < 100 else None
    elif isinstance(value, numbers.Integral):
        seed = None if isinstance(value, bool) else int(value)
    elif isinstance(value, float) and value.is_integer():
        seed = int(value)
    if seed is None or not 0 <= seed <= MAX_SEED:
        raise SeedError(f"{what} is {value!r}. Pass a whole number from 0 to {MAX_SEED}, such as 42.")
    return seed


def encode(name: str | int) -> bytes:
    """One part of a path, as it goes into a hash."""
    if isinstance(name, str):
        kind, payload = b"s", name.encode("utf-8", "surrogatepass")
    elif isinstance(name, (int, np.integer)) and not isinstance(name, bool):
        kind, payload = b"i", b"%d" % name
    else:
        raise SeedError(
            f"A SeedTree child is named by strings and integers, not by {name!r} "
            f"({type(name).__name__}). Convert it with str() or int()."
        )
    return kind + len(payload).to_bytes(4, "little") + payload


_PREFIX = encode("lightning-seeds") + encode(STREAM_VERSION)


@dataclass(frozen=True, init=False, repr=False)
class SeedTree:
    """Named seeds that derive from one root. Immutable and picklable.

    A child depends on the root and its own path alone, never on which others were asked for.
    Each method returns the same value or a fresh generator at every call, so take a child for each use:

        seeds = SeedTree(42)
        rng = seeds.child("mask", epoch).numpy()     # safe
        rng = np.random.default_rng(42 + epoch)      # seed 43 would repeat this run, one epoch earlier
    """

    _path: tuple[str | int, ...]
    _encoded: bytes

    def __init__(self, seed: int | str) -> None:
        root = check_seed(seed)
        vars(self).update(_path=(root,), _encoded=_PREFIX + encode(root))

    def child(self, *names: str | int) -> SeedTree:
        """The tree below `names`. `child("a", 1)` equals `child("a").child(1)` but not `child("a", "1")`."""
        tree = object.__new__(SeedTree)
        vars(tree).update(_path=self._path + names, _encoded=self._encoded + b"".join(map(encode, names)))
        return tree

    def seed(self, bits: int = 32) -> int:
        """An integer below `2**bits`. Every library accepts the default; up to 512 bits are on offer."""
        if not isinstance(bits, int) or not 1 <= bits <= 512:
            raise SeedError(f"bits is {bits!r}. Pass a whole number from 1 to 512.")
        return int.from_bytes(hashlib.blake2b(self._encoded).digest(), "little") & ((1 << bits) - 1)

    def numpy(self) -> np.random.Generator:
        """A fresh NumPy generator (PCG64)."""
        # The same stream as for the integer, which at 128 bits would pass for the system's entropy.
        words = np.frombuffer(self.seed(128).to_bytes(16, "little"), dtype="<u4").astype(np.uint32)
        return np.random.Generator(np.random.PCG64(words))

    def python(self) -> random.Random:
        """A fresh `random.Random`."""
        return random.Random(self.seed(128))

    def torch(self, device: str | torch.device = "cpu") -> torch.Generator:
        """A fresh `torch.Generator`. On the CPU, torch reads only 32 bits of its seed."""
        import torch

        return torch.Generator(device).manual_seed(self.seed(64))

    def __repr__(self) -> str:
        root, *names = self._path
        return f"SeedTree({root})" + (f".child({', '.join(map(repr, names))})" if names else "")
