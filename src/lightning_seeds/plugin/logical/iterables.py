"""Connects a run's iterable datasets to its checkpoint and to the other devices.

Their batches depend on the number of workers, so a resumed loader inherits the number that the checkpoint has
saved. Under logical ranks, the devices must also pass batches to each other when one rank's shard ends early.
"""

import contextlib

from lightning.pytorch import Trainer

from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.iterable.rebalancing import Alone, Devices
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.state.format import LogicalWorkers
from lightning_seeds.plugin.lightning_private.trainer import is_in_hook
from lightning_seeds.plugin.logical import sharded_twice
from lightning_seeds.plugin.logical.device_group import DeviceGroup
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.resume.state import RunState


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
