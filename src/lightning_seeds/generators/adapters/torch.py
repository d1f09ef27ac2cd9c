"""torch's generators, on any device, and the integer seed of a DistributedSampler."""

import torch
from torch.utils.data import DistributedSampler

from lightning_seeds.generators.registry import register_adapter

register_adapter(
    torch.Generator,
    seed=torch.Generator.manual_seed,
    get_state=torch.Generator.get_state,
    set_state=torch.Generator.set_state,
)
register_adapter(
    DistributedSampler, seed=lambda sampler, value: setattr(sampler, "seed", value), scope="shared"
)
