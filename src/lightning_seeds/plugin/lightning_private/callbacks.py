"""What we need to know about Lightning's own callbacks for an exact resume.

Some of them leave state out of a checkpoint, or go wrong when they are restored from one. This module saves
and repairs that. It also tells apart the callbacks that cannot change a run.

`ModelPruning`, for one, saves pruned weights without their masks, so they would grow back after a resume.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelPruning
from torch.nn.utils import prune

from lightning_seeds.loading.state.stored import optional
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, imported
from lightning_seeds.plugin.options import ReportingCallback


@dataclass(frozen=True)
class Pruned:
    """One pruned tensor."""

    mask: torch.Tensor  # The mask is packed, with eight elements to a byte.
    # Under the lottery ticket hypothesis, the callback resets the weights to a copy of their first values. On
    # a single device the first reset makes the two share their memory, so that later resets do nothing. A
    # resumed run has to do the same.
    is_tied: bool
    # Torch computes the pruned tensor in each forward pass, so hooks see the values of the latest one. They
    # are saved because a resume may prune, or call other hooks, before its first forward pass.
    last_used: torch.Tensor | None = optional()


def _tensors(
    pruner: ModelPruning, module: torch.nn.Module
) -> Iterator[tuple[str, torch.nn.Module, str, torch.Tensor | None]]:
    """For each tensor to prune: its path, its module, its name there, and the lottery ticket's copy."""
    paths = {id(owner): path for path, owner in module.named_modules()}
    for owner, name in pruner._parameters_to_prune:
        ticket = (pruner._original_layers or {}).get(id(owner))
        yield f"{paths.get(id(owner))}.{name}", owner, name, getattr(ticket["data"], name) if ticket else None


