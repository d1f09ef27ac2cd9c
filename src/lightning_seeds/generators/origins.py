"""Reads from a generator's state which seed it was given, and how far it has run. Nothing here draws."""

import copy
import functools
import random
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_seeds.generators.entropy import BITS
from lightning_seeds.generators.ref import GeneratorRef

Words = NDArray[np.uint32]

_SIZE, _SHIFT, _TOP = 624, 397, np.uint32(2**31)  # of the Mersenne Twister
_MOST_REFILLS = 200  # a twister that has given more than 124,800 words is not traced back
_POSITIONS = np.arange(_SIZE, dtype=np.uint32)


def _before_refill(words: Words) -> Words:
    """Undo one refill of a twister."""

    def joined(mixed: Words) -> Words:  # the top bit of one old word, and the rest of the next
        odd = mixed >> 31
        return np.asarray(((mixed ^ odd * np.uint32(0x9908B0DF)) << 1) | odd, dtype=np.uint32)

    def parted() -> Words:
        result: Words = (pairs & _TOP) | (np.roll(pairs, 1) & ~_TOP)
        return result

    edge, pairs = _SIZE - _SHIFT, np.zeros_like(words)
    pairs[edge:] = joined(words[edge:] ^ words[:_SHIFT])
    pairs[:edge] = joined(words[:edge] ^ parted()[_SHIFT:])
    older = parted()
    # A refill never reads the low bits of word 0, but the one before it made the last word from them.
    older[:1] = (older[:1] & _TOP) | (joined(older[-1:] ^ older[_SHIFT - 1 : _SHIFT]) & ~_TOP)
    return older


def _scrambled(words: Words, factor: int) -> Words:
    result: Words = (words ^ words >> 30) * np.uint32(factor)
    return result


@functools.cache
def _blank() -> Words:
    """The state into which a twister mixes the words of a seed."""
    state: Any = np.random.RandomState(19650218).get_state()
    return np.array(state[1], dtype=np.uint32)


def _twister_seed(words: Words) -> bytes | None:
    """The first state, if a number or a short text gave it. The system's entropy fills all 624 words."""
    for _ in range(_MOST_REFILLS + 1):
        if np.array_equal(words[2:], _scrambled(words[1:-1], 1812433253) + _POSITIONS[2:]):
            return words[1:9].tobytes()
        # Undo the two passes that mix a longer seed in. What remains is that seed, over and over.
        once = (words[3:] + _POSITIONS[3:]) ^ _scrambled(words[2:-1], 1566083941)
        key = once[1:] - (_blank()[4:] ^ _scrambled(once[:-1], 1664525))
        if key[0] in key[1:] and len(np.unique(key)) <= _SIZE // 2:
            return words[1:9].tobytes()
        words = _before_refill(words)
    return None


def seed_of(ref: GeneratorRef) -> Hashable | None:
    """What is equal for two generators that were given one seed. None if the system seeded it, or unknown."""
    rng = ref.obj
    if isinstance(rng, random.Random):
        return _twister_seed(np.array(rng.getstate()[1][:_SIZE], dtype=np.uint32))
    if isinstance(rng, (np.random.RandomState, np.random.Generator, np.random.BitGenerator)):
        bits: Any = getattr(rng, "_bit_generator", rng)
        if not isinstance(sequence := bits.seed_seq, np.random.SeedSequence):
            return _twister_seed(bits.state["state"]["key"]) if type(bits) is np.random.MT19937 else None
        if isinstance(sequence.entropy, int) and sequence.entropy >= 2**BITS:
            return None
        return sequence.generate_state(4).tobytes()
    if callable(getattr(rng, "initial_seed", None)):  # torch's generators, and `torch.cuda` and its like
        seed = int(rng.initial_seed())
        return None if ref.is_global and seed >= 2**40 else seed  # a global one starts from entropy
    return None


def _raw_outputs(ref: GeneratorRef, state: Any) -> Callable[[int], bytes] | None:
    """A function that gives the next so many words from `state`, drawn from a copy."""
    assert ref.adapter.set_state
    if isinstance(ref.obj, torch.Generator) and ref.obj.device.type == "cpu":
        partner = torch.Generator().set_state(state)
        return lambda count: (
            torch.empty(count, dtype=torch.int32).random_(generator=partner).numpy().tobytes()
        )
    if not isinstance(ref.obj, (random.Random, np.random.RandomState, np.random.Generator)):
        return None
    rng = random.Random(0) if isinstance(ref.obj, random.Random) else copy.deepcopy(ref.obj)
    ref.adapter.set_state(rng, state)
    if isinstance(rng, np.random.Generator):
        return lambda count: bytes(rng.bit_generator.random_raw(count).astype(np.uint32).tobytes())
    return lambda count: rng.randbytes(4 * count) if isinstance(rng, random.Random) else rng.bytes(4 * count)


def words_drawn(ref: GeneratorRef, before: Any, after: Any, most: int = 2**22) -> int | None:
    """How many words lie between two different states. None if over `most` do, as after a reseed.

    For a kind of generator whose words cannot be counted, the answer is 1.
    """
    start, end = _raw_outputs(ref, before), _raw_outputs(ref, after)
    if start is None or end is None:
        return 1
    wanted, window, passed, count = end(4), b"", 0, 256
    while passed <= most:
        window += start(count)
        if (at := window.find(wanted)) >= 0:
            return max(1, passed + at // 4)
        passed, window, count = passed + len(window) // 4 - 4, window[-16:], min(4 * count, 2**20)
    return None
