"""A keyed permutation that can be read at any position, in constant memory.

A rank or a resumed run can then start anywhere in the order of a billion samples, without building it.
"""

import math

import numpy as np
from numpy.typing import NDArray

from lightning_seeds.keys.tree import SeedTree

Words = NDArray[np.uint64]

# A Feistel network on few bits reaches only some orders, so small sizes are sorted by hash instead.
SORTED_UP_TO = 4096


def _mix(x: Words) -> Words:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


class Shuffle:
    """The order of `size` items that `tree` gives."""

    def __init__(self, size: int, tree: SeedTree) -> None:
        self._size = size
        self._keys = np.frombuffer(tree.seed(512).to_bytes(64, "little"), dtype="<u8")
        self._table = None
        if size <= SORTED_UP_TO:
            hashes = _mix(_mix(np.arange(size, dtype=np.uint64) ^ self._keys[0]) ^ self._keys[1])
            self._table = np.argsort(hashes, kind="stable").astype(np.uint64)

    def at(self, positions: Words) -> Words:
        """The item at each position. Positions must be below the size."""
        if self._table is not None:
            return self._table[positions]
        items = self._feistel(positions)
        while (outside := items >= np.uint64(self._size)).any():
            items[outside] = self._feistel(items[outside])
        return items

    def _feistel(self, x: Words) -> Words:
        """A bijection on a grid that has at least `size` cells. `at` repeats it to land on an item."""
        # A near-square grid wastes less than one row, so few items need a second pass.
        height = math.isqrt(self._size - 1) + 1
        rows, columns = np.uint64(height), np.uint64(-(-self._size // height))
        row, column = np.divmod(x, columns)
        for first, second in self._keys.reshape(4, 2):
            row = (row + (_mix(column ^ first) >> np.uint64(1))) % rows
            column = (column + (_mix(row ^ second) >> np.uint64(1))) % columns
        result: Words = row * columns + column
        return result
