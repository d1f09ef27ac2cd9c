"""Gathers the ranks' parts of a checkpoint through the process group's key-value store.

A collective operation would hang if only some ranks are saving, as under `if trainer.is_global_zero`. With
the store, a rank can give up waiting and save what it has.
"""

import contextlib
import pickle
import time
import uuid
from typing import Any, TypeVar

from lightning.pytorch import Trainer

from lightning_seeds.loading.loader import process_layout
from lightning_seeds.loading.torch_private import default_store
from lightning_seeds.plugin import distributed

T = TypeVar("T")

# A rank waits this many seconds for the others. Once some have failed to come, they will probably miss the
# next save too, so it waits less.
_PATIENCE = 10.0
_PATIENCE_AFTER_A_MISS = 1.0
_PIECE = 2**22  # Values are cut into pieces of this many bytes, since the store takes none above 8 MiB.


class StoreGather:
    """A gather with a timeout. All ranks must create it together, to agree on a prefix for its keys."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self.name = trainer, distributed.gather(trainer, f"lightning_seeds/{uuid.uuid4()}")[0]
        self._patience, self._tag, self._posted = _PATIENCE, "", set[str]()

    def _post(self, key: str, value: object) -> None:
        data = pickle.dumps(value)
        pieces = {f"{key}/{n}": data[at : at + _PIECE] for n, at in enumerate(range(0, len(data), _PIECE))}
        for name, piece in {**pieces, key: str(len(pieces))}.items():
            default_store().set(name, piece)
            self._posted.add(name)

    def _wait(self, keys: list[str]) -> dict[str, Any]:
        """Wait for `keys`, and return the values of those that were posted in time."""
        store, deadline = default_store(), time.monotonic() + self._patience
        while not (is_whole := store.check(keys)) and time.monotonic() < deadline:
            time.sleep(0.002)
        self._patience = _PATIENCE if is_whole else _PATIENCE_AFTER_A_MISS
        counts = {key: int(store.get(key)) for key in keys if is_whole or store.check([key])}
        return {k: pickle.loads(b"".join(store.get(f"{k}/{n}") for n in range(counts[k]))) for k in counts}

    def gather(self, tag: str, value: T) -> dict[int, T]:
        """The values, by rank, of the ranks that call this with the same `tag` at about the same time."""
        rank, size = process_layout()
        if size > 1 and self._trainer.world_size > 1:
            with contextlib.suppress(RuntimeError):  # The process that holds the store may have died.
                return self._exchange(f"{self.name}/{tag}", value, rank, size) or {rank: value}
        return {self._trainer.global_rank: value}

    def _exchange(self, tag: str, value: T, rank: int, size: int) -> dict[int, T] | None:
        """Rank 0 collects the values and posts the result, so that all ranks get the same one."""
        # The keys of an earlier save are deleted only now, since other ranks may have been reading them.
        while self._posted and tag != self._tag:
            default_store().delete_key(self._posted.pop())
        self._tag = tag
        if rank:
            self._post(f"{tag}/{rank}", value)
            return self._wait([f"{tag}/all"]).get(f"{tag}/all")
        found = self._wait([f"{tag}/{other}" for other in range(1, size)])
        everyone = {0: value} | {int(key.rpartition("/")[2]): theirs for key, theirs in found.items()}
        self._post(f"{tag}/all", everyone)
        return everyone
