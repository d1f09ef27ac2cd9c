"""Lets the devices read a sharded iterable dataset together.

The shards of logical ranks may differ in length. So the devices tell each other what they have left, and pass
batches to ranks that have run out. `loading/iterable/rebalancing.py` decides what moves, and this module does
the sending.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private import strategies
from lightning_seeds.plugin.logical.exchanges import Exchanges
from lightning_seeds.plugin.logical.layout import Layout


class DeviceGroup:
    """Implements `Devices` for one stage. All devices must create it at the same point.

    It has a gloo process group of its own, so that it waits for no GPU and does not mix with the model's
    collective operations.
    """

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        self.count, self._trainer, self._size = layout.devices, trainer, layout.size
        self._group: Any = dist.new_group(backend="gloo")
        everyone = distributed.gather(trainer, layout.rank)
        # Tensor-parallel peers share a data-parallel rank, and each reads the dataset. A process sends to the
        # peer in the same position on each other rank.
        peer = everyone[: dist.get_rank()].count(layout.rank)
        processes: dict[int, list[int]] = {}
        for process, device in enumerate(everyone):
            processes.setdefault(device, []).append(process)
        self._device, self._processes = layout.rank, {device: own[peer] for device, own in processes.items()}
        # These say whether an evaluation's first step, or a later one, has made a collective operation.
        self._first_exchanges = self._later_exchanges = False
        self._has_later = False  # It is known what later steps do.

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group(self._group)

    @torch.inference_mode(False)
    def share(self, numbers: Mapping[int, int], failure: Exception | None = None) -> Mapping[int, int]:
        """Return the numbers of all logical ranks, given our own. A failure on one device raises on all."""
        own = [numbers.get(rank, 0) for rank in range(self._size)]
        shared = torch.tensor([*own, failure is not None], device="cpu")
        dist.all_reduce(shared, dist.ReduceOp.MAX, self._group)
        *everyone, has_failed = shared.tolist()
        if has_failed:
            causes: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(causes, failure and f"{type(failure).__name__}: {failure}", self._group)
            rank, cause = next((rank, cause) for rank, cause in enumerate(causes) if cause)
            raise failure or SeedError(f"On rank {rank}, the dataset raised {cause}")
        return dict(enumerate(everyone))

    @torch.inference_mode(False)
    def move(self, value: Any, source: int, destination: int) -> Any:
        """Send `value` from the device of the logical rank `source` to that of `destination`."""
        held = [value]
        if source % self.count == self._device:
            dist.send_object_list(held, self._processes[destination % self.count], self._group)
        else:
            dist.recv_object_list(held, self._processes[source % self.count], self._group)
        return held[0]

    def must_keep_step(self) -> bool:
        """Whether all devices must take equally many steps, because a step waits for the others.

        Later steps decide once one has been seen. A first step may exchange what no other does, such as
        pictures for a logger.
        """
        exchanges = self._later_exchanges if self._has_later else self._first_exchanges
        return exchanges or not strategies.keeps_whole_replicas(self._trainer)

    @contextlib.contextmanager
    def watching_step(self, step: str, *, is_first: bool) -> Iterator[None]:
        """Record whether an evaluation step or its hooks make a collective operation. `step` is its name."""
        trainer, exchanges = self._trainer, Exchanges(apart=self._group)
        with (
            exchanges.counting(),
            exchanges.in_method(trainer.strategy, strategies.FORWARD, is_on=False),  # DDP sends its buffers.
            exchanges.in_method(trainer.lightning_module, step),
        ):
            yield
        if is_first:
            self._first_exchanges, self._has_later = bool(exchanges.count), self._later_exchanges
        else:
            self._later_exchanges |= bool(exchanges.count)
            self._has_later = True
