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
from lightning_seeds.generators.settings import SampleIds, Settings, check_scopes
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, datamodule_of
from lightning_seeds.plugin.predictions import PredictionCount

# A seeded DataModule keeps a checkpoint's seed and streams in this attribute, for when no seed is set.
FROM_CHECKPOINT = "checkpoint_seeds"
_NO_SEED = (
    "No seed is set. Call lightning.seed_everything(42), put `seed_everything: 42` in the config, or pass "
    "SeedCallback(seed=42)."
)
_NO_TRAINING_SEED = (
    "No seed is set. The split needs the training run's seed: with another, validation and test data may "
    "hold rows that the model was trained on. Call lightning.seed_everything with that seed, which the run "
    "printed and logged. A seeded DataModule also takes it from the Trainer's ckpt_path, or in its own "
    "load_from_checkpoint."
)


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
    sample_ids: SampleIds | None = None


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


def given_seed(options: Options | None) -> int | None:
    """The callback's seed, or else that of `seed_everything`."""
    if options and options.seed is not None:
        return options.seed
    text = os.environ.get("PL_GLOBAL_SEED")
    return None if text is None else check_seed(text, "The seed in PL_GLOBAL_SEED")


def resolve(options: Options | None, datamodule: object, *, is_training: bool = False) -> Settings:
    """This process's settings. The callback's seed and scopes win over those from elsewhere."""
    seed = given_seed(options)
    if seed is not None:
        found = Settings(seed)
    elif saved := getattr(datamodule, "__dict__", {}).get(FROM_CHECKPOINT):
        found = Settings(**saved)
    else:
        raise SeedError(_NO_SEED if is_training else _NO_TRAINING_SEED)
    scopes = check_scopes(getattr(datamodule, "rng_scopes", None))
    if options is None:
        return dataclasses.replace(found, scopes=scopes)
    streams, scopes = {**found.streams, **options.streams}, {**scopes, **options.scopes}
    return Settings(found.seed, streams, scopes, options.vary_eval, sample_ids=options.sample_ids)


def agreed_settings(trainer: Trainer) -> Settings:
    """The settings of a call of the Trainer. All ranks raise an error unless all have the same."""
    options = options_of(trainer)
    count = options.predictions if options and trainer.state.fn == "predict" else None
    earlier = count.get() if count else 0

    def comparable() -> Settings:
        """A function for `sample_ids` may not pickle, so the ranks exchange the text that stands for it."""
        settings = resolve(options, datamodule_of(trainer), is_training=trainer.state.fn == "fit")
        return dataclasses.replace(settings, sample_ids=settings.stored_ids)

    everyone = distributed.on_all_ranks(trainer, comparable)
    if any(settings.seed != everyone[0].seed for settings in everyone):
        raise SeedError(
            f"The ranks have different seeds: {[settings.seed for settings in everyone][:8]}. Give them all "
            "one seed, with no `+ rank`: lightning-seeds derives each rank's streams from it."
        )
    if any(settings != everyone[0] for settings in everyone):
        raise SeedError("The ranks have different streams or scopes or sample_ids. Give them all the same.")
    # Ranks may share this counter. All have read it before the exchange above, so it is safe to write now.
    if count:
        count.set(earlier + 1)
    sample_ids, streams = (options or everyone[0]).sample_ids, dict(everyone[0].streams)
    return dataclasses.replace(everyone[0], streams=streams, predictions=earlier, sample_ids=sample_ids)