def _masks(pruner: ModelPruning, module: torch.nn.Module) -> dict[str, Pruned]:
    """What to save of each tensor that has been pruned so far, by path."""
    return {
        path: Pruned(
            torch.from_numpy(np.packbits(getattr(owner, f"{name}_mask").bool().cpu().numpy())),
            ticket is not None and ticket.data_ptr() == getattr(owner, f"{name}_orig").data_ptr(),
            getattr(owner, name).detach().cpu().clone(),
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


# These callbacks only report on a run or watch the clock. Nothing that they hold affects the weights.
_REPORTING = (
    "ProgressBar",
    "ModelSummary",
    "LearningRateMonitor",
    "DeviceStatsMonitor",
    "ThroughputMonitor",
    "SpikeDetection",
    "Timer",
)


def is_a(trainer: Trainer, callback: object, *names: str) -> bool:
    """Whether `callback` is an instance of one of the Lightning callback classes with these names.

    The classes come from the Trainer's own package. A name that this version of Lightning lacks matches
    nothing.
    """
    home = imported(trainer, "callbacks")
    return isinstance(callback, tuple(getattr(home, name) for name in names if hasattr(home, name)))


def is_tuning(trainer: Trainer) -> bool:
    """Whether `fit` was called by Lightning's Tuner, which leaves it again before the first real step."""
    finders = (c for c in callbacks_of(trainer) if is_a(trainer, c, "LearningRateFinder", "BatchSizeFinder"))
    return any(finder._early_exit for finder in finders)


def only_reports(trainer: Trainer, callback: object) -> bool:
    return isinstance(callback, ReportingCallback) or is_a(trainer, callback, *_REPORTING)


def waits_for_optimizer(trainer: Trainer, callback: object) -> bool:
    """Whether the callback has the `on_train_batch_end` of Lightning's `ModelCheckpoint` or `Timer`.

    Those save or stop by the clock or by the step. We skip their call while gradients accumulate, so that
    they act at a safe point. The call after the optimizer's step makes up for it.
    """
    home = imported(trainer, "callbacks")
    method = getattr(type(callback), "on_train_batch_end", None)
    return method in (home.ModelCheckpoint.on_train_batch_end, home.Timer.on_train_batch_end)


def _all(trainer: Trainer, name: str) -> list[Any]:
    return [callback for callback in callbacks_of(trainer) if is_a(trainer, callback, name)]


@dataclass(frozen=True)
class Omitted:
    """What Lightning's callbacks need for an exact resume, and do not save themselves."""

    pruned: dict[str, Pruned] = field(default_factory=dict)
    # These are the rates that `LearningRateFinder` has set, by attribute. It runs again at a resume, and
    # would find another rate for the trained weights.
    rates: dict[str, float] = field(default_factory=dict)
    # These are the state keys of the `EarlyStopping` callbacks that have ended the run.
    stopped_by: list[str] = field(default_factory=list)


def _tuned_names(trainer: Trainer) -> Iterator[str]:
    """The name of the attribute that each `LearningRateFinder` sets."""
    has = imported(trainer, "utilities.parsing").lightning_hasattr
    for finder in _all(trainer, "LearningRateFinder"):
        names = [finder._attr_name] if finder._attr_name else ["lr", "learning_rate"]
        yield from [name for name in names if finder._update_attr and has(trainer.lightning_module, name)][:1]


def _has_stopped(stopper: EarlyStopping) -> bool:
    reason = getattr(stopper, "stopping_reason", None)  # Lightning has this since version 2.6.
    return bool(
        stopper.wait_count >= max(1, stopper.patience) or stopper.stopped_epoch or (reason and reason.value)
    )


def omitted(trainer: Trainer) -> Omitted:
    """Read what is to be saved."""
    module, get = trainer.lightning_module, imported(trainer, "utilities.parsing").lightning_getattr
    pruned: dict[str, Pruned] = {}
    for pruner in _all(trainer, "ModelPruning"):
        pruned |= _masks(pruner, module)
    rates = {
        name: float(rate) for name in _tuned_names(trainer) if isinstance(rate := get(module, name), float)
    }
    stoppers = _all(trainer, "EarlyStopping") if trainer.should_stop else []
    return Omitted(pruned, rates, [str(stopper.state_key) for stopper in stoppers if _has_stopped(stopper)])


def put_back(trainer: Trainer, saved: Omitted) -> None:
    """Restore each part of `saved` whose callback the Trainer still has."""
    module = trainer.lightning_module
    for pruner in _all(trainer, "ModelPruning"):
        prune_again(pruner, module, saved.pruned)
    for name in set(saved.rates).intersection(_tuned_names(trainer)):
        imported(trainer, "utilities.parsing").lightning_setattr(module, name, saved.rates[name])
    # SWA sets this attribute at the start of its last epoch and reads it in `on_train_end`, so a later resume
    # would lack it.
    for swa in _all(trainer, "StochasticWeightAveraging"):
        vars(swa).setdefault("_accumulate_grad_batches", trainer.accumulate_grad_batches)


def end_pruning(trainer: Trainer, not_yet_called: list[str]) -> None:
    """Remove the restored masks again, for each `ModelPruning` whose `on_train_end` had done so."""
    for pruner in _all(trainer, "ModelPruning"):
        if pruner._make_pruning_permanent and str(pruner.state_key) not in not_yet_called:
            pruner.make_pruning_permanent(trainer.lightning_module)


def stops_again(trainer: Trainer, saved: Omitted) -> bool:
    """Whether the Trainer still has an `EarlyStopping` that had ended the saved run."""
    return any(str(stopper.state_key) in saved.stopped_by for stopper in _all(trainer, "EarlyStopping"))


def unstarted_averagers(trainer: Trainer) -> Iterator[tuple[Callable[[], None], int]]:
    """For each `StochasticWeightAveraging` that was under way, a call that starts it, and an epoch for that.

    After a resume, its next `on_train_epoch_start` would build its scheduler anew, which moves the learning
    rate. So the caller starts it early, in the epoch of its last update, and then puts the rate back. A
    subclass's own part of that hook is not called, as no epoch is really starting.
    """
    start = imported(trainer, "callbacks").StochasticWeightAveraging.on_train_epoch_start
    for swa in _all(trainer, "StochasticWeightAveraging"):
        if swa._scheduler_state is not None and not swa._initialized:
            yield functools.partial(start, swa, trainer, trainer.lightning_module), swa._latest_update_epoch


def swap_averages_out(trainer: Trainer) -> bool:
    """Undo what `WeightAveraging` does for a validation. Returns whether there is such a callback."""
    averagers = _all(trainer, "WeightAveraging")
    for averager in reversed(averagers):
        averager._swap_models(trainer.lightning_module)
    return bool(averagers)


def accumulation_schedule(trainer: Trainer) -> dict[str, int] | None:
    """The schedule of the `GradientAccumulationScheduler`, if there is one, with the epochs as text."""
    schedulers = _all(trainer, "GradientAccumulationScheduler")
    return {str(epoch): count for epoch, count in schedulers[0].scheduling.items()} if schedulers else None
