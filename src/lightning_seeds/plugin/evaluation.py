"""What the plugin does at each point of Lightning's validation, test and predict loops.

`LoopPatches` calls these methods in place of Lightning's own, and passes Lightning's as `run`:

    evaluate      the whole loop; seeds the start hooks, and puts the generators back afterwards
      start       checks that the loaders read no rows that were trained on
      step        for each batch; seeds the model's generators and runs the step
      end         runs the end hooks, seeded alike on all ranks

Because the generators are put back, training draws the same however often it is validated.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

from lightning_seeds.generators.activity import Activity
from lightning_seeds.loading.reader import Reader
from lightning_seeds.plugin.checks.ranks import check_first_batches
from lightning_seeds.plugin.lightning_private import steps
from lightning_seeds.plugin.logical.evaluation import LogicalEvaluation
from lightning_seeds.plugin.session import Session

# So many steps of each predict loader are watched, to see whether the model draws random numbers.
_WATCHED_STEPS = 4


class Evaluation:
    """The evaluation loop of one call of the Trainer. Its `stage` is "val", "test" or "predict".

    In `predict` a rank may have no batch, and then skips most of the loop. The other ranks would wait for it
    for ever in a check that compares ranks, so `predict` has no such checks.
    """

    def __init__(self, session: Session, stage: str) -> None:
        self._session, self._trainer, self.stage = session, session.trainer, stage
        self._loaders = session.loaders
        self._logical = LogicalEvaluation(session)
        self._steps_taken = 0  # This counts the steps of the running evaluation, over all its loaders.
        self._model_has_drawn = False

    @property
    def _readers(self) -> list[Reader]:
        return self._loaders.readers(self.stage)

    @property
    def _epoch(self) -> int:
        """The epoch that goes into the seeds. It stays the same unless the user has asked for new draws."""
        return self._session.settings.varied(self.stage, self._trainer.current_epoch)

    def evaluate(self, run: Callable[[], Any]) -> Any:
        session = self._session
        if session.is_fit and not self._trainer.sanity_checking:
            with session.signals.validation() if session.signals else contextlib.nullcontext():
                return session.resumer.validate(functools.partial(self._evaluate, run))
        session.keep_sync_dist()
        session.find_seeds_by_rank()
        return self._evaluate(run)

    def _evaluate(self, run: Callable[[], Any]) -> Any:
        self._steps_taken = 0
        self._loaders.spare_passes(self.stage)
        with self._session.generators_restored(), self._logical.running():
            result = self._session.run_hooks(run, self.stage, self._epoch, "start")
        self._loaders.end_epoch(self.stage)
        if self.stage != "predict":
            return result
        has_drawn = self._model_has_drawn or any(reader.draws.paths for reader in self._readers)
        if has_drawn and (text := self._session.run.repeated_predict()):
            self._session.warn(text)
        return self._logical.in_order(result, self._readers)

    def start(self, run: Callable[[], None]) -> None:
        """Follows the start hooks of a validation or a test."""
        run()
        self._session.checks.before_evaluation(self._readers)
        if self._session.loops.evaluates_on_all_ranks:
            self._session.find_seeds_by_rank()

    def step(self, run: Callable[[], None], _: object, batch: int, loader: int, iterator: object) -> None:
        """Run the step for the batch with the index `batch`, of the loader with the index `loader`."""
        if iterator is not None:  # With `dataloader_iter`, Lightning passes an earlier batch's index.
            batch = self._steps_taken
        self._steps_taken += 1
        readers, layout = self._readers[loader : loader + 1], self._session.layout
        # A device takes one batch for each of its logical ranks, and then the next one for each.
        number, micro_batch = divmod(batch, readers[0].loader_id.ranks_per_device if readers else 1)
        with self._loaders.iterables.evaluating(self.stage, is_first=batch == 0):
            self._seeded_step(run, loader, number, layout.rank_of(micro_batch))
        if self.stage != "predict":
            if layout.is_logical or not layout.pads_eval:
                steps.count_in_floats(self._trainer)
            if batch == 0:
                check_first_batches(self._trainer, readers, self._epoch)
        self._look_for_signal(self._steps_taken)

    def _seeded_step(self, run: Callable[[], None], loader: int, number: int, rank: int) -> None:
        if (model := self._session.model) is None:
            return run()
        if number == 0:  # The start hooks may have made new generators.
            model.rescan()
        context = model.at(self.stage, self._epoch, "step", loader, step=number, rank=rank)
        is_watched = self.stage == "predict" and number < _WATCHED_STEPS and not self._model_has_drawn
        activity = Activity(model.generators.refs) if is_watched else None
        with context:
            run()
        if activity:
            self._model_has_drawn = context.was_used or bool(activity.drawn())
        model.after_step()

    def end(self, run: Callable[[], Any]) -> Any:
        self._look_for_signal(math.inf)
        epoch = self._trainer.current_epoch + self._session.settings.predictions
        return self._session.run_hooks(run, self.stage, epoch, "end")

    def _look_for_signal(self, batches: float) -> None:
        """Let the ranks act on a signal after so many batches of a validation.

        They cannot agree on a place for that if some ranks skip the validation, or if they wait for each
        other to make its batches, as they do for a sharded iterable dataset.
        """
        signals = self._session.signals
        if signals and self._session.loops.evaluates_on_all_ranks and not self.sharded_iterables():
            signals.in_validation(batches)

    def sharded_iterables(self) -> list[int]:
        """The positions of the loaders whose iterable datasets we shard among logical ranks."""
        return [position for position, reader in enumerate(self._readers) if reader.is_sharded]

    def predicted_indices(self, run: Callable[[], list[list[Any]]], loader: object) -> list[list[Any]]:
        """The sample indices of each batch, for a prediction writer. `run` serves if we do not know them."""
        for driver in self._loaders.drivers_behind(loader):
            if driver.reader.order is not None and driver.original.batch_sampler is not None:
                return driver.reader.order.predicted_indices or run()
        return run()
