"""Validation, test and predict on a device that runs several logical ranks.

No gradients are summed here, so Lightning takes each logical rank's batch as an ordinary one. Each then has a
`batch_idx` of its own, by which a step or a writer may name its files.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.errors import with_cause
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.torch_private import is_saved_buffer
from lightning_seeds.plugin.checks.replicas import checksum, is_plain
from lightning_seeds.plugin.lightning_private import steps
from lightning_seeds.plugin.logical import prediction_order
from lightning_seeds.plugin.logical.layout import Layout

_MOVES_BUFFER = (
    "Validation changes the buffer {}, and a device now validates for several ranks. If it does so from the "
    "batches, as a quantisation observer does, the run depends on the number of devices. Switch that off in "
    "on_validation_start."
)


class LogicalEvaluation:
    """Does nothing where each device runs one rank."""

    def __init__(self, trainer: Trainer, layout: Layout, warn: Callable[[str], None]) -> None:
        self._trainer, self._layout, self._warn = trainer, layout, warn
        self._runs = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Wraps an evaluation. It scales the sanity check, and warns if the first validations change a
        buffer.
        """
        is_watched = self._layout.ranks_per_device > 1 and self._trainer.state.fn == "fit" and self._runs < 2
        self._runs += 1
        before = self._saved_buffers() if is_watched else {}
        with steps.scaled_sanity_check(self._trainer, self._layout.ranks_per_device):
            yield
        for name, now in self._saved_buffers().items() if is_watched else ():
            if before.get(name, now) != now:
                self._warn(with_cause(_MOVES_BUFFER.format(name), "validation changes a buffer"))

    def _saved_buffers(self) -> dict[str, bytes]:
        """A checksum of each buffer that a checkpoint would hold."""
        return {
            f"{path}.{name}": checksum(buffer)
            for path, owner in self._trainer.lightning_module.named_modules(prefix="self")
            for name, buffer in owner.named_buffers(recurse=False)
            if is_plain(buffer) and buffer.numel() and is_saved_buffer(owner, name)
        }

    def in_order(self, outputs: Any, readers: list[Reader]) -> Any:
        """Put the rows that `predict` returns into the order that they have without logical ranks.

        `outputs` is a list of each batch's output, or one such list for each loader.
        """
        if not outputs or self._layout.ranks_per_device == 1:
            return outputs
        lists = [outputs] if len(readers) == 1 else outputs
        ordered = [self._ordered(own, reader) for own, reader in zip(lists, readers, strict=True)]
        return ordered[0] if len(readers) == 1 else ordered

    def _ordered(self, outputs: list[Any], reader: Reader) -> list[Any]:
        if reader.order is None or not reader.order.splits_batches:
            return outputs
        sizes = list(map(len, reader.predicted_indices))
        if (ordered := prediction_order.in_order(outputs, sizes, reader.loader_id.ranks_per_device)) is None:
            self._warn(prediction_order.OUT_OF_ORDER.format(self._layout.size))
        return outputs if ordered is None else ordered
