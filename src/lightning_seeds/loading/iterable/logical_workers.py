"""Lets one process stand for several workers, each with its own dataset, generators and worker info.

An iterable dataset's batches depend on its number of workers. For equal batches on other hardware, and after
a resume with another `num_workers`, that number must be independent of the processes. Each logical worker
needs a copy of the dataset, because a dataset keeps its position and its generators in its attributes, and a
`worker_init_fn` changes them. A real worker gets that copy from the fork.
"""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info

from lightning_seeds.generators.reseeding import Swap
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.fetcher import FetchResult
from lightning_seeds.loading.iterable import cloning
from lightning_seeds.loading.iterable.fetcher import IterableFetcher, IterableRequest
from lightning_seeds.loading.workers import enter_worker

_UNSET = object()


@contextlib.contextmanager
def _keeping_process_settings() -> Iterator[None]:
    """Undo what a `worker_init_fn` does to the thread count and to the GPUs' generators.

    It is written for a process of its own, but here it may run in the process that trains.
    """
    threads = torch.get_num_threads()
    states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        torch.cuda.set_rng_state_all(states)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _collate_in_private_memory(rows: list[Any]) -> Any:
    """`default_collate` would take the main process for a worker, and put each batch in shared memory."""
    with torch_private.as_worker(None):
        return default_collate(rows)


class _LogicalWorker:
    """One worker's fetcher, and the process-wide state that is swapped in while it runs.

    That state is the worker info, the global generators, and the module variables that its `worker_init_fn`
    has set. `is_alone` says that it has the process to itself, so the generators need no swap.
    """

    def __init__(self, fetcher: IterableFetcher, info: Any, *, is_alone: bool) -> None:
        self.fetcher, self._info = fetcher, info
        self._generators: Any = contextlib.nullcontext() if is_alone else Swap(lambda: fetcher.sets[0].listed)
        self._namespace: dict[str, Any] = {}  # The variables of the module that defines `worker_init_fn`.
        # For each of them that the function has set, the value that is swapped out at the moment.
        self._variables: dict[str, Any] = {}

    def enter(self, number: int) -> None:
        """Start the worker as torch would, and find out which module variables the `worker_init_fn` sets."""
        init = self.fetcher.init
        self._namespace = getattr(inspect.unwrap(getattr(init, "func", init or print)), "__globals__", {})
        before = dict(self._namespace)
        with self._generators, torch_private.as_worker(self._info), _keeping_process_settings():
            enter_worker(self.fetcher, number)
        changed = (name for name, value in self._namespace.items() if before.get(name, _UNSET) is not value)
        self._variables = {name: before.get(name, _UNSET) for name in changed}
        self._exchange_variables()

    def _exchange_variables(self) -> None:
        for name, value in self._variables.items():
            self._variables[name] = self._namespace.pop(name, _UNSET)
            if value is not _UNSET:
                self._namespace[name] = value

    @contextlib.contextmanager
    def running(self) -> Iterator[IterableFetcher]:
        self._exchange_variables()
        try:
            with self._generators, torch_private.as_worker(self._info):
                yield self.fetcher
        finally:
            self._exchange_variables()


@dataclass
class WorkerGroup:
    """Runs one process's share of a device's logical workers. Each process gets a copy of this object.

    The device's workers are numbered in the order of their batches: the first worker of each of its logical
    ranks, then the second of each, and so on.
    """

    count: int  # The number of workers for each logical rank.
    is_sharded: bool  # `get_worker_info()` counts the workers of all logical ranks.
    numbers: range  # The workers to run, in all processes together.

    def __post_init__(self) -> None:
        self._workers: dict[int, _LogicalWorker] = {}
        self._serial = -1

    def _start(self, original: IterableFetcher) -> None:
        """Make this process's workers. In a worker process, the last one uses the process's own dataset."""
        real, loader_id = get_worker_info(), original.loader_id
        is_worker = real is not None and real.dataset is original.dataset
        numbers = self.numbers[real.id :: real.num_workers] if real and is_worker else self.numbers
        what = f"The dataset of the {loader_id}, with its collate_fn and worker_init_fn,"
        copies = cloning.clones(original, len(numbers) - is_worker, what)
        workers = {}
        for number, fetcher in zip(numbers, [*copies, original], strict=False):
            own, micro_batch = divmod(number, loader_id.ranks_per_device) if self.is_sharded else (number, 0)
            fetcher.loader_id = loader_id.for_micro_batch(micro_batch)
            if not fetcher.sets:
                fetcher.search()
            if self.is_sharded:
                fetcher.shard_by_workers_alone()
            rank, ranks = (fetcher.loader_id.rank, loader_id.world_size) if self.is_sharded else (0, 1)
            info = torch_private.worker_info(rank * self.count + own, ranks * self.count, fetcher.dataset)
            if real is None and fetcher.collate_fn is default_collate:
                fetcher.collate_fn = _collate_in_private_memory
            workers[number] = _LogicalWorker(fetcher, info, is_alone=is_worker and len(numbers) == 1)
            workers[number].enter(own)
        self._workers = workers

    def serve(self, original: IterableFetcher, request: IterableRequest) -> FetchResult:
        """Answer `request` with the logical worker that it is for."""
        if not self._workers:
            self._start(original)
        # All workers begin a new pass together, as real ones do.
        if request.serial != self._serial:
            self._serial = request.serial
            for number, worker in self._workers.items():
                with worker.running() as fetcher:
                    fetcher.begin(request._replace(worker=number))
        worker = self._workers.get(request.worker) or next(iter(self._workers.values()))
        with worker.running() as fetcher:
            return fetcher.fetch(request)

    def close(self) -> None:
        """Free the copies of the dataset now, as the end of a worker process would.

        A fetcher is part of reference cycles, through its generator sets and its contexts. Left to the
        garbage collector, the copies of many epochs would be alive at once.
        """
        for worker in self._workers.values():
            vars(worker.fetcher).clear()
        self._workers = {}
