"""Gathers a run's settings from the callback, the DataModule and `seed_everything`.

Pickles of released versions name this module and `Options`, so neither may move.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import Settings, check_scopes
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, datamodule_of
from lightning_seeds.plugin.predictions import PredictionCount


@dataclass(frozen=True)
class Options:
    """The arguments of a SeedCallback."""

    seed: int | None
    streams: dict[str, int]
    scopes: dict[str, str]
    vary_eval: bool
    strict_resume: bool
    verbose: bool
    predictions: PredictionCount | None = None  # This is None without `vary_predict`.
    logical_ranks: int | None = None
    exact_weights: bool = False
    pad_eval: bool = True
    logical_workers: int | None = None


class ReportingCallback:
    """The base of this package's callbacks. Their hooks change no training state, so a resume skips them."""


class HasOptions(ReportingCallback):
    """The base by which other modules recognise a SeedCallback. Importing that class would be circular."""

    seed_options: Options


# Within `pinned`, this holds the settings and the reload epoch that a seeded DataModule must use.
PINNED: ContextVar[tuple[Settings, int] | None] = ContextVar("pinned", default=None)


@contextlib.contextmanager
def pinned(settings: Settings, reload_epoch: int) -> Iterator[None]:
    """Make a seeded DataModule's hooks behave as they did in another run, as a replay needs."""
    token = PINNED.set((settings, reload_epoch))
    try:
        yield
    finally:
        PINNED.reset(token)


def options_of(trainer: Trainer | None) -> Options | None:
    """The arguments of the Trainer's SeedCallback, or None if it has none."""
    found = [callback.seed_options for callback in callbacks_of(trainer) if isinstance(callback, HasOptions)]
    if len(found) > 1:
        raise SeedError(
            f"The Trainer has {len(found)} SeedCallbacks. Keep one: look in the config and in "
            "callbacks=[...]."
        )
    return found[0] if found else None


def resolve(options: Options | None, datamodule: object) -> Settings:
    """This process's settings. The callback's seed and scopes win over those from elsewhere."""
    seed = options.seed if options else None
    if seed is None:
        if "PL_GLOBAL_SEED" not in os.environ:
            raise SeedError(
                "No seed is set. Call lightning.seed_everything(42), put `seed_everything: 42` in the "
                "config, or pass SeedCallback(seed=42)."
            )
        seed = check_seed(os.environ["PL_GLOBAL_SEED"], "The seed in PL_GLOBAL_SEED")
    scopes = check_scopes(getattr(datamodule, "rng_scopes", None))
    if options is None:
        return Settings(seed, {}, scopes)
    return Settings(seed, options.streams, {**scopes, **options.scopes}, options.vary_eval)


def agreed_settings(trainer: Trainer) -> Settings:
    """The settings of a call of the Trainer. All ranks raise an error unless all have the same."""
    options = options_of(trainer)
    count = options.predictions if options and trainer.state.fn == "predict" else None
    earlier = count.get() if count else 0
    everyone = distributed.on_all_ranks(trainer, lambda: resolve(options, datamodule_of(trainer)))
    if any(settings.seed != everyone[0].seed for settings in everyone):
        raise SeedError(
            f"The ranks have different seeds: {[settings.seed for settings in everyone][:8]}. Give them all "
            "one seed, with no `+ rank`: lightning-seeds derives each rank's streams from it."
        )
    if any(settings != everyone[0] for settings in everyone):
        raise SeedError("The ranks have different streams or scopes. Give them all the same.")
    # Ranks may share this counter. All have read it before the exchange above, so it is safe to write now.
    if count:
        count.set(earlier + 1)
    return dataclasses.replace(everyone[0], streams=dict(everyone[0].streams), predictions=earlier)
