"""Checks that DDP's replicas hold the same weights. DDP itself does so only at the start."""

from collections.abc import Iterator

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_seeds.keys.digest import digest
from lightning_seeds.plugin import distributed

_SAMPLED = 64  # About so many elements of each parameter go into its checksum one by one.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor's bits can be read directly. A DTensor's cannot, nor those that FSDP has freed."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    is_dense = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
    return is_dense and (tensor.untyped_storage().size() > 0 or not tensor.numel())


def _replicated(ddp: DistributedDataParallel) -> Iterator[tuple[str, torch.Tensor]]:
    """The parameters that DDP is meant to keep equal on all ranks."""
    for name, parameter in ddp.module.named_parameters():
        if parameter.requires_grad and is_plain(parameter) and name not in ddp.parameters_to_ignore:
            yield name, parameter.data


def bit_sums(weight: torch.Tensor) -> torch.Tensor:
    """A few integers that change if the tensor does, computed on its own device.

    The first is the sum of all elements' bits, which sees a change anywhere. The rest are a sample of the
    elements, which sees changes that cancel in that sum.
    """
    weight = torch.view_as_real(weight) if weight.is_complex() else weight
    bits = weight.view(_INTEGERS[weight.element_size()]).reshape(-1)
    return torch.cat([bits.sum(dtype=bits.dtype)[None], bits[:: len(bits) // _SAMPLED + 1]])


def checksum(weight: torch.Tensor) -> bytes:
    return digest(bit_sums(weight))


def drift(trainer: Trainer) -> str | None:
    """A warning's text if the replicas differ. All ranks must call this."""
    ddp = trainer.strategy.model
    if not isinstance(ddp, DistributedDataParallel) or ddp.process_group.size() != trainer.world_size:
        return None
    ours = {name: checksum(weight) for name, weight in _replicated(ddp)}
    if len(set(distributed.gather(trainer, digest(ours)))) == 1:
        return None
    everyone = distributed.gather(trainer, ours)
    name = next((name for name in ours if any(theirs.get(name) != ours[name] for theirs in everyone)), "")
    return (
        f"DDP's replicas differ at step {trainer.global_step}, first in {name}, so each rank trains a "
        "model of its own. If code adds noise to the weights before backward or between two optimizers, "
        "draw it from current_seeds('shared'). If it changes them from a rank's own batch, all-reduce "
        "that change."
    )
