"""Spreads a sample or step number into seeds, without a hash for each one.

Each counter gives a narrow value of 32 bits and a wide one of 128, as generators take one or the other.
Both are bijections of the counter. XORed with a generator's key, they give seeds that cannot
repeat within that generator, nor between two generators at one counter.
"""

import hashlib
from collections.abc import Iterable

import numpy as np

from lightning_seeds.keys.tree import encode

_M32 = 2**32 - 1
_M128 = 2**128 - 1
_ODD128 = 0x9E3779B97F4A7C15F39CC0605CEDC835


def id_counters(epoch: int, ids: Iterable[str | int]) -> list[int]:
    """The counters of the samples with these ids. They are hashes, so two may collide."""
    start = encode(epoch)
    return [int.from_bytes(hashlib.blake2b(start + encode(i), digest_size=8).digest(), "little") for i in ids]


def spread(counter: int, repeat: int = 0) -> tuple[int, int]:
    """Return the 32-bit and the 128-bit value for the `repeat`-th use of `counter` (below 2**64)."""
    narrow = counter + (counter >> 32) * 0x9E3779B9
    if repeat:
        # With its bits reversed, a repeat count stays as far as it can from the counters in use.
        narrow += int(f"{repeat:032b}"[::-1], 2)
        counter += repeat << 64
    narrow &= _M32
    narrow = (narrow ^ narrow >> 16) * 0x85EBCA6B & _M32
    narrow = (narrow ^ narrow >> 13) * 0xC2B2AE35 & _M32
    wide = counter * _ODD128 & _M128
    wide = (wide ^ wide >> 64) * _ODD128 & _M128
    return narrow ^ narrow >> 16, wide ^ wide >> 64


def wide_spreads(counters: list[int]) -> list[int]:
    """The second value of `spread` for the first use of each counter."""
    once = [counter * _ODD128 & _M128 for counter in counters]
    return [x ^ x >> 64 for x in [(x ^ x >> 64) * _ODD128 & _M128 for x in once]]


def narrow_spreads(counters: list[int]) -> list[int]:
    """The first value of `spread` for the first use of each counter."""
    whole = np.array(counters, np.uint64)
    x = (whole + (whole >> np.uint64(32)) * np.uint64(0x9E3779B9)).astype(np.uint32)
    x = (x ^ x >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    spreads: list[int] = (x ^ x >> np.uint32(16)).tolist()
    return spreads
