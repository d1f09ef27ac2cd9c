"""What a short run puts into the user's Trainer: a logger that records nothing, and a worker count."""

from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import pytorch_lightning
from lightning.pytorch.loggers.logger import DummyLogger
from torch.utils.data import DataLoader


class SilentLogger(DummyLogger, pytorch_lightning.loggers.Logger):  # type: ignore[misc]
    """Accepts any call, whichever logger the user's code was written for. Its folders are all `folder`."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    log_dir = root_dir = save_dir

    @property
    def experiment(self) -> Any:
        """Lightning's own dummy accepts no nested call, such as `experiment.config.update(...)`."""
        return MagicMock(dir=self.save_dir, log_dir=self.save_dir)

    def __reduce__(self) -> Any:
        """The base class answers to any name, `__setstate__` too, so a plain pickle would lose the folder."""
        return type(self), (self._folder,)


def set_workers(loader: DataLoader[Any], count: int) -> None:
    """Give `loader` so many workers, and drop the options that torch refuses without any."""
    vars(loader).update(num_workers=count, prefetch_factor=(loader.prefetch_factor or 2) if count else None)
    if not count:
        vars(loader).update(persistent_workers=False, timeout=0)
        loader.multiprocessing_context = None
