"""Sees what Lightning's restore has put into the module, the callbacks and the DataModule."""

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
    """Only what a checkpoint has really set may be put back later.

    A callback that applies its state at some later hook shows an empty one until then. And an attribute that
    no checkpoint holds is what the start hooks run again for.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.paths: set[str] = set()  # of the attributes that it has set
        self._states: dict[str, object] | None = None  # fingerprints of those that it held, by part
        self._weights: dict[str, tuple[torch.dtype, object]] = {}
        self._rounded: dict[str, torch.Tensor] = {}  # the saved tensors that did not fit the module's type

    def watch(self, restore: Callable[[], None]) -> None:
        before = _attributes(self._trainer)
        restore()
        self.paths = set(snapshot.differing(before, _attributes(self._trainer)))
        self._weights = self._weights_now()  # a callback may load other weights than Lightning has

    def note(self, checkpoint: Mapping[str, Any]) -> None:
        """Call it once the module has its weights."""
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
        """Around our own part of the restore, whose changes to the weights count as the checkpoint's."""
        as_loaded = {name: self._weights[name] for name in self.overwritten()}
        tensors, rounded, self._rounded = self._tensors(), self._rounded, {}
        # Lightning loads a checkpoint before it casts the model, which rounds float64 weights to float32.
        for name, saved in rounded.items():
            now = tensors.get(name)
            if now is not None and now.dtype == saved.dtype and now.cpu().float().equal(saved.cpu().float()):
                now.data.copy_(saved)
        yield
        self._weights = self._weights_now() | as_loaded

    def settle(self) -> None:
        """Keep the states that are the checkpoint's by now."""
        if self._states:
            now = snapshot.fingerprints(self._trainer, self._states.__contains__)
            self._states = {name: was for name, was in self._states.items() if now.get(name) == was}

    def overwritten(self) -> list[str]:
        """The weights that are no longer the checkpoint's, other than by a cast."""
        now = self._weights_now()
        return [n for n, was in self._weights.items() if n in now and now[n][0] == was[0] and now[n] != was]

    def has(self, part: str) -> bool:
        """A `snapshot.Filter`."""
        if part.startswith(STATE):
            return self._states is None or part in self._states
        return part in self.paths or part.startswith(snapshot.KINDS)
