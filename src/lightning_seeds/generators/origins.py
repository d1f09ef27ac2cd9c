"""Reads from a generator's state which seed it was given, and how far it has run. Nothing here draws.

Users write `random.seed(seed + rank)` to make ranks differ, and the plugin must keep that difference. It must
not keep one that comes from the system's entropy. The Mersenne Twister behind `random` and `RandomState` does
not remember its seed, and may have been drawn from since. The only way to tell the two cases apart is to
run it backwards to its first state. Released draws depend on the answer.
"""

import copy
import functools
import random
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.adapters.numpy import bit_generator_of
from lightning_seeds.generators.entropy import BITS
from lightning_seeds.generators.ref import GeneratorRef

Words = NDArray[np.uint32]

_SIZE, _SHIFT, _TOP = 624, 397, np.uint32(2**31)  # constants of the Mersenne Twister, MT19937
_MOST_REFILLS = 200  # a twister that has given more than 124,800 words is not traced back
_POSITIONS = np.arange(_SIZE, dtype=np.uint32)


def _before_refill(words: Words) -> Words:
    """A twister's earlier words. It computes 624 new ones from the old whenever it has used them up."""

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
    """The step by which a twister's seeding derives each word from the one before it."""
    result: Words = (words ^ words >> 30) * np.uint32(factor)
    return result


@functools.cache
def _blank() -> Words:
    """The state into which a twister mixes the words of a seed."""
    state: Any = np.random.RandomState(19650218).get_state()
    return np.array(state[1], dtype=np.uint32)


def _twister_seed(words: Words) -> bytes | None:
    """Some words of the twister's first state, if a number or a short text seeded it, and else None.

    Such a seed leaves a pattern in the first state. The system's entropy fills all 624 words and leaves none.
    """
    for _ in range(_MOST_REFILLS + 1):
        # NumPy derives each word from the one before it, starting with the seed.
        if np.array_equal(words[2:], _scrambled(words[1:-1], 1812433253) + _POSITIONS[2:]):
            return words[1:9].tobytes()
        # Python mixes its seed in, in two passes. With those undone, a short seed shows as a repeating key.
        once = (words[3:] + _POSITIONS[3:]) ^ _scrambled(words[2:-1], 1566083941)
        key = once[1:] - (_blank()[4:] ^ _scrambled(once[:-1], 1664525))
        if key[0] in key[1:] and len(np.unique(key)) <= _SIZE // 2:
            return words[1:9].tobytes()
        words = _before_refill(words)
    return None


def _python_seed(rng: random.Random) -> bytes | None:
    return _twister_seed(np.array(rng.getstate()[1][:_SIZE], dtype=np.uint32))


def _numpy_seed(bits: Any) -> bytes | None:
    return _twister_seed(bits.state["state"]["key"])


@functools.cache
def _check_twisters() -> None:
    """The above depends on how Python and NumPy seed a twister, and on how they lay out its state."""
    python, numpy = random.Random(7), np.random.RandomState(7)
    first = _python_seed(python), _numpy_seed(bit_generator_of(numpy))
    python.random(), numpy.random()  # the first draw refills the words
    if None in first or first != (_python_seed(python), _numpy_seed(bit_generator_of(numpy))):
        raise SeedError(
            "This Python or NumPy seeds its generators in an unknown way. Upgrade lightning-seeds."
        )


def seed_of(ref: GeneratorRef) -> Hashable | None:
    """A value that is equal for two generators that were given one seed, whatever they have drawn since.

    It is None if the system seeded the generator, or if that cannot be told.
    """
    _check_twisters()
    rng = ref.obj
    if isinstance(rng, random.Random):
        return _python_seed(rng)
    if isinstance(rng, (np.random.RandomState, np.random.Generator, np.random.BitGenerator)):
        bits = bit_generator_of(rng)
        if not isinstance(sequence := bits.seed_seq, np.random.SeedSequence):
            return _numpy_seed(bits) if type(bits) is np.random.MT19937 else None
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
        duplicate = torch.Generator().set_state(state)
        return lambda count: (
            torch.empty(count, dtype=torch.int32).random_(generator=duplicate).numpy().tobytes()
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

    It draws from a copy of the earlier state until it meets the later state's next four words.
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
