"""Answers questions about a Trainer's strategy, and lets a step bypass DDP's reduction of gradients."""

import contextlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_seeds.loading.torch_private import ignored_by_ddp
from lightning_seeds.patching import Call, Patch
from lightning_seeds.plugin.lightning_private.trainer import imported

# The strategy calls a step through this, so that DDP's or FSDP's own forward runs around it.
FORWARD = "_forward_redirection"


def ddp_of(trainer: Trainer) -> DistributedDataParallel | None:
    model = trainer.strategy.model
    return model if isinstance(model, DistributedDataParallel) else None


def keeps_whole_replicas(trainer: Trainer) -> bool:
    """Whether each device holds the whole model and reads its own data, as on one device or under DDP.

    The class alone does not tell, since DeepSpeed's strategy derives from DDP's.
    """
    kinds, strategy = imported(trainer, "strategies"), trainer.strategy
    is_plain = isinstance(strategy, (kinds.SingleDeviceStrategy, kinds.DDPStrategy))
    layout = trainer.distributed_sampler_kwargs or {"num_replicas": 1}
    return (
        is_plain
        and not strategy.handles_gradient_accumulation
        and layout["num_replicas"] == trainer.world_size
    )


def own_reduction(trainer: Trainer) -> str | None:
    """The option, if any, that makes DDP do something other than average all gradients."""
    options = vars(trainer.strategy)
    if options.get("_ddp_comm_hook") or options.get("_model_averaging_period"):
        return "a communication hook"
    ignored = ignored_by_ddp(trainer.lightning_module)
    if any(p.requires_grad and name in ignored for name, p in trainer.lightning_module.named_parameters()):
        return "parameters to ignore"
    return None


def fsdp_modules(trainer: Trainer) -> list[torch.nn.Module]:
    """The modules whose weights FSDP gathers when they are called."""
    if keeps_whole_replicas(trainer) or trainer.strategy.model is None:
        return []
    from torch.distributed import fsdp  # The import is slow, and few runs need it.

    kinds = (fsdp.FullyShardedDataParallel, getattr(fsdp, "FSDPModule", ()))  # That is public from torch 2.6.
    return [part for part in trainer.strategy.model.modules() if isinstance(part, kinds)]


def offloads_gradients(trainer: Trainer) -> bool:
    """Whether `FSDPStrategy`, or a wrapper that the user has made for it, has `cpu_offload`.

    Each backward then overwrites the gradients on the CPU. `fully_shard` adds to them, and does not count.
    """
    if not isinstance(trainer.strategy, imported(trainer, "strategies").FSDPStrategy):
        return False
    offloads = (getattr(owner, "cpu_offload", None) for owner in (trainer.strategy, *fsdp_modules(trainer)))
    return any(offload and offload.offload_params for offload in offloads)


def timeout(trainer: Trainer) -> timedelta | None:
    """How long the strategy lets a rank wait for the others. A new process group does not inherit that."""
    return getattr(trainer.strategy, "_timeout", None)


def syncs_batch_norm(trainer: Trainer) -> bool:
    """Whether the Trainer has `sync_batchnorm=True`. On one device, the model's layers do not show it."""
    return trainer._accelerator_connector._layer_sync is not None


def without_sync(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Within this block, DDP does not reduce the gradients of a backward.

    That only saves time, as the mean is the same either way. DDP with a static graph must always reduce, and
    is left alone.
    """
    ddp = ddp_of(trainer)
    return ddp.no_sync() if ddp and not ddp.static_graph else contextlib.nullcontext()


def without_ddp(trainer: Trainer) -> contextlib.AbstractContextManager[object]:
    """Within this block, a step bypasses DDP's wrapper and runs as on one device.

    Nothing is reduced, and `torch.compile` does not split the graph at DDP's buckets, which could change the
    bits.
    """

    def direct(run: Call, wrapper: object, module: object, name: str, *args: Any) -> Any:
        method: Callable[..., Any] = getattr(module, name)
        return method(*args, **run.keywords)

    return Patch(trainer.strategy, FORWARD, direct)
