"""Keeps a stop from leaving its mark on a run that goes on.

Lightning ends a stopped run with a validation, the epoch's end hooks and `on_train_end`. The run that never
stopped has none of these there.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.loading import stored
from lightning_seeds.loading.contents import leaves
from lightning_seeds.plugin import saved_state

_SMALL = 4096  # leaves of a state that is worth saving a second time


@dataclass(frozen=True)
class StopEffects:
    """What those hooks had changed by the time of a checkpoint."""

    earlier_states: dict[str, Any]  # by callback, as from before them
    others: list[str]  # what cannot be undone


def _is_small(state: Any) -> bool:
    found = [leaf for _, leaf in leaves(state)]
    return (
        stored.is_plain(state) and len(found) < _SMALL and not any(hasattr(leaf, "shape") for leaf in found)
    )


class Stop:
    """For one `fit`."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._before: dict[str, str] | None = None  # while such hooks run
        self._states: dict[str, Any] = {}
        self._moved: set[str] = set()

    def _moved_now(self) -> set[str]:
        if (before := self._before) is None:
            return set()
        return {
            name for name, now in saved_state.fingerprints(self._trainer).items() if before.get(name) != now
        }

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        for name, state in saved_state.own_states(self._trainer).items():
            if name not in self._moved and _is_small(state):
                self._states[name] = saved_state.copied(state)
        self._before = saved_state.fingerprints(self._trainer)
        try:
            yield
        finally:
            self._moved, self._before = self._moved | self._moved_now(), None

    def effects(self) -> StopEffects | None:
        moved = sorted(self._moved | self._moved_now())
        states = {name: self._states[name] for name in moved if name in self._states}
        return StopEffects(states, [name for name in moved if name not in states]) if moved else None


def undo(trainer: Trainer, effects: StopEffects) -> None:
    for name, owner in saved_state.owners(trainer).items():
        if name in effects.earlier_states:
            owner.load_state_dict(effects.earlier_states[name])
