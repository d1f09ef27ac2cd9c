"""Seeds the code that builds the data: `setup()` and the dataloader hooks.

They draw from the `split` stream, which is the same on all ranks. So a random split is the same everywhere,
and again in a later `test`.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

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


def datamodule_generators(settings: Settings, datamodule: object) -> GeneratorSet:
    """The global generators, and those that are attributes of the DataModule itself."""
    held = {f"datamodule.{name}": value for name, value in getattr(datamodule, "__dict__", {}).items()}
    roots = {path: value for path, value in held.items() if _is_generator(value)}
    # The user's scopes say who shares the draws of a sample or a step. A split must be shared whatever they
    # say, so only `off` applies here.
    off = {pattern: scope for pattern, scope in settings.scopes.items() if scope == "off"}
    search_context = SearchContext(Settings(settings.seed, settings.streams, off))
    return GeneratorSet(search_context, roots, lambda ref: _RULE, globals_as="datamodule.global")


def _is_generator(value: object) -> bool:
    adapter = adapter_for(type(value))
    return bool(adapter and adapter.get_state)


@dataclass
class HookUse:
    """What the hooks of one DataModule have done with the `split` stream. The checks ask for it."""

    has_drawn: bool = False  # A hook has drawn from a generator that we seeded.
    took_entropy: bool = False  # A hook has made a generator with no seed, which got one from us.


_USES: ObjectMemo[HookUse] = ObjectMemo()


def hook_use(datamodule: object) -> HookUse:
    return _USES.get(datamodule, HookUse)


@contextlib.contextmanager
def split_stream(settings: Settings, datamodule: object, *where: str | int) -> Iterator[SeedContext]:
    """Run a hook on the `split` stream, and put the generators back afterwards.

    The exception is a global generator that the hook has seeded itself. The user means that seed to hold for
    the code that follows, so it stays.
    """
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
    """The latest epoch up to `epoch` at which Lightning reloads the training loaders on schedule.

    `epoch` is by default the current one. The hook is seeded with the result, so that a run that resumes
    between two reloads builds the same loaders.
    """
    if trainer is None or not (every := reload_interval(trainer)):
        return 0
    return (trainer.current_epoch if epoch is None else epoch) // every * every
