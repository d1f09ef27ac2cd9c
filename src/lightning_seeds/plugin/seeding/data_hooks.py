"""Seeds the code that builds data: `setup()` and the dataloader hooks. It is equal on all ranks."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.naming import state_digest
from lightning_seeds.generators.origins import seed_of
from lightning_seeds.generators.registry import adapter_for
from lightning_seeds.generators.reseeding import Reseeder, Saved
from lightning_seeds.generators.settings import Settings
from lightning_seeds.memo import ObjectMemo
from lightning_seeds.plugin.lightning_private.trainer import reload_interval

_RULE = Rule("split", "shared", ("shared", "off"))


def datamodule_generators(settings: Settings, datamodule: Any) -> GeneratorSet:
    """The global generators, and those that are attributes of the DataModule itself."""
    held = {f"datamodule.{name}": value for name, value in getattr(datamodule, "__dict__", {}).items()}
    roots = {path: value for path, value in held.items() if _is_generator(value)}
    # `scopes` says who shares the draws of a fetch or a step. A split is shared whatever it says.
    off = {pattern: scope for pattern, scope in settings.scopes.items() if scope == "off"}
    search_context = SearchContext(Settings(settings.seed, settings.streams, off))
    return GeneratorSet(search_context, roots, lambda ref: _RULE, globals_as="datamodule.global")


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
def split_stream(settings: Settings, datamodule: Any, *where: str | int) -> Iterator[SeedContext]:
    """Run a hook on the `split` stream. A seed that the hook gives a global generator outlasts it."""
    refs = datamodule_generators(settings, datamodule).refs
    tree = settings.root("split").child("current", *where)
    outside = {ref: Saved([ref]) for ref in refs}
    Reseeder(refs, lambda ref: where).apply()
    ours = {s: (state_digest(s), seed_of(s)) for s in refs if s.adapter.get_state}
    context, use = SeedContext("a DataModule's hooks", ("shared",), lambda scope: tree), hook_use(datamodule)
    try:
        with context:
            yield context
    finally:
        use.took_entropy |= context.gave_entropy
        for ref, (state, seed) in ours.items():
            has_moved = state_digest(ref) != state
            is_reseeded = has_moved and seed_of(ref) not in (seed, None)
            use.has_drawn |= has_moved and not is_reseeded
            if not (is_reseeded and ref.is_global):
                outside[ref].restore()


def reload_epoch(trainer: Trainer | None, epoch: int | None = None) -> int:
    """The epoch at which the training loaders of `epoch`, by default this one, were due to be built."""
    if trainer is None or not (every := reload_interval(trainer)):
        return 0
    return (trainer.current_epoch if epoch is None else epoch) // every * every
