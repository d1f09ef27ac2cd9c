"""The plugin's part in one Trainer. The callback and the mixin open it, whichever comes first."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

from lightning_seeds.errors import SeedError, Warner
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.place import running_job
from lightning_seeds.generators.search import global_generators
from lightning_seeds.generators.settings import Settings, refuse_unmatched
from lightning_seeds.generators.sources import Source
from lightning_seeds.loading.readers import MapReader
from lightning_seeds.loading.state import check_format, seed_changes
from lightning_seeds.plugin import predictions, ranks
from lightning_seeds.plugin.agreement import check_openings
from lightning_seeds.plugin.by_rank import seeded_by_rank
from lightning_seeds.plugin.guards import Guards
from lightning_seeds.plugin.hooks import datamodule_bank, reload_epoch, split_stream
from lightning_seeds.plugin.host import Host
from lightning_seeds.plugin.loaders import Loaders
from lightning_seeds.plugin.model import ModelStream
from lightning_seeds.plugin.options import options_of, resolve
from lightning_seeds.plugin.rerun import keeping_saved_state
from lightning_seeds.plugin.resume import STATE_KEY, Progress
from lightning_seeds.plugin.summary import hyperparameters, summary
from lightning_seeds.plugin.update import Update

_ATTRIBUTE = "_lightning_seeds"
_TRAINED = "lightning_seeds.trained"
_WATCHED_STEPS = 4  # of each predict loader, to see whether the model draws


def session_of(trainer: Any) -> Session | None:
    return getattr(trainer, _ATTRIBUTE, None)


def open_session(trainer: Any) -> Session:
    earlier = session_of(trainer)
    if earlier and earlier.is_open:
        return earlier
    session = Session(trainer, earlier)
    setattr(trainer, _ATTRIBUTE, session)
    return session


def _agreed_settings(trainer: Any) -> Settings:
    options = options_of(trainer)
    count = options.predictions if options and trainer.state.fn == "predict" else None
    earlier = count.get() if count else 0
    everyone = ranks.on_all_ranks(trainer, lambda: resolve(options, trainer.datamodule))
    if any(settings.seed != everyone[0].seed for settings in everyone):
        raise SeedError(
            f"The ranks have different seeds: {[settings.seed for settings in everyone][:8]}. Give them all "
            "one seed, with no `+ rank`: lightning-seeds derives each rank's streams from it."
        )
    if any(settings != everyone[0] for settings in everyone):
        raise SeedError("The ranks have different streams or scopes. Give them all the same.")
    if count:  # ranks may share the count, and by now all have read it
        count.set(earlier + 1)
    return dataclasses.replace(everyone[0], predictions=earlier)


class Session:
    """One call of `fit`, `validate`, `test` or `predict`. Its methods are those of `host.Guest`."""

    def __init__(self, trainer: Any, earlier: Session | None) -> None:
        self.trainer, self.settings = trainer, _agreed_settings(trainer)
        self.options = options_of(trainer)
        self.warn = Warner(trainer.global_rank)
        self._host = Host(trainer)
        self._by_rank: dict[str, int] = {}  # as in `Relations`, for the global generators and the model's
        self._loaders = Loaders(self._host, self.settings, self._by_rank, self.warn)
        self.guards = Guards(self._host, self.warn)
        self._is_fit = trainer.state.fn == "fit"
        # A checkpoint saved after `test` still describes the last `fit`.
        keep = earlier is not None and not self._is_fit
        self.progress: Progress = (
            earlier.progress if earlier and keep else Progress(self._host, self.settings, self.warn)
        )
        self._announced = self._has_opened = self._epoch_is_new = self._model_has_drawn = False
        self._host.install(self)
        if self._is_fit and self.options and ranks.data_parallel_layout(trainer)[1] > 1:
            self._host.follow_updates(Update(trainer, lambda: cast(ModelStream, self._model), self.warn))
        self._job = contextlib.ExitStack()
        self._job.enter_context(running_job())
        self.is_open = True

    def __reduce__(self) -> Any:
        return type(None), ()

    def close(self) -> None:
        self.is_open = False
        self._host.uninstall()
        self._job.close()
        self._loaders.close()

    def state(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        self.guards.note_training_rows(self._loaders.readers("train"))
        return {
            **self.progress.state(),
            "trained": self.guards.trained.state(),
            "by_rank": sorted(self._by_rank),
        }

    def resume(self, state: Mapping[str, Any], *, strict: bool) -> None:
        check_format(state)
        self.progress.load(state, strict=strict)
        self.guards.load_checkpoint(state.get("trained", {}))
        rank, size = ranks.data_parallel_layout(self.trainer)
        if size > 1:  # the hook that seeded them may not run again
            self._by_rank.update(dict.fromkeys(state.get("by_rank", ()), rank))

    @functools.cached_property
    def _model(self) -> ModelStream | None:
        if self.options is None:
            return None
        rank = ranks.data_parallel_layout(self.trainer)[0]
        return ModelStream(self.trainer, self.settings, rank, self._by_rank, self.warn)

    def _find_seeds_by_rank(self) -> None:
        """Call it after hooks that may have seeded, and never right after a step, whose seeds are ours."""
        if self.trainer.world_size == 1:
            return
        held = [source.found for source in self._model.bank.sources] if self._model else global_generators("")
        self._by_rank.update(seeded_by_rank(self.trainer, held))
        self._loaders.share_seeds_by_rank()

    def _seeded(self, run: Callable[[], Any], *where: str | int) -> Any:
        """Run hooks that lie between steps."""
        if self._model is None:
            return run()
        with self._model.between_steps(*where):
            return run()

    def _step(self, run: Callable[[], None], step: int, *where: str | int) -> None:
        if (model := self._model) is None:
            return run()
        if step == 0 and where[0] != "train":  # the hooks before it may have made generators
            model.rescan()
        place = model.at(*where, step=step)
        is_watched = where[0] == "predict" and step < _WATCHED_STEPS and not self._model_has_drawn
        activity = Activity(model.bank.sources) if is_watched else None
        with place:
            run()
        if activity:
            self._model_has_drawn = place.was_used or bool(activity.drawn())
        model.after_step()

    def request(self, stage: str, run: Callable[[], Any]) -> Any:
        epoch = reload_epoch(self.trainer) if stage == "train" else 0
        with split_stream(self.settings, self.trainer.datamodule, "loaders", epoch) as place:
            loaders = run()
        self.guards.hooks_took_entropy |= place.gave_entropy
        return self._loaders.receive(stage, loaders)

    def adopt(self, stage: str, loader: Any) -> Any:
        seeded = self._loaders.adopt(stage, loader)
        if not self._is_fit and self._loaders.is_complete:
            self._announce(stage)
        return seeded

    def set_up_training_data(self, run: Callable[[], None]) -> None:
        """Lightning starts a pass here, before the epoch is known. Paused loaders make that one empty."""
        try:
            run()
        finally:
            self._loaders.unpause()

    def fit(self, run: Callable[[], None]) -> None:
        is_ours = options_of(self.trainer) is not None  # the Tuner runs with other callbacks
        if is_ours and self.progress.is_resuming:
            self.progress.enter(lambda: self._loaders.readers("train"))
        if not self._announced and (is_ours or self.options is None):
            self._host.set_up_training_data()
            self._host.set_up_validation_data(even_if_not_due=bool(self.settings.unmatched(())))
            self._announce("train", "val")
        with self._model.saved() if self._model else contextlib.nullcontext():
            run()
        self.guards.note_training_rows(self._loaders.readers("train"))

    def _announce(self, *stages: str) -> None:
        """Check the patterns, print the summary and log the seed."""
        if self._announced:
            return
        self._announced = True
        trainer, settings = self.trainer, self.settings
        sections: dict[str, list[Source]] = {}
        own = datamodule_bank(settings, trainer.datamodule)
        paths = own.paths()
        if held := [source for source in own.listed if not source.found.is_global]:
            sections["DataModule hooks"] = held

        def look() -> set[str]:
            for reader in self._loaders.readers(*stages):
                title = str(reader.site) + (
                    "" if reader.order is not None else " (iterable: its batches depend on the worker count)"
                )
                sections[title], found = reader.inventory()
                paths.extend(found)
            if self._model:
                sections["model"] = self._model.bank.listed
                paths.extend(self._model.bank.paths())
            return settings.unmatched(paths)

        unmatched = set.intersection(*ranks.on_all_ranks(trainer, look))
        if self._is_fit:
            refuse_unmatched(unmatched, paths)
        if self.options and self.options.verbose and trainer.is_global_zero:
            print(summary(settings, self.options.seed is not None, sections), flush=True)
        for logger in trainer.loggers if self.options else ():
            logger.log_hyperparams(hyperparameters(settings))

    def start_epoch(self, run: Callable[[], None]) -> None:
        again = self.progress.starts_again
        self._find_seeds_by_rank()
        with keeping_saved_state(self.trainer, self.warn) if again else contextlib.nullcontext():
            self._seeded(run, "train", self.trainer.current_epoch, "start")
        self._find_seeds_by_rank()

    def set_sampler_epoch(self, run: Callable[[], None], loader: Any, epoch: int) -> None:
        if any(loader is ours for loaders in self._loaders.by_stage.values() for ours in loaders):
            self._loaders.set_epoch(loader)
        else:
            run()

    def evaluate_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        state = checkpoint.get("callbacks", {}).get(STATE_KEY)
        if state is not None:
            check_format(state)
            if change := next(seed_changes(state, self.settings), None):
                self.warn(f"This checkpoint's results may not be comparable: {change}")
        if checkpoint:
            self.guards.load_checkpoint(
                checkpoint.get(_TRAINED) if state is None else state.get("trained", {})
            )

    def dump_checkpoint(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint of the weights alone, or of a run with the mixin alone, still knows its split."""
        if STATE_KEY not in checkpoint.get("callbacks", {}):
            self.guards.note_training_rows(self._loaders.readers("train"))
            checkpoint[_TRAINED] = self.guards.trained.state()
        return checkpoint

    def open_epoch(self) -> None:
        if not self._has_opened:
            self._has_opened = True
            self.guards.note_training_orders(self._loaders.readers("train"))
        self.progress.open_epoch(self._loaders.readers("train"), checked=self.options is not None)
        self._epoch_is_new = True
        if self._model:
            self._model.rescan()

    def run_epoch(self, run: Callable[[], None]) -> None:
        run()
        self.progress.tracker.end_epoch()
        self.guards.after_epoch(self._loaders.readers("train"))

    def end_epoch(self, run: Callable[[], None]) -> None:
        self._seeded(run, "train", self.trainer.current_epoch, "end")

    def train_step(self, run: Callable[[], None]) -> None:
        self.progress.tracker.begin_step()
        self._step(run, self._host.batches_taken, "train", self.trainer.current_epoch, "step")
        is_first, self._epoch_is_new = self._epoch_is_new, False
        self.guards.after_batch(self._loaders.readers("train"), is_first=is_first)

    def _eval_epoch(self, stage: str) -> int:
        return self.settings.varied(stage, self.trainer.current_epoch)

    def evaluate(self, stage: str, run: Callable[[], Any]) -> Any:
        if not self._is_fit or self.trainer.sanity_checking:
            self._find_seeds_by_rank()
        with self._model.saved() if self._model else contextlib.nullcontext():
            result = self._seeded(run, stage, self._eval_epoch(stage), "start")
        if stage == "predict":
            self._warn_if_predict_repeats()
        return result

    def _warn_if_predict_repeats(self) -> None:
        trainer = self.trainer
        has_drawn = self._model_has_drawn or any(r.observed.drawn for r in self._loaders.readers("predict"))
        if has_drawn and predictions.repeats_earlier(
            trainer.lightning_module, self.settings, trainer.current_epoch
        ):
            self.warn(predictions.REPEATED)

    def start_evaluation(self, stage: str, run: Callable[[], None]) -> None:
        run()
        if stage != "predict":  # there, a rank may have no batch and skip all this
            self.guards.before_evaluation(self._loaders.readers(stage))
            if self._host.evaluates_on_all_ranks:
                self._find_seeds_by_rank()

    def eval_step(self, stage: str, loader: int, batch: int, run: Callable[[], None]) -> None:
        self._step(run, batch, stage, self._eval_epoch(stage), "step", loader)
        if batch == 0 and stage != "predict":  # there, a rank may have no batch
            check_openings(
                self.trainer, self._loaders.readers(stage)[loader : loader + 1], self._eval_epoch(stage)
            )

    def end_evaluation(self, stage: str, run: Callable[[], Any]) -> Any:
        return self._seeded(run, stage, self.trainer.current_epoch + self.settings.predictions, "end")

    def predicted_indices(self, loader: Any) -> list[list[Any]] | None:
        for seeded in self._loaders.by_stage["predict"]:
            reader = getattr(seeded._reader, "inner", seeded._reader)
            if seeded is loader and isinstance(reader, MapReader) and loader.batch_sampler is not None:
                return reader.sent
        return None
