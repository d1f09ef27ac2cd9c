"""What the plugin does at each point of Lightning's training loop.

`LoopPatches` calls these methods in place of Lightning's own, and passes Lightning's as `run`:

    fit                 once; prepares a resume, builds the loaders and prints the summary
      start_epoch       runs the epoch's start hooks, seeded alike on all ranks
      open_epoch        moves the loaders to this epoch, or to the place that a checkpoint has saved
      step              for each batch; seeds the model's generators, runs the step, and checks the outcome
      end_epoch         runs the epoch's end hooks, seeded alike on all ranks
    end_run             runs `on_train_end`

On several ranks, `seeding.update` also switches generators within a step. Where a device runs several logical
ranks, `logical.micro_batches` repeats the step for each of them.
"""

import contextlib
from collections.abc import Callable

from lightning_seeds.plugin.lightning_private import steps
from lightning_seeds.plugin.logical.layout import check_training
from lightning_seeds.plugin.logical.watch import ExchangeWatch
from lightning_seeds.plugin.options import options_of
from lightning_seeds.plugin.session import Session


class Training:
    """The training loop of one call of `Trainer.fit`."""

    def __init__(self, session: Session) -> None:
        self._session, self._trainer = session, session.trainer
        self._loops, self._loaders, self._checks = session.loops, session.loaders, session.checks
        self._exchanges = ExchangeWatch(session)
        self._running_fits = 0
        self._has_opened_an_epoch = self._epoch_is_new = False

    @property
    def is_next_fit_a_trial(self) -> bool:
        """Whether the fit loop is about to run for a finder of the learning rate or the batch size.

        A finder either starts the loop from a hook of the real run, or takes the Trainer's callbacks away.
        """
        has_lost_callback = self._session.options is not None and options_of(self._trainer) is None
        return self._running_fits > 0 or has_lost_callback

    def fit(self, run: Callable[[], None]) -> None:
        is_trial = self.is_next_fit_a_trial
        self._running_fits += 1
        try:
            with self._session.trial() if is_trial else contextlib.nullcontext():
                self._fit(run)
        finally:
            self._running_fits -= 1

    def _fit(self, run: Callable[[], None]) -> None:
        session = self._session
        # The session has checked the model once, but `configure_model` may have added layers since.
        check_training(self._trainer, session.layout, session.warn)
        if session.options and not session.is_trial:
            earlier, session.earlier_fit = session.earlier_fit, None
            if earlier and not self._trainer.ckpt_path:
                session.resumer.go_on_after(earlier)
        session.resumer.enter()
        if not (session.has_announced or session.is_trial):
            for text in session.run.begin_fit():
                session.warn(text)
            # The summary needs the loaders, and so does the check of the user's path patterns.
            self._loops.set_up_training_data()
            self._loops.set_up_validation_data(even_if_not_due=bool(session.settings.unmatched(())))
            session.announce("train", "val")
        session.keep_sync_dist()
        with session.generators_restored():
            session.resumer.run(run)
        self._checks.record_training_rows(self._loaders.readers("train"))

    def start_epoch(self, run: Callable[[], None]) -> None:
        session, epoch = self._session, self._trainer.current_epoch
        session.find_seeds_by_rank()
        session.resumer.start_epoch(lambda: session.run_hooks(run, "train", epoch, "start"))
        session.find_seeds_by_rank()

    def open_epoch(self) -> None:
        """Get ready for the first batch. The start hooks may have changed the loaders or the model."""
        session = self._session
        self._loaders.adopt_replacements(self._loops.training_data)
        if not self._has_opened_an_epoch:
            self._has_opened_an_epoch = True
            self._checks.record_training_orders(self._loaders.readers("train"))
        session.resumer.open_epoch()
        self._epoch_is_new = True
        if session.model:
            session.model.rescan()
        self._exchanges.open_epoch()
        if session.micro_batches:
            session.micro_batches.open_epoch()

    def step(self, run: Callable[[], None]) -> None:
        """`run` is Lightning's whole step, from taking a batch to `on_train_batch_end`."""
        session, epoch, number = self._session, self._trainer.current_epoch, self._loops.batches_taken

        def seeded() -> None:
            if (model := session.model) is None:
                return run()
            with model.at("train", epoch, "step", step=number, rank=session.layout.rank):
                self._exchanges.step(run)
            model.after_step()

        session.resumer.train_step(seeded)
        is_first, self._epoch_is_new = self._epoch_is_new, False
        if is_first:
            self._loaders.warn_of_unread()
        self._checks.after_batch(self._loaders.readers("train"), is_first=is_first)
        if session.signals and session.resumer.recorder.tracker.is_after_optimizer_step:
            self._at_safe_point()

    def end_epoch(self, run: Callable[[], None]) -> None:
        def end() -> None:
            self._loaders.end_epoch("train")
            self._checks.after_epoch(self._loaders.readers("train"))
            if self._session.layout.is_logical:
                steps.count_in_floats(self._trainer)
            self._session.run_hooks(run, "train", self._trainer.current_epoch, "end")

        self._session.resumer.end_epoch(end)
        self._at_safe_point()

    def end_run(self, run: Callable[[], None]) -> None:
        self._session.resumer.recorder.end_run(run)
        self._at_safe_point()

    def _at_safe_point(self) -> None:
        """Act on a signal that was held back. A checkpoint that is saved here resumes exactly."""
        if self._session.signals:
            self._session.signals.at_safe_point()
