"""Runs a fetcher in a stock DataLoader's worker processes. Keys travel with the requests."""

import contextlib
import io
import os
import pickle
import random
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lightning_seeds.generators import registry
from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.search import GLOBALS
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.fetcher import Fetcher, FetchResult
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.sequences import unchanged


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


class _Carrier(Dataset[FetchResult]):
    """All of the user's objects in one pickle, so that what they share stays shared."""

    def __init__(
        self, fetcher: Fetcher, init: Callable[[int], None] | None, first: tuple[int, int], parent: int
    ) -> None:
        self.fetcher, self.init, self.first, self.parent = fetcher, init, first, parent

    def __getitem__(self, request: Any) -> FetchResult:
        return self.fetcher.fetch(request)

    def __reduce__(self) -> Any:
        adapters = []
        for adapter in registry.registered():
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                adapters.append(pickle.dumps(adapter))
        buffer = io.BytesIO()
        pickler: Any = ForkingPickler(buffer)
        pickler.dispatch_table.update({np.random.RandomState: _reduce, random.Random: _reduce})
        pickler.dump((self.fetcher, self.init, self.first, self.parent))
        return _unpack, (adapters, buffer.getvalue())


def renew_worker_seed(settings: Settings, loader_id: LoaderId, epoch: int, cycle: int) -> int:
    """Set `get_worker_info().seed`. As in torch, `seed - id` is equal in the workers of one loader."""
    info = get_worker_info()
    assert info
    seed = (
        settings.root("augment").child("worker_info", *loader_id.key("rank", epoch, cycle)).seed(62) + info.id
    )
    object.__setattr__(info, "seed", seed)
    return seed


def _enter_worker(worker: int) -> None:
    info = get_worker_info()
    assert info and isinstance(info.dataset, _Carrier)
    carrier, fetcher = info.dataset, info.dataset.fetcher
    object.__setattr__(info, "dataset", fetcher.dataset)
    seed = renew_worker_seed(fetcher.search_context.settings, fetcher.loader_id, *carrier.first)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)
    if os.getpid() == carrier.parent:
        fetcher.search_context.notes.append(
            "Its workers are threads, which share the generators with each other and with the model, so "
            "draws depend on timing. Use worker processes, or num_workers=0."
        )

    def tree(scope: str) -> SeedTree:
        root = fetcher.search_context.settings.root("order" if scope == "shared" else "augment")
        own = (worker,) if scope == "worker" else ()
        return root.child(
            "current", "worker_init_fn", scope, *fetcher.loader_id.key(scope, *carrier.first), *own
        )

    with SeedContext("a worker_init_fn", ("worker", "rank", "shared"), tree):
        fetcher.enter_worker(worker, carrier.init)


class _Feed:
    """The sampler of the loader that runs the workers. Each pass gives it new requests."""

    def __init__(self) -> None:
        self.requests: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        return self.requests


class Workers:
    """The user's worker settings, applied to a fetcher. Request j goes to worker j modulo their number."""

    def __init__(self, loader: DataLoader[Any], fetcher: Fetcher, first: tuple[int, int]) -> None:
        self.fetcher, self.busy = fetcher, False
        self._feed, self._pid = _Feed(), os.getpid()
        self._iterator: Any = None
        # A round is taken at once, so the workers must have the whole of the next one in hand.
        ahead = (loader.prefetch_factor or 2) + (fetcher.loader_id.plays - 1) // max(1, loader.num_workers)
        self._engine: DataLoader[FetchResult] = DataLoader(
            _Carrier(fetcher, loader.worker_init_fn, first, self._pid),
            batch_size=None,
            sampler=self._feed,
            collate_fn=unchanged,
            worker_init_fn=_enter_worker,
            generator=torch.Generator(),  # or each pass would draw from the global one
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context if loader.num_workers else None,
            prefetch_factor=ahead if loader.num_workers else None,
            persistent_workers=loader.persistent_workers and loader.num_workers > 0,
        )

    def run(self, requests: Iterator[Any]) -> Iterator[FetchResult]:
        self._feed.requests = requests
        self._iterator = iter(self._engine)
        return self._iterator  # type: ignore[no-any-return]

    def close(self) -> None:
        if self._pid == os.getpid():  # a forked worker holds a copy of us
            torch_private.end_workers(self._engine, self._iterator)
        self._iterator = None
