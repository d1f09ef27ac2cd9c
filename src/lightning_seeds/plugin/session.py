"""Holds the plugin's state for one call of `fit`, `validate`, `test` or `predict`.

The callback or the mixin opens a `Session` when the call starts, and Lightning's teardown closes it. To the
settings and the model's generators of its base class it adds the seeded loaders, the checks and the resume,
and it decides what goes into a checkpoint. `training` and `evaluation` use it to seed the loops.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_seeds.generators.context import running_job
from lightning_seeds.generators.search import global_generators
from lightning_seeds.generators.settings import RUN, without_run
from lightning_seeds.loading.torch_private import compiling_whole_graphs
from lightning_seeds.patching import Patch, without_patches
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.checkpoint_seeds import SEEDS_KEY
from lightning_seeds.plugin.checks.runner import Checks
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.lightning_private import signal_connector
from lightning_seeds.plugin.lightning_private.steps import keeping_sync_dist
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of, version_warning
from lightning_seeds.plugin.loaders import Loaders
from lightning_seeds.plugin.logical.layout import check_training
from lightning_seeds.plugin.logical.micro_batches import MicroBatches
from lightning_seeds.plugin.reporting import SeedLog, announce
from lightning_seeds.plugin.resume.hook_calls import HookCalls
from lightning_seeds.plugin.resume.resumer import Resumer
from lightning_seeds.plugin.resume.signals import Signals
from lightning_seeds.plugin.resume.state import STATE_KEY, RunState
from lightning_seeds.plugin.resume.store_gather import StoreGather
from lightning_seeds.plugin.seeding.data_hooks import reload_epoch, split_stream
from lightning_seeds.plugin.seeding.runs import Run
from lightning_seeds.plugin.seeding.update import Update

_ATTRIBUTE = "_lightning_seeds"
_TRAINED = "lightning_seeds.trained"


def session_of(trainer: Trainer | None) -> Session | None:
    """The session of the Trainer's running call, or of its latest one. `is_open` tells which."""
    return getattr(trainer, _ATTRIBUTE, None)


