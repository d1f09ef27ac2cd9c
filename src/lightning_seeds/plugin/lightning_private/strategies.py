"""Facts about a Trainer's strategy, and its way with DDP's wrapper."""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch.nn.parallel import DistributedDataParallel

from lightning_seeds.loading.torch_private import ignored_by_ddp
from lightning_seeds.plugin.lightning_private.trainer import imported
from lightning_seeds.plugin.patching import Patch

# The strategy calls a step through this, so that DDP's or FSDP's own forward runs around it.
FORWARD = "_forward_redirection"


def ddp_of(trainer: Trainer) -> DistributedDataParallel | None:
    model = trainer.strategy.model
    return model if isinstance(model, DistributedDataParallel) else None


def keeps_whole_replicas(trainer: Trainer) -> bool:
    """Whether this is one device or plain DDP. DeepSpeed's strategy derives from DDP's."""
    kinds, strategy = imported(trainer, "strategies"), trainer.strategy
    is_plain = isinstance(strategy, (kinds.SingleDeviceStrategy, kinds.DDPStrategy))
    layout = trainer.distributed_sampler_kwargs or {"num_replicas": 1}
    return (
        is_plain
        and not strategy.handles_gradient_accumulation
        and layout["num_replicas"] == trainer.world_size
    )


def own_reduction(trainer: Trainer) -> str | None:
    """What, if anything, makes DDP do other than average all gradients."""
    options = vars(trainer.strategy)
    if options.get("_ddp_comm_hook") or options.get("_model_averaging_period"):
        return "a communication hook"
    ignored = ignored_by_ddp(trainer.lightning_module)
    if any(p.requires_grad and name in ignored for name, p in trainer.lightning_module.named_parameters()):
        return "parameters to ignore"
    return None


def syncs_batch_norm(trainer: Trainer) -> bool:
    """Whether the Trainer was told to, which on one device has no effect."""
    return trainer._accelerator_connector._layer_sync is not None


def without_sync(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """A backward in here need not reduce. Reducing gives the same mean, and a static graph insists on it."""
    ddp = ddp_of(trainer)
    return ddp.no_sync() if ddp and not ddp.static_graph else contextlib.nullcontext()


def without_ddp(trainer: Trainer) -> contextlib.AbstractContextManager[object]:
    """A step in here runs as on one device: nothing is reduced, and `torch.compile` splits no graph."""

    def direct(run: Any, wrapper: Any, module: Any, name: str, *args: Any) -> Any:
        method: Callable[..., Any] = getattr(module, name)
        return method(*args, **run.keywords)

    return Patch(trainer.strategy, FORWARD, direct)
