"""What a run does for its iterable datasets, so that they give the same on any layout."""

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
    """For one call of the Trainer."""

    def __init__(self, trainer: Trainer, layout: Layout) -> None:
        self._trainer, self._layout = trainer, layout
        self._links: dict[str, DeviceGroup] = {}
        self._saved: dict[tuple[str, str], LogicalWorkers] = {}  # by stage and name, from the checkpoint
        self._is_within_epoch = False

    def resume(self, saved: Mapping[tuple[str, str], LogicalWorkers], *, is_within_epoch: bool) -> None:
        self._saved, self._is_within_epoch = dict(saved), is_within_epoch

    def saved(self, stage: str) -> dict[str, LogicalWorkers]:
        """What the checkpoint has passed on, for loaders that may not have been built yet."""
        return {name: workers for (own, name), workers in self._saved.items() if own == stage}

    def inherit(self, reader: Reader) -> None:
        """A loader that is reloaded later inherits too, if the first one in its place had to."""
        key = reader.loader_id.stage, reader.loader_id.name
        if saved := self._saved.pop(key, None):
            reader.inherit(saved, is_within_epoch=self._is_within_epoch)
            if (workers := reader.workers) and workers.is_inherited:
                self._saved[key] = workers

    def prepare(self, driver: LoaderDriver) -> None:
        """All devices must call it, for each new loader."""
        reader, trainer = driver.reader, self._trainer
        stage = driver.loader_id.stage
        self.inherit(reader)
        if not reader.is_sharded:
            return
        devices: Devices = Alone()
        if self._layout.devices > 1:
            devices = self._links[stage] = self._links.get(stage) or DeviceGroup(trainer, self._layout)
            sharded_twice.check(trainer, reader)
        # A hook that looks at the data may well do so on one device.
        driver.devices, driver.is_peeking = devices, lambda: is_in_hook(trainer)

    def evaluating(self, stage: str, *, is_first: bool) -> contextlib.AbstractContextManager[None]:
        """Around each step."""
        return (
            link.watching_step("validation_step" if stage == "val" else f"{stage}_step", is_first=is_first)
            if (link := self._links.get(stage))
            else contextlib.nullcontext()
        )

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()
