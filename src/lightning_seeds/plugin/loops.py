"""Every use of Lightning's private names: where the plugin enters the loops, and their counters."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import pytorch_lightning.utilities
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_seeds import versions
from lightning_seeds.plugin.patches import Around, Patch, SharedPatch

if TYPE_CHECKING:
    from lightning.pytorch.loops.fetchers import _DataFetcher
    from lightning.pytorch.loops.progress import _ProcessedTracker

    from lightning_seeds.plugin.session import Session
    from lightning_seeds.plugin.update import Update

COMBINED = (CombinedLoader, pytorch_lightning.utilities.CombinedLoader)

_FIT, _EPOCH = "fit_loop", "fit_loop.epoch_loop"
# For each of the Trainer's functions, its evaluation stage and the loop that runs it.
_EVALUATION = {
    "fit": ("val", f"{_EPOCH}.val_loop"),
    "validate": ("val", "validate_loop"),
    "test": ("test", "test_loop"),
    "predict": ("predict", "predict_loop"),
}
# What we read or set, besides the methods that we wrap.
_NEEDED = (
    "_accelerator_connector.use_distributed_sampler",
    "_accelerator_connector.is_distributed",
    "_checkpoint_connector._loaded_checkpoint",
    "_logger_connector._callback_metrics",
    *(f"{_FIT}.{name}" for name in ("_combined_loader", "_data_fetcher", "_restarting")),
    *(f"{_EPOCH}.{name}" for name in ("_batches_that_stepped", "_results", "_num_ready_batches_reached")),
    *(f"{_EPOCH}.{name}" for name in ("_should_check_val_epoch", "_on_before_fetch", "_on_after_fetch")),
)
_NEEDED_OF_COMBINED = ("_SUPPORTED_MODES", "CombinedLoader._state_dicts", "CombinedLoader._load_state_dicts")


class Counters(NamedTuple):
    """Lightning's counts of training batches."""

    begun: int  # batches of this epoch whose step has begun
    batches: int  # and those whose step has run
    total_batches: int
    logged_steps: int  # the step that loggers show
    is_last: bool


def recombine(combined: CombinedLoader, leaves: list[Any]) -> CombinedLoader:
    """A copy of a CombinedLoader, of its class, with other leaves."""
    result = copy.copy(combined)
    result.flattened, result._iterator = leaves, None
    return result


def combine(loaders: Any, stage: str) -> CombinedLoader:
    if isinstance(loaders, COMBINED):
        return loaders  # type: ignore[return-value]
    return CombinedLoader(loaders, "max_size_cycle" if stage == "train" else "sequential")


def mode_of(combined: CombinedLoader) -> str:
    return combined._mode


def leaf_names(combined: CombinedLoader) -> list[str]:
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


def _package_of(trainer: Trainer) -> str:
    """`lightning.pytorch` or `pytorch_lightning`."""
    return type(trainer.fit_loop.epoch_progress).__module__.rsplit(".loops.", 1)[0]


def doubt_of_versions(trainer: Trainer) -> str | None:
    lightning = sys.modules[_package_of(trainer)]
    return versions.doubt_if_newer({"Lightning": lightning.__version__, "torch": torch.__version__})


@functools.lru_cache(maxsize=64)
def _unstarted(cls: type[CombinedLoader], modes_home: Any) -> type[CombinedLoader]:
    """`cls`, but `iter` starts no leaf. It only makes the iterator through which `len` works."""

    def start_nothing(combined: CombinedLoader) -> Iterator[Any]:
        mode = modes_home._SUPPORTED_MODES[combined._mode]["iterator"]
        combined._iterator = mode(combined.flattened, combined.limits)
        return iter(())

    return type(cls.__name__, (cls,), {"__iter__": start_nothing})


