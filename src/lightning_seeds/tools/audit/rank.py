"""The work of one rank in an audit run.

A real Trainer sets the loaders up, so that they get the samplers and the seeding of a real run. It is stopped
before its first step, and the loaders are read here, with no model.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning.pytorch import LightningDataModule, LightningModule
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection.contents import is_column
from lightning_seeds.loading.inspection.fields import fields_of
from lightning_seeds.loading.loader import SeededLoader, driver_of, unwrap
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.plugin.lightning_private.combined import combine
from lightning_seeds.tools.audit import membership
from lightning_seeds.tools.audit.probe import Collate, Probe
from lightning_seeds.tools.audit.rank_trainer import collecting_warnings, datamodule_for, trainer_for
from lightning_seeds.tools.audit.records import Job, LoaderLog, RankLog
from lightning_seeds.tools.runs.harness import set_workers
from lightning_seeds.tools.targets import namespace_of

MOST_INDICES = 2_000_000


class _Finished(Exception):
    """Ends `fit` once the loaders have been read."""


def _label(stage: str, number: int) -> str:
    return f"{stage} loader" + (f" {number}" if number else "")


def _idle_module(pl: ModuleType, on_start: Callable[[], None]) -> LightningModule:
    class Idle(pl.LightningModule):  # type: ignore[misc,name-defined]
        """Gets a Trainer as far as its first step, and no further."""

        def __init__(self) -> None:
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(1))

        def configure_optimizers(self) -> None: ...
        def training_step(self, *args: Any) -> None: ...
        def validation_step(self, *args: Any) -> None: ...

        def on_train_start(self) -> None:
            on_start()
            raise _Finished

    return Idle()


class Rank:
    """Sets up the target on one rank, and reads its loaders under a probe."""

    def __init__(self, job: Job, rank: int, folder: Path, say: Callable[[str], None]) -> None:
        self._job, self._rank, self._folder, self._say = job, rank, folder, say
        self._loaders: dict[str, Any] = {}
        self._log = RankLog()

    def run(self) -> RankLog:
        job = self._job
        self._say("building the target")
        datamodule = datamodule_for(job)
        pl = namespace_of(datamodule)
        trainer = trainer_for(job, pl, datamodule, self._folder, [], max_epochs=1, enable_checkpointing=False)

        def capture(loader: Any) -> list[int]:
            """Keep the finished loader, and give the Trainer a dummy, so that it starts no workers."""
            stage = "train" if trainer.training else "val"
            number = sum(label.startswith(stage) for label in self._loaders)
            self._loaders[_label(stage, number)] = loader
            return [0]

        trainer.strategy.process_dataloader = capture  # type: ignore[method-assign,assignment]
        self._say("setup() and the dataloader hooks")
        with collecting_warnings(self._log.warnings):
            with contextlib.suppress(_Finished):
                trainer.fit(_idle_module(pl, lambda: self._read_all(self._loaders)), datamodule=datamodule)
            if job.is_reference:
                self._read_other_stages(pl, datamodule)
        return self._log

    def _read_all(self, loaders: dict[str, Any]) -> None:
        """Log the loaders. Fetching a few samples may change a dataset that they share, so it comes last."""
        logs = {label: self._read(label, loader) for label, loader in loaders.items()}
        Probe.detach()
        for label, log in logs.items():
            self._say(f"{label}, a few samples")
            if log.contents:
                membership.add_samples(log.contents, unwrap(loaders[label]).dataset)
        self._log.loaders |= logs

    def _read(self, label: str, loader: Any) -> LoaderLog:
        job, original = self._job, unwrap(loader)
        log, probe = LoaderLog("other"), None
        if isinstance(original, DataLoader):
            is_map = not isinstance(original.dataset, IterableDataset)
            log = LoaderLog("map" if is_map else "iterable", length_of(original.dataset))
            log.drop_last = bool(original.drop_last or getattr(original.batch_sampler, "drop_last", False))
            log.batch_size = original.batch_size or 1
            log.is_plain = is_column(original.dataset)
            log.contents = membership.look_at(original.dataset) if is_map and not job.is_bare else None
            probe = self._instrument(label, original, isinstance(loader, SeededLoader))
        if (driver := driver_of(loader)) and not job.is_bare:
            log.seeded = True
            log.scopes = {s.path: s.scope for s in driver.reader.inventory()[0] if not s.guessed}
        unread: set[str] = set()
        # The reference reads an iterable dataset twice, which shows the fields that no draw changes.
        is_twice = job.is_reference and log.kind == "iterable"
        for epoch in range(job.epochs if label.startswith("train") or is_twice else 1):
            self._say(f"{label}, epoch {epoch}")
            if probe:
                probe.epoch.fill_(epoch)
            _set_epoch(loader, epoch)
            log.batches.append([])
            for number, batch in enumerate(itertools.islice(loader, job.batches + 1)):
                log.batches[-1].append(b"" if job.is_bare else digest(batch, unread))
                if job.is_bare:  # there is no probe to show the progress
                    self._say(f"{label}, epoch {epoch}, batch {number}")
            log.ended &= len(log.batches[-1]) <= job.batches
        if unread:
            kinds = ", ".join(sorted(unread))
            self._log.unchecked.append(
                f"{label}: its batches hold {kinds} objects, which cannot be compared."
            )
        if log.kind == "map" and not job.is_bare:
            batches = _indices(loader)
            log.indices = None if batches is None else [list(map(_key, batch)) for batch in batches]
            if log.contents and job.is_reference:
                membership.add_parts(log.contents, original, batches)
            if log.is_plain:  # the probe has seen none of its rows
                read = itertools.chain.from_iterable((batches or [])[: job.batches + 1])
                log.rows = [fields_of(original.dataset[index], whole=True) for index in read]
        return log

    def _instrument(self, label: str, loader: DataLoader[Any], seeded: bool) -> Probe | None:
        """Give the loader the job's number of workers, and a probe unless the job is bare."""
        workers = self._job.workers
        init = loader.worker_init_fn
        if init is None and not seeded:  # Lightning adds this one under `seed_everything(workers=True)`
            init = functools.partial(pl_worker_init_function, rank=self._rank)
        probe = None if self._job.is_bare else Probe(self._folder, label, self._rank, loader, init)
        set_workers(loader, workers)
        vars(loader).update(timeout=0, pin_memory=False, worker_init_fn=probe or init)
        if workers and sys.platform == "linux":
            loader.multiprocessing_context = loader.multiprocessing_context or "fork"
        if probe and loader.collate_fn not in (default_collate, default_convert):
            loader.collate_fn = Collate(probe, loader.collate_fn)
        if probe and not workers:
            probe.attach(loader.dataset)
        return probe

    def _read_other_stages(self, pl: ModuleType, datamodule: LightningDataModule) -> None:
        """Call `setup` again as `validate` and `test` would. A random split may then come out differently."""
        for stage, prefix in (("validate", "val"), ("test", "test")):
            if not pl.utilities.model_helpers.is_overridden(f"{prefix}_dataloader", datamodule):
                continue
            self._say(f"setup({stage!r})")
            try:
                datamodule.setup(stage)
                loaders = getattr(datamodule, f"{prefix}_dataloader")()
                for number, loader in enumerate(combine(loaders, prefix).flattened):
                    label = _label(prefix, number) + " after setup('validate')" * (prefix == "val")
                    # The hook may give the loader of `fit` again, which has a probe already.
                    if not any(unwrap(loader) is unwrap(known) for known in self._loaders.values()):
                        self._read_all({label: loader})
            except Exception as error:  # test data is often absent from a training machine
                self._log.unchecked.append(f"The split in {stage}: reading its data raised {error!r}.")


def _set_epoch(loader: Any, epoch: int) -> None:
    """Tell a loader its epoch as a Trainer does, which tells samplers and never datasets."""
    if driver := driver_of(loader):
        driver.clock = lambda: epoch
        return
    for owner in (loader, getattr(loader, "batch_sampler", None)):
        sampler = getattr(owner, "sampler", None)
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(epoch)


def _key(index: Any) -> bytes:
    return b"%d" % index if type(index) is int else digest(index)


def _indices(loader: Any) -> list[list[Any]] | None:
    """The indices of a whole epoch, which cost no loading. None if there are too many."""
    _set_epoch(loader, 0)
    if driver := driver_of(loader):
        if (order := driver.reader.order) is None:
            return None
        batches: Any = (step.indices for step in order.steps(0, 0, 0, lambda warning: None))
    else:
        batches = loader.batch_sampler or ([index] for index in loader.sampler)
    result, total = [], 0
    for batch in batches:
        result.append(list(batch))
        if (total := total + len(batch)) > MOST_INDICES:
            return None
    return result
