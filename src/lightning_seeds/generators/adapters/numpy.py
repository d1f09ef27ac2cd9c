"""The adapters for NumPy's `Generator`, its bit generators and `RandomState`."""

import ctypes
import functools
from typing import Any

import numpy as np
from numpy.random import MT19937, PCG64, PCG64DXSM, BitGenerator, Generator, RandomState, SeedSequence

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.registry import register_adapter

_INCREMENT = 0x5851F42D4C957F2D14057B7EF767814F  # PCG64's default
_Twister = ctypes.c_char * (625 * 4)  # the memory of a Mersenne Twister: 624 words and a position


def bit_generator_of(rng: object) -> Any:
    """The bit generator behind any of NumPy's generators. A `RandomState` has no public name for it."""
    if isinstance(rng, BitGenerator):
        return rng
    if (bits := getattr(rng, "_bit_generator", None)) is None:
        raise SeedError(f"NumPy {np.__version__} has no _bit_generator. Upgrade lightning-seeds.")
    return bits


class _Spawner(SeedSequence):
    """Takes the place of a generator's seed sequence, so that `rng.spawn()` follows our seed too.

    `spawn` derives its children from the seed sequence, which setting a state does not change. While
    `reseeded` holds our seed and a count of the children so far, they derive from that seed instead.
    """

    original: SeedSequence
    reseeded: tuple[int, int] | None = None

    def _current(self) -> SeedSequence:
        if self.reseeded is None:
            return self.original
        return SeedSequence(self.reseeded[0], n_children_spawned=self.reseeded[1])

    def spawn(self, n_children: int) -> list[Any]:
        children = self._current().spawn(n_children)
        if self.reseeded:
            self.reseeded = self.reseeded[0], self.reseeded[1] + n_children
        return children

    def __reduce__(self) -> Any:
        """Copies and pickles hold NumPy's own class, so they open without this package."""
        return functools.partial(SeedSequence, **self._current().state), ()


class _State(dict[str, Any]):
    """A bit generator's state. `reseeded` is not an item, as checkpoints hold digests of the items."""

    reseeded: tuple[int, int] | None = None


def _seed_bits(rng: Any, value: int) -> None:
    """Reseed in place. Setting a PCG64's state is about ten times as fast as making a new one."""
    bits = getattr(rng, "bit_generator", rng)
    kind, sequence = type(bits), bits.seed_seq
    if type(sequence) is SeedSequence and kind.__module__.startswith("numpy."):
        original, sequence = sequence, _Spawner(**sequence.state)
        sequence.original = original
        kind.__init__(bits, sequence)  # the one way to set it that NumPy 1 and 2 share
    if type(sequence) is _Spawner:
        sequence.reseeded = value, 0
    if kind is PCG64 or kind is PCG64DXSM:
        bits.state = {
            "bit_generator": "PCG64" if kind is PCG64 else "PCG64DXSM",
            "state": {"state": value, "inc": _INCREMENT},
            "has_uint32": 0,
            "uinteger": 0,
        }
    else:
        bits.state = kind(value).state


def _get_bits(rng: Any) -> _State:
    bits = getattr(rng, "bit_generator", rng)
    state = _State(bits.state)
    state.reseeded = getattr(bits.seed_seq, "reseeded", None)
    return state


def _set_bits(rng: Any, state: _State) -> None:
    bits = getattr(rng, "bit_generator", rng)
    bits.state = state
    if type(bits.seed_seq) is _Spawner:
        bits.seed_seq.reseeded = state.reseeded


def _seed_legacy(rng: Any, value: int) -> None:
    try:
        rng.seed(value)
    except TypeError:  # only a Mersenne Twister can be reseeded that way
        rng.set_state({**type(bit_generator_of(rng))(value).state, "has_gauss": 0, "gauss": 0.0})


@functools.cache
def _memory_is_readable() -> bool:
    """Whether a twister's memory is laid out as `_Twister` says. If not, `get_state` is used."""
    bits = MT19937(1)
    state = bits.state["state"]
    expected = np.array([*state["key"], state["pos"]], dtype=np.uint32).tobytes()
    return _Twister.from_address(bits.ctypes.state_address).raw == expected


def _get_legacy(rng: Any) -> Any:
    """The state of a `RandomState`: its twister's memory, and the Gaussian that it has in hand, if any.

    `get_state` and `set_state` together take as long as seeding ten samples, and would run for each batch and
    each generator. So this copies the memory, whose address NumPy gives in its public `ctypes` interface. The
    bytes also have to stay as they are, since checkpoints hold digests of them.
    """
    bits = bit_generator_of(rng)
    if type(bits) is not MT19937 or not _memory_is_readable():
        return rng.get_state(legacy=False)
    memory = _Twister.from_address(bits.ctypes.state_address)
    words = memory.raw
    gauss = rng.standard_normal()  # Gaussians are made in pairs, and the second is cached
    if memory.raw == words:  # that draw came from the cache
        _set_legacy(rng, (words, gauss))
        return words, gauss
    rng.standard_normal()  # empties the cache again
    memory.raw = words
    return words, None


def _set_legacy(rng: Any, state: Any) -> None:
    bits = bit_generator_of(rng)
    if type(bits).__name__ != (state["bit_generator"] if type(state) is dict else "MT19937"):
        return  # `np.random.set_bit_generator` has put in another kind since, and the user's choice stays
    if isinstance(state, dict):
        rng.set_state(state)
        return
    words, gauss = state
    if gauss is None:
        rng.seed(0)  # empties the cache
        _Twister.from_address(bits.ctypes.state_address).raw = words
    else:
        *key, position = np.frombuffer(words, dtype=np.uint32).tolist()
        rng.set_state(("MT19937", key, position, 1, gauss))


register_adapter(RandomState, seed=_seed_legacy, get_state=_get_legacy, set_state=_set_legacy)
for _kind in (Generator, BitGenerator):
    register_adapter(_kind, seed=_seed_bits, bits=128, get_state=_get_bits, set_state=_set_bits)
