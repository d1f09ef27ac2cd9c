"""torch's generators, on any device, and the integer seed of a DistributedSampler."""

import torch
from torch.utils.data import DistributedSampler

from lightning_seeds.generators.registry import Adapter, install, register_adapter

register_adapter(
    torch.Generator,
    seed=torch.Generator.manual_seed,
    get_state=torch.Generator.get_state,
    set_state=torch.Generator.set_state,
)
install(
    Adapter(
        DistributedSampler,
        seed=lambda sampler, value: setattr(sampler, "seed", value),
        scopes={"": "shared"},
        given_seed=lambda sampler: vars(sampler).get("seed") if vars(sampler).get("shuffle") else None,
    )
)
