"""Keeps a stop from leaving its mark on a run that goes on.

Lightning ends a stopped run with a validation, the epoch's end hooks and `on_train_end`. The run that never
stopped has none of these there. So a checkpoint also holds the earlier value of each part that they changed.
"""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.loading.state import stored
from lightning_seeds.plugin.resume import snapshot


@dataclass(frozen=True)
class BeforeStop:
    """What the hooks of a stop had changed by the time of a checkpoint, by the names of `snapshot`."""

    values: dict[str, Any]
    lost: list[str]  # too large to keep


class Stop:
    """Make it at the last safe point before those hooks."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._before = trainer, snapshot.Snapshot(trainer)
        self._after: dict[str, object] | None = None

    def end(self) -> None:
        """After `on_train_end`. Only the copies of what has changed are needed from here on."""
        self._after = snapshot.fingerprints(self._trainer)
        changed = snapshot.differing(self._before.fingerprints, self._after)
        self._before.values = {
            name: self._before.values[name] for name in changed if name in self._before.values
        }

    def changes(self) -> BeforeStop | None:
        """What the program has changed again since the run's end is meant to stay."""
        before, now = self._before, snapshot.fingerprints(self._trainer)
        after = now if self._after is None else self._after
        changed = snapshot.differing(before.fingerprints, after)
        changed = [
            name for name in changed if name in before.fingerprints and now.get(name) == after.get(name)
        ]
        # An attribute may be in no checkpoint at all, so its copy must not keep this one from loading.
        kept = {
            name: before.values[name]
            for name in changed
            if name in before.values
            and (name.startswith(snapshot.KINDS) or stored.is_plain(before.values[name]))
        }
        return BeforeStop(kept, [name for name in changed if name not in before.values]) if changed else None
