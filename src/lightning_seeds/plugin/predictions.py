"""Counts the calls of `predict`, so that `vary_predict` can give each one other draws.

Callbacks that release 0.2.0 pickled name this module and its class, so neither may move.
"""

import torch


class PredictionCount:
    """A counter in shared memory.

    Under `ddp_spawn` and `ddp_fork` only the child processes see a call, and the parent must keep the count
    for the next one.
    """

    def __init__(self, count: int = 0) -> None:
        self._count = torch.tensor(count).share_memory_()

    def get(self) -> int:
        return int(self._count)

    def set(self, count: int) -> None:
        self._count.fill_(count)
