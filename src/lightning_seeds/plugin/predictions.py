"""Counts the calls of `predict`, for `vary_predict`. Callbacks that release 0.2.0 pickled name this file."""

import torch


class PredictionCount:
    """It is in shared memory: under `ddp_spawn` and `ddp_fork`, only child processes see a call."""

    def __init__(self, count: int = 0) -> None:
        self._count = torch.tensor(count).share_memory_()

    def get(self) -> int:
        return int(self._count)

    def set(self, count: int) -> None:
        self._count.fill_(count)
