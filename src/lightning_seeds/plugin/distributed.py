"""Exchanges between ranks, so that an error is raised on all of them and none is left waiting."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.loader import process_layout

T = TypeVar("T")


def data_parallel_layout(trainer: Trainer) -> tuple[int, int]:
    """The data-parallel rank and size. Tensor-parallel peers share a rank."""
    layout = trainer.distributed_sampler_kwargs
    return (layout["rank"], layout["num_replicas"]) if layout else (0, 1)


def gather(trainer: Trainer, value: T) -> list[T]:
    size = process_layout()[1]
    if size == 1 or trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * size
    with torch.inference_mode(False):
        torch.distributed.all_gather_object(values, value)
    return values


def on_all_ranks(trainer: Trainer, action: Callable[[], T]) -> list[T]:
    """Each rank's result. If any rank raises a SeedError, all do."""
    result, failure = None, None
    try:
        result = action()
    except SeedError as error:
        failure = error
    outcomes: list[Any] = gather(trainer, (result, failure and str(failure)))
    if failure:
        raise failure
    for rank, (_, message) in enumerate(outcomes):
        if message:
            raise SeedError(f"On rank {rank}: {message}")
    return [result for result, _ in outcomes]
