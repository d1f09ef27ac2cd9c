"""Validation, test and predict under logical ranks, and without padding.

Nothing is summed over a round here, so Lightning takes each logical rank's batch as one of its own. Each then
has a `batch_idx` of its own too, by which a step or a writer may name its files.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.loading.readers import Reader
from lightning_seeds.plugin.logical import predictions
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.loops import turns


class Evaluation:
    """Does nothing for a run that has asked for neither."""

    def __init__(self, trainer: Trainer, layout: Layout, warn: Callable[[str], None]) -> None:
        self._trainer, self._layout, self._warn = trainer, layout, warn

    def running(self) -> contextlib.AbstractContextManager[None]:
        return turns.scaled_sanity_check(self._trainer, self._layout.plays)

    def place(self, readers: list[Reader], batch: int) -> tuple[int, int]:
        """The number that a batch has on its logical rank, and that rank's turn."""
        return divmod(batch, readers[0].loader_id.plays if readers else 1)

    def after_step(self, stage: str) -> None:
        if not self._layout.pads_eval and stage != "predict":
            turns.count_in_floats(self._trainer)

    def in_order(self, outputs: Any, readers: list[Reader]) -> Any:
        """What `predict` returns: a list of each batch's outputs, or such a list for each loader."""
        if not outputs or self._layout.plays == 1:
            return outputs
        lists = [outputs] if len(readers) == 1 else outputs
        ordered = [self._ordered(own, reader) for own, reader in zip(lists, readers, strict=True)]
        return ordered[0] if len(readers) == 1 else ordered

    def _ordered(self, outputs: list[Any], reader: Reader) -> list[Any]:
        if reader.order is None or not reader.order.splits_batches:
            return outputs
        sizes = list(map(len, reader.observed.indices))
        if (ordered := predictions.in_order(outputs, sizes, reader.loader_id.plays)) is None:
            self._warn(predictions.OUT_OF_ORDER.format(self._layout.size))
        return outputs if ordered is None else ordered
