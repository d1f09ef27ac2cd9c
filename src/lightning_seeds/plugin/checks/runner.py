"""Decides when each check on a run's outcome runs. None of them changes a draw."""

import weakref
from collections.abc import Mapping

from lightning_seeds.errors import with_cause
from lightning_seeds.loading.reader import Reader
from lightning_seeds.plugin.checks import ranks, replicas
from lightning_seeds.plugin.checks.leakage import Trained
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of, overfits
from lightning_seeds.plugin.seeding.data_hooks import hook_use

# The ranks are compared after these optimizer steps of this process. One would not do: the first may have a
# learning rate of 0, and later ones have seen more rows.
_CHECKED_STEPS = (1, 8, 64, 512)


class Checks:
    """The checks of one call of `fit`, `validate` or `test`. All ranks must make the same calls."""

    def __init__(self, session: SessionCore) -> None:
        self._loops, self._trainer, self._warn = session.loops, session.trainer, session.warn
        self.trained = Trained.of(self._trainer)
        self._batches = self._epochs = 0
        self._has_drifted = self._checkpoint_is_unrecorded = False
        # This says whether a dataloader hook has made a generator with no seed. For the hooks that the mixin
        # seeds, `hook_use` has the answer.
        self.hooks_took_entropy = False
        self._seen: weakref.WeakSet[Reader] = weakref.WeakSet()
        # By the loader's name, this has a digest of the previous epoch's first batches.
        self._first_batches: dict[str, bytes | None] = {}

    def _is_new(self, reader: Reader) -> bool:
        """Whether `reader` is seen for the first time. A reloaded loader has a new reader."""
        is_new = reader not in self._seen
        self._seen.add(reader)
        return is_new

    def after_batch(self, readers: list[Reader], *, is_first: bool) -> None:
        """Follows each training batch. `is_first` marks the first that this process runs in an epoch."""
        self._batches += 1
        if is_first:
            ranks.check_first_batches(self._trainer, readers, self._trainer.current_epoch)
            new = list(filter(self._is_new, readers))
            self.record_training_rows(new)
            if self.hooks_took_entropy or hook_use(datamodule_of(self._trainer)).took_entropy:
                for reader in new if not self._epochs else ():
                    ranks.check_own_rows(self._trainer, reader)
        if self._batches / self._trainer.accumulate_grad_batches in _CHECKED_STEPS:
            self._compare_ranks(readers, is_over=False)

    def after_epoch(self, readers: list[Reader]) -> None:
        self._compare_ranks(readers if self._batches else [], is_over=True)
        self._epochs += bool(self._batches)

    def _compare_ranks(self, readers: list[Reader], *, is_over: bool) -> None:
        """Compare the ranks' data in the first epochs, and their weights until they are seen to differ."""
        if self._trainer.world_size == 1:
            return
        for reader in readers if not self._epochs else ():
            ranks.check_peers(self._trainer, reader, is_over=is_over)
            ranks.check_shards(self._trainer, reader)
        for reader in readers if self._epochs < 2 and not overfits(self._trainer) else ():
            name = reader.loader_id.name
            batches = ranks.check_batch_order(reader, self._first_batches.get(name), is_over=is_over)
            if is_over:
                self._first_batches[name] = batches
        may_differ = self._has_drifted or self._loops.averages_weights
        if not may_differ and (text := replicas.drift(self._trainer)):
            self._has_drifted = True
            self._warn(text)

    def record_training_rows(self, readers: list[Reader]) -> None:
        """Record the rows of these loaders as trained on, unless no step has been taken yet."""
        for reader in readers if self._batches or self._trainer.global_step else ():
            self.trained.add(reader)

    def record_training_orders(self, readers: list[Reader]) -> None:
        """Record the seeds of iterable datasets. Call it before the first pass reseeds them."""
        for reader in readers:
            self.trained.add_orders(reader)

    def load_checkpoint(self, record: Mapping[str, str] | None) -> None:
        """Take a checkpoint's record of trained rows, which is None if it was made without the plugin."""
        self._checkpoint_is_unrecorded = record is None
        self.trained.load(record or {})

    def before_evaluation(self, readers: list[Reader]) -> None:
        """Warn if these loaders read rows that the weights were trained on, or may do so."""
        trainer = self._trainer
        if trainer.sanity_checking or overfits(trainer) or not trainer.is_global_zero:
            return
        is_fit = trainer.state.fn == "fit"
        if self._checkpoint_is_unrecorded and not is_fit and hook_use(datamodule_of(trainer)).has_drawn:
            self._warn(
                "The checkpoint was made without lightning-seeds, and the DataModule's hooks draw from the "
                "`split` stream. If that makes a split, it is not the one that the training run had, "
                "and these rows may have been trained on. Evaluate with the DataModule that trained it, or "
                "save that run's indices and load them in setup()."
            )
        for reader in filter(self._is_new, readers) if self.trained else ():
            leaked, total = self.trained.leak(reader)
            # Within a fit, a loader of training rows alone is there to measure the fit to them.
            if leaked and not (is_fit and leaked == total):
                text = (
                    f"{leaked:,} of its {total:,} rows are in the split that these weights were trained "
                    "on, so its results are too good. Make the split as the training run did: with the same "
                    "seed, streams and fold, and in a setup() that the Trainer calls."
                )
                reader.warn(with_cause(text, f"a leak into the {reader.loader_id}"))
            if path := self.trained.shared_order(reader):
                reader.warn(
                    f"{path} is shuffled with the seed of a training dataset, but each gets an order of its "
                    "own. If they are one dataset, from which your code takes or skips rows, these rows are "
                    f"trained on: declare scopes={{{path!r}: 'off'}}. If not, scopes={{{path!r}: 'shared'}}."
                )
