"""Saves and restores the masks of Lightning's `ModelPruning`.

That callback saves pruned weights as plain ones without their masks, so they would grow back after a resume.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from lightning.pytorch.callbacks import ModelPruning
from torch.nn.utils import prune

from lightning_seeds.loading.state.stored import optional


@dataclass(frozen=True)
class Pruned:
    """One pruned tensor."""

    mask: torch.Tensor  # The mask is packed, with eight elements to a byte.
    # Under the lottery ticket hypothesis, the callback resets the weights to a copy of their first values. On
    # a single device the first reset makes the two share their memory, so that later resets do nothing. A
    # resumed run has to do the same.
    is_tied: bool
    # Torch computes the pruned tensor in each forward pass, so hooks see the values of the latest one. They
    # are saved if a resume will call hooks before its first forward pass.
    last_used: torch.Tensor | None = optional()


def _tensors(
    pruner: ModelPruning, module: torch.nn.Module
) -> Iterator[tuple[str, torch.nn.Module, str, torch.Tensor | None]]:
    """For each tensor to prune: its path, its module, its name there, and the lottery ticket's copy."""
    paths = {id(owner): path for path, owner in module.named_modules()}
    for owner, name in pruner._parameters_to_prune:
        ticket = (pruner._original_layers or {}).get(id(owner))
        yield f"{paths.get(id(owner))}.{name}", owner, name, getattr(ticket["data"], name) if ticket else None


def pruned(pruner: ModelPruning, module: torch.nn.Module, *, hooks_follow: bool) -> dict[str, Pruned]:
    """What to save of each tensor that has been pruned so far, by path."""
    return {
        path: Pruned(
            torch.from_numpy(np.packbits(getattr(owner, f"{name}_mask").bool().cpu().numpy())),
            ticket is not None and ticket.data_ptr() == getattr(owner, f"{name}_orig").data_ptr(),
            getattr(owner, name).detach().cpu().clone() if hooks_follow else None,
        )
        for path, owner, name, ticket in _tensors(pruner, module)
        if pruner._make_pruning_permanent and hasattr(owner, f"{name}_mask")
    }


def prune_again(pruner: ModelPruning, module: torch.nn.Module, saved: dict[str, Pruned]) -> None:
    """Apply the saved masks to the restored weights."""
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
