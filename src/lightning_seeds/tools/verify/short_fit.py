"""The callbacks that carry out a plan within the script's `fit`, and keep it off the user's files."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import pytorch_lightning
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Callback, Checkpoint
from torch.utils.data import DataLoader, IterableDataset

from lightning_seeds.errors import SeedWarning
from lightning_seeds.loading.loader import unwrap, workers_of
from lightning_seeds.patching import Patch
from lightning_seeds.plugin.lightning_private.callbacks import is_a
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.options import ReportingCallback, options_of
from lightning_seeds.tools.runs.harness import SilentLogger, set_workers
from lightning_seeds.tools.trace.callback import TraceCallback
from lightning_seeds.tools.verify.launch import Fit, Plan


def _is_users_writer(trainer: Trainer, callback: object) -> bool:
    """Whether `callback` is there to write the user's files, and cannot be told to leave that out."""
    if isinstance(callback, (OurTrace, ShortFit)) or is_a(trainer, callback, "ModelCheckpoint"):
        return False
    return isinstance(callback, TraceCallback) or is_a(trainer, callback, "Checkpoint")


def protect_users_work(trainer: Trainer, plan: Plan) -> None:
    """Keep the Trainer from logging or saving, and collect the plugin's warnings.

    This is called again at `fit` and at `setup`, since the script and the module may add callbacks and
    warning filters until then, and since a spawned rank is a new process.
    """
    trainer.loggers = [SilentLogger(plan.folder) for _ in trainer.loggers]
    callbacks_of(trainer)[:] = [c for c in callbacks_of(trainer) if not _is_users_writer(trainer, c)]
    for callback in callbacks_of(trainer):
        # It stays in the list, as scripts and libraries read `trainer.checkpoint_callback`.
        if is_a(trainer, callback, "ModelCheckpoint"):
            callback.dirpath, callback.save_top_k, callback.save_last = str(plan.folder), 0, False

    def collect(message: Warning | str, category: type[Warning], *where: Any, **_: Any) -> None:
        if issubclass(category, SeedWarning):
            plan.add_warning(str(message))
        else:
            print(f"{category.__name__}: {message}", file=sys.stderr)

    warnings.simplefilter("always", SeedWarning)
    warnings.showwarning = collect


class Protector(ReportingCallback, Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """It is the first callback, so it acts before the `setup` of those that the module has added."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        protect_users_work(trainer, self._plan)


class OurTrace(TraceCallback):
    """Its class tells it from a TraceCallback of the user's, which therefore cannot replace it."""


class ShortFit(ReportingCallback, Checkpoint, pytorch_lightning.callbacks.Checkpoint):  # type: ignore[misc]
    """Sets the worker count, reports each batch, and ends the run after the plan's last step.

    The run is ended from outside, so the Trainer's limits and the schedules stay those of the full run. As a
    `Checkpoint` callback, this one gets its hooks last, and saves at a safe point.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        options, device = options_of(trainer), trainer.strategy.root_device.type
        cards = torch.cuda.device_count() if device == "cuda" else 0
        self._fit = Fit(options is not None, Layout.of(trainer, options), device, trainer.device_ids, cards)

        def process_dataloader(run: Callable[[], Any], loader: Any) -> Any:
            self._see_loader(loader, is_training=not (trainer.evaluating or trainer.sanity_checking))
            return run()

        Patch(trainer.strategy, "process_dataloader", process_dataloader)

    def _see_loader(self, loader: Any, *, is_training: bool) -> None:
        own, fit = unwrap(loader), self._fit
        if not isinstance(own, DataLoader):
            return
        if isinstance(own.dataset, IterableDataset) and not (fit.layout.workers or workers_of(loader)):
            fit.has_iterable |= is_training
            return  # Without logical workers, its batches rightly depend on the worker count.
        if self._plan.workers is not None:
            set_workers(own, self._plan.workers)
        if is_training:
            fit.workers.append(own.num_workers)

    def _say(self, trainer: Trainer, doing: str) -> None:
        if trainer.is_global_zero:
            self._plan.channel.say(doing)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._say(trainer, f"step {Loops(trainer).logged_steps}, batch {batch_idx}")

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._say(trainer, f"validation batch {batch_idx}")

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if Loops(trainer).is_accumulating:
            return
        self._fit.steps += 1
        if not trainer.is_last_batch:
            self._fit.within_epoch.append(self._fit.steps)
        if self._fit.steps == self._plan.steps:
            self._finish(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._fit.steps:
            self._finish(trainer)

    def _finish(self, trainer: Trainer) -> None:
        if self._plan.saves:
            self._say(trainer, "saving a checkpoint")
            trainer.save_checkpoint(self._plan.checkpoint)
        trainer.strategy.barrier()  # After this, each rank has written its trace.
        if trainer.is_global_zero:
            self._plan.channel.finish(self._fit)
        self._plan.channel.wait_for_the_end()
