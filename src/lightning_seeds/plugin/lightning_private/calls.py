"""Calls hooks as Lightning does, so that `self.log` and the profiler work there."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.plugin.lightning_private.trainer import imported

# The two functions of `trainer.call` through which Lightning calls the callbacks' hooks and the module's.
CALLERS = ("_call_callback_hooks", "_call_lightning_module_hook")


def call_hook(trainer: Trainer, hook: str, *args: Any) -> None:
    """Call `hook` for all callbacks and then for the module, through Lightning's own functions."""
    call = imported(trainer, "trainer.call")
    call._call_callback_hooks(trainer, hook, *args)
    call._call_lightning_module_hook(trainer, hook, *args)


def call_one(trainer: Trainer, hook_owner: Any, hook: str, *args: Any) -> None:
    """Call `hook` for one callback or for the module. Lightning has no function for a single callback."""
    module, method = trainer.lightning_module, getattr(hook_owner, hook)
    if not callable(method):
        return
    if hook_owner is module:
        label = f"[LightningModule]{type(module).__name__}.{hook}"
    else:
        label, args = f"[Callback]{hook_owner.state_key}.{hook}", (trainer, module, *args)
    outer, module._current_fx_name = module._current_fx_name, hook
    try:
        with vars(trainer)["profiler"].profile(label):
            method(*args)
    finally:
        module._current_fx_name = outer


def on_device(trainer: Trainer, batch: Any) -> Any:
    """`batch` as a training step gets it: converted to the run's precision, and moved to the device."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)
