"""Every use of Lightning's private names: where the plugin enters the loops, and their counters."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from lightning.pytorch.utilities import CombinedLoader as _UnifiedCombined
from pytorch_lightning.utilities import CombinedLoader as _StandaloneCombined

from lightning_seeds.plugin.update import Update

COMBINED = (_UnifiedCombined, _StandaloneCombined)


class Guest(Protocol):
    """What the loops call. Each `run` argument is Lightning's own next step."""

    def request(self, stage: str, run: Callable[[], Any]) -> Any: ...
    def adopt(self, stage: str, loader: Any) -> Any: ...
    def set_up_training_data(self, run: Callable[[], None]) -> None: ...
    def fit(self, run: Callable[[], None]) -> None: ...
    def start_epoch(self, run: Callable[[], None]) -> None: ...
    def open_epoch(self) -> None: ...
    def run_epoch(self, run: Callable[[], None]) -> None: ...
    def end_epoch(self, run: Callable[[], None]) -> None: ...
    def train_step(self, run: Callable[[], None]) -> None: ...
    def evaluate(self, stage: str, run: Callable[[], Any]) -> Any: ...
    def start_evaluation(self, stage: str, run: Callable[[], None]) -> None: ...
    def eval_step(self, stage: str, loader: int, batch: int, run: Callable[[], None]) -> None: ...
    def end_evaluation(self, stage: str, run: Callable[[], Any]) -> Any: ...
    def set_sampler_epoch(self, run: Callable[[], None], loader: Any, epoch: int) -> None: ...
    def evaluate_checkpoint(self, checkpoint: Mapping[str, Any]) -> None: ...
    def dump_checkpoint(self, checkpoint: dict[str, Any]) -> dict[str, Any]: ...
    def predicted_indices(self, loader: Any) -> list[list[Any]] | None: ...
    def close(self) -> None: ...


class Counters(NamedTuple):
    begun: int  # batches of this epoch whose step has begun
    batches: int  # and those whose step has run
    total_batches: int
    logged_steps: int  # the step that loggers show
    is_last: bool


class _Patch:
    """An instance attribute over a method. In a pickle or a copy, the method is back."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self.owner, self.name, self.around = owner, name, around
        self.original, self.was_own = getattr(owner, name), name in vars(owner)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.around(functools.partial(self.original, *args, **kwargs), *args)

    def __reduce__(self) -> Any:
        return getattr, (self.owner, self.name)

    def undo(self) -> None:
        if self.was_own:
            setattr(self.owner, self.name, self.original)
        else:
            delattr(self.owner, self.name)


def recombine(combined: Any, leaves: list[Any]) -> Any:
    """A copy of a CombinedLoader, with other leaves. The user's own is never changed."""
    cls = next(cls for cls in COMBINED if isinstance(combined, cls))
    result = cls(combined.iterables, combined._mode)
    result.flattened, result.limits = leaves, combined.limits
    return result


def combine(loaders: Any, stage: str) -> Any:
    if isinstance(loaders, COMBINED):
        return loaders
    return _UnifiedCombined(loaders, "max_size_cycle" if stage == "train" else "sequential")


def mode_of(combined: Any) -> str:
    return str(combined._mode)


def leaf_names(combined: Any) -> list[str]:
    """For each leaf, its keys and positions in the collection, joined by slashes."""
    marks = [object() for _ in combined.flattened]
    names: dict[int, str] = {}
    pending: list[tuple[tuple[Any, ...], Any]] = [((), recombine(combined, marks).iterables)]
    while pending:
        path, node = pending.pop()
        if isinstance(node, (Mapping, Sequence)):
            items = node.items() if isinstance(node, Mapping) else enumerate(node)
            pending += [((*path, key), item) for key, item in items]
        else:
            names[id(node)] = "/".join(map(str, path)) or "0"
    return [names[id(mark)] for mark in marks]


