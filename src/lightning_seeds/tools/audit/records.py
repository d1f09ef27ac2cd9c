"""What one run of the audit is asked to do, and the records that it brings back for the judges."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from lightning_seeds.loading.inspection.copies import Column
from lightning_seeds.loading.inspection.fields import Row
from lightning_seeds.loading.inspection.rows import Part
from lightning_seeds.tools.config import Config


@dataclass(frozen=True)
class Job:
    """What one run of the audit does: its target, seed and layout."""

    target: Any
    config: Config
    seed: int
    ranks: int
    workers: int
    epochs: int
    batches: int
    with_plugin: bool
    use_distributed_sampler: bool
    is_reference: bool = False  # the one-process run, which also runs setup() for validate and test
    is_bare: bool = False  # run the pipeline alone, with no probe and no trace
    # The remaining fields are set only for a run that trains the model.
    name: str = ""
    model: Any = None
    work: Path | None = None  # the folder that these runs share for their traces and the checkpoint

    @property
    def has_plugin(self) -> bool:
        return self.with_plugin or self.config.options is not None


class WorkerEpoch(NamedTuple):
    """One worker of one rank in one epoch."""

    rank: int
    worker: int
    epoch: int

    def __str__(self) -> str:
        return f"rank {self.rank} worker {self.worker} epoch {self.epoch}"


class Draw(NamedTuple):
    """Digests of one generator's state before and after a fetch that changed it."""

    before: bytes | None  # None if the generator was created within the fetch
    after: bytes
    is_continuous: bool  # so far each fetch has gone on from the state that it found, and has not reseeded
    may_order: bool  # an iterable dataset could be shuffling with this generator
    scope: str | None  # the scope that a library's adapter has declared for it


class Fetch(NamedTuple):
    """What the probe saw while one sample was read, or one batch was collated."""

    loader: str
    worker: WorkerEpoch
    number: int  # counts the fetches of that worker in that epoch
    key: bytes | None  # a digest of the index, for a map-style dataset
    draws: dict[str, Draw]  # by the generator's path
    rows: list[Row]  # empty for a collation


@dataclass
class Contents:
    """The evidence of which rows a map-style dataset holds. Any part of it may be empty."""

    order: str  # `Rows.order` of the dataset, without its sampler
    columns: dict[str, Column]
    # Only the reference run fills in `parts` and `listed`.
    parts: tuple[Part, ...] = ()
    listed: frozenset[bytes] = frozenset()  # a name for each row, from its file or the dataset's lists
    samples: list[Row] = field(default_factory=list)  # read at the same indices and seeds on each rank
    unsteady: frozenset[str] = frozenset()  # the samples' fields that change even under the same seed
    drawn: frozenset[str] = frozenset()  # the samples' fields that change under another seed


@dataclass
class LoaderLog:
    """What one rank has seen of one loader."""

    kind: Literal["map", "iterable", "other"]
    length: int | None = None
    drop_last: bool = False
    batch_size: int = 1
    seeded: bool = False  # the plugin runs this loader
    is_plain: bool = False  # its dataset is a list, an array or the like, with no code to probe
    rows: list[Row] = field(default_factory=list)  # the first epoch's rows, if it `is_plain`
    batches: list[list[bytes]] = field(default_factory=list)  # for each epoch, a digest of each batch
    ended: bool = True  # every epoch came to its end within the limit of batches
    indices: list[list[bytes]] | None = None  # the indices of each batch of a whole epoch
    scopes: dict[str, str] = field(default_factory=dict)  # as the user or an adapter has declared them
    contents: Contents | None = None


@dataclass
class RankLog:
    """All that one rank reports."""

    loaders: dict[str, LoaderLog] = field(default_factory=dict)  # by a label such as "val loader 1"
    warnings: list[str] = field(default_factory=list)  # the plugin's, which become the report's notes
    unchecked: list[str] = field(default_factory=list)


@dataclass
class Run:
    """The records of one `Job`, from all its ranks and workers."""

    ranks: list[RankLog]
    fetches: list[Fetch]

    @property
    def loaders(self) -> dict[str, LoaderLog]:
        """The first rank's logs. They serve for all that is alike on every rank, such as a loader's kind."""
        return self.ranks[0].loaders

    def has_ended(self, loader: str) -> bool:
        """Whether every rank has read the loader to its end."""
        return all(rank.loaders[loader].ended for rank in self.ranks)

    def rows(self, loader: str, epoch: int | None = None) -> list[Row]:
        """The rows of all ranks and workers, in one epoch or in all."""
        fetches = (f for f in self.fetches if f.loader == loader and epoch in (None, f.worker.epoch))
        plain = [row for rank in self.ranks for row in rank.loaders[loader].rows]
        return plain or [row for fetch in fetches for row in fetch.rows]

    def by_worker(self, loader: str) -> dict[WorkerEpoch, list[Fetch]]:
        grouped: dict[WorkerEpoch, list[Fetch]] = {}
        for fetch in self.fetches:
            if fetch.loader == loader:
                grouped.setdefault(fetch.worker, []).append(fetch)
        return dict(sorted(grouped.items()))