class LoopPatches:
    """Leads the loops of the Trainer's running function into a `Session`, until `undo`.

    The public hooks come too late: Lightning starts a loader before it knows the epoch, and transfers a
    batch before `on_train_batch_start`. docs/architecture.md lists the patches.
    """

    def __init__(self, session: Session, update: Update | None) -> None:
        self._session, self._trainer = session, session.trainer
        self._package = _package_of(self._trainer)
        self._held_back: list[CombinedLoader] = []
        self._patches: list[Patch | SharedPatch] = []
        self._on_borrowed: dict[str, list[Patch]] = {}  # on the user's own CombinedLoaders, by stage
        stage, loop = _EVALUATION[self._trainer.state.fn or ""]
        is_fit = self._trainer.state.fn == "fit"
        methods = {**self._common(), **self._evaluation(stage, loop)}
        methods.update(self._training(update) if is_fit else self._evaluation_alone(stage))
        # These modules each import the function by which Lightning tells a sampler the epoch.
        tellers = (
            ("loops.fit_loop", "loops.evaluation_loop") if is_fit else ("trainer.connectors.data_connector",)
        )
        self._require(self._trainer, *_NEEDED, *methods)
        self._require(self._lightning, *(f"{module}._set_sampler_epoch" for module in tellers))
        self._require(self._combined_home, *_NEEDED_OF_COMBINED)
        for path, around in methods.items():
            owner, _, name = path.rpartition(".")
            self._patches.append(
                Patch(attrgetter(owner)(self._trainer) if owner else self._trainer, name, around)
            )
        for module in tellers:
            owner = attrgetter(module)(self._lightning)
            self._patches.append(SharedPatch(owner, "_set_sampler_epoch", session.tell_sampler))
        self._close_at_an_exception()
        if is_fit:
            self._trainer.fit_loop._combined_loader = None  # an earlier callback may have built unseeded ones

    @property
    def _lightning(self) -> Any:
        return sys.modules[self._package]

    @property
    def _combined_home(self) -> Any:
        return importlib.import_module(f"{self._package}.utilities.combined_loader")

    def _require(self, root: object, *names: str) -> None:
        versions.require("Lightning", self._lightning.__version__, root, names)

    def undo(self) -> None:
        while self._patches:
            self._patches.pop().undo()
        for stage in list(self._on_borrowed):
            self._give_back(stage)

    def _give_back(self, stage: str) -> None:
        for patch in self._on_borrowed.pop(stage, ()):
            patch.undo()

    def _common(self) -> dict[str, Around]:
        def teardown(run: Callable[[], None]) -> None:
            try:
                run()
            finally:
                self._session.close()

        def prepare(run: Any, loader: Any) -> Any:
            """In place of sampler injection, which rebuilds the loader and changes its sampler's meaning."""
            return self._session.adopt(run.keywords["mode"].dataloader_prefix, loader)

        return {"_teardown": teardown, "_data_connector._prepare_dataloader": prepare}

    def _close_at_an_exception(self) -> None:
        """Lightning skips its teardown if an `on_exception` hook raises, so close before the first one."""

        def on_exception(run: Callable[[], None], *args: Any) -> None:
            self._session.close()
            run()

        trainer = self._trainer
        first = next(iter(callbacks_of(trainer)), datamodule_of(trainer))
        if first is not None and not hasattr(first, "seed_options"):  # a SeedCallback does that itself
            self._patches.append(Patch(first, "on_exception", on_exception))

    def _evaluation(self, stage: str, loop: str) -> dict[str, Around]:
        session, step = self._session, "_predict_step" if stage == "predict" else "_evaluation_step"
        methods: dict[str, Around] = {
            f"{loop}._data_source.dataloader": lambda run: self._own(stage, session.request(stage, run)),
            f"{loop}.run": lambda run: session.evaluate(stage, run),
            f"{loop}.{step}": lambda run, _, batch, loader, *__: session.eval_step(stage, loader, batch, run),
            f"{loop}.on_run_end": lambda run: session.end_evaluation(stage, run),
        }
        if stage != "predict":
            methods[f"{loop}.on_run_start"] = lambda run: session.start_evaluation(stage, run)
        return methods

    def _evaluation_alone(self, stage: str) -> dict[str, Around]:
        session = self._session

        def restore_model(run: Callable[[], None]) -> None:
            """Lightning 2.4 shows a checkpoint to the callbacks only in `fit`."""
            run()
            session.evaluate_checkpoint(self._trainer._checkpoint_connector._loaded_checkpoint)

        methods: dict[str, Around] = {"_checkpoint_connector.restore_model": restore_model}
        if stage == "predict":
            methods["predict_loop._get_batch_indices"] = lambda run, dl: (
                session.predicted_indices(dl) or run()
            )
        return methods

    def _training(self, update: Update | None) -> dict[str, Around]:
        session = self._session
        methods: dict[str, Around] = {
            f"{_FIT}._data_source.dataloader": lambda run: self._hold_back(
                self._own("train", session.request("train", run))
            ),
            f"{_FIT}.setup_data": self._set_up_data,
            f"{_FIT}.run": session.fit,
            f"{_FIT}.on_advance_start": session.start_epoch,
            f"{_FIT}.on_advance_end": session.end_epoch,
            f"{_EPOCH}.on_run_start": lambda run, _: session.open_epoch(),
            f"{_EPOCH}.advance": lambda run, _: session.train_step(run),
            "_checkpoint_connector.dump_checkpoint": lambda run, *_: session.dump_checkpoint(run()),
        }
        if update:
            methods |= {
                f"{_EPOCH}.automatic_optimization.run": lambda run, *_: update.optimization(run),
                f"{_EPOCH}.manual_optimization.run": lambda run, *_: update.optimization(run),
                "strategy.training_step": lambda run, *_: update.training_step(run),
                "strategy.precision_plugin.post_backward": lambda run, *_: update.after_backward(run),
                "strategy.optimizer_step": lambda run, *args: update.optimizer_step(
                    run.func, *args, **run.keywords
                ),
            }
        return methods

    def _own(self, stage: str, combined: CombinedLoader) -> CombinedLoader:
        """`combined`, in this Trainer's package. It saves no loader states: they would be rank 0's alone.

        A copy of ours stays that way, for a checkpoint that is saved after the run.
        """
        own: type[CombinedLoader] = self._combined_home.CombinedLoader
        if not issubclass(type(combined), own):
            combined = own(combined.iterables, combined._mode)
        self._give_back(stage)
        patches = [
            Patch(combined, "_state_dicts", lambda run: []),
            Patch(combined, "_load_state_dicts", lambda run, _: None),
        ]
        if type(combined) is not own:
            self._on_borrowed[stage] = patches
        return combined

    def _hold_back(self, combined: CombinedLoader) -> CombinedLoader:
        """Lightning starts a pass as it sets the data up, before the epoch is known. Leave that out."""
        combined.__class__ = _unstarted(type(combined), self._combined_home)
        self._held_back.append(combined)
        return combined

    def _set_up_data(self, run: Callable[[], None]) -> None:
        try:
            run()
        finally:
            while self._held_back:
                combined = self._held_back.pop()
                combined.__class__ = type(combined).__mro__[1]


