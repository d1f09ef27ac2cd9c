"""Builds a past run's training loaders in this process, as one of that run's ranks built them.

A DataModule often reads its Trainer, say to divide the batch size by the world size. So it gets a real
Trainer that has the run's layout and never runs. Wherever the result may still differ from the run's, the
user is told to pass a trace.
"""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import lightning.pytorch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import Subset

from lightning_seeds.errors import SeedError, Warner
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.search import global_generators
from lightning_seeds.generators.settings import Settings, check_scopes
from lightning_seeds.loading.views import View
from lightning_seeds.plugin.lightning_private.combined import combine
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.mixin import SeededDataMixin
from lightning_seeds.plugin.options import pinned
from lightning_seeds.plugin.seeding.data_hooks import split_stream
from lightning_seeds.tools.config import Config
from lightning_seeds.tools.replay.run_spec import RunSpec
from lightning_seeds.tools.targets import build, ddp_without_launcher, namespace_of, plain_environment
from lightning_seeds.tools.trace.format import Step

# These attributes of the Trainer either have the values that they had in the run, or cannot change a batch.
_KNOWN = (
    *("world_size", "num_devices", "num_nodes", "device_ids", "distributed_sampler_kwargs", "strategy"),
    *("global_rank", "local_rank", "node_rank", "is_global_zero", "accumulate_grad_batches", "current_epoch"),
    *("state", "training", "validating", "testing", "predicting", "evaluating", "sanity_checking"),
    *("datamodule", "reload_dataloaders_every_n_epochs", "print", "logger", "loggers", "log_dir"),
)
# A hyperparameter with one of these words in its name suits the machine, and changes no batch.
_MACHINE_WORDS = ("worker", "pin_memory", "prefetch")


def _trainer(pl: ModuleType, spec: RunSpec, rank: int) -> Trainer:
    """A Trainer with the layout that the run's had on `rank`. It starts no process."""
    devices = spec.devices_per_node

    class Environment(plain_environment(pl)):  # type: ignore[misc]
        def world_size(self) -> int:
            return spec.devices

        def global_rank(self) -> int:
            return rank

        def local_rank(self) -> int:
            return rank % devices

        def node_rank(self) -> int:
            return rank // devices

    class Strategy(ddp_without_launcher(pl)):  # type: ignore[misc]
        def set_world_ranks(self) -> None:
            """Lightning would make `rank` that of the whole process, and so silence the caller's logging."""

    logger = logging.getLogger(f"{pl.__name__}.utilities.rank_zero")
    with mock.patch.object(logger, "disabled", True):  # it would list the hardware
        trainer: Trainer = pl.Trainer(
            accelerator="cpu",
            devices=devices,
            num_nodes=spec.devices // devices,
            strategy=Strategy(cluster_environment=Environment(), process_group_backend="gloo"),
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            accumulate_grad_batches=spec.step_map.accumulate,
            reload_dataloaders_every_n_epochs=spec.step_map.reload_every,
            **spec.limits,
        )
    trainer.state.fn = pl.trainer.states.TrainerFn.FITTING
    trainer.training = True
    return trainer


class _WarningTrainer(View):
    """Passes for the Trainer, and warns when an attribute is read that may have differed in the run."""

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self)["_known"] and not name.startswith("_"):
            vars(self)["_warn"](
                f"The DataModule reads trainer.{name}, which replay cannot know, so the batch may not be the "
                "run's. Pass a trace to check it."
            )
        return super().__getattr__(name)

    def __bool__(self) -> bool:
        return True


@contextlib.contextmanager
def _as_rank(spec: RunSpec, rank: int) -> Iterator[None]:
    """Set the variables and seeds that a launcher and a script would, and put both back afterwards."""
    layout = {"WORLD_SIZE": spec.devices, "RANK": rank, "LOCAL_RANK": rank % spec.devices_per_node}
    variables = {name: str(value) for name, value in layout.items()} if spec.devices > 1 else {}
    with isolate_rng(include_cuda=False), mock.patch.dict(os.environ, variables):
        lightning.pytorch.seed_everything(spec.settings.seed, verbose=False)
        yield


