"""Takes requests to a fetcher, in worker processes if the user's loader has any.

We start no processes ourselves. `Workers` builds a stock DataLoader whose "indices" are our requests and
whose "dataset" is the fetcher, so prefetching, pinned memory and timeouts are torch's. A request holds all
that its seeds depend on, so persistent workers need no shared state.
"""

import contextlib
import io
import os
import pickle
import random
from collections.abc import Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lightning_seeds.generators import registry
from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.search import GLOBALS
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.fetcher import Fetcher, FetchResult
from lightning_seeds.loading.sequences import unchanged


def _global(name: str) -> Any:
    return GLOBALS[name]


def _torch_generator(device: str, state: bytes) -> torch.Generator:
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _reduce(generator: Any) -> Any:
    """Pickle a generator for a spawned worker. An alias of a global one stays an alias, as under fork."""
    for name, obj in GLOBALS.items():
        if generator is obj:
            return _global, (name,)
    if isinstance(generator, torch.Generator):
        return _torch_generator, (str(generator.device), generator.get_state().numpy().tobytes())
    return generator.__reduce__()


# torch would send the state as a shared tensor, which is freed before a spawned process reads it.
ForkingPickler.register(torch.Generator, _reduce)


def _unpack(adapters: list[bytes], payload: bytes) -> "_FetcherDataset":
    """Unpickle the user's objects in a spawned worker, after the adapters that the user has registered."""
    for adapter in adapters:
        pickle.loads(adapter).install()
    return _FetcherDataset(*pickle.loads(payload))


class WorkerGroup(Protocol):
    """Runs several logical workers in one process. See iterable/logical_workers.py."""

    def serve(self, original: Any, request: Any) -> FetchResult: ...

    def close(self) -> None: ...


class Processes(NamedTuple):
    """The worker processes that run a loader's fetcher. With a `size` of 0, the main process does."""

    size: int = 0
    are_persistent: bool = False
    prefetch: int = 2
    group: WorkerGroup | None = None  # It is set if the logical workers are not the processes themselves.


class _FetcherDataset(Dataset[FetchResult]):
    """The dataset of the stock DataLoader: indexing it with a request fetches a batch."""

    def __init__(self, fetcher: Fetcher, parent: int, group: WorkerGroup | None) -> None:
        self.fetcher, self.parent, self.group = fetcher, parent, group

    def __getitem__(self, request: Any) -> FetchResult:
        if self.group:
            return self.group.serve(self.fetcher, request)
        return self.fetcher.fetch(request)

    def __reduce__(self) -> Any:
        adapters = []
        for adapter in registry.registered():
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                adapters.append(pickle.dumps(adapter))
        buffer = io.BytesIO()
        pickler: Any = ForkingPickler(buffer)
        pickler.dispatch_table.update({np.random.RandomState: _reduce, random.Random: _reduce})
        pickler.dump((self.fetcher, self.parent, self.group))
        return _unpack, (adapters, buffer.getvalue())


def renew_worker_seed(fetcher: Fetcher, epoch: int, cycle: int) -> int:
    """Set `get_worker_info().seed`. As in torch, `seed - id` is equal in all the workers that it counts."""
    info = get_worker_info()
    assert info
    key = fetcher.loader_id.key("shared" if fetcher.is_sharded else "rank", epoch, cycle)
    seed = fetcher.search_context.settings.root("augment").child("worker_info", *key).seed(62) + info.id
    object.__setattr__(info, "seed", seed)
    return seed


def enter_worker(fetcher: Fetcher, worker: int) -> None:
    """Do what torch does at the start of a worker: seed the global generators, and run `fetcher.init`."""
    seed = renew_worker_seed(fetcher, *fetcher.first_pass)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)

    def tree(scope: str) -> SeedTree:
        root = fetcher.search_context.settings.root("order" if scope == "shared" else "augment")
        own = (worker,) if scope == "worker" else ()
        key = fetcher.loader_id.key(scope, *fetcher.first_pass)
        return root.child("current", "worker_init_fn", scope, *key, *own)

    with SeedContext("a worker_init_fn", ("worker", "rank", "shared"), tree):
        fetcher.enter_worker(worker)


def _enter_process(worker: int) -> None:
    """The `worker_init_fn` of the stock DataLoader."""
    info = get_worker_info()
    assert info and isinstance(info.dataset, _FetcherDataset)
    ours, fetcher = info.dataset, info.dataset.fetcher
    # Users' code expects to find its own dataset in `get_worker_info()`.
    object.__setattr__(info, "dataset", fetcher.dataset)
    if os.getpid() == ours.parent:
        fetcher.search_context.warnings.append(
            "Its workers are threads, which share the generators with each other and with the model, so "
            "draws depend on timing. Use worker processes, or num_workers=0."
        )
    fetcher.enter_process()
    if not ours.group:
        enter_worker(fetcher, worker)


class _RequestSampler:
    """The sampler of the stock DataLoader. Each pass gives it new requests."""

    def __init__(self) -> None:
        self.requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests


class Workers:
    """Runs a fetcher with the worker settings of the user's loader.

    Request j goes to process j modulo the number of processes. `loader` is None for a dataset that is
    iterated with no DataLoader.
    """

    def __init__(
        self, loader: DataLoader[Any] | None, fetcher: Fetcher, first: tuple[int, int], processes: Processes
    ) -> None:
        self.fetcher, self.busy = fetcher, False
        self._sampler, self._pid, count = _RequestSampler(), os.getpid(), processes.size
        fetcher.init, fetcher.first_pass = None if loader is None else loader.worker_init_fn, first
        self._dataset = _FetcherDataset(fetcher, self._pid, processes.group)
        self._iterator: Any = None
        self._stock_loader: DataLoader[FetchResult] | None = None
        if loader is None or not (count or loader.pin_memory):
            return
        # A device step is taken at once, so the workers must have all of the next one ready.
        ahead = processes.prefetch + (fetcher.loader_id.ranks_per_device - 1) // max(1, count)
        self._stock_loader = DataLoader(
            self._dataset,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=unchanged,
            worker_init_fn=_enter_process,
            generator=torch.Generator(),  # Without one, each pass would draw from the global generator.
            num_workers=count,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout if count else 0,
            multiprocessing_context=loader.multiprocessing_context if count else None,
            prefetch_factor=ahead if count else None,
            persistent_workers=processes.are_persistent and count > 0,
        )

    def run(self, requests: Iterator[Any]) -> Iterator[FetchResult]:
        """The result of each request, in the order of the requests."""
        if self._stock_loader is None:
            return map(self._dataset.__getitem__, requests)
        self._sampler.requests = requests
        self._iterator = iter(self._stock_loader)
        return self._iterator  # type: ignore[no-any-return]

    def close(self) -> None:
        # A forked worker holds a copy of this object, and must not end its siblings.
        if self._stock_loader is not None and self._pid == os.getpid():
            torch_private.end_workers(self._stock_loader, self._iterator)
        if self._dataset.group:
            self._dataset.group.close()
        self._iterator = None
