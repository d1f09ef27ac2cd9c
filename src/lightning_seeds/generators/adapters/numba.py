"""numba keeps two generators for each thread: one behind `np.random`, one behind `random`.

Its C helpers reach both without compiling anything.
"""

from typing import Any

from lightning_seeds.generators.registry import register_adapter


def _pointers(numba: Any) -> tuple[int, int]:
    return numba._helperlib.rnd_get_np_state_ptr(), numba._helperlib.rnd_get_py_state_ptr()


def seed_thread(numba: Any, value: int) -> None:
    """Seed the calling thread's two generators, differently."""
    for_numpy, for_python = _pointers(numba)
    numba._helperlib.rnd_seed(for_numpy, value)
    numba._helperlib.rnd_seed(for_python, value ^ 0x9E3779B9)


def _get_state(numba: Any) -> list[Any]:
    return [numba._helperlib.rnd_get_state(pointer) for pointer in _pointers(numba)]


def _set_state(numba: Any, states: list[Any]) -> None:
    for pointer, state in zip(_pointers(numba), states, strict=True):
        numba._helperlib.rnd_set_state(pointer, state)


register_adapter(
    "numba", seed=seed_thread, get_state=_get_state, set_state=_set_state, versions=("0.58", "0.70")
)
