"""The adapter for numba, which has two generators in each thread: for `np.random` and for `random`.

Its public way to seed them is a jitted function, which takes over half a second to compile in each worker.
It has no public way to save their states. Without that, a sample's seeds would leak into the model's draws.
So this uses numba's private C helpers, and checks them at first use.
"""

import ctypes
import functools
from types import ModuleType
from typing import Any

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.registry import register_adapter

_HELPERS = ("rnd_get_np_state_ptr", "rnd_get_py_state_ptr", "rnd_seed", "rnd_get_state", "rnd_set_state")


class _Twister(ctypes.Structure):
    """numba's `rnd_state_t`. Gaussians are made in pairs, and numba's helpers leave out the one in hand."""

    _fields_ = (
        ("index", ctypes.c_int),
        ("words", ctypes.c_uint * 624),
        ("has_gauss", ctypes.c_int),
        ("gauss", ctypes.c_double),
    )


@functools.cache
def _check_helpers(numba: ModuleType) -> None:
    """Raise unless the helpers exist, and `_Twister` reads the same state as they do."""
    helpers: Any = getattr(numba, "_helperlib", None)
    if all(hasattr(helpers, name) for name in _HELPERS):
        pointer = helpers.rnd_get_np_state_ptr()
        (index, words), twister = helpers.rnd_get_state(pointer), _Twister.from_address(pointer)
        if (twister.index, list(twister.words)) == (index, list(words)) and twister.has_gauss in (0, 1):
            return
    raise SeedError(
        f"numba {numba.__version__} keeps its generators in an unknown way. Install an earlier version of "
        "it, or upgrade lightning-seeds."
    )


def _pointers(numba: ModuleType) -> tuple[int, int]:
    """The addresses of the calling thread's two generators."""
    _check_helpers(numba)
    return numba._helperlib.rnd_get_np_state_ptr(), numba._helperlib.rnd_get_py_state_ptr()


def seed_thread(numba: ModuleType, value: int) -> None:
    """Seed the calling thread's two generators, differently."""
    for_numpy, for_python = _pointers(numba)
    numba._helperlib.rnd_seed(for_numpy, value)
    numba._helperlib.rnd_seed(for_python, value ^ 0x9E3779B9)


class _State(list[Any]):
    """Both generators' words. `gaussians` is not an item, as checkpoints hold digests of the items."""

    gaussians: list[tuple[int, float]]


def _get_state(numba: ModuleType) -> _State:
    pointers = _pointers(numba)
    state = _State(map(numba._helperlib.rnd_get_state, pointers))
    state.gaussians = [(twister.has_gauss, twister.gauss) for twister in map(_Twister.from_address, pointers)]
    return state


def _set_state(numba: ModuleType, state: _State) -> None:
    for pointer, words, gaussian in zip(_pointers(numba), state, state.gaussians, strict=True):
        numba._helperlib.rnd_set_state(pointer, words)
        twister = _Twister.from_address(pointer)
        twister.has_gauss, twister.gauss = gaussian


register_adapter(
    "numba", seed=seed_thread, get_state=_get_state, set_state=_set_state, versions=("0.58", "0.70")
)
