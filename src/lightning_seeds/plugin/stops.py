"""Keeps a stop from leaving its mark on a run that goes on.

Lightning ends a stopped run with a validation, the epoch's end hooks and `on_train_end`. The run that never
stopped has none of these there.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.plugin import attributes, saved_state


@dataclass(frozen=True)
class StopEffects:
    """What those hooks had changed by the time of a checkpoint."""

    earlier_values: dict[str, Any]  # of small attributes, by path
    attributes: list[str]  # larger ones, which matter if the checkpoint holds them
    others: list[str]  # parts of the Trainer's own state

    def lasting(self, restored: set[str]) -> list[str]:
        return self.others + [path for path in self.attributes if path in restored]


class Stop:
    """For one `fit`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._before: dict[str, object] | None = None  # while such hooks run
        self._values: dict[str, Any] = {}
        self._moved: set[str] = set()
        self._after: dict[str, object] = {}  # as the latest such hooks left it

    def _moved_now(self) -> set[str]:
        if (before := self._before) is None:
            return set()
        return {
            name for name, now in saved_state.fingerprints(self._trainer).items() if before.get(name) != now
        }

    def _drop_overtaken(self) -> None:
        """An earlier value would also undo what ordinary hooks have changed since."""
        if self._moved and self._before is None:
            now = saved_state.fingerprints(self._trainer)
            for path in self._moved:
                if now.get(path) != self._after.get(path):
                    self._values.pop(path, None)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._drop_overtaken()
        for path, slot in attributes.slots(self._trainer, savers_only=True).items():
            if path not in self._moved and attributes.is_small(slot.get()):
                self._values[path] = saved_state.copied(slot.get())
        self._before = saved_state.fingerprints(self._trainer)
        try:
            yield
        finally:
            self._moved, self._before = self._moved | self._moved_now(), None
            self._after = saved_state.fingerprints(self._trainer) if self._moved else {}

    def effects(self) -> StopEffects | None:
        self._drop_overtaken()
        moved = sorted(self._moved | self._moved_now())
        values = {path: self._values[path] for path in moved if path in self._values}
        paths = attributes.slots(self._trainer, savers_only=True).keys() if moved else ()
        rest = [name for name in moved if name not in values]
        return (
            StopEffects(values, [n for n in rest if n in paths], [n for n in rest if n not in paths])
            if moved
            else None
        )
