"""What Lightning's loops must be told of a stream whose rounds the devices make together."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.plugin.lightning_private.combined import mode_of

_END = object()


def look_ahead(fetcher: Any) -> None:
    """A stream's length is an estimate. Let the training loop know its last batch if that comes sooner."""

    def batches(source: Iterator[Any]) -> Iterator[Any]:
        following = next(source, _END)
        while (batch := following) is not _END:
            if (following := next(source, _END)) is _END:
                fetcher.length = fetcher.fetched + 1
            yield batch

    if fetcher.length is not None and hasattr(fetcher, "batches"):
        fetcher.iterator = batches(fetcher.iterator)


def validates_at_last_batch(trainer: Trainer, run: Callable[[], bool], *args: Any) -> bool:
    """Lightning counts up to the length, and would skip the validation of an epoch that ends sooner."""
    loop = trainer.fit_loop.epoch_loop
    is_due = loop.batch_progress.is_last_batch and trainer.val_check_batch == trainer.num_training_batches
    return run() or (is_due and loop._should_check_val_epoch())


def read_to_the_end(trainer: Trainer, loop: Any, stage: str, dealt: list[int]) -> None:
    """Let an evaluation go beyond the length of the loaders at `dealt`, unless the user has set a limit."""
    fetcher, limit = loop._data_fetcher, getattr(trainer, f"limit_{stage}_batches")
    if type(limit) is float and limit == 1 and not trainer.sanity_checking:
        combined = fetcher.combined_loader
        limits = combined._iterator.limits = list(combined.limits)
        for position in dealt:
            limits[position] = float("inf")
        if mode_of(combined) == "sequential" or len(dealt) == len(limits):
            fetcher.length, fetcher.done = None, False
    # Whether there is one more batch depends on what the step before it has done, so read none ahead.
    if ahead := getattr(fetcher, "batches", None):
        rest = iter(fetcher.iterator.__next__, _END)  # `iter` would start Lightning's own again
        fetcher.iterator, fetcher.batches = itertools.chain(ahead, rest), []
