"""Tells the user how a run is seeded.

`announce` prints the summary of the seed and the generators, and `SeedLog` sends the seed to the loggers.
"""

import argparse
import functools
import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.errors import any_member, printable
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.settings import RUN, Settings, refuse_unmatched, without_run
from lightning_seeds.loading.reader import Reader
from lightning_seeds.patching import Call, Patch
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.options import Options
from lightning_seeds.plugin.seeding.data_hooks import datamodule_generators

_MOST_ROWS = 16  # The summary has at most so many rows for one loader.


def _remark(reader: Reader) -> str:
    """What the summary adds to the title of a loader with an iterable dataset."""
    if (workers := reader.workers) is None:
        return ""
    is_fixed = workers.is_inherited or (
        reader.loader_id.workers and not (reader.is_opaque or reader.is_elastic)
    )
    if is_fixed:
        return f" (iterable, read as with num_workers={workers.count})"
    return " (iterable: its batches depend on the worker count)"


def announce(session: SessionCore, readers: list[Reader]) -> None:
    """Find the run's generators, refuse a path pattern that matches none, and print the summary.

    All ranks must call this. A pattern is refused only in `fit`, since the other calls do not build all
    loaders, and only if it matches on no rank.
    """
    trainer, settings, options, model = session.trainer, session.settings, session.options, session.model
    sections: dict[str, list[GeneratorRef]] = {}
    own = datamodule_generators(settings, datamodule_of(trainer))
    paths = own.paths()
    if held := [ref for ref in own.listed if not ref.is_global]:
        sections["DataModule hooks"] = held

    def unmatched_here() -> set[str]:
        for reader in readers:
            sections[f"{reader.loader_id}{_remark(reader)}"], more = reader.inventory()
            paths.extend(more)
        if model:
            sections["model"] = model.generators.listed
            paths.extend(model.generators.paths())
        return settings.unmatched(paths)

    unmatched = set.intersection(*distributed.on_all_ranks(trainer, unmatched_here))
    if trainer.state.fn == "fit":
        refuse_unmatched(unmatched, paths)
    if options and options.verbose and trainer.is_global_zero:
        print(_summary(settings, options, session.layout, sections), flush=True)


def _rows(refs: list[GeneratorRef]) -> Iterator[tuple[str, str]]:
    """The path and the scope of each generator, as rows of the summary.

    To keep it short, the global generators share a row. So do those inside one library's object, and those of
    a long list's members.
    """
    refs = list({id(ref.obj): ref for ref in reversed(refs)}.values())[::-1]
    process_wide: dict[tuple[str, str], list[str]] = {}
    held = [ref for ref in refs if not ref.is_global]
    for ref in (ref for ref in refs if ref.is_global):
        prefix, _, name = ref.path.rpartition(".")
        process_wide.setdefault((prefix, ref.scope), []).append(name)
    for (prefix, scope), names in process_wide.items():
        yield f"{prefix} ({', '.join(names)})", scope
    rows: Counter[tuple[str, str]] = Counter()
    inside = Counter(ref.library for ref in held if ref.library)
    folded = [ref for ref in held if inside[ref.library] > 1]
    held = [ref for ref in held if inside[ref.library] < 2]
    scopes_inside: dict[str, list[str]] = {}
    for ref in folded:
        scopes_inside.setdefault(ref.library, []).append(ref.scope)
    for library, scopes in scopes_inside.items():
        path = any_member(library) if len(scopes_inside) > _MOST_ROWS else library
        rows[f"{path} ({len(scopes)} generators inside)", ", ".join(dict.fromkeys(scopes))] += 1
    for ref in held:
        partner = ref.leader + (f" of loader {ref.loader!r}" if ref.loader else "")
        row = ref.path, ref.scope + ("" if partner == ref.path else f", in step with {partner}")
        if len(held) > _MOST_ROWS:
            row = any_member(row[0]), any_member(row[1])
        rows[row] += 1
    for (path, scope), count in list(rows.items())[:_MOST_ROWS]:
        yield path + (f" ({count})" if count > 1 else ""), scope
    if len(rows) > _MOST_ROWS:
        yield f"and {len(rows) - _MOST_ROWS} more", ""


