"""Undoes the effects of a stop on a run that later goes on.

When a run is stopped early, Lightning adds a validation, the epoch's end hooks and `on_train_end`. A run that
never stopped has none of these at that step. So a checkpoint that is saved after a stop also holds the
earlier value of each part that they changed, and a resume puts those values back.
"""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.loading.state import stored
from lightning_seeds.plugin.resume import snapshot


@dataclass(frozen=True)
class BeforeStop:
    """The earlier values of what the hooks of a stop have changed, by the part names of `snapshot`."""

    values: dict[str, Any]
    lost: list[str]  # These parts changed too, but were too large to copy.


class Stop:
    """Finds what the hooks of a stop change. Create it at the last safe point before them."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._before = trainer, snapshot.Snapshot(trainer)
        self._after: dict[str, object] | None = None

    def end(self) -> None:
        """Call this after `on_train_end`. It frees the copies of all that has not changed."""
        self._after = snapshot.fingerprints(self._trainer)
        changed = snapshot.differing(self._before.fingerprints, self._after)
        self._before.values = {
            name: self._before.values[name] for name in changed if name in self._before.values
        }

    def changes(self) -> BeforeStop | None:
        """What a checkpoint needs to undo the stop, or None if the stop has changed nothing.

        A part that the program has changed again since the run ended is left out, as that change is meant to
        stay.
        """
        before, now = self._before, snapshot.fingerprints(self._trainer)
        after = now if self._after is None else self._after
        changed = snapshot.differing(before.fingerprints, after)
        changed = [
            name for name in changed if name in before.fingerprints and now.get(name) == after.get(name)
        ]
        # The user may not save an attribute at all, so our copy of it is kept only if it cannot prevent the
        # checkpoint from loading with `weights_only=True`.
        kept = {
            name: before.values[name]
            for name in changed
            if name in before.values
            and (name.startswith(snapshot.KINDS) or stored.is_plain(before.values[name]))
        }
        return BeforeStop(kept, [name for name in changed if name not in before.values]) if changed else None
