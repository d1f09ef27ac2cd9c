"""What a run is asked to do, and what it brings back."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_seeds.tools.targets import Config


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
    rows: list[dict[str, bytes]]  # what an iterable yielded, as a digest for each part of each row


class Rows(NamedTuple):
    """Which rows a dataset holds, in two ways. Either is None where it cannot be told."""

    positions: list[int] | None = None
    contents: list[bytes] | None = None


@dataclass
class LoaderLog:
    """One rank's view of one loader."""

    kind: str  # "map", "iterable" or "other"
    length: int | None = None
    drop_last: bool = False
    seeded: bool = False
    batches: list[list[bytes]] = field(default_factory=list)  # for each epoch
    ended: bool = True
    indices: list[list[bytes]] | None = None  # a whole epoch's batches
    scopes: dict[str, str] = field(default_factory=dict)  # those that the user or an adapter declared


@dataclass
class RankLog:
    """All that one rank reports."""

    loaders: dict[str, LoaderLog] = field(default_factory=dict)
    rows: dict[str, Rows] = field(default_factory=dict)
    later_rows: dict[str, Rows] = field(default_factory=dict)  # after setup() for another stage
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
