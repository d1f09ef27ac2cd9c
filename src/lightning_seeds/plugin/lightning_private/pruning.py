"""`ModelPruning` saves pruned weights as plain ones, which would grow back after a resume."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils import prune

from lightning_seeds.loading.state.stored import optional


@dataclass(frozen=True)
class Pruned:
    """One pruned tensor."""

    mask: torch.Tensor  # eight elements to a byte
    # On one device, the lottery ticket's first rewind ties its copy to the weights, so later ones do nothing.
    is_tied: bool
    # Hooks see the weights of the latest forward pass. Kept if one of them will run before the next.
    last_used: torch.Tensor | None = optional()


def _tensors(pruner: Any, module: torch.nn.Module) -> Iterator[tuple[str, Any, str, torch.Tensor | None]]:
    """For each tensor to prune: its path, its module, its name there, and the lottery ticket's copy."""
    paths = {id(owner): path for path, owner in module.named_modules()}
    for owner, name in pruner._parameters_to_prune:
        ticket = (pruner._original_layers or {}).get(id(owner))
        yield f"{paths.get(id(owner))}.{name}", owner, name, getattr(ticket["data"], name) if ticket else None


def pruned(pruner: Any, module: torch.nn.Module, *, hooks_follow: bool) -> dict[str, Pruned]:
    return {
        path: Pruned(
            torch.from_numpy(np.packbits(getattr(owner, f"{name}_mask").bool().cpu().numpy())),
            ticket is not None and ticket.data_ptr() == getattr(owner, f"{name}_orig").data_ptr(),
            getattr(owner, name).detach().cpu().clone() if hooks_follow else None,
        )
        for path, owner, name, ticket in _tensors(pruner, module)
        if pruner._make_pruning_permanent and hasattr(owner, f"{name}_mask")
    }


def prune_again(pruner: Any, module: torch.nn.Module, saved: dict[str, Pruned]) -> None:
    for path, owner, name, ticket in _tensors(pruner, module):
        if (entry := saved.get(path)) is None:
            continue
        weight = getattr(owner, name)
        mask = np.unpackbits(entry.mask.cpu().numpy(), count=weight.numel()).reshape(weight.shape)
        prune.custom_from_mask(owner, name, torch.from_numpy(mask).to(weight))
        if entry.is_tied and ticket is not None:
            ticket.data = weight.data
        if entry.last_used is not None:
            setattr(owner, name, entry.last_used.to(weight))
