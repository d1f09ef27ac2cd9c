"""What a run does once its loaders are known: check the user's patterns, print the summary, log the seed."""

import argparse
import dataclasses
import functools
import inspect
import re
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.generators.generator_set import GeneratorSet
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.settings import RUN, Settings, refuse_unmatched, without_run
from lightning_seeds.loading.reader import Reader
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.options import Options
from lightning_seeds.plugin.patching import Patch
from lightning_seeds.plugin.reporting.summary import summary
from lightning_seeds.plugin.seeding.data_hooks import datamodule_generators


def _remark(reader: Reader) -> str:
    if (workers := reader.workers) is None:
        return ""
    is_fixed = workers.is_inherited or (
        reader.loader_id.workers and not (reader.is_opaque or reader.is_elastic)
    )
    if is_fixed:
        return f" (iterable, read as with num_workers={workers.count})"
    return " (iterable: its batches depend on the worker count)"


def announce(
    trainer: Trainer,
    settings: Settings,
    options: Options | None,
    layout: Layout,
    readers: list[Reader],
    model: GeneratorSet | None,
) -> None:
    sections: dict[str, list[GeneratorRef]] = {}
    own = datamodule_generators(settings, datamodule_of(trainer))
    paths = own.paths()
    if held := [ref for ref in own.listed if not ref.is_global]:
        sections["DataModule hooks"] = held

    def look() -> set[str]:
        for reader in readers:
            sections[f"{reader.loader_id}{_remark(reader)}"], more = reader.inventory()
            paths.extend(more)
        if model:
            sections["model"] = model.listed
            paths.extend(model.paths())
        return settings.unmatched(paths)

    unmatched = set.intersection(*distributed.on_all_ranks(trainer, look))
    if trainer.state.fn == "fit":
        refuse_unmatched(unmatched, paths)
    if options and options.verbose and trainer.is_global_zero:
        print(summary(settings, options, layout, sections), flush=True)


def _hyperparameters(settings: Settings) -> dict[str, int]:
    """A pattern's brackets and stars become underscores, since MLflow refuses them in a name."""
    streams = {re.sub(r"[^\w.-]", "_", name): seed for name, seed in settings.streams.items()}
    return {
        "lightning_seeds/seed": settings.seed,
        **{f"lightning_seeds/streams/{k}": v for k, v in streams.items()},
    }


class SeedLog:
    """Gives the Trainer's loggers the seed and the streams, without displacing the user's hyperparameters.

    Most loggers merge what they get, so ours go first. TensorBoard shows a run's first record alone. There
    ours go along with the user's, or by themselves at the end if the user has logged none.
    """

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._ours = _hyperparameters(dataclasses.replace(settings, streams=without_run(settings.streams)))
        self._loggers = trainer.loggers if getattr(trainer, "enable_autolog_hparams", True) else []
        self._waiting: dict[int, tuple[Any, Patch]] = {}
        for logger in self._loggers:
            if isinstance(collected := getattr(logger, "hparams", None), dict):
                collected.update(self._ours)  # TensorBoardLogger writes hparams.yaml from these, once
                patch = Patch(logger, "log_hyperparams", functools.partial(self._add_ours, id(logger)))
                self._waiting[id(logger)] = logger, patch
            else:
                logger.log_hyperparams(self._ours)

    def add_run(self, run: int) -> None:
        """The `run` stream is known only after the start hooks, and MLflow refuses to change a value."""
        entry = {f"lightning_seeds/streams/{RUN}": run}
        self._ours = {**self._ours, **entry}
        for logger in self._loggers:
            if isinstance(collected := getattr(logger, "hparams", None), dict):
                collected.update(entry)
            else:
                logger.log_hyperparams(entry)

    def _add_ours(self, key: int, run: Any, *args: Any) -> Any:
        if key not in self._waiting:  # the user has kept the method
            return run()
        self._waiting.pop(key)[1].undo()
        options = dict(run.keywords)
        params, *rest = args or [options.pop(next(iter(inspect.signature(run.func).parameters)), None)]
        theirs = vars(params) if isinstance(params, argparse.Namespace) else params or {}
        return run.func({**theirs, **self._ours}, *rest, **options)

    def finish(self) -> None:
        while self._waiting:
            _, (logger, patch) = self._waiting.popitem()
            patch.undo()
            if logger.hparams == self._ours:
                logger.log_hyperparams(self._ours)
