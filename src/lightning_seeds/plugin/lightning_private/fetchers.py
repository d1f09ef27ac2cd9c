"""Steers Lightning's data fetchers: when a pass starts, and when an iterable dataset counts as ended."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_seeds.patching import SharedPatch
from lightning_seeds.plugin.lightning_private.combined import mode_of
from lightning_seeds.plugin.lightning_private.trainer import imported

_END = object()


class _Unstarted:
    """Stands in for the training loop's fetcher while Lightning sets the data up. It starts no loader."""

    def __init__(self, trainer: Trainer, fetcher: Any) -> None:
        self._modes, self.fetcher = imported(trainer, "utilities.combined_loader")._SUPPORTED_MODES, fetcher

    def setup(self, combined: CombinedLoader) -> None:
        self.fetcher.setup(combined)
        # A CombinedLoader has a length only once it has this iterator, which starts no loader by itself.
        combined._iterator = self._modes[combined._mode]["iterator"](combined.flattened, combined.limits)
        self.fetcher.reset()

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def set_up_unstarted(trainer: Trainer, setup_data: Callable[[], None]) -> None:
    """Run Lightning's `setup_data` without the pass over the loaders that it would start.

    That pass would begin before the epoch, or the position of a resume, is known.
    """
    loop: Any = trainer.fit_loop
    home = imported(trainer, "loops.fit_loop")
    patch = SharedPatch(home, "_select_data_fetcher", lambda run, *_: _Unstarted(trainer, run()))
    try:
        setup_data()
    finally:
        patch.undo()
        if isinstance(loop._data_fetcher, _Unstarted):
            loop._data_fetcher = loop._data_fetcher.fetcher


def look_ahead(fetcher: Any) -> None:
    """Read one batch ahead, so that the training loop knows its last batch when it gets it.

    Lightning trusts a loader's length, but that of an iterable dataset is an estimate, and the data may end
    sooner.
    """

    def batches(source: Iterator[Any]) -> Iterator[Any]:
        following = next(source, _END)
        while (batch := following) is not _END:
            if (following := next(source, _END)) is _END:
                fetcher.length = fetcher.fetched + 1
            yield batch

    if fetcher.length is not None and hasattr(fetcher, "batches"):
        fetcher.iterator = batches(fetcher.iterator)


def validates_at_end(trainer: Trainer, run: Callable[[], bool], *args: Any) -> bool:
    """Whether to validate now. `run` gives Lightning's own answer.

    Lightning counts batches up to the loader's length, so it would skip the validation of an epoch that ends
    sooner.
    """
    loop = trainer.fit_loop.epoch_loop
    is_epoch_end = (
        loop.batch_progress.is_last_batch and trainer.val_check_batch == trainer.num_training_batches
    )
    return run() or (is_epoch_end and loop._should_check_val_epoch())


def read_to_the_end(trainer: Trainer, loop: Any, stage: str, sharded: list[int]) -> None:
    """Let an evaluation read the loaders at the positions `sharded` until they really end.

    Their lengths are estimates, at which Lightning would stop. A limit that the user has set still holds.
    """
    fetcher, limit = loop._data_fetcher, getattr(trainer, f"limit_{stage}_batches")
    if type(limit) is float and limit == 1 and not trainer.sanity_checking:
        combined = fetcher.combined_loader
        limits = combined._iterator.limits = list(combined.limits)
        for position in sharded:
            limits[position] = float("inf")
        if mode_of(combined) == "sequential" or len(sharded) == len(limits):
            fetcher.length, fetcher.done = None, False
    # Whether a device needs one more batch depends on what its previous step has done, so the fetcher must
    # not read ahead.
    if ahead := getattr(fetcher, "batches", None):
        # A plain `iter` on Lightning's iterator would start it again.
        rest = iter(fetcher.iterator.__next__, _END)
        fetcher.iterator, fetcher.batches = itertools.chain(ahead, rest), []
