"""What Lightning's loops must be told of a stream whose rounds the devices make together."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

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


def stop_reading_ahead(loop: Any) -> None:
    """Whether an evaluation has one more batch depends on what the step before it has done."""
    fetcher = loop._data_fetcher
    if ahead := getattr(fetcher, "batches", None):
        rest = iter(fetcher.iterator.__next__, _END)  # `iter` would start Lightning's own again
        fetcher.iterator, fetcher.batches = itertools.chain(ahead, rest), []
