"""numba keeps two generators for each thread: one behind `np.random`, one behind `random`.

Its C helpers reach both without compiling anything.
"""

import ctypes
from typing import Any

from lightning_seeds.generators.registry import register_adapter


def _pointers(numba: Any) -> tuple[int, int]:
    return numba._helperlib.rnd_get_np_state_ptr(), numba._helperlib.rnd_get_py_state_ptr()


def seed_thread(numba: Any, value: int) -> None:
    """Seed the calling thread's two generators, differently."""
    for_numpy, for_python = _pointers(numba)
    numba._helperlib.rnd_seed(for_numpy, value)
    numba._helperlib.rnd_seed(for_python, value ^ 0x9E3779B9)


class _Twister(ctypes.Structure):
    """numba's `rnd_state_t`. Its own helpers leave out the second Gaussian of each pair."""

    _fields_ = (
        ("index", ctypes.c_int),
        ("words", ctypes.c_uint * 624),
        ("has_gauss", ctypes.c_int),
        ("gauss", ctypes.c_double),
    )


class _State(list[Any]):
    """Both generators' words. `gaussians` is no item, because checkpoints hold digests of the items."""

    gaussians: list[tuple[int, float]]


def _get_state(numba: Any) -> _State:
    pointers = _pointers(numba)
    state = _State(map(numba._helperlib.rnd_get_state, pointers))
    state.gaussians = [(twister.has_gauss, twister.gauss) for twister in map(_Twister.from_address, pointers)]
    return state


def _set_state(numba: Any, state: _State) -> None:
    for pointer, words, gaussian in zip(_pointers(numba), state, state.gaussians, strict=True):
        numba._helperlib.rnd_set_state(pointer, words)
        twister = _Twister.from_address(pointer)
        twister.has_gauss, twister.gauss = gaussian


register_adapter(
    "numba", seed=seed_thread, get_state=_get_state, set_state=_set_state, versions=("0.58", "0.70")
)
