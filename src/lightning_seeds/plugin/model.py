"""The `model` stream: what steps, batch-transfer hooks and the module's own generators draw from."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lightning_seeds.generators.bank import Bank, Rule, Survey
from lightning_seeds.generators.place import Place
from lightning_seeds.generators.registry import Adapter
from lightning_seeds.generators.search import Found
from lightning_seeds.generators.settings import Settings
from lightning_seeds.generators.sources import Reseeder, Saved
from lightning_seeds.keys.tree import SeedTree

_RULE = Rule("model", "rank", ("rank", "shared", "off"))
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")

# For `torch.cuda`, `torch.mps` and their like. These calls act on the current device, which Lightning sets.
_DEVICE = Adapter(
    target="device",
    seed=lambda backend, value: backend.manual_seed(value),
    bits=32,
    get_state=lambda backend: backend.get_rng_state(),
    set_state=lambda backend, state: backend.set_rng_state(state),
    prepare=None,
    scopes={},
    replay=False,
    versions=None,
)


def device_generators(device: torch.device, warn: Callable[[str], None]) -> tuple[Found, ...]:
    if device.type in ("cpu", "meta"):
        return ()
    backend = getattr(torch, device.type, None)
    if not all(hasattr(backend, name) for name in ("manual_seed", "get_rng_state", "set_rng_state")):
        warn(f"The generator of {device.type} devices is not seeded, so dropout there repeats across ranks.")
        return ()
    return (Found(["model.global.device"], backend, _DEVICE, is_global=True),)


def _transfers_batches(datamodule: Any) -> bool:
    hooks = (getattr(datamodule, name, None) for name in _TRANSFER_HOOKS)
    return any(hook and "DataHooks" not in getattr(hook, "__qualname__", "") for hook in hooks)


class ModelStream:
    def __init__(self, trainer: Any, settings: Settings, rank: int, warn: Callable[[str], None]) -> None:
        self._settings, self._rank, self._warn = settings, rank, warn
        roots = {"model": trainer.lightning_module}
        if _transfers_batches(trainer.datamodule):
            roots["datamodule"] = trainer.datamodule
        self._survey = Survey(settings)
        self.bank = Bank(
            self._survey,
            roots,
            lambda found: _RULE,
            globals_as="model.global",
            extra=device_generators(trainer.strategy.root_device, warn),
            skip_data=True,
            most_watches=64,
        )
        self._bound: dict[tuple[str | int, ...], Reseeder] = {}

    def rescan(self) -> None:
        self.bank.rescan()
        self._bound = {}
        for note in self._survey.take_notes():
            self._warn(note)

    def saved(self) -> Saved:
        return Saved(self.bank.sources)

    def _key(self, where: tuple[str | int, ...], scope: str) -> tuple[str | int, ...]:
        return where if scope == "shared" else (*where, self._rank)

    def _tree(self, where: tuple[str | int, ...], step: int, scope: str) -> SeedTree:
        return self._settings.root("model").child("current", scope, *self._key(where, scope), step)

    def at(self, *where: str | int, step: int = 0) -> Place:
        """Reseed, and return the context in which `current_seeds` answers for this step."""
        if (seeds := self._bound.get(where)) is None:
            seeds = Reseeder(self.bank.sources, lambda source: self._key(where, source.scope))
            self._bound[where] = seeds
        seeds.apply(step)
        return Place("a step", ("rank", "shared"), functools.partial(self._tree, where, step))

    def between_steps(self, *where: str | int) -> Place:
        """Reseed alike on all ranks: these hooks may resample or shuffle the data that the ranks share."""
        self.rescan()
        Reseeder(self.bank.sources, lambda source: where).apply()
        return Place("an epoch's hooks", ("shared", "rank"), functools.partial(self._tree, where, 0))

    def after_step(self) -> None:
        for source in self.bank.refresh():
            self._bound = {}
            if not source.found.is_global:
                self._warn(
                    f"{source.path} was created or replaced during a step, so that step did not follow the "
                    f"seed. Create it in __init__ or setup, or declare scopes={{{source.path!r}: 'off'}} "
                    "if you seed it yourself."
                )
