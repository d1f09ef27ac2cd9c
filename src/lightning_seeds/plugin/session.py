"""The plugin's part in one Trainer. The callback and the mixin open it, whichever comes first."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import torch
from lightning.pytorch import Trainer

from lightning_seeds.errors import Warner
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.context import running_job
from lightning_seeds.generators.modules import MODULES
from lightning_seeds.generators.search import global_generators
from lightning_seeds.generators.settings import RUN, without_run
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.checks.ranks import check_first_batches
from lightning_seeds.plugin.checks.runner import Checks
from lightning_seeds.plugin.lightning_private import signal_connector
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.steps import heeding_sync_dist
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of, version_warning
from lightning_seeds.plugin.loaders import Loaders
from lightning_seeds.plugin.logical.evaluation import Evaluation
from lightning_seeds.plugin.logical.layout import Layout, check_training
from lightning_seeds.plugin.logical.micro_batches import MicroBatches
from lightning_seeds.plugin.options import agreed_settings, options_of
from lightning_seeds.plugin.patching import Patch
from lightning_seeds.plugin.reporting.announce import SeedLog, announce
from lightning_seeds.plugin.resume.resumer import Resumer
from lightning_seeds.plugin.resume.signals import Signals
from lightning_seeds.plugin.resume.state import STATE_KEY, RunState
from lightning_seeds.plugin.resume.store_gather import StoreGather
from lightning_seeds.plugin.seeding import repeats
from lightning_seeds.plugin.seeding.by_rank import seeded_by_rank
from lightning_seeds.plugin.seeding.data_hooks import reload_epoch, split_stream
from lightning_seeds.plugin.seeding.model import ModelStream
from lightning_seeds.plugin.seeding.runs import Run
from lightning_seeds.plugin.seeding.update import Update

_ATTRIBUTE = "_lightning_seeds"
_TRAINED = "lightning_seeds.trained"
_WATCHED_STEPS = 4  # of each predict loader, to see whether the model draws


def session_of(trainer: Trainer | None) -> Session | None:
    return getattr(trainer, _ATTRIBUTE, None)


class Session:
    """One call of `fit`, `validate`, `test` or `predict`.

    `LoopPatches` calls the public methods. Each `run` argument is what Lightning itself would do there.
    """

    def __init__(self, trainer: Trainer, earlier: Session | None) -> None:
        self.trainer, self.settings = trainer, agreed_settings(trainer)
        self.options = options_of(trainer)
        MODULES.refresh()
        self.warn = Warner(trainer.global_rank)
        self.layout = layout = Layout.agreed(trainer, self.options)
        self._loops = Loops(trainer, layout.ranks_per_device)
        self._by_rank: dict[str, int] = {}  # as in `Relations`, for the global generators and the model's
        self._loaders = Loaders(self._loops, self.settings, layout, self._by_rank, self.warn)
        self._checks = Checks(self._loops, self.warn)
        self._is_fit = trainer.state.fn == "fit"
        self._run: Run = Run(trainer, self.settings, earlier._run if earlier else None, self._drop_loaders)
        self._seed_log: SeedLog | None = None
        self._store_gather = StoreGather(trainer)
        # A checkpoint saved after `test` still describes the last `fit`.
        self.resumer: Resumer = earlier.resumer if earlier and not self._is_fit else self._new_resumer()
        self._module = trainer.lightning_module
        is_same_model = earlier is not None and earlier._module is self._module
        self._earlier_fit = earlier.resumer if earlier and is_same_model and self._is_fit else None
        if earlier and earlier._signals:
            earlier._signals.end_substitution()
        self._signals: Signals | None = None
        self._fits = self._eval_steps = 0  # calls of `fit` that are running; steps of this evaluation
        self._is_trial = False
        self._announced = self._has_opened = self._epoch_is_new = self._model_has_drawn = False
        self._evaluation = Evaluation(trainer, layout, self.warn)
        self.micro_batches: MicroBatches | None = None
        self.update: Update | None = None
        if self._is_fit and self.options:
            check_training(trainer, layout, self.warn)
        if self._is_fit and self.options and layout.size > 1:
            self.update = Update(trainer, self._model_stream, self.warn)
            if layout.ranks_per_device > 1 or layout.is_exact:
                self.micro_batches = MicroBatches(trainer, layout, self._model_stream, self.warn)
        if earlier is None and (warning := version_warning(trainer)):
            self.warn(warning)
        self.cleanup = contextlib.ExitStack()
        self.cleanup.callback(lambda: self._run.end(has_run=self._announced))
        self.cleanup.callback(self._loaders.end_run)
        if self._is_fit and self.options and signal_connector.lead_to_checkpoint(trainer):
            self._signals = Signals(trainer, f"{self._store_gather.name}/signals")
            self.cleanup.callback(self._signals.close)
        self.cleanup.enter_context(running_job())
        if layout.is_exact and trainer.strategy.root_device.type == "cpu":
            # Launchers share the cores out among the ranks, and a kernel's bits depend on its threads.
            self.cleanup.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        self.is_open = True
        setattr(trainer, _ATTRIBUTE, self)

    def __reduce__(self) -> Any:
        return type(None), ()

    def _drop_loaders(self) -> None:
        """The streams have changed since `estimated_stepping_batches` or the like built the loaders."""
        if self._loaders.drivers("train"):
            self._loops.drop_training_data()

    def await_start_hooks(self) -> None:
        """Settle the `run` stream after the module's `on_fit_start`, which may seed torch."""

        def on_fit_start(run: Callable[[], None]) -> None:
            patch.undo()
            run()
            self._run.follow_start_hooks()
            if self._seed_log and RUN in self.settings.streams:
                self._seed_log.add_run(self.settings.streams[RUN])

        patch = Patch(self.trainer.lightning_module, "on_fit_start", on_fit_start)
        self.cleanup.callback(patch.undo)

    def _new_resumer(self) -> Resumer:
        return Resumer(
            self._loops, self.settings, self.layout, self._store_gather, lambda: self._model, self.warn
        )

    def _model_stream(self) -> ModelStream:
        return cast(ModelStream, self._model)

    def close(self) -> None:
        if self.is_open and self._is_fit:
            self.resumer.close()
        if self.is_open and (model := vars(self).get("_model")):
            model.restore_modules()
        self.is_open = False
        self.cleanup.close()

    def log_seed(self) -> None:
        self._seed_log = SeedLog(self.trainer, self.settings)
        self.cleanup.callback(self._seed_log.finish)
        if not self._is_fit and RUN in self.settings.streams:
            self._seed_log.add_run(self.settings.streams[RUN])

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        state = self.resumer.state()
        records = dataclasses.replace(state.records, trained=self._trained(), by_rank=sorted(self._by_rank))
        if self._is_fit:
            records = dataclasses.replace(records, val_workers=self._loaders.workers("val") or None)
        return dataclasses.replace(state, records=records).write()

    def _trained(self) -> dict[str, str]:
        self._checks.note_training_rows(self._loaders.readers("train"))
        return self._checks.trained.state()

    def restore(self, run: Callable[[], None], path: object) -> None:
        self.resumer.restored.watch(run) if path else run()

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """For a finder's short run, and for its return to where it began. The real run must see neither."""
        outer = self.resumer, self._signals, self._is_trial
        self.resumer, self._signals, self._is_trial = self._new_resumer(), None, True
        try:
            yield
        finally:
            self.resumer, self._signals, self._is_trial = outer

    def resume(self, checkpoint: Mapping[str, Any], *, strict: bool) -> None:
        if self._is_trial:
            return
        saved = checkpoint["callbacks"].get(STATE_KEY)
        state = None if saved is None else RunState.read(saved)
        self._run.resume(state.data.streams.get(RUN) if state else None)
        if state is None:
            return self.warn(
                "The checkpoint was made without SeedCallback. Training goes on with seeded data, but in "
                "another order: an epoch that was under way repeats some samples and misses others, and a "
                "random split may differ from the one that the weights were trained on."
            )
        state.position.check_against(checkpoint)
        self.resumer.load(state, strict=strict)
        self.resumer.restored.read_checkpoint(checkpoint)
        self._loaders.resume(state.workers(), is_within_epoch=state.position.is_within_epoch)
        self._checks.load_checkpoint(state.records.trained or {})
        rank, size = distributed.data_parallel_layout(self.trainer)
        if size > 1:  # the hook that seeded them may not run again
            self._by_rank.update(dict.fromkeys(state.records.by_rank or (), rank))

    @functools.cached_property
    def _model(self) -> ModelStream | None:
        if self.options is None:
            return None
        trainer, rank = self.trainer, distributed.data_parallel_layout(self.trainer)[0]
        parts = trainer.lightning_module, datamodule_of(trainer), trainer.strategy.root_device
        return ModelStream(*parts, self.settings, rank, self._by_rank, self.warn)

    def _find_seeds_by_rank(self) -> None:
        """Call it after hooks that may have seeded, and never right after a step, whose seeds are ours."""
        if self.trainer.world_size == 1:
            return
        held = self._model.generators.refs if self._model else global_generators("")
        self._by_rank.update(seeded_by_rank(self.trainer, held))
        self._loaders.share_seeds_by_rank()

    def _seeded(self, run: Callable[[], Any], *where: str | int) -> Any:
        """Run hooks that lie between steps."""
        if self._model is None:
            return run()
        with self._model.between_steps(*where):
            return run()

    def _step(self, run: Callable[[], None], step: int, *where: str | int, micro_batch: int = 0) -> None:
        if (model := self._model) is None:
            return run()
        if step == 0 and where[0] != "train":  # the hooks before it may have made generators
            model.rescan()
        context = model.at(*where, step=step, rank=self.layout.rank_of(micro_batch))
        is_watched = where[0] == "predict" and step < _WATCHED_STEPS and not self._model_has_drawn
        activity = Activity(model.generators.refs) if is_watched else None
        with context:
            run()
        if activity:
            self._model_has_drawn = context.was_used or bool(activity.drawn())
        model.after_step()

    def request(self, stage: str, run: Callable[[], Any]) -> Any:
        epoch = reload_epoch(self.trainer) if stage == "train" else 0
        model = vars(self).get("_model")  # None until something has been seeded
        with (
            model.modules_as_given() if model else contextlib.nullcontext(),
            split_stream(self.settings, datamodule_of(self.trainer), "loaders", epoch) as context,
        ):
            loaders = run()
        self._checks.hooks_took_entropy |= context.gave_entropy
        return self._loaders.receive(stage, loaders)

    def adopt(self, stage: str, loader: Any) -> Any:
        seeded = self._loaders.adopt(stage, loader)
        if not self._is_fit and self._loaders.is_complete(stage):
            self._announce(stage)
        return seeded

    @property
    def is_next_fit_a_trial(self) -> bool:
        """A finder runs the fit loop with other callbacks, and may do so from a hook of the real run."""
        return self._fits > 0 or (self.options is not None and options_of(self.trainer) is None)

    def fit(self, run: Callable[[], None]) -> None:
        is_trial = self.is_next_fit_a_trial
        self._fits += 1
        try:
            with self.trial() if is_trial else contextlib.nullcontext():
                self._fit(run)
        finally:
            self._fits -= 1

    def _training_drivers(self) -> list[LoaderDriver]:
        return self._loaders.drivers("train")

    def _fit(self, run: Callable[[], None]) -> None:
        check_training(self.trainer, self.layout, self.warn)  # configure_model may have added layers
        if self.options and not self._is_trial:
            earlier, self._earlier_fit = self._earlier_fit, None
            if earlier and not self.trainer.ckpt_path:
                self.resumer.go_on_after(earlier, self._training_drivers)
        self.resumer.enter(self._training_drivers)
        if not (self._announced or self._is_trial):
            for text in self._run.begin_fit():
                self.warn(text)
            self._loops.set_up_training_data()
            self._loops.set_up_validation_data(even_if_not_due=bool(self.settings.unmatched(())))
            self._announce("train", "val")
        self._heed_sync_dist()
        with self._model.saved() if self._model else contextlib.nullcontext():
            self.resumer.run(run)
        self._checks.note_training_rows(self._loaders.readers("train"))

    def _heed_sync_dist(self) -> None:
        """From the first loop on. Earlier, `BatchSizeFinder` would take the run for a distributed one."""
        if self.micro_batches:
            self.cleanup.enter_context(heeding_sync_dist(self.trainer))

    def _announce(self, *stages: str) -> None:
        if not self._announced:
            self._announced, model = True, self._model.generators if self._model else None
            readers = self._loaders.readers(*stages)
            if self._model and "off" in self.settings.scopes.values():
                self._model.spare(ref for r in readers for ref in r.inventory()[0] if ref.scope == "off")
            announce(self.trainer, self.settings, self.options, self.layout, readers, model)

    def start_epoch(self, run: Callable[[], None]) -> None:
        self._find_seeds_by_rank()
        seeded = functools.partial(self._seeded, run, "train", self.trainer.current_epoch, "start")
        self.resumer.start_epoch(seeded, self._training_drivers)
        self._find_seeds_by_rank()

    def tell_sampler(self, run: Callable[[], None], loader: Any, epoch: int) -> None:
        """Lightning's own call would come unseeded, and with the epoch for evaluation too."""
        if not (drivers := self._loaders.drivers_behind(loader)):
            run()
        for driver in drivers:
            driver.tell_sampler(self.trainer.current_epoch)

    def evaluate_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        trained = checkpoint.get(_TRAINED)
        if (saved := checkpoint.get("callbacks", {}).get(STATE_KEY)) is not None:
            state = RunState.read(saved)
            trained = state.records.trained or {}
            # Validation and test are the same in all runs under one seed.
            theirs = dataclasses.replace(state.data, streams=without_run(state.data.streams))
            ours = dataclasses.replace(self.settings, streams=without_run(self.settings.streams))
            if change := next(theirs.seed_changes(ours), None):
                self.warn(f"This checkpoint's results may not be comparable: {change}")
        if checkpoint:
            self._checks.load_checkpoint(trained)

    def dump_checkpoint(self, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """A checkpoint of the weights alone, or of a run with the mixin alone, still knows its split."""
        self.resumer.before_checkpoint()
        checkpoint = run()
        if STATE_KEY not in checkpoint.get("callbacks", {}):
            checkpoint[_TRAINED] = self._trained()
        else:
            self.resumer.recorder.after_save()
        return checkpoint

    def open_epoch(self) -> None:
        self._loaders.follow(self._loops.training_data)
        if not self._has_opened:
            self._has_opened = True
            self._checks.note_training_orders(self._loaders.readers("train"))
        self.resumer.open_epoch(self._loaders.drivers("train"), is_checked=self.options is not None)
        self._epoch_is_new = True
        if self._model:
            self._model.rescan()
        if self.micro_batches:
            self.micro_batches.open_epoch()

    def end_epoch(self, run: Callable[[], None]) -> None:
        def end() -> None:
            self._loaders.end_epoch("train")
            self._checks.after_epoch(self._loaders.readers("train"))
            self._seeded(run, "train", self.trainer.current_epoch, "end")

        self.resumer.end_epoch(end)
        self._at_safe_point()

    def end_run(self, run: Callable[[], None]) -> None:
        self.resumer.recorder.end_run(run)
        self._at_safe_point()

    def _at_safe_point(self) -> None:
        if self._signals:
            self._signals.at_safe_point()

    def train_step(self, run: Callable[[], None]) -> None:
        where = "train", self.trainer.current_epoch, "step"
        self.resumer.train_step(functools.partial(self._step, run, self._loops.batches_taken, *where))
        is_first, self._epoch_is_new = self._epoch_is_new, False
        if is_first:
            self._loaders.warn_of_unread()
        self._checks.after_batch(self._loaders.readers("train"), is_first=is_first)
        if self._signals and self.resumer.recorder.tracker.is_after_optimizer_step:
            self._at_safe_point()

    def _eval_epoch(self, stage: str) -> int:
        return self.settings.varied(stage, self.trainer.current_epoch)

    def evaluate(self, stage: str, run: Callable[[], Any]) -> Any:
        if self._is_fit and not self.trainer.sanity_checking:
            with self._signals.validation() if self._signals else contextlib.nullcontext():
                return self.resumer.validate(functools.partial(self._evaluate, stage, run))
        self._heed_sync_dist()
        self._find_seeds_by_rank()
        return self._evaluate(stage, run)

    def _evaluate(self, stage: str, run: Callable[[], Any]) -> Any:
        self._eval_steps = 0
        self._loaders.spare_passes(stage)
        with self._model.saved() if self._model else contextlib.nullcontext(), self._evaluation.running():
            result = self._seeded(run, stage, self._eval_epoch(stage), "start")
        self._loaders.end_epoch(stage)
        if stage == "predict":
            self._warn_if_predict_repeats()
            return self._evaluation.in_order(result, self._loaders.readers(stage))
        return result

    def _warn_if_predict_repeats(self) -> None:
        trainer = self.trainer
        has_drawn = self._model_has_drawn or any(r.draws.paths for r in self._loaders.readers("predict"))
        module, epoch = trainer.lightning_module, trainer.current_epoch
        if has_drawn and (text := repeats.of_predict(module, self.settings, epoch, self._run.number)):
            self.warn(text)

    def sharded_iterables(self, stage: str) -> list[int]:
        """Their positions among the stage's loaders."""
        return [number for number, reader in enumerate(self._loaders.readers(stage)) if reader.is_sharded]

    def start_evaluation(self, stage: str, run: Callable[[], None]) -> None:
        run()
        if stage != "predict":  # there, a rank may have no batch and skip all this
            self._checks.before_evaluation(self._loaders.readers(stage))
            if self._loops.evaluates_on_all_ranks:
                self._find_seeds_by_rank()

    def eval_step(self, stage: str, loader: int, batch: int, run: Callable[[], None], *, reads: bool) -> None:
        """A step that `reads` from `dataloader_iter` comes with the numbers of an earlier batch."""
        batch, self._eval_steps = self._eval_steps if reads else batch, self._eval_steps + 1
        number, micro_batch = self._evaluation.place(self._loaders.readers(stage)[loader : loader + 1], batch)
        with self._loaders.iterables.evaluating(stage, is_first=batch == 0):
            self._step(run, number, stage, self._eval_epoch(stage), "step", loader, micro_batch=micro_batch)
        self._evaluation.after_step(stage)
        if batch == 0 and stage != "predict":  # there, a rank may have no batch
            check_first_batches(
                self.trainer, self._loaders.readers(stage)[loader : loader + 1], self._eval_epoch(stage)
            )
        self._in_validation(self._eval_steps)

    def _in_validation(self, batches: float) -> None:
        """The ranks cannot meet in a validation that some skip, or whose batches they make together."""
        if self._signals and self._loops.evaluates_on_all_ranks and not self.sharded_iterables("val"):
            self._signals.in_validation(batches)

    def end_evaluation(self, stage: str, run: Callable[[], Any]) -> Any:
        self._in_validation(math.inf)
        return self._seeded(run, stage, self.trainer.current_epoch + self.settings.predictions, "end")

    def predicted_indices(self, loader: Any) -> list[list[Any]] | None:
        for driver in self._loaders.drivers_behind(loader):
            if driver.reader.order is not None and driver.original.batch_sampler is not None:
                return driver.reader.predicted_indices
        return None
