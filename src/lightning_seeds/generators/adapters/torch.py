"""The adapters for torch's generators on any device, and for the integer seed of a DistributedSampler."""

from typing import Any, cast

import torch
from torch.utils.data import DistributedSampler

from lightning_seeds.generators.registry import Adapter, register_adapter


def is_lost_in_fork(obj: object) -> bool:
    """Whether it is a generator on a GPU, in a fork of a process that had started CUDA.

    Seeding or reading it there asks the driver for the current device, which raises.
    """
    is_on_gpu = issubclass(type(obj), torch.Generator) and cast(torch.Generator, obj).device.type == "cuda"
    return is_on_gpu and bool(torch.cuda._is_in_bad_fork())


def _seed_gpus(cuda: Any, value: int) -> None:
    for generator in cuda.default_generators:  # `manual_seed_all` takes many times as long
        generator.manual_seed(value)


def _set_gpus(cuda: Any, states: torch.Tensor) -> None:
    for generator, state in zip(cuda.default_generators, states, strict=True):
        generator.set_state(state.clone())  # it would read a view from the start of its storage


# The adapter for the module `torch.cuda`, which stands for the default generators of all GPUs. They all get
# one seed, as from `torch.manual_seed`, so that it does not matter on which card a dataset draws.
ALL_GPUS = Adapter(
    "cuda",
    _seed_gpus,
    32,
    lambda cuda: torch.stack([g.get_state() for g in cuda.default_generators]),
    _set_gpus,
)

register_adapter(
    torch.Generator,
    seed=torch.Generator.manual_seed,
    get_state=torch.Generator.get_state,
    set_state=torch.Generator.set_state,
)
Adapter(
    DistributedSampler,
    seed=lambda sampler, value: setattr(sampler, "seed", value),
    scopes={"": "shared"},
    given_seed=lambda sampler: vars(sampler).get("seed") if vars(sampler).get("shuffle") else None,
).install()
