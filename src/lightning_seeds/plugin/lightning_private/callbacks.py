"""What Lightning's own callbacks leave out of a checkpoint, or get wrong when they go on from one."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.plugin.lightning_private import pruning
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, imported
from lightning_seeds.plugin.options import ReportingCallback

# They report on a run, or watch the clock. Nothing that they hold bears on the weights.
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
    """A class that this version of Lightning lacks has no instances."""
    home = imported(trainer, "callbacks")
    return isinstance(callback, tuple(getattr(home, name) for name in names if hasattr(home, name)))


def only_reports(trainer: Trainer, callback: object) -> bool:
    return isinstance(callback, ReportingCallback) or is_a(trainer, callback, *_REPORTING)


def waits_for_optimizer(trainer: Trainer, callback: object) -> bool:
    """Whether its `on_train_batch_end` is one of Lightning's that saves or stops by the clock or by the step.

    Such a call can be left out while gradients accumulate, since the next one makes up for it.
    """
    home = imported(trainer, "callbacks")
    method = getattr(type(callback), "on_train_batch_end", None)
    return method in (home.ModelCheckpoint.on_train_batch_end, home.Timer.on_train_batch_end)


def _all(trainer: Trainer, name: str) -> list[Any]:
    return [callback for callback in callbacks_of(trainer) if is_a(trainer, callback, name)]


@dataclass(frozen=True)
class Omitted:
    """What the callbacks would need to go on, and do not save."""

    pruned: dict[str, pruning.Pruned] = field(default_factory=dict)
    # By attribute. `LearningRateFinder` runs again, and finds another rate for trained weights.
    rates: dict[str, float] = field(default_factory=dict)
    stopped_by: list[str] = field(default_factory=list)  # each `EarlyStopping` that has ended the run


def _tuned_names(trainer: Trainer) -> Iterator[str]:
    has = imported(trainer, "utilities.parsing").lightning_hasattr
    for finder in _all(trainer, "LearningRateFinder"):
        names = [finder._attr_name] if finder._attr_name else ["lr", "learning_rate"]
        yield from [name for name in names if finder._update_attr and has(trainer.lightning_module, name)][:1]


def _has_stopped(stopper: Any) -> bool:
    reason = getattr(stopper, "stopping_reason", None)  # since Lightning 2.6
    return bool(
        stopper.wait_count >= max(1, stopper.patience) or stopper.stopped_epoch or (reason and reason.value)
    )


def omitted(trainer: Trainer, *, hooks_follow: bool) -> Omitted:
    module, get = trainer.lightning_module, imported(trainer, "utilities.parsing").lightning_getattr
    pruned: dict[str, pruning.Pruned] = {}
    for pruner in _all(trainer, "ModelPruning"):
        pruned |= pruning.pruned(pruner, module, hooks_follow=hooks_follow)
    rates = {
        name: float(rate) for name in _tuned_names(trainer) if isinstance(rate := get(module, name), float)
    }
    stoppers = _all(trainer, "EarlyStopping") if trainer.should_stop else []
    return Omitted(pruned, rates, [str(stopper.state_key) for stopper in stoppers if _has_stopped(stopper)])


def put_back(trainer: Trainer, saved: Omitted) -> None:
    """Each part only if its callback is still there."""
    module = trainer.lightning_module
    for pruner in _all(trainer, "ModelPruning"):
        pruning.prune_again(pruner, module, saved.pruned)
    for name in set(saved.rates).intersection(_tuned_names(trainer)):
        imported(trainer, "utilities.parsing").lightning_setattr(module, name, saved.rates[name])
    for swa in _all(trainer, "StochasticWeightAveraging"):  # its last epoch sets this for `on_train_end`
        vars(swa).setdefault("_accumulate_grad_batches", trainer.accumulate_grad_batches)


def stops_again(trainer: Trainer, saved: Omitted) -> bool:
    return any(str(stopper.state_key) in saved.stopped_by for stopper in _all(trainer, "EarlyStopping"))


def unstarted_averagers(trainer: Trainer) -> Iterator[tuple[Callable[[], None], int]]:
    """For each `StochasticWeightAveraging` that was under way, what starts it, and its last update's epoch.

    Its next `on_train_epoch_start` builds its scheduler anew, which moves the learning rate. A subclass's own
    part of that hook is not called, as this is no epoch's start.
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
    schedulers = _all(trainer, "GradientAccumulationScheduler")
    return {str(epoch): count for epoch, count in schedulers[0].scheduling.items()} if schedulers else None
