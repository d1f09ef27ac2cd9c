"""Tells the calls of `predict` apart: counts them for `vary_predict`, and sees one repeat another."""

import torch

from lightning_seeds.generators.settings import Settings
from lightning_seeds.memo import ObjectMemo

REPEATED = (
    "This predict drew the same random numbers as an earlier one of this model, so passes for Monte Carlo "
    "dropout or test-time augmentation are all equal. Use one SeedCallback(vary_predict=True) for all passes."
)
_DRAWN: ObjectMemo[set[object]] = ObjectMemo()


class PredictionCount:
    """It is in shared memory: under `ddp_spawn` and `ddp_fork`, only child processes see a call."""

    def __init__(self) -> None:
        self._count = torch.zeros((), dtype=torch.int64).share_memory_()

    def get(self) -> int:
        return int(self._count)

    def set(self, count: int) -> None:
        self._count.fill_(count)


def repeats_earlier(module: object, settings: Settings, epoch: int) -> bool:
    """Note that a `predict` of `module` has drawn, and return whether one with its streams had before."""
    streams = settings.seed, frozenset(settings.streams.items()), settings.varied("predict", epoch)
    earlier = _DRAWN.get(module, set)
    is_repeat = streams in earlier
    earlier.add(streams)
    return is_repeat
