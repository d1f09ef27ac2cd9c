"""The adapters for Python's `random`."""

import random
from typing import Any

from lightning_seeds.generators.registry import register_adapter

_seed_words = random.Random.__mro__[1].seed  # type: ignore[attr-defined]


def _seed_plainly(rng: random.Random, value: int) -> None:
    rng.seed(value)


def _seed_quickly(rng: Any, value: int) -> None:
    """Do what `Random.seed` does with an integer, without its checks, which would run for each sample."""
    if type(rng) is random.Random:
        _seed_words(rng, value)
        rng.gauss_next = None  # type: ignore[attr-defined]
    else:
        rng.seed(value)


def _quick_way_works() -> bool:
    """It relies on how `Random` is built, so compare its result with the plain way's."""
    rng = random.Random(0)
    rng.gauss(0, 1)
    _seed_quickly(rng, 2**100)
    return rng.getstate() == random.Random(2**100).getstate()


register_adapter(
    random.Random,
    seed=_seed_quickly if _quick_way_works() else _seed_plainly,
    bits=128,
    get_state=lambda rng: rng.getstate(),
    set_state=lambda rng, state: rng.setstate(state),
)
register_adapter(
    random.SystemRandom,
    prepare=lambda rng: "a SystemRandom ignores seeds, so its draws differ in each run. Use random.Random.",
)