class Host:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._patches: list[_Patch] = []

    def _patch(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        self._patches.append(_Patch(owner, name, around))

    def follow_updates(self, update: Update) -> None:
        """Tell `update` where in a training step the forward passes, backward and the optimizers are."""
        strategy = self.trainer.strategy
        for loop in (self._epoch.automatic_optimization, self._epoch.manual_optimization):
            self._patch(loop, "run", lambda run, *_: update.optimization(run))
        self._patch(strategy, "training_step", lambda run, *_: update.training_step(run))
        self._patch(strategy.precision_plugin, "post_backward", lambda run, *_: update.after_backward(run))
        self._patch(
            strategy,
            "optimizer_step",
            lambda run, *args: update.optimizer_step(run.func, *args, **run.keywords),
        )

    def install(self, guest: Guest) -> None:
        trainer, fit, epoch = self.trainer, self._fit, self._epoch

        patch = self._patch

        def teardown(run: Callable[[], None]) -> None:
            try:
                run()
            finally:
                guest.close()

        def enter(stage: str, loop: Any) -> None:
            patch(loop._data_source, "dataloader", lambda run: self._own(guest.request(stage, run)))
            if stage != "train":
                step = "_predict_step" if stage == "predict" else "_evaluation_step"
                patch(loop, "run", lambda run: guest.evaluate(stage, run))
                patch(loop, "on_run_start", lambda run: guest.start_evaluation(stage, run))
                patch(loop, "on_run_end", lambda run: guest.end_evaluation(stage, run))
                patch(
                    loop, step, lambda run, _, batch, loader, *__: guest.eval_step(stage, loader, batch, run)
                )

        def prepare(run: Any, loader: Any) -> Any:
            """In place of sampler injection, which rebuilds the loader and changes its sampler's meaning."""
            mode = run.keywords["mode"].dataloader_prefix
            return guest.adopt(mode, loader)

        def restore_model(run: Callable[[], None]) -> None:
            """Lightning 2.4 shows a checkpoint to the callbacks only in `fit`."""
            run()
            if trainer.state.fn != "fit":
                guest.evaluate_checkpoint(trainer._checkpoint_connector._loaded_checkpoint)

        if trainer.state.fn == "fit":
            fit._combined_loader = None  # an earlier callback may have had unseeded loaders built
        for caller in (fit, epoch.val_loop, trainer._data_connector):
            patch(sys.modules[caller.__module__], "_set_sampler_epoch", guest.set_sampler_epoch)
        patch(trainer._checkpoint_connector, "restore_model", restore_model)
        patch(trainer._checkpoint_connector, "dump_checkpoint", lambda run, *_: guest.dump_checkpoint(run()))
        enter("train", fit)
        enter("val", epoch.val_loop)
        enter("val", trainer.validate_loop)
        enter("test", trainer.test_loop)
        enter("predict", trainer.predict_loop)
        patch(trainer._data_connector, "_prepare_dataloader", prepare)
        patch(
            trainer.predict_loop, "_get_batch_indices", lambda run, dl: guest.predicted_indices(dl) or run()
        )
        patch(fit, "setup_data", guest.set_up_training_data)
        patch(fit, "run", guest.fit)
        patch(fit, "on_advance_start", guest.start_epoch)
        patch(fit, "on_advance_end", guest.end_epoch)
        patch(epoch, "run", lambda run, _: guest.run_epoch(run))
        patch(epoch, "on_run_start", lambda run, _: guest.open_epoch())
        patch(epoch, "advance", lambda run, _: guest.train_step(run))
        patch(trainer, "_teardown", teardown)

    def uninstall(self) -> None:
        while self._patches:
            self._patches.pop().undo()

    def _own(self, combined: Any) -> Any:
        """In this Trainer's namespace, and with no loader states: they would be rank 0's alone."""
        package = self._fit.__module__.rsplit(".loops.", 1)[0]
        own = importlib.import_module(f"{package}.utilities").CombinedLoader(
            combined.iterables, combined._mode
        )
        _Patch(own, "_state_dicts", lambda run: [])
        _Patch(own, "_load_state_dicts", lambda run, _: None)
        return own

    @property
    def shards(self) -> bool:
        connector = self.trainer._accelerator_connector
        return bool(connector.use_distributed_sampler and connector.is_distributed)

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
        hooks = (self.trainer.lightning_module, self.trainer.datamodule)
        return not any(getattr(h, "allow_zero_length_dataloader_with_multiple_devices", False) for h in hooks)

    @property
    def training_data(self) -> Any:
        return self._fit._combined_loader

    def set_up_training_data(self, *, again: bool = False) -> None:
        if again:
            self._fit._combined_loader = None
        self._fit.setup_data()

    def set_up_validation_data(self, *, even_if_not_due: bool) -> None:
        trainer = self.trainer
        due = trainer.enable_validation if even_if_not_due else self._epoch._should_check_val_epoch()
        if due and trainer.val_dataloaders is None:
            trainer.validating = True
            self._epoch.val_loop.setup_data()
            trainer.training = True

    def counters(self) -> Counters:
        progress = self._epoch.batch_progress
        return Counters(
            progress.current.started,
            progress.current.processed,
            progress.total.processed,
            self._epoch._batches_that_stepped,
            progress.is_last_batch,
        )

    @property
    def batches_taken(self) -> int:
        return int(self._epoch.batch_progress.current.ready)

    @property
    def batches_run(self) -> tuple[int, int]:
        """The cheap part of `counters`, for each step."""
        return self._epoch.batch_progress.current.processed, self._epoch._batches_that_stepped

    @property
    def was_cut_short(self) -> bool:
        """Whether the epoch that has just ended had batches left."""
        trainer = self.trainer
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        return bool(
            stopped and not self._epoch._num_ready_batches_reached() and not self._fit._data_fetcher.done
        )

    def start_epoch_afresh(self, epoch: int, total_batches: int, logged_steps: int) -> None:
        """Replace Lightning's restart logic, which differs by version and by kind of checkpoint."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False
        for tracker in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
            _set_all(tracker, epoch)
        self._epoch.batch_progress.reset_on_run()
        _set_all(self._epoch.batch_progress.total, total_batches)
        self._epoch._batches_that_stepped = logged_steps

    def pass_over(self, batches: int, is_last: bool) -> None:
        _set_all(self._epoch.batch_progress.current, batches)
        self._epoch.batch_progress.is_last_batch = is_last

    def feed(self, lanes: list[Any]) -> None:
        """Start this epoch's fetching from `lanes`, one for each training loader."""
        fetcher = self._fit._data_fetcher
        fetcher.setup(recombine(self.training_data, lanes))
        iter(fetcher)
        fetcher.fetched += self.batches_taken
        if fetcher.length is not None:
            fetcher.done = fetcher.fetched >= fetcher.length
        fetcher._start_profiler, fetcher._stop_profiler = (
            self._epoch._on_before_fetch,
            self._epoch._on_after_fetch,
        )

    def finish_batch(self, *, validate: bool) -> None:
        """Do what follows a training step."""
        if validate:
            self._epoch.on_advance_end(self._fit._data_fetcher)
        else:
            self.step_plateau_schedulers("step")
            self._epoch._batches_that_stepped += 1

    def step_plateau_schedulers(self, interval: str) -> None:
        self._epoch.update_lr_schedulers(interval, update_plateau_schedulers=True)

    @property
    def metrics(self) -> dict[str, Any]:
        """`trainer.callback_metrics`, without the reduction across ranks that reading it can start."""
        metrics: dict[str, Any] = self.trainer._logger_connector._callback_metrics
        return metrics

    def training_epoch_metrics(self) -> Iterator[str]:
        for result in self._epoch._results.values():
            with contextlib.suppress(AttributeError):
                if result.meta.on_epoch:
                    yield result.meta.forked_name(False)
                    if not result.meta.on_step:
                        yield result.meta.name


def _set_all(tracker: Any, value: int) -> None:
    vars(tracker).update(dict.fromkeys(vars(tracker), value))
