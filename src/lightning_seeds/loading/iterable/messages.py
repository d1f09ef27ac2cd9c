"""What a reader asks of an iterable's workers, and what they answer."""

from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_seeds.loading.state.format import WorkerCursor


class IterableRequest(NamedTuple):
    """Asks a worker for its next batch."""

    serial: int  # tells a persistent worker that a new pass has begun
    epoch: int
    cycle: int
    worker: int = 0  # among all those of the device
    cursor: WorkerCursor | None = None
    idle: bool = False
    checks_order: bool = False  # watch this pass for a shuffle that loses rows
    skip: int = 0  # pass over so many batches, and send none
    collates: bool = True  # also those that it passes over
    read_ahead: tuple[int, ...] = ()  # by worker, how many batches of the pass before this it must have read


@dataclass
class Report:
    """What a worker says about one request."""

    worker: int
    ended: bool = False
    idle: bool = False
    skipped: int = 0
    size: int = 0  # the rows of the batch
    is_stateful: bool = False
    changed_itself: bool = False  # starting the pass changed the dataset, as an in-place shuffle does
    has_strayed: bool = False  # on its way to the request's cursor it got another batch than before
    collating_matters: bool = False  # see `CollateWatch`
    ignores_workers: bool = False  # the dataset has not asked how many there are
    cursor: WorkerCursor | None = None
    reseeded: dict[str, bytes | None] = field(default_factory=dict)
    rows: list[dict[str, bytes]] = field(default_factory=list)  # for `shuffles.overlap`
