"""Python's `random`."""

import random

from lightning_seeds.generators.registry import register_adapter

register_adapter(
    random.Random,
    seed=lambda rng, value: rng.seed(value),
    bits=128,
    get_state=lambda rng: rng.getstate(),
    set_state=lambda rng, state: rng.setstate(state),
)
register_adapter(
    random.SystemRandom,
    prepare=lambda rng: "a SystemRandom ignores seeds, so its draws differ in each run. Use random.Random.",
)
