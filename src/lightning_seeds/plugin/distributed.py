"""Compares values between the ranks. All ranks must make the same calls, or some would wait for ever."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.origins import seed_of
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.loading.loader import process_layout

T = TypeVar("T")


def data_parallel_layout(trainer: Trainer) -> tuple[int, int]:
    """The data-parallel rank and size. Tensor-parallel peers share a rank."""
    layout = trainer.distributed_sampler_kwargs
    return (layout["rank"], layout["num_replicas"]) if layout else (0, 1)


def gather(trainer: Trainer, value: T) -> list[T]:
    """The `value` of each process, in the order of their global ranks."""
    size = process_layout()[1]
    if size == 1 or trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * size
    with torch.inference_mode(False):
        torch.distributed.all_gather_object(values, value)
    return values


def on_all_ranks(trainer: Trainer, action: Callable[[], T]) -> list[T]:
    """Run `action` and return each rank's result. If it raises a `SeedError` on any rank, all raise one."""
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


def seeded_by_rank(trainer: Trainer, generators: Iterable[GeneratorRef]) -> dict[str, int]:
    """Find the generators that the user has seeded by rank, as entries for `Relations.by_rank`.

    Call it only where the seeds that we set are the same on all ranks. It compares seeds and not states,
    because states also differ where the system gave the seed, or where one rank has drawn more.
    """
    rank, size = data_parallel_layout(trainer)
    if size == 1:
        return {}
    ours = {ref.rank_key: seed_of(ref) for ref in generators if ref.adapter.get_state}
    everyone = gather(trainer, (rank, ours))
    result = {}
    for key, seed in ours.items():
        seeds = {theirs.get(key) for _, theirs in everyone}
        if None not in seeds and len(seeds) > 1:
            result[key] = min(other for other, theirs in everyone if theirs[key] == seed)
    return result
