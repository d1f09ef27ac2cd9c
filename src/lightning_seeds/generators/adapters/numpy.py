"""NumPy's `Generator`, bit generators and `RandomState`."""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.random import MT19937, PCG64, PCG64DXSM, BitGenerator, Generator, RandomState

from lightning_seeds.generators.registry import register_adapter

_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F
_Twister = ctypes.c_char * (625 * 4)  # 624 words and a position


def _seed_bits(rng: Any, value: int) -> None:
    bits = getattr(rng, "bit_generator", rng)
    kind = type(bits)
    if kind is PCG64 or kind is PCG64DXSM:
        bits.state = {
            "bit_generator": "PCG64" if kind is PCG64 else "PCG64DXSM",
            "state": {"state": value, "inc": _INCREMENT},
            "has_uint32": 0,
            "uinteger": 0,
        }
    else:
        bits.state = kind(value).state


def _seed_legacy(rng: Any, value: int) -> None:
    try:
        rng.seed(value)
    except TypeError:  # only a Mersenne Twister can be reseeded that way
        rng.set_state({**type(rng._bit_generator)(value).state, "has_gauss": 0, "gauss": 0.0})


@functools.cache
def _memory_is_readable() -> bool:
    bits = MT19937(1)
    state = bits.state["state"]
    expected = np.array([*state["key"], state["pos"]], dtype=np.uint32).tobytes()
    return _Twister.from_address(bits.ctypes.state_address).raw == expected


def _get_legacy(rng: Any) -> Any:
    """`get_state` takes about as long as ten samples' seeding, so copy the words through `ctypes`."""
    bits = rng._bit_generator
    if type(bits) is not MT19937 or not _memory_is_readable():
        return rng.get_state(legacy=False)
    memory = _Twister.from_address(bits.ctypes.state_address)
    words = memory.raw
    gauss = rng.standard_normal()
    if memory.raw == words:  # that draw came from the cache
        _set_legacy(rng, (words, gauss))
        return words, gauss
    rng.standard_normal()  # empties the cache again
    memory.raw = words
    return words, None


def _set_legacy(rng: Any, state: Any) -> None:
    if isinstance(state, dict):
        rng.set_state(state)
        return
    words, gauss = state
    if gauss is None:
        rng.seed(0)  # empties the cache
        _Twister.from_address(rng._bit_generator.ctypes.state_address).raw = words
    else:
        *key, position = np.frombuffer(words, dtype=np.uint32).tolist()
        rng.set_state(("MT19937", key, position, 1, gauss))


register_adapter(RandomState, seed=_seed_legacy, get_state=_get_legacy, set_state=_set_legacy)
register_adapter(
    Generator,
    seed=_seed_bits,
    bits=128,
    get_state=lambda rng: rng.bit_generator.state,
    set_state=lambda rng, state: setattr(rng.bit_generator, "state", state),
)
register_adapter(
    BitGenerator,
    seed=_seed_bits,
    bits=128,
    get_state=lambda bits: bits.state,
    set_state=lambda bits, state: setattr(bits, "state", state),
)
