"""Connects a run's iterable datasets to its checkpoint and to the other devices.

Their batches depend on the number of workers, so a resumed loader inherits the number that the checkpoint has
saved. Under logical ranks, the devices must also pass batches to each other when one rank's shard ends early.
"""

import contextlib
from collections.abc import Mapping

from lightning.pytorch import Trainer

from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.iterable.rebalancing import Alone, Devices
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.state.format import LogicalWorkers
from lightning_seeds.plugin.lightning_private.trainer import is_in_hook
from lightning_seeds.plugin.logical import sharded_twice
from lightning_seeds.plugin.logical.device_group import DeviceGroup
from lightning_seeds.plugin.logical.layout import Layout


class Iterables:
    """Serves the iterable datasets of one call of the Trainer."""

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        self._trainer, self._layout = trainer, layout
        self._groups: dict[str, DeviceGroup] = {}
        # These are the checkpoint's logical workers, by stage and loader name.
        self._saved: dict[tuple[str, str], LogicalWorkers] = {}
        self._is_within_epoch = False

    def resume(self, saved: Mapping[tuple[str, str], LogicalWorkers], *, is_within_epoch: bool) -> None:
        self._saved, self._is_within_epoch = dict(saved), is_within_epoch

    def saved(self, stage: str) -> dict[str, LogicalWorkers]:
        """The checkpoint's entries for a stage. The next checkpoint needs them if its loaders are not built
        yet.
        """
        return {name: workers for (own, name), workers in self._saved.items() if own == stage}

    def inherit(self, reader: Reader) -> None:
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
        self.inherit(reader)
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
        return (
            group.watching_step("validation_step" if stage == "val" else f"{stage}_step", is_first=is_first)
            if (group := self._groups.get(stage))
            else contextlib.nullcontext()
        )

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()