class Session(SessionCore):
    """One call of the Trainer. `earlier` is the session of the same Trainer's previous call.

    Most methods take the place of one of Lightning's (see `LoopPatches`), and get that one as `run`.
    """

    def __init__(self, trainer: Trainer, earlier: Session | None) -> None:
        super().__init__(trainer)
        layout = self.layout
        self.loaders = Loaders(self)
        self.checks = Checks(self)
        self.is_fit = trainer.state.fn == "fit"
        self.run: Run = Run(trainer, self.settings, earlier.run if earlier else None, self._drop_loaders)
        self._seed_log: SeedLog | None = None
        self._store_gather = StoreGather(trainer)
        # A checkpoint that is saved after `test` must still describe the last `fit`, so only `fit` gets a new
        # resumer.
        self.resumer: Resumer = earlier.resumer if earlier and not self.is_fit else self._new_resumer()
        self._module = trainer.lightning_module
        is_same_model = earlier is not None and earlier._module is self._module
        # A second `fit` of the same model goes on from where the first one stopped.
        self.earlier_fit = earlier.resumer if earlier and is_same_model and self.is_fit else None
        if earlier and earlier.signals:
            earlier.signals.end_substitution()
        self.signals: Signals | None = None
        self.is_trial = False
        self.has_announced = False  # The Tuner's calls, which only run trials, never get that far.
        self.micro_batches: MicroBatches | None = None
        self.update: Update | None = None
        if self.is_fit and self.options:
            check_training(trainer, layout, self.warn)
        if self.is_fit and self.options and layout.size > 1:
            self.update = Update(self)
            if layout.ranks_per_device > 1 or layout.is_exact:
                self.micro_batches = MicroBatches(self)
        if earlier is None and (warning := version_warning(trainer)):
            self.warn(warning)
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(lambda: self.run.end(has_run=self.has_announced))
        self.cleanup.callback(self.loaders.end_run)
        if self.is_fit and self.options and signal_connector.lead_to_checkpoint(trainer):
            self.signals = Signals(trainer, f"{self._store_gather.name}/signals")
            self.cleanup.callback(self.signals.close)
        self.cleanup.enter_context(running_job())
        if layout.is_logical:
            # Each compiled graph draws its own seeds for dropout, so the graphs must be those of one device.
            self.cleanup.enter_context(compiling_whole_graphs())
        if layout.is_exact and trainer.strategy.root_device.type == "cpu":
            # A CPU kernel's result depends on its number of threads, and launchers set that by the number of
            # ranks. Exact weights therefore need the same number on any layout.
            self.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        self.is_open = True
        setattr(trainer, _ATTRIBUTE, self)

    def __reduce__(self) -> Any:
        """A pickled or copied Trainer has no session, as it is not the one that is running."""
        return type(None), ()

    def _drop_loaders(self) -> None:
        """Have the training loaders built again, because the `run` stream has changed.

        They exist this early if a hook has read `estimated_stepping_batches` or the like.
        """
        if self.loaders.drivers("train"):
            self.loops.drop_training_data()

    def await_start_hooks(self) -> None:
        """Settle the `run` stream once the module's `on_fit_start` has run, since it may seed torch.

        Callbacks get that hook before the module does, so the module's method is wrapped for one call.
        """

        def on_fit_start(run: Callable[[], None]) -> None:
            patch.undo()
            run()
            self.run.follow_start_hooks()
            if self._seed_log and RUN in self.settings.streams:
                self._seed_log.add_run(self.settings.streams[RUN])

        patch = Patch(self.trainer.lightning_module, "on_fit_start", on_fit_start)
        self.cleanup.callback(patch.undo)

    def _new_resumer(self) -> Resumer:
        return Resumer(self, functools.partial(self.loaders.drivers, "train"), self._store_gather)

    @property
    def hook_calls(self) -> HookCalls:
        return self.resumer.recorder.calls

    def close(self) -> None:
        """Undo all that the session has changed. It is safe to call this twice."""
        if self.is_open and self.is_fit:
            self.resumer.close()
        if self.is_open and (model := vars(self).get("model")):
            model.restore_modules()
        self.is_open = False
        self.cleanup.close()

    def log_seed(self) -> None:
        """Send the seed to the Trainer's loggers."""
        self._seed_log = SeedLog(self.trainer, self.settings)
        self.cleanup.callback(self._seed_log.finish)
        if not self.is_fit and RUN in self.settings.streams:
            self._seed_log.add_run(self.settings.streams[RUN])

    def state(self) -> dict[str, Any]:
        """The plugin's entry in a checkpoint."""
        state = self.resumer.state()
        records = dataclasses.replace(state.records, trained=self._trained(), by_rank=sorted(self.by_rank))
        if self.is_fit:
            workers = self.loaders.iterables.val_workers(self.loaders.readers("val"))
            records = dataclasses.replace(records, val_workers=workers or None)
        return dataclasses.replace(state, records=records).write()

    def _trained(self) -> dict[str, str]:
        """The record of the rows that the weights were trained on, for the check on leakage."""
        self.checks.record_training_rows(self.loaders.readers("train"))
        return self.checks.trained.state()

    def restore(self, run: Callable[[], None], path: object, *_: object) -> None:
        """`run` restores the module and the callbacks. The resumer must see what that changes."""
        self.resumer.restored.watch(run) if path else run()

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Set the real run's resume state and signal handling aside.

        A finder of the learning rate or the batch size trains for a few steps, and then restores a checkpoint
        of its own. Neither may move the position of the real run.
        """
        outer = self.resumer, self.signals, self.is_trial
        self.resumer, self.signals, self.is_trial = self._new_resumer(), None, True
        try:
            yield
        finally:
            self.resumer, self.signals, self.is_trial = outer

    def resume(self, checkpoint: Mapping[str, Any], *, strict: bool) -> None:
        """Take in the checkpoint that `fit` resumes from. The loaders move to its position later."""
        if self.is_trial:
            return
        saved = checkpoint["callbacks"].get(STATE_KEY)
        state = None if saved is None else RunState.read(saved)
        self.run.resume(state.data.streams.get(RUN) if state else None)
        if state is None:
            return self.warn(
                "The checkpoint was made without SeedCallback. Training goes on with seeded data, but in "
                "another order: an epoch that was under way repeats some samples and misses others, and a "
                "random split may differ from the one that the weights were trained on. Resume from an "
                "epoch-end checkpoint. To keep the split, save the old run's indices and load them in "
                "setup()."
            )
        state.position.check_against(checkpoint)
        self.resumer.load(state, strict=strict)
        self.resumer.restored.read_checkpoint(checkpoint)
        self.loaders.iterables.resume(state, self.loaders.readers())
        self.checks.load_checkpoint(state.records.trained or {})
        # The hook that seeded these generators by rank may not run again after a resume.
        if self.layout.devices > 1:
            self.by_rank.update(dict.fromkeys(state.records.by_rank or (), self.layout.rank))

    def find_seeds_by_rank(self) -> None:
        """Record which generators the user has seeded by rank, so that they stay different by rank.

        All ranks must call this, after hooks that may have seeded. Never call it right after a step: our own
        seeds differ by rank there, and would be taken for the user's.
        """
        if self.trainer.world_size == 1:
            return
        held = self.model.generators.refs if self.model else global_generators("")
        self.by_rank.update(distributed.seeded_by_rank(self.trainer, held))
        for reader in self.loaders.readers():
            reader.relations.by_rank.update(self.by_rank)

    def request(self, stage: str, run: Callable[[], object]) -> CombinedLoader:
        """Run a dataloader hook on the `split` stream, and return its loaders for Lightning to inspect."""
        epoch = reload_epoch(self.trainer) if stage == "train" else 0
        # This avoids creating the model's stream before anything has been seeded.
        model = vars(self).get("model")
        with (
            model.modules_as_given() if model else contextlib.nullcontext(),
            split_stream(self.settings, datamodule_of(self.trainer), "loaders", epoch) as context,
        ):
            loaders = run()
        self.checks.hooks_took_entropy |= context.gave_entropy
        return self.loaders.receive(stage, loaders)

    def adopt(self, stage: str, loader: object) -> object:
        """Return the seeded loader that takes the place of one of the user's."""
        seeded = self.loaders.adopt(stage, loader)
        if not self.is_fit and self.loaders.is_complete(stage):
            self.announce(stage)
        return seeded

    def keep_sync_dist(self) -> None:
        """Keep `self.log(sync_dist=True)` in force on one device that runs several logical ranks.

        This makes the strategy look distributed, which `BatchSizeFinder` refuses. So it waits until a loop
        starts.
        """
        if self.micro_batches:
            self.cleanup.enter_context(keeping_sync_dist(self.trainer))

    def announce(self, *stages: str) -> None:
        """Check the user's path patterns and print the summary, once the loaders of `stages` exist."""
        if not self.has_announced:
            self.has_announced, readers = True, self.loaders.readers(*stages)
            if self.model and "off" in self.settings.scopes.values():
                self.model.spare(ref for r in readers for ref in r.inventory()[0] if ref.scope == "off")
            announce(self, readers)

    def tell_sampler(self, run: Callable[[], None], loader: object, epoch: int) -> None:
        """Call a sampler's `set_epoch` in Lightning's place.

        Lightning would call it unseeded, and would pass the training epoch to an evaluation's sampler too.
        """
        if not (drivers := self.loaders.drivers_behind(loader)):
            run()
        for driver in drivers:
            driver.tell_sampler(self.trainer.current_epoch)

    def evaluate_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Take in the checkpoint that `validate`, `test` or `predict` has loaded.

        It tells which rows were trained on, and whether this run's seeds are those of the training run.
        """
        trained = checkpoint.get(_TRAINED)
        if (saved := checkpoint.get("callbacks", {}).get(STATE_KEY)) is not None:
            state = RunState.read(saved)
            trained = state.records.trained or {}
            # The `run` stream does not affect validation and test, so it may differ.
            theirs = dataclasses.replace(state.data, streams=without_run(state.data.streams))
            ours = dataclasses.replace(self.settings, streams=without_run(self.settings.streams))
            if change := next(theirs.seed_changes(ours), None):
                self.warn(f"This checkpoint's results may not be comparable: {change}")
        if checkpoint:
            self.checks.load_checkpoint(trained)

    def dump_checkpoint(self, run: Callable[[], dict[str, Any]], *_: object) -> dict[str, Any]:
        """Build a checkpoint, and make sure that it records the rows that were trained on.

        A checkpoint of the weights alone, or of a run with the mixin alone, has no entry of the callback's.
        It gets that record and the seeds under keys of their own.
        """
        self.resumer.before_checkpoint()
        checkpoint = run()
        for states in (
            checkpoint,
            checkpoint.get("callbacks", {}),
        ):  # The first has the DataModule's.
            states.update({name: without_patches(state) for name, state in states.items()})
        if STATE_KEY not in checkpoint.get("callbacks", {}):
            checkpoint[_TRAINED] = self._trained()
            checkpoint[SEEDS_KEY] = {"seed": self.settings.seed, "streams": dict(self.settings.streams)}
        else:
            self.resumer.recorder.after_save()
        return checkpoint
