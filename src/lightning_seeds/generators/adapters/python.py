"""Python's `random`."""

import random
from typing import Any

from lightning_seeds.generators.registry import register_adapter

_seed_twister = random.Random.__mro__[1].seed  # type: ignore[attr-defined]


def _seed(rng: Any, value: int) -> None:
    if type(rng) is random.Random:  # what `seed` does for an integer, without its checks
        _seed_twister(rng, value)
        rng.gauss_next = None  # type: ignore[attr-defined]
    else:
        rng.seed(value)


register_adapter(
    random.Random,
    seed=_seed,
    bits=128,
    get_state=lambda rng: rng.getstate(),
    set_state=lambda rng, state: rng.setstate(state),
)
register_adapter(
    random.SystemRandom,
    prepare=lambda rng: "a SystemRandom ignores seeds, so its draws differ in each run. Use random.Random.",
)
