"""The public `TraceCallback`. It opens a `Recording` for each `fit`, and passes Lightning's hooks to it."""

import os
from pathlib import Path
from typing import Any

import lightning.pytorch
import pytorch_lightning
import torch

from lightning_seeds.errors import SeedError, check_count
from lightning_seeds.plugin.options import ReportingCallback
from lightning_seeds.tools.trace.recording import Recording

# A checkpoint has the run's name under this key. Of a callback's state, Lightning would warn in a resume
# without the callback.
_RUN_KEY = "lightning_seeds_trace"


class TraceCallback(ReportingCallback, lightning.pytorch.Callback, pytorch_lightning.Callback):  # type: ignore[misc]
    """Records digests of each optimizer step, so that `diff` can say where two runs differ, and why.

    It needs no SeedCallback, and changes no draw. Give each run a folder of its own. A resume goes on in its
    run's folder, and a new run takes the place of the one that was there. A folder that another run is still
    recording in is refused, and so is a resume into another run's folder.

        L.Trainer(callbacks=[SeedCallback(), TraceCallback("traces/a")]).fit(model, datamodule=data)

    Args:
        folder: Gets a text file for each rank.
        data_every: Digest the samples' values only at every so many steps. Their indices are always recorded.
        weights_every: The same for the weights.
    """

    _run: str | None = None  # This names the run that the next `fit` may go on with.

    def __init__(
        self, folder: str | os.PathLike[str], *, data_every: int = 1, weights_every: int = 1
    ) -> None:
        if not isinstance(folder, (str, os.PathLike)) or "://" in str(folder):
            raise SeedError(
                f"The folder of TraceCallback is {folder!r}. Pass a local path, such as 'traces/a'."
            )
        check_count("data_every", data_every, 1)
        check_count("weights_every", weights_every, 1)
        self.folder, self._every = Path(folder).expanduser(), {"data": data_every, "weights": weights_every}
        self._recording: Recording | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._close()
            self._recording = Recording(trainer, self, self.folder, self._every)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[_RUN_KEY] = self._run

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._recording:
            self._run = checkpoint.get(_RUN_KEY)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._recording:
            self._run = self._recording.begin_training(self._run)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._recording:
            self._recording.end_training()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._recording:
            self._recording.begin_epoch()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._recording:
            self._recording.begin_step()

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: torch.Tensor) -> None:
        if self._recording:
            self._recording.before_backward(loss)

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        if self._recording:
            self._recording.after_backward()

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._recording:
            self._recording.end_step(batch)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._recording:
            self._recording.leave_step()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._recording:
            self._recording.end()

    def _close(self) -> None:
        if self._recording:
            self._recording.undo.close()
        self._recording = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if self._recording:
            self._recording.fail()
        self._close()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._close()
