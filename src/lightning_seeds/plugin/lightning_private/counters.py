"""Reads and sets the counters and flags of a Trainer's loops."""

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
    from lightning.pytorch.loops.progress import _ProcessedTracker


class Counters(NamedTuple):
    """Lightning's counts of training batches."""

    begun: int  # batches of this epoch whose step has begun
    batches: int  # and those whose step has run
    ended: int  # and those whose on_train_batch_end has
    total_batches: int
    logged_steps: int  # the step that loggers show
    is_last: bool


class SavedCounts(NamedTuple):
    """Lightning's counts in a checkpoint."""

    epochs_begun: int
    begun: int  # batches of the latest epoch
    total_begun: int


def saved_counts(checkpoint: Mapping[str, Any]) -> SavedCounts | None:
    """None if the checkpoint has none."""
    if (loop := (checkpoint.get("loops") or {}).get("fit_loop")) is None:
        return None
    batches = loop["epoch_loop.batch_progress"]
    return SavedCounts(
        loop["epoch_progress"]["total"]["ready"], batches["current"]["ready"], batches["total"]["ready"]
    )


class Loops:
    """Reads and sets the state of a Trainer's loops."""

    def __init__(self, trainer: Trainer, ranks_per_device: int = 1) -> None:
        """`ranks_per_device`: a training step takes so many batches, one for each logical rank."""
        self.trainer, self._ranks_per_device = trainer, ranks_per_device
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop

    @property
    def shards(self) -> bool:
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
        """Whether each rank is sure to run the hooks of a validation or a test. Lightning checks that."""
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
        trainer = self.trainer
        due = trainer.enable_validation if even_if_not_due else self._epoch._should_check_val_epoch()
        if due and trainer.val_dataloaders is None:
            trainer.validating = True
            self._epoch.val_loop.setup_data()
            trainer.training = True

    def counters(self) -> Counters:
        progress = self._epoch.batch_progress
        current, total = (
            cast("_ProcessedTracker", progress.current),
            cast("_ProcessedTracker", progress.total),
        )
        return Counters(
            current.started,
            current.processed,
            current.completed,
            total.processed,
            self._epoch._batches_that_stepped,
            progress.is_last_batch,
        )

    @property
    def batches_taken(self) -> int:
        return int(self._epoch.batch_progress.current.ready)

    @property
    def batches_run(self) -> tuple[int, int]:
        """The cheap part of `counters`, for each step."""
        current = cast("_ProcessedTracker", self._epoch.batch_progress.current)
        return current.processed, self._epoch._batches_that_stepped

    @property
    def fetched(self) -> int | None:
        """The batches read in this epoch, if the step takes `dataloader_iter` and so reads any number."""
        fetcher = self._fit._data_fetcher
        return fetcher.fetched if fetcher is not None and hasattr(fetcher, "_batch_idx") else None

    @property
    def scheduler_steps(self) -> int:
        return self._epoch.scheduler_progress.total.completed

    @property
    def is_in_scheduler(self) -> bool:
        return self._epoch.scheduler_progress.total.ready > self.scheduler_steps

    @property
    def has_pending_gradients(self) -> bool:
        """After a batch under automatic optimisation."""
        return self.window > 1 and self.is_accumulating

    @property
    def window(self) -> int:
        """How many batches' gradients add up. SWA's last epoch computes none, and only feeds BatchNorm."""
        return 1 if self._fit._skip_backward else self.trainer.accumulate_grad_batches

    @property
    def validates_every(self) -> int | None:
        """In batches, unless it validates only at the epoch's end, or by the clock."""
        count = vars(self.trainer).get("val_check_batch")
        is_within = count != self.trainer.num_training_batches and self.trainer.enable_validation
        return count if isinstance(count, int) and is_within else None

    @property
    def is_accumulating(self) -> bool:
        return self._epoch._should_accumulate()

    @property
    def is_stopping(self) -> bool:
        trainer = self.trainer
        return bool(
            0 <= trainer.max_steps <= trainer.global_step
            or (trainer.should_stop and self._fit._can_stop_early)
        )

    @property
    def is_done(self) -> bool:
        epochs = self.trainer.max_epochs
        return self.is_stopping or (epochs is not None and 0 <= epochs <= self.trainer.current_epoch)

    @property
    def has_read_all(self) -> bool:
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
        """Set the counters to an epoch's start. See `Restart` for what the user's hooks are shown."""
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            _set_all(tracker, epoch)
        self._epoch.batch_progress.reset_on_run()
        _set_all(self._epoch.batch_progress.total, total_batches)
        self._epoch._batches_that_stepped = logged_steps

    def count_epoch_as_started(self) -> None:
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            vars(tracker).update(ready=tracker.completed + 1, started=tracker.completed + 1)

    def pass_over(self, batches: int, total_batches: int, *, is_last: bool) -> None:
        _set_all(self._epoch.batch_progress.total, total_batches)
        _set_all(self._epoch.batch_progress.current, batches)
        self._epoch.batch_progress.is_last_batch = is_last

    def _inner_progress(self) -> list[Any]:
        epoch = self._epoch
        optimizers = (
            epoch.automatic_optimization.optim_progress,
            epoch.manual_optimization.optim_step_progress,
        )
        return [*optimizers, epoch.scheduler_progress, epoch.val_loop.batch_progress]

    def inner_counts(self) -> list[dict[str, Any]]:
        """Of the optimizers, the schedulers and validation. Lightning clears them when an epoch opens."""
        return [progress.state_dict() for progress in self._inner_progress()]

    def set_inner_counts(self, counts: list[dict[str, Any]]) -> None:
        for progress, state in zip(self._inner_progress(), counts, strict=True):
            progress.load_state_dict(state)

    def forget_open_calls(self, *, in_validation: bool) -> None:
        """Take the calls that will be made again out of the restored counts."""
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
        """Start this epoch's pass over what Lightning holds, after `done` batches, reading `drop` of them."""
        fetcher: Any = self._fetcher
        iter(fetcher)
        done, drop = done * self._ranks_per_device, drop * self._ranks_per_device
        if fetcher.length is not None:
            fetcher.length *= self._ranks_per_device
        if any((d := driver_of(leaf)) and d.reader.is_sharded for leaf in self.training_data.flattened):
            fetchers.look_ahead(fetcher)
        batches = getattr(fetcher, "iterator_wrapper", fetcher)  # for a step that takes `dataloader_iter`
        collections.deque(map(next, itertools.repeat(batches, drop)), maxlen=0)
        fetcher.fetched += done - drop
        if fetcher.length is not None:
            fetcher.done = fetcher.fetched >= fetcher.length
        if done and self.fetched is not None:  # such a step gets each batch's number with it
            fetcher._batch_idx = done - 1
            if (iterator := self.training_data._iterator) is not None:
                iterator._idx = done
        fetcher._start_profiler, fetcher._stop_profiler = (
            self._epoch._on_before_fetch,
            self._epoch._on_after_fetch,
        )

    def finish_batch(self, *, validate: bool) -> None:
        """Do what follows a training step."""
        if validate:
            self._epoch.on_advance_end(self._fetcher)
        else:
            self.step_plateau_schedulers("step")
            # A batch within an accumulation gets here only if those before it need not run again.
            is_within = self.is_accumulating and (self.is_stopping or self._fit._skip_backward)
            self._epoch._batches_that_stepped += not is_within

    def step_plateau_schedulers(self, interval: str) -> None:
        self._epoch.update_lr_schedulers(interval, update_plateau_schedulers=True)


def _set_all(tracker: Any, value: int) -> None:
    vars(tracker).update(dict.fromkeys(vars(tracker), value))