def _repeat_line(settings: Settings, options: Options) -> str:
    """The line that tells how to repeat the run. It has each argument that affects a draw."""
    given = {
        "seed": options.seed,
        "streams": dict(settings.streams) or None,
        "scopes": options.scopes or None,
        "sample_ids": ... if callable(options.sample_ids) else options.sample_ids,
        "logical_ranks": options.logical_ranks,
        "logical_workers": options.logical_workers,
        "exact_weights": options.exact_weights or None,
        "pad_eval": None if options.pad_eval else False,
        "vary_eval": options.vary_eval or None,
        "vary_predict": True if options.predictions else None,
    }
    shown = {
        name: "..." if value is ... else repr(value) for name, value in given.items() if value is not None
    }
    arguments = ", ".join(f"{name}={text}" for name, text in shown.items())
    calls = [f"seed_everything({settings.seed})"] if options.seed is None else []
    calls += [f"SeedCallback({arguments})"] if arguments else []
    return f"lightning-seeds: repeat this run with {' and '.join(calls)}"


def _summary(
    settings: Settings, options: Options, layout: Layout, sections: Mapping[str, list[GeneratorRef]]
) -> str:
    lines = [_repeat_line(settings, options)]
    if layout.ranks_per_device > 1:
        lines += [
            f"  each device runs {layout.ranks_per_device} logical ranks, each with a batch of batch_size"
        ]
    tables = {title: list(_rows(refs)) for title, refs in sections.items()}
    width = min(60, max((len(path) for rows in tables.values() for path, _ in rows), default=0))
    for title, rows in tables.items():
        lines += [f"  {title}", *(f"    {path:<{width}}  {scope}".rstrip() for path, scope in rows)]
    return printable("\n".join(lines))


def _stream_key(name: str) -> str:
    """A stream's name for a logger. MLflow refuses a pattern's brackets and stars, so those go."""
    return "lightning_seeds/streams/" + re.sub(r"[^\w.-]", "_", name)


class SeedLog:
    """Gives the Trainer's loggers the seed and the streams, without displacing the user's hyperparameters.

    Most loggers merge all that they get, so ours are logged at once. TensorBoard shows only a run's first
    record. There ours wait and go along with the user's, or by themselves at the end if the user has logged
    none.
    """

    def __init__(self, trainer: Trainer, settings: Settings) -> None:
        self._loggers = trainer.loggers if getattr(trainer, "enable_autolog_hparams", True) else []
        self._ours: dict[str, int] = {}
        self._waiting: dict[int, tuple[Any, Patch]] = {}
        for logger in self._loggers:
            if isinstance(getattr(logger, "hparams", None), dict):
                patch = Patch(logger, "log_hyperparams", functools.partial(self._add_ours, id(logger)))
                self._waiting[id(logger)] = logger, patch
        streams = {_stream_key(name): seed for name, seed in without_run(settings.streams).items()}
        self._log({"lightning_seeds/seed": settings.seed, **streams})

    def _log(self, entries: dict[str, int]) -> None:
        self._ours = {**self._ours, **entries}
        for logger in self._loggers:
            if isinstance(collected := getattr(logger, "hparams", None), dict):
                collected.update(entries)  # TensorBoardLogger writes hparams.yaml from this, and only once.
            else:
                logger.log_hyperparams(entries)

    def add_run(self, run: int) -> None:
        """Log the `run` stream.

        It is known only after the start hooks, and cannot be logged earlier and corrected, as MLflow refuses
        to change a value.
        """
        self._log({_stream_key(RUN): run})

    def _add_ours(self, key: int, run: Call, *args: Any) -> Any:
        """Wraps a logger's first `log_hyperparams`, and merges our entries into its first argument."""
        if key not in self._waiting:  # The user has kept a reference to the wrapper, and calls it again.
            return run()
        self._waiting.pop(key)[1].undo()
        options = dict(run.keywords)
        params, *rest = args or [options.pop(next(iter(inspect.signature(run.func).parameters)), None)]
        theirs = vars(params) if isinstance(params, argparse.Namespace) else params or {}
        return run.func({**theirs, **self._ours}, *rest, **options)

    def finish(self) -> None:
        """Log our entries by themselves where the user has logged no hyperparameters."""
        while self._waiting:
            _, (logger, patch) = self._waiting.popitem()
            patch.undo()
            if logger.hparams == self._ours:
                logger.log_hyperparams(self._ours)
