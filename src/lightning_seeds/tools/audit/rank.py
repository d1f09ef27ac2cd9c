"""One rank of an audit run. A real Trainer sets the loaders up, and this reads them, with no model."""

import functools
import importlib
import itertools
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch
from lightning.fabric.utilities.seed import pl_worker_init_function
from torch.utils.data import DataLoader, IterableDataset, default_collate, default_convert

from lightning_seeds.errors import SeedWarning
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.loader import SeededLoader, driver_of, unwrap
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.plugin.callback import SeedCallback
from lightning_seeds.plugin.loops.combined import combine
from lightning_seeds.plugin.mixin import SeededDataMixin
from lightning_seeds.tools.audit.membership import rows_of
from lightning_seeds.tools.audit.probe import Collate, Probe
from lightning_seeds.tools.audit.records import Job, LoaderLog, RankLog
from lightning_seeds.tools.targets import build

MOST_INDICES = 2_000_000


class _Finished(Exception):
    """Ends `fit` once the loaders have been read."""

    pass


def _label(stage: str, number: int) -> str:
    return f"{stage} loader" + (f" {number}" if number else "")


def _idle_module(pl: Any, on_start: Callable[[], None]) -> Any:
    class Idle(pl.LightningModule):  # type: ignore[misc]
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
        lightning.pytorch.seed_everything(job.seed, workers=True, verbose=False)
        datamodule = build(job.target, job.config)
        pl: Any = lightning.pytorch
        if isinstance(datamodule, pytorch_lightning.LightningDataModule):
            pl = pytorch_lightning
        # A loader from seed_loader has its own seed, and shards itself.
        standalone = isinstance(getattr(datamodule, "_loader", None), SeededLoader)
        callbacks = []
        if not standalone and (job.with_plugin or job.config.callback is not None):
            callbacks.append(SeedCallback(**{**(job.config.callback or {}), "verbose": False}))
        if job.with_plugin and not standalone and not isinstance(datamodule, SeededDataMixin):
            datamodule.__class__ = type(type(datamodule).__name__, (SeededDataMixin, type(datamodule)), {})
        # Each namespace has a copy of this class. Naming it keeps a SLURM job's variables out.
        environments = importlib.import_module(f"{pl.__name__}.plugins.environments")
        strategy = pl.strategies.DDPStrategy(
            cluster_environment=environments.LightningEnvironment(), process_group_backend="gloo"
        )
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=job.ranks,
            strategy=strategy,
            callbacks=callbacks,
            max_epochs=1,
            barebones=True,
            use_distributed_sampler=job.use_distributed_sampler and not standalone,
            default_root_dir=self._folder,
        )
        counts: Counter[str] = Counter()

        def capture(loader: Any) -> list[int]:
            stage = "train" if trainer.training else "val"
            self._loaders[_label(stage, counts[stage])] = loader
            counts[stage] += 1
            return [0]

        strategy.process_dataloader = capture
        self._say("setup() and the dataloader hooks")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", SeedWarning)
            try:
                trainer.fit(_idle_module(pl, self._read_all), datamodule=datamodule)
            except _Finished:
                if job.other_stages:
                    self._set_up_other_stages(pl, datamodule)
        self._log.notes += [str(warning.message) for warning in caught if warning.category is SeedWarning]
        return self._log

    def _read_all(self) -> None:
        for label, loader in self._loaders.items():
            original = unwrap(loader)
            if not isinstance(original, DataLoader):
                log, probe = LoaderLog("other"), None
            else:
                kind = "iterable" if isinstance(original.dataset, IterableDataset) else "map"
                log = LoaderLog(kind, length_of(original.dataset))
                log.drop_last = bool(
                    original.drop_last or getattr(original.batch_sampler, "drop_last", False)
                )
                if kind == "map":
                    self._log.rows[label] = rows_of(original.dataset)
                probe = self._instrument(label, original, isinstance(loader, SeededLoader))
            if driver := driver_of(loader):
                log.seeded = True
                log.scopes = {s.path: s.scope for s in driver.reader.inventory()[0] if not s.guessed}
            self._log.loaders[label] = log
            unread: set[str] = set()
            for epoch in range(self._job.epochs if label.startswith("train") else 1):
                self._say(f"{label}, epoch {epoch}")
                if probe:
                    probe.epoch.fill_(epoch)
                _set_epoch(loader, epoch)
                batches = [digest(batch, unread) for batch in itertools.islice(loader, self._job.batches + 1)]
                log.batches.append(batches)
                log.ended &= len(batches) <= self._job.batches
            if unread:
                self._log.unchecked.append(
                    f"{label}: its batches hold {', '.join(sorted(unread))} objects, which cannot be "
                    "compared."
                )
            if log.kind == "map":
                log.indices = _indices(loader)

    def _instrument(self, label: str, loader: Any, seeded: bool) -> Probe:
        workers = self._job.workers
        init = loader.worker_init_fn
        if init is None and not seeded:
            init = functools.partial(pl_worker_init_function, rank=self._rank)
        probe = Probe(self._folder, label, self._rank, loader, init)
        context = loader.multiprocessing_context or ("fork" if sys.platform == "linux" else None)
        vars(loader).update(
            num_workers=workers,
            prefetch_factor=(loader.prefetch_factor or 2) if workers else None,
            persistent_workers=loader.persistent_workers and workers > 0,
            timeout=0,
            pin_memory=False,
            worker_init_fn=probe,
        )
        loader.multiprocessing_context = context if workers else None
        if loader.collate_fn not in (default_collate, default_convert):
            loader.collate_fn = Collate(probe, loader.collate_fn)
        if not workers:
            probe.attach(loader.dataset)
        return probe

    def _set_up_other_stages(self, pl: Any, datamodule: Any) -> None:
        for stage, prefix in (("validate", "val"), ("test", "test")):
            if not pl.utilities.model_helpers.is_overridden(f"{prefix}_dataloader", datamodule):
                continue
            self._say(f"setup({stage!r})")
            try:
                datamodule.setup(stage)
                loaders = combine(getattr(datamodule, f"{prefix}_dataloader")(), prefix).flattened
            except Exception as error:  # test data is often absent from a training machine
                self._log.unchecked.append(f"The split in {stage}: its set-up raised {error!r}.")
                continue
            for number, loader in enumerate(map(unwrap, loaders)):
                if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
                    self._log.later_rows[_label(prefix, number)] = rows_of(loader.dataset)


def _set_epoch(loader: Any, epoch: int) -> None:
    """As a Trainer does: it tells samplers, and never datasets."""
    if driver := driver_of(loader):
        driver.clock = lambda: epoch
        return
    for sampler in (
        getattr(loader, "sampler", None),
        getattr(getattr(loader, "batch_sampler", None), "sampler", None),
    ):
        if callable(set_epoch := getattr(sampler, "set_epoch", None)):
            set_epoch(epoch)


def _indices(loader: Any) -> list[list[bytes]] | None:
    """The indices of a whole epoch, which cost no loading. None if there are too many."""
    _set_epoch(loader, 0)
    if driver := driver_of(loader):
        if (order := driver.reader.order) is None:
            return None
        batches: Any = (step.indices for step in order.steps(0, 0, 0, lambda note: None))
    else:
        batches = loader.batch_sampler or ([index] for index in loader.sampler)
    result, total = [], 0
    for batch in batches:
        result.append([b"%d" % index if type(index) is int else digest(index) for index in batch])
        if (total := total + len(batch)) > MOST_INDICES:
            return None
    return result
