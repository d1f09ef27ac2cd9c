"""Seeds the code that builds data: `setup()` and the dataloader hooks. It is equal on all ranks."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning_seeds.generators.bank import Bank, Rule, Survey
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.generators.origins import seed_of
from lightning_seeds.generators.place import Place
from lightning_seeds.generators.registry import adapter_for
from lightning_seeds.generators.settings import Settings
from lightning_seeds.generators.sources import Reseeder, Saved
from lightning_seeds.memo import ObjectMemo

_RULE = Rule("split", "shared", ("shared", "off"))


def datamodule_bank(settings: Settings, datamodule: Any) -> Bank:
    """The global generators, and those that are attributes of the DataModule itself."""
    held = {f"datamodule.{name}": value for name, value in getattr(datamodule, "__dict__", {}).items()}
    roots = {path: value for path, value in held.items() if _is_generator(value)}
    # `scopes` says who shares the draws of a fetch or a step. A split is shared whatever it says.
    off = {pattern: scope for pattern, scope in settings.scopes.items() if scope == "off"}
    survey = Survey(Settings(settings.seed, settings.streams, off))
    return Bank(survey, roots, lambda found: _RULE, globals_as="datamodule.global")


def _is_generator(value: Any) -> bool:
    adapter = adapter_for(type(value))
    return bool(adapter and adapter.get_state)


@dataclass
class HookUse:
    """What the hooks of one DataModule have done with the `split` stream."""

    has_drawn: bool = False  # from the generators that we seeded
    took_entropy: bool = False  # for a generator that was made with no seed


_USES: ObjectMemo[HookUse] = ObjectMemo()


def hook_use(datamodule: Any) -> HookUse:
    return _USES.get(datamodule, HookUse)


@contextlib.contextmanager
def split_stream(settings: Settings, datamodule: Any, *where: str | int) -> Iterator[Place]:
    """Run a hook on the `split` stream. A seed that the hook gives a global generator outlasts it."""
    sources = datamodule_bank(settings, datamodule).sources
    tree = settings.root("split").child("current", *where)
    outside = {source: Saved([source]) for source in sources}
    Reseeder(sources, lambda source: where).apply()
    ours = {s: (state_digest(s.found), seed_of(s.found)) for s in sources if s.found.adapter.get_state}
    place, use = Place("a DataModule's hooks", ("shared",), lambda scope: tree), hook_use(datamodule)
    try:
        with place:
            yield place
    finally:
        use.took_entropy |= place.gave_entropy
        for source, (state, seed) in ours.items():
            has_moved = state_digest(source.found) != state
            is_reseeded = has_moved and seed_of(source.found) not in (seed, None)
            use.has_drawn |= has_moved and not is_reseeded
            if not (is_reseeded and source.found.is_global):
                outside[source].restore()


def reload_epoch(trainer: Any, epoch: int | None = None) -> int:
    """The epoch at which the training loaders of `epoch`, by default this one, were due to be built."""
    every = trainer.reload_dataloaders_every_n_epochs if trainer is not None else 0
    return int((trainer.current_epoch if epoch is None else epoch) // every * every) if every else 0
