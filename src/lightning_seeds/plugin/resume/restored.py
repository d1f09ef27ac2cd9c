"""Finds out which values Lightning's restore has set in the module, the callbacks and the DataModule.

When hooks run again after a resume, only values that really came from the checkpoint may be put back over
their changes. An attribute that no checkpoint holds is the very thing that the start hooks run again for. And
a callback that applies its loaded state only in a later hook shows an empty state until then.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_seeds.plugin.checks.replicas import is_plain
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of
from lightning_seeds.plugin.resume import attributes, snapshot
from lightning_seeds.plugin.resume.snapshot import STATE, fingerprint


def _attributes(trainer: Trainer) -> dict[str, object]:
    slots = attributes.slots(trainer, with_hooks=attributes.SAVING_HOOKS)
    return {path: fingerprint(slot.get()) for path, slot in slots.items()}


class Restored:
    """What the checkpoint of one `fit` has set. It also notices when a start hook overwrites the weights."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.paths: set[str] = set()  # These are the paths of the attributes that the restore has changed.
        # These are fingerprints of the checkpoint's states for the callbacks and the DataModule.
        self._states: dict[str, object] | None = None
        self._weights: dict[str, tuple[torch.dtype, object]] = {}
        # These are the saved tensors whose dtype differed from the module's when they were loaded.
        self._rounded: dict[str, torch.Tensor] = {}

    def watch(self, restore: Callable[[], None]) -> None:
        """Run Lightning's `restore`, and record which attributes it changes and which weights it leaves."""
        before = _attributes(self._trainer)
        restore()
        self.paths = set(snapshot.differing(before, _attributes(self._trainer)))
        # The weights are read from the module, since a callback may load others than the checkpoint's.
        self._weights = self._weights_now()

    def read_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Record what is needed from the checkpoint itself. Call it once the module has its weights."""
        trainer = self._trainer
        states = {str(key): state for key, state in checkpoint["callbacks"].items()}
        states[attributes.DATAMODULE] = checkpoint.get(type(datamodule_of(trainer)).__qualname__)
        self._states = {
            STATE + n: fingerprint(states[n]) for n in attributes.owners(trainer) if states.get(n)
        }
        for name, tensor in self._tensors().items():
            saved = checkpoint.get("state_dict", {}).get(name)
            if (
                isinstance(saved, torch.Tensor)
                and saved.dtype != tensor.dtype
                and saved.shape == tensor.shape
            ):
                self._rounded[name] = saved

    @property
    def is_in_process(self) -> bool:
        """Whether the run goes on in the process that stopped it, with no checkpoint."""
        return self._states is None

    def _tensors(self) -> dict[str, torch.Tensor]:
        module = self._trainer.lightning_module
        return {name: t for name, t in (*module.named_parameters(), *module.named_buffers()) if is_plain(t)}

    def _weights_now(self) -> dict[str, tuple[torch.dtype, object]]:
        weights = self._trainer.lightning_module.named_parameters()
        return {name: (weight.dtype, fingerprint(weight)) for name, weight in weights if is_plain(weight)}

    @contextlib.contextmanager
    def completing(self) -> Iterator[None]:
        """Wraps our own part of the restore, so that its changes to the weights do not count as overwriting.

        It first gives float64 weights back the bits that Lightning has lost.
        """
        as_loaded = {name: self._weights[name] for name in self.overwritten()}
        tensors, rounded, self._rounded = self._tensors(), self._rounded, {}
        # Lightning loads a checkpoint before it casts the model, which rounds float64 weights to float32.
        for name, saved in rounded.items():
            now = tensors.get(name)
            if now is not None and now.dtype == saved.dtype and now.cpu().float().equal(saved.cpu().float()):
                now.data.copy_(saved)
        yield
        self._weights = self._weights_now() | as_loaded

    def drop_unapplied_states(self) -> None:
        """Forget each loaded state that its owner does not show yet, so that no snapshot will include it."""
        if self._states:
            now = snapshot.fingerprints(self._trainer, self._states.__contains__)
            self._states = {name: was for name, was in self._states.items() if now.get(name) == was}

    def overwritten(self) -> list[str]:
        """The names of the weights that have changed since the restore, other than by a change of dtype."""
        now = self._weights_now()
        return [n for n, was in self._weights.items() if n in now and now[n][0] == was[0] and now[n] != was]

    def has(self, part: str) -> bool:
        """Whether the checkpoint has set the snapshot part of this name. It serves as a `snapshot.Filter`."""
        if part.startswith(STATE):
            return self._states is None or part in self._states
        return part in self.paths or part.startswith(snapshot.KINDS)

    def has_besides_weights(self, part: str) -> bool:
        return self.has(part) and not part.startswith(snapshot.WEIGHT)