def _warnings(
    datamodule: LightningDataModule,
    combined: CombinedLoader,
    spec: RunSpec,
    *,
    has_drawn: bool,
    has_trace: bool,
) -> Iterator[str]:
    """The reasons why these loaders may not be the run's. `has_drawn` means outside the seeded hooks."""
    if spec.devices > 1 and not (spec.loaders or has_trace):
        yield (
            f"The run had {spec.devices} devices, and replay has no process group. If the DataModule asks "
            "torch.distributed for the layout, and not self.trainer, the batch is not the run's. Pass a "
            "trace to check it, or a checkpoint."
        )
    is_split = any(isinstance(getattr(leaf, "dataset", None), Subset) for leaf in combined.flattened)
    has_unseeded_split = is_split and not isinstance(datamodule, SeededDataMixin)
    if (has_unseeded_split or has_drawn) and not (is_split and spec.loaders):
        yield (
            "The DataModule draws where nothing seeds it, so its data or a random split may differ from the "
            "run's. Pass a trace to check the batch, or a checkpoint, which has a split on record."
        )
    for name, was in spec.arguments.items():
        now = datamodule.hparams.get(name, was)
        if type(was) in (int, float, bool) and now != was and not any(w in name for w in _MACHINE_WORDS):
            yield (
                f"The run's DataModule had {name}={was!r}, and this one has {now!r}, so the batch may "
                "differ. Build it with the run's value."
            )


class StandIn:
    """A DataModule as the run had it on one rank. Until `close`, it has a Trainer with the run's layout."""

    def __init__(self, target: Any, config: Config, spec: RunSpec, rank: int, traced: Step | None) -> None:
        """If the `traced` step has digests, they will show a wrong batch, so no warning is needed."""
        self._target, self._config, self._spec, self._rank = target, config, spec, rank % spec.devices
        self._has_trace, self._is_checked = traced is not None, traced is not None and traced.has_data
        self._loops: list[Loops] = []
        self._warn, self._undo = Warner(), contextlib.ExitStack()

    def close(self) -> None:
        """Give the DataModule its own Trainer back, as it may be an instance that the caller goes on with."""
        self._undo.close()

    def enter_epoch(self, epoch: int) -> None:
        """Set `trainer.current_epoch`, which a dataset or a collate function may read."""
        for loops in self._loops:
            loops.start_epoch_afresh(epoch, 0, 0)

    def _attach_trainer(self, datamodule: Any, epoch: int) -> None:
        trainer: Any = _trainer(namespace_of(datamodule), self._spec, self._rank)
        trainer.datamodule = datamodule
        self._loops.append(Loops(trainer))
        if not self._is_checked:
            known = {*_KNOWN, *self._spec.limits, *(() if epoch else ("global_step",))}
            trainer = _WarningTrainer(trainer, _known=known, _warn=self._warn)
        self._undo.callback(setattr, datamodule, "trainer", getattr(datamodule, "trainer", None))
        datamodule.trainer = trainer

    def _build(self, epoch: int) -> tuple[CombinedLoader, Settings]:
        spec, activity = self._spec, Activity(global_generators(""))
        datamodule = build(self._target, self._config, spec.arguments)
        own = check_scopes(getattr(datamodule, "rng_scopes", None))
        settings = dataclasses.replace(spec.settings, scopes={**own, **spec.settings.scopes})
        self._attach_trainer(datamodule, epoch)
        with pinned(settings, epoch):
            datamodule.prepare_data()
            datamodule.setup("fit")
            has_drawn = bool(activity.drawn())
            self.enter_epoch(epoch)
            with split_stream(settings, datamodule, "loaders", epoch):
                combined = combine(datamodule.train_dataloader(), "train")
        if not self._is_checked:
            for text in _warnings(datamodule, combined, spec, has_drawn=has_drawn, has_trace=self._has_trace):
                self._warn(text)
        return combined, settings

    def training_loaders(self, epoch: int) -> tuple[CombinedLoader, Settings]:
        """The loaders as the run built them in `epoch`, and its settings with the DataModule's scopes."""
        try:
            with _as_rank(self._spec, self._rank):
                return self._build(epoch)
        except (AttributeError, ValueError, RuntimeError) as error:
            causes = ("'NoneType' object has no attribute", "process group")
            if isinstance(error, SeedError) or not any(words in str(error) for words in causes):
                raise
            raise SeedError(
                f"The DataModule cannot be replayed, as it needs a model or a process group: {error} "
                "Return a loader with shuffle=True in place of a DistributedSampler: its batches are the "
                "same."
            ) from error
