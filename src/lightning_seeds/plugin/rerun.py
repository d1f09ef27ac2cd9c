"""Lets the hooks at an epoch's start run again, without changing twice what the checkpoint holds."""

import contextlib
import copy
from collections.abc import Callable, Iterator

import torch
from lightning.pytorch import Trainer

from lightning_seeds.loading.torch_private import is_saved_buffer, writes_to


@contextlib.contextmanager
def keeping_saved_state(trainer: Trainer, warn: Callable[[str], None]) -> Iterator[None]:
    """Put buffers, optimizer settings and schedulers back. Weights are too large to copy, so it warns."""
    module = trainer.lightning_module
    saved = {name for name, owner in module.named_modules() for name in _saved_buffers(name, owner)}
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers() if name in saved}
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [copy.deepcopy({k: v for k, v in group.items() if k != "params"}) for group in groups]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    states = [copy.deepcopy(scheduler.state_dict()) for scheduler in schedulers]
    versions = [(parameter, writes_to(parameter)) for parameter in module.parameters()]
    yield
    with torch.no_grad():
        for name, buffer in module.named_buffers():
            if name in buffers and buffer.shape == buffers[name].shape:
                buffer.copy_(buffers[name])
    for group, setting in zip(groups, settings, strict=True):
        group.update(setting)
    for scheduler, state in zip(schedulers, states, strict=True):
        scheduler.load_state_dict(state)
    if any(writes_to(parameter) != version for parameter, version in versions):
        warn(
            "on_train_epoch_start changed weights, and has now run twice for the interrupted epoch. "
            "For equal weights, resume from an epoch-end checkpoint."
        )


def _saved_buffers(prefix: str, owner: torch.nn.Module) -> Iterator[str]:
    for name, _ in owner.named_buffers(recurse=False):
        if is_saved_buffer(owner, name):
            yield f"{prefix}.{name}" if prefix else name
