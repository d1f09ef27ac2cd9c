"""Sees a `fit` or a `predict` repeat the draws of an earlier one, where stock Lightning would draw anew."""

from collections.abc import Hashable

from lightning_seeds.generators.settings import Settings
from lightning_seeds.memo import ObjectMemo

PREDICT = (
    "This predict drew the same random numbers as an earlier one of this model, so passes for Monte Carlo "
    "dropout or test-time augmentation are all equal. Use one SeedCallback(vary_predict=True) for all passes."
)
_FIT = "This fit has the same order, augmentations and dropout as an earlier one of this model, because "
_WITH_A_SEED = (
    "SeedCallback was given its seed. For new ones in each round, leave the seed to seed_everything, or pass "
    "streams={'run': n} with another n each time."
)
_WITH_THE_MIXIN = "a seeded DataModule alone cannot tell one fit from the next. Add SeedCallback()."

# For each module, the numbers of its runs (see `Run.number`) by what they drew from.
_DRAWN: ObjectMemo[dict[Hashable, list[int]]] = ObjectMemo()


def _earlier(module: object, settings: Settings, stage: str, epoch: int, number: int) -> list[int]:
    """Note a run of `module`, and return the numbers of the earlier ones that had its draws."""
    draws = stage, settings.seed, frozenset(settings.streams.items()), settings.varied(stage, epoch)
    numbers = _DRAWN.get(module, dict).setdefault(draws, [])
    numbers.append(number)
    return numbers[:-1]


def of_predict(module: object, settings: Settings, epoch: int, number: int) -> str | None:
    """A warning's text. A program that has seeded torch alike for two passes wants them equal."""
    earlier = _earlier(module, settings, "predict", epoch, number)
    return PREDICT if earlier and number not in earlier else None


def of_fit(module: object, settings: Settings, number: int, has_callback: bool) -> str | None:
    """A warning's text for a fit from the first epoch on, whose draws cannot follow its number."""
    earlier = _earlier(module, settings, "train", 0, number)
    if len(earlier) != 1 or (number in earlier and not has_callback):
        return None
    return _FIT + (_WITH_A_SEED if has_callback else _WITH_THE_MIXIN)
