"""Connects a run's iterable datasets to its checkpoint and to the other devices.

Their batches depend on the number of workers, so a resumed loader inherits the number that the checkpoint has
saved. Under logical ranks, the devices must also pass batches to each other when one rank's shard ends early.
`loading/iterable/rebalancing.py` decides what moves, and `DeviceGroup` does the sending.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.iterable.rebalancing import Alone, Devices
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.state.format import LogicalWorkers
from lightning_seeds.loading.torch_private import collectives_so_far
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private import strategies
from lightning_seeds.plugin.lightning_private.trainer import is_in_hook
from lightning_seeds.plugin.logical import sharded_twice
from lightning_seeds.plugin.logical.exchanges import Exchanges
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.resume.state import RunState


class DeviceGroup:
    """Lets the devices read one stage's sharded iterable datasets together, as their `Devices`.

    The shards of logical ranks may differ in length. So the devices tell each other what they have left, and
    pass batches to ranks that have run out. All devices must create it at the same point.

    It has a gloo process group of its own, so that it waits for no GPU and does not mix with the model's
    collective operations.
    """

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        self.count, self._trainer, self._size = layout.devices, trainer, layout.size
        self._group: Any = dist.new_group(backend="gloo", timeout=strategies.timeout(trainer))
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
        trainer, exchanges = self._trainer, Exchanges(lambda: collectives_so_far(apart=self._group))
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


class Iterables:
    """Serves the iterable datasets of one call of the Trainer."""

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        self._trainer, self._layout = trainer, layout
        self._groups: dict[str, DeviceGroup] = {}
        # These are the checkpoint's logical workers, by stage and loader name.
        self._saved: dict[tuple[str, str], LogicalWorkers] = {}
        self._is_within_epoch = False

    def resume(self, state: RunState, readers: list[Reader]) -> None:
        """Take a checkpoint's numbers of workers, for `readers` and for loaders that are built later."""
        self._saved, self._is_within_epoch = state.workers(), state.position.is_within_epoch
        for reader in readers:
            self._inherit(reader)

    def val_workers(self, readers: list[Reader]) -> dict[str, LogicalWorkers]:
        """For a checkpoint, the logical workers of validation's `readers`, by the loader's name.

        The earlier checkpoint's entries are passed on for loaders that have not been built yet.
        """
        saved = {name: workers for (stage, name), workers in self._saved.items() if stage == "val"}
        return saved | {r.loader_id.name: workers for r in readers if (workers := r.workers)}

    def _inherit(self, reader: Reader) -> None:
        """Give a reader the logical workers that the checkpoint has saved for it.

        If they differ from its own, the entry is kept, so that a loader that is reloaded later gets them too.
        """
        key = reader.loader_id.stage, reader.loader_id.name
        if saved := self._saved.pop(key, None):
            reader.inherit(saved, is_within_epoch=self._is_within_epoch)
            if (workers := reader.workers) and workers.is_inherited:
                self._saved[key] = workers

    def prepare(self, driver: LoaderDriver) -> None:
        """Get a new loader ready. All devices must call this."""
        reader, trainer = driver.reader, self._trainer
        stage = driver.loader_id.stage
        self._inherit(reader)
        if not reader.is_sharded:
            return
        devices: Devices = Alone()
        if self._layout.devices > 1:
            devices = self._groups[stage] = self._groups.get(stage) or DeviceGroup(trainer, self._layout)
            sharded_twice.check(trainer, reader)
        # A pass that a hook starts must not wait for the other devices, since the hook may run on only one.
        driver.devices, driver.is_peeking = devices, lambda: is_in_hook(trainer)

    def evaluating(self, stage: str, *, is_first: bool) -> contextlib.AbstractContextManager[None]:
        """Wraps each evaluation step, to see whether it exchanges tensors between the devices."""
        group, step = self._groups.get(stage), "validation_step" if stage == "val" else f"{stage}_step"
        return group.watching_step(step, is_first=is_first) if group else contextlib.nullcontext()

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()