class Loops:
    """Reads and sets the state of a Trainer's loops."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop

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
        current, total = (
            cast("_ProcessedTracker", progress.current),
            cast("_ProcessedTracker", progress.total),
        )
        return Counters(
            current.started,
            current.processed,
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
    def was_cut_short(self) -> bool:
        """Whether the epoch that has just ended had batches left."""
        trainer = self.trainer
        stopped = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
        return bool(stopped and not self._epoch._num_ready_batches_reached() and not self._fetcher.done)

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

    @property
    def has_own_combining(self) -> bool:
        """Whether the training CombinedLoader is of a subclass that may take batches as it likes."""
        cls = type(self.training_data)
        return not any((cls.__iter__, cls.__next__) == (c.__iter__, c.__next__) for c in COMBINED)

    def start_fetching(self, *, drop: int = 0) -> None:
        """Start this epoch's pass over what Lightning holds, and read `drop` batches that were done."""
        fetcher = self._fetcher
        iter(fetcher)
        batches = getattr(fetcher, "iterator_wrapper", fetcher)  # for a step that takes `dataloader_iter`
        collections.deque(map(next, itertools.repeat(batches, drop)), maxlen=0)
        fetcher.fetched += self.batches_taken - drop
        if fetcher.length is not None:
            fetcher.done = fetcher.fetched >= fetcher.length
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


# Lightning sets these attributes from outside the Trainer's class, so a type checker does not know them.


def reload_interval(trainer: Trainer) -> int:
    return int(vars(trainer)["reload_dataloaders_every_n_epochs"])


def overfits(trainer: Trainer) -> bool:
    return bool(vars(trainer)["overfit_batches"])


def datamodule_of(trainer: Trainer | None) -> Any:
    return getattr(trainer, "datamodule", None)


def callbacks_of(trainer: Trainer | None) -> list[Any]:
    return getattr(trainer, "callbacks", [])
