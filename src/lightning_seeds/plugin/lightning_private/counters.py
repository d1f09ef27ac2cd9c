"""Reads and sets the counters and flags of a Trainer's loops.

Lightning keeps its progress in private attributes of the fit loop and the epoch loop. The rest of the plugin
reaches them through `Loops`, so that a change in Lightning has to be followed in one place.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_seeds.loading.loader import driver_of
from lightning_seeds.plugin.lightning_private import fetchers
from lightning_seeds.plugin.lightning_private.combined import COMBINED
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of

if TYPE_CHECKING:
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.progress import _ProcessedTracker, _ReadyCompletedTracker


class SavedCounts(NamedTuple):
    """Lightning's counts in a checkpoint."""

    epochs_begun: int
    begun: int  # This many batches of the latest epoch had begun.
    total_begun: int


def saved_counts(checkpoint: Mapping[str, Any]) -> SavedCounts | None:
    """Lightning's counts in `checkpoint`, or None if it has no state of the fit loop."""
    if (loop := (checkpoint.get("loops") or {}).get("fit_loop")) is None:
        return None
    batches = loop["epoch_loop.batch_progress"]
    return SavedCounts(
        loop["epoch_progress"]["total"]["ready"], batches["current"]["ready"], batches["total"]["ready"]
    )


