"""Runs a fetcher in a stock DataLoader's worker processes. Keys travel with the requests."""

import contextlib
import io
import os
import pickle
import random
from collections.abc import Callable, Iterator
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

Init = Callable[[int], None] | None


def _global(name: str) -> Any:
    return GLOBALS[name]


def _torch_generator(device: str, state: bytes) -> torch.Generator:
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _reduce(generator: Any) -> Any:
    """An alias of a global generator stays an alias, as it does under fork."""
    for name, obj in GLOBALS.items():
        if generator is obj:
            return _global, (name,)
    if isinstance(generator, torch.Generator):
        return _torch_generator, (str(generator.device), generator.get_state().numpy().tobytes())
    return generator.__reduce__()


# torch would send the state as a shared tensor, which is freed before a spawned process reads it.
ForkingPickler.register(torch.Generator, _reduce)


def _unpack(adapters: list[bytes], payload: bytes) -> "_Carrier":
    for adapter in adapters:
        registry.install(pickle.loads(adapter))
    return _Carrier(*pickle.loads(payload))


class WorkerGroup(Protocol):
    """Runs logical workers in place of the fetcher, which it copies."""

    def serve(self, original: Any, init: Init, first: tuple[int, int], request: Any) -> FetchResult: ...

    def close(self) -> None: ...


class Processes(NamedTuple):
    """What runs a loader's fetcher."""

    size: int = 0
    are_persistent: bool = False
    prefetch: int = 2
    host: WorkerGroup | None = None


class _Carrier(Dataset[FetchResult]):
    """All of the user's objects in one pickle, so that what they share stays shared."""

    def __init__(
        self, fetcher: Fetcher, init: Init, first: tuple[int, int], parent: int, host: WorkerGroup | None
    ) -> None:
        self.fetcher, self.init, self.first, self.parent, self.host = fetcher, init, first, parent, host

    def __getitem__(self, request: Any) -> FetchResult:
        if self.host:
            return self.host.serve(self.fetcher, self.init, self.first, request)
        return self.fetcher.fetch(request)

    def __reduce__(self) -> Any:
        adapters = []
        for adapter in registry.registered():
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                adapters.append(pickle.dumps(adapter))
        buffer = io.BytesIO()
        pickler: Any = ForkingPickler(buffer)
        pickler.dispatch_table.update({np.random.RandomState: _reduce, random.Random: _reduce})
        pickler.dump((self.fetcher, self.init, self.first, self.parent, self.host))
        return _unpack, (adapters, buffer.getvalue())


def renew_worker_seed(fetcher: Fetcher, epoch: int, cycle: int) -> int:
    """Set `get_worker_info().seed`. As in torch, `seed - id` is equal in all the workers that it counts."""
    info = get_worker_info()
    assert info
    key = fetcher.loader_id.key("shared" if fetcher.is_sharded else "rank", epoch, cycle)
    seed = fetcher.search_context.settings.root("augment").child("worker_info", *key).seed(62) + info.id
    object.__setattr__(info, "seed", seed)
    return seed


def enter_worker(fetcher: Fetcher, init: Init, first: tuple[int, int], worker: int) -> None:
    """Do what torch does at the start of a worker. `first` is the epoch and the cycle of its first pass."""
    seed = renew_worker_seed(fetcher, *first)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)

    def tree(scope: str) -> SeedTree:
        root = fetcher.search_context.settings.root("order" if scope == "shared" else "augment")
        own = (worker,) if scope == "worker" else ()
        return root.child("current", "worker_init_fn", scope, *fetcher.loader_id.key(scope, *first), *own)

    with SeedContext("a worker_init_fn", ("worker", "rank", "shared"), tree):
        fetcher.enter_worker(worker, init)


def _enter_process(worker: int) -> None:
    info = get_worker_info()
    assert info and isinstance(info.dataset, _Carrier)
    carrier, fetcher = info.dataset, info.dataset.fetcher
    object.__setattr__(info, "dataset", fetcher.dataset)
    if os.getpid() == carrier.parent:
        fetcher.search_context.warnings.append(
            "Its workers are threads, which share the generators with each other and with the model, so "
            "draws depend on timing. Use worker processes, or num_workers=0."
        )
    fetcher.enter_process()
    if not carrier.host:
        enter_worker(fetcher, carrier.init, carrier.first, worker)


class _Feed:
    """The sampler of the loader that runs the workers. Each pass gives it new requests."""

    def __init__(self) -> None:
        self.requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests


class Workers:
    """The user's worker settings, applied to a fetcher. Request j goes to process j modulo their number.

    `loader` is None for a dataset that is iterated with no DataLoader.
    """

    def __init__(
        self, loader: DataLoader[Any] | None, fetcher: Fetcher, first: tuple[int, int], processes: Processes
    ) -> None:
        self.fetcher, self.busy = fetcher, False
        self._feed, self._pid, count = _Feed(), os.getpid(), processes.size
        init = None if loader is None else loader.worker_init_fn
        self._carrier = _Carrier(fetcher, init, first, self._pid, processes.host)
        self._iterator: Any = None
        self._engine: DataLoader[FetchResult] | None = None
        if loader is None or not (count or loader.pin_memory):
            return
        # A round is taken at once, so the workers must have the whole of the next one in hand.
        ahead = processes.prefetch + (fetcher.loader_id.ranks_per_device - 1) // max(1, count)
        self._engine = DataLoader(
            self._carrier,
            batch_size=None,
            sampler=self._feed,
            collate_fn=unchanged,
            worker_init_fn=_enter_process,
            generator=torch.Generator(),  # or each pass would draw from the global one
            num_workers=count,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout if count else 0,
            multiprocessing_context=loader.multiprocessing_context if count else None,
            prefetch_factor=ahead if count else None,
            persistent_workers=processes.are_persistent and count > 0,
        )

    def run(self, requests: Iterator[Any]) -> Iterator[FetchResult]:
        if self._engine is None:
            return map(self._carrier.__getitem__, requests)
        self._feed.requests = requests
        self._iterator = iter(self._engine)
        return self._iterator  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._engine is not None and self._pid == os.getpid():  # a forked worker holds a copy of us
            torch_private.end_workers(self._engine, self._iterator)
        if self._carrier.host:
            self._carrier.host.close()
        self._iterator = None
