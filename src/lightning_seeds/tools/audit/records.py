"""What a run is asked to do, and what it brings back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lightning_seeds.loading.inspection.copies import Column
from lightning_seeds.loading.inspection.rows import Part
from lightning_seeds.tools.config import Config

Row = dict[str, bytes]  # a digest for each part of a sample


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
    other_stages: bool = False  # also run setup() for validate and test
    is_bare: bool = False  # run the pipeline alone, with no probe and no trace
    name: str = ""  # these three are for a run that trains
    model: Any = None
    work: Path | None = None

    @property
    def has_plugin(self) -> bool:
        return self.with_plugin or self.config.options is not None


class Lane(NamedTuple):
    """One worker of one rank in one epoch."""

    rank: int
    worker: int
    epoch: int

    def __str__(self) -> str:
        return f"rank {self.rank} worker {self.worker} epoch {self.epoch}"


class Draw(NamedTuple):
    """One generator's states around one fetch."""

    before: bytes | None
    after: bytes
    runs_on: bool  # so far, fetches have drawn from the state that they met, and not seeded for themselves
    may_order: bool  # an iterable dataset could be shuffling with it
    scope: str | None  # what an adapter declared


class Fetch(NamedTuple):
    """What the probe saw of one sample, row or collation."""

    loader: str
    lane: Lane
    number: int  # within the lane
    key: bytes | None  # of the index
    draws: dict[str, Draw]
    rows: list[Row]  # none for a collation


@dataclass(frozen=True)
class Members:
    """What shows which rows a map-style dataset holds. Any of it may be empty."""

    order: str  # as in `Rows`, for the dataset alone
    columns: dict[str, Column]
    parts: tuple[Part, ...] = ()  # these two, of one process only
    listed: frozenset[bytes] = frozenset()
    samples: list[Row] = field(default_factory=list)  # at the same indices and seeds on each rank
    unsteady: frozenset[str] = frozenset()  # their parts that differ in a second reading
    drawn: frozenset[str] = frozenset()  # and those that differ under another seed


@dataclass
class LoaderLog:
    """One rank's view of one loader."""

    kind: str  # "map", "iterable" or "other"
    length: int | None = None
    drop_last: bool = False
    batch_size: int = 1
    seeded: bool = False
    is_plain: bool = False  # its dataset is a list, an array or the like
    rows: list[Row] = field(default_factory=list)  # of the first epoch, for such a dataset
    batches: list[list[bytes]] = field(default_factory=list)  # for each epoch
    ended: bool = True
    indices: list[list[bytes]] | None = None  # a whole epoch's batches
    scopes: dict[str, str] = field(default_factory=dict)  # those that the user or an adapter declared
    members: Members | None = None


@dataclass
class RankLog:
    """All that one rank reports."""

    loaders: dict[str, LoaderLog] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


@dataclass
class Run:
    """The records of one `Job`, from all its ranks and workers."""

    ranks: list[RankLog]
    fetches: list[Fetch]

    def lanes(self, loader: str) -> dict[Lane, list[Fetch]]:
        lanes: dict[Lane, list[Fetch]] = {}
        for fetch in self.fetches:
            if fetch.loader == loader:
                lanes.setdefault(fetch.lane, []).append(fetch)
        return dict(sorted(lanes.items()))