class Loops:
    """Reads and sets the state of a Trainer's loops."""

    def __init__(self, trainer: Trainer, ranks_per_device: int = 1) -> None:
        """Under logical ranks, a training step takes `ranks_per_device` batches and counts as one."""
        self.trainer, self._ranks_per_device = trainer, ranks_per_device
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop

    @property
    def shards(self) -> bool:
        """Whether the data is to be divided among ranks, as Lightning would with a `DistributedSampler`."""
        connector = self.trainer._accelerator_connector
        return bool(
            connector.use_distributed_sampler and (connector.is_distributed or self._ranks_per_device > 1)
        )

    @property
    def finds_unused_parameters(self) -> bool:
        return bool(getattr(self.trainer.strategy, "_ddp_kwargs", {}).get("find_unused_parameters"))

    @property
    def averages_weights(self) -> bool:
        """Whether DDP runs local SGD, whose replicas differ between the averagings."""
        return getattr(self.trainer.strategy, "_model_averaging_period", None) is not None

    @property
    def evaluates_on_all_ranks(self) -> bool:
        """Whether every rank is sure to run the hooks of a validation or a test.

        Lightning refuses an empty loader on only some ranks, unless the user has allowed that.
        """
        hooks = (self.trainer.lightning_module, datamodule_of(self.trainer))
        return not any(getattr(h, "allow_zero_length_dataloader_with_multiple_devices", False) for h in hooks)

    @property
    def _fetcher(self) -> _DataFetcher:
        assert self._fit._data_fetcher is not None
        return self._fit._data_fetcher

    @property
    def training_data(self) -> CombinedLoader:
        """What Lightning will iterate, with whatever a strategy or a hook has put into it."""
        return self._fetcher.combined_loader

    def set_up_training_data(self, *, again: bool = False) -> None:
        if again:
            self.drop_training_data()
        self._fit.setup_data()

    def drop_training_data(self) -> None:
        """Have Lightning ask for the training loaders again."""
        self._fit._combined_loader = None

    def set_up_validation_data(self, *, even_if_not_due: bool) -> None:
        """Build the validation loaders early if this epoch validates, or with the flag if any epoch does."""
        trainer = self.trainer
        due = trainer.enable_validation if even_if_not_due else self._epoch._should_check_val_epoch()
        if due and trainer.val_dataloaders is None:
            trainer.validating = True
            self._epoch.val_loop.setup_data()
            trainer.training = True

    @property
    def batches_taken(self) -> int:
        """The number of batches that the loop has taken from the loaders in this epoch."""
        return int(self._epoch.batch_progress.current.ready)

    @property
    def batches_run(self) -> int:
        """The step has run for this many of those batches."""
        return cast("_ProcessedTracker", self._epoch.batch_progress.current).processed

    @property
    def batches_ended(self) -> int:
        """`on_train_batch_end` has finished for this many of them."""
        return self._epoch.batch_progress.current.completed

    @property
    def total_batches(self) -> int:
        """`batches_run` of all epochs together."""
        return cast("_ProcessedTracker", self._epoch.batch_progress.total).processed

    @property
    def logged_steps(self) -> int:
        """The step that loggers show."""
        return self._epoch._batches_that_stepped

    @property
    def fetched(self) -> int | None:
        """The batches read in this epoch if the step takes `dataloader_iter`, and otherwise None."""
        fetcher = self._fit._data_fetcher
        return fetcher.fetched if fetcher is not None and hasattr(fetcher, "_batch_idx") else None

    @property
    def scheduler_steps(self) -> int:
        return self._epoch.scheduler_progress.total.completed

    @property
    def is_in_scheduler(self) -> bool:
        """Whether a scheduler's step has begun and not finished."""
        return self._epoch.scheduler_progress.total.ready > self.scheduler_steps

    @property
    def has_pending_gradients(self) -> bool:
        """Whether the batch that has just run left gradients for a later step of automatic optimization."""
        return self.window > 1 and self.is_accumulating

    @property
    def window(self) -> int:
        """The number of batches whose gradients add up to one optimizer step.

        It is 1 in the last epoch of `StochasticWeightAveraging`, which computes no gradients and only updates
        BatchNorm's statistics.
        """
        return 1 if self._fit._skip_backward else self.trainer.accumulate_grad_batches

    @property
    def validates_every(self) -> int | None:
        """The batches between two validations. It is None if they come by the epoch or by the clock."""
        count = vars(self.trainer).get("val_check_batch")
        is_within = count != self.trainer.num_training_batches and self.trainer.enable_validation
        return count if isinstance(count, int) and is_within else None

    @property
    def is_accumulating(self) -> bool:
        return self._epoch._should_accumulate()

    @property
    def is_stopping(self) -> bool:
        """Whether `max_steps` or `should_stop` keeps the loop from taking another batch."""
        trainer = self.trainer
        return bool(
            0 <= trainer.max_steps <= trainer.global_step
            or (trainer.should_stop and self._fit._can_stop_early)
        )

    @property
    def is_done(self) -> bool:
        """Whether the run has reached any of its limits."""
        epochs = self.trainer.max_epochs
        return self.is_stopping or (epochs is not None and 0 <= epochs <= self.trainer.current_epoch)

    @property
    def has_read_all(self) -> bool:
        """Whether the epoch's last batch has been taken."""
        return self._epoch._num_ready_batches_reached()

    @property
    def was_cut_short(self) -> bool:
        """Whether the epoch that has just ended had batches left."""
        return self.is_stopping and not self.has_read_all and not self._fetcher.done

    @property
    def validates_only_to_stop(self) -> bool:
        """Whether the validation that is starting is the one that Lightning adds when it is told to stop."""
        trainer = self.trainer
        if not trainer.should_stop:
            return False
        trainer.should_stop = False
        try:
            return not self._epoch._should_check_val_fx(self._fetcher)
        finally:
            trainer.should_stop = True

    def start_epoch_afresh(self, epoch: int, total_batches: int, logged_steps: int) -> None:
        """Set the counters to the start of `epoch`. `Restart` takes care of the `restarting` flags."""
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            _set_all(tracker, epoch)
        self._epoch.batch_progress.reset_on_run()
        _set_all(self._epoch.batch_progress.total, total_batches)
        self._epoch._batches_that_stepped = logged_steps

    def count_epoch_as_started(self) -> None:
        """Set the counters as they are after the epoch's start hooks."""
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            vars(tracker).update(ready=tracker.completed + 1, started=tracker.completed + 1)

    def set_batch_counts(self, batches: int, total_batches: int, *, is_last: bool) -> None:
        """Set the counters as if this many batches had run, in this epoch and in all."""
        _set_all(self._epoch.batch_progress.total, total_batches)
        _set_all(self._epoch.batch_progress.current, batches)
        self._epoch.batch_progress.is_last_batch = is_last

    def _inner_progress(self) -> list[Any]:
        epoch = self._epoch
        automatic = epoch.automatic_optimization.optim_progress
        manual = epoch.manual_optimization.optim_step_progress
        return [automatic, manual, epoch.scheduler_progress, epoch.val_loop.batch_progress]

    def inner_counts(self) -> list[dict[str, Any]]:
        """The progress of the optimizers, the schedulers and validation.

        Lightning clears these when an epoch opens, so a resume reads them first and sets them again
        afterwards.
        """
        return [progress.state_dict() for progress in self._inner_progress()]

    def set_inner_counts(self, counts: list[dict[str, Any]]) -> None:
        for progress, state in zip(self._inner_progress(), counts, strict=True):
            progress.load_state_dict(state)

    def forget_open_calls(self, *, in_validation: bool) -> None:
        """Take the calls that a resume will make again out of the restored counts, so that they count once.

        Those are the calls that had begun and not finished, a `zero_grad` whose optimizer step had not come
        yet, and the batches of an interrupted validation.
        """
        optimizer = self._epoch.automatic_optimization.optim_progress.optimizer
        validation, cleared = self._epoch.val_loop.batch_progress, optimizer.zero_grad
        again = max(0, cleared.current.completed - optimizer.step.current.completed)
        cleared.current.completed -= again
        cleared.total.completed -= again
        validation.total.completed -= validation.current.completed * in_validation
        for progress in (optimizer.step, cleared, *self._inner_progress()[1:]):
            progress.total.reset_on_restart()
            progress.current.reset_on_restart()

    @property
    def has_own_combining(self) -> bool:
        """Whether the training CombinedLoader is of a subclass that may take batches as it likes."""
        cls = type(self.training_data)
        return not any((cls.__iter__, cls.__next__) == (c.__iter__, c.__next__) for c in COMBINED)

    def start_fetching(self, done: int, *, drop: int = 0) -> None:
        """Start Lightning's pass over the training data, as if `done` batches had already been fetched.

        Our loaders normally skip those batches themselves. If they start from the beginning instead, `drop`
        batches are read here and thrown away.
        """
        fetcher: Any = self._fetcher
        iter(fetcher)
        done, drop = done * self._ranks_per_device, drop * self._ranks_per_device
        if fetcher.length is not None:
            fetcher.length *= self._ranks_per_device
        if any((d := driver_of(leaf)) and d.reader.is_sharded for leaf in self.training_data.flattened):
            fetchers.look_ahead(fetcher)
        # A step that takes `dataloader_iter` reads through this wrapper.
        batches = getattr(fetcher, "iterator_wrapper", fetcher)
        collections.deque(map(next, itertools.repeat(batches, drop)), maxlen=0)
        fetcher.fetched += done - drop
        if fetcher.length is not None:
            fetcher.done = fetcher.fetched >= fetcher.length
        # A step that takes `dataloader_iter` gets each batch's number from these two counters.
        if done and self.fetched is not None:
            fetcher._batch_idx = done - 1
            if (iterator := self.training_data._iterator) is not None:
                iterator._idx = done
        fetcher._start_profiler = self._epoch._on_before_fetch
        fetcher._stop_profiler = self._epoch._on_after_fetch

    def finish_batch(self, *, validate: bool) -> None:
        """Do what Lightning does after a training step. Without `validate`, start after the validation."""
        if validate:
            self._epoch.on_advance_end(self._fetcher)
        else:
            self.step_plateau_schedulers("step")
            # Lightning logs no step for a batch within an accumulation. Such a batch gets here only if the
            # batches before it need not run again, because the run is stopping or computes no gradients.
            is_within = self.is_accumulating and (self.is_stopping or self._fit._skip_backward)
            self._epoch._batches_that_stepped += not is_within

    def step_plateau_schedulers(self, interval: str) -> None:
        self._epoch.update_lr_schedulers(interval, update_plateau_schedulers=True)


def _set_all(tracker: _ReadyCompletedTracker, value: int) -> None:
    """Set all counts of a tracker, such as `ready` and `completed`, to one value."""
    vars(tracker).update(dict.fromkeys(vars(tracker), value))
