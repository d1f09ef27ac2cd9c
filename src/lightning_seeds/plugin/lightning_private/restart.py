"""Shows a resume to the user's hooks as Lightning would, and hides it from Lightning's own restart logic.

Lightning sets a `restarting` flag on each loop that it has restored. While the flag is set, the loops skip or
repeat hooks, in ways that differ by version and by kind of checkpoint. We set the counters ourselves, so the
flags must be off wherever Lightning reads them. But users' hooks read them too, so they are on wherever a
hook would see them on in stock Lightning.
"""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.patching import Patch


def _forget_stage(*loops: Any) -> None:
    """Clear the loops' record of where the checkpoint was saved, by which they decide what to skip."""
    for loop in loops:
        if reset := getattr(loop, "reset_restart_stage", None):  # Lightning has this since version 2.5.
            reset()


class Restart:
    """Sets the flags during the first epoch of a resumed `fit`. Create it once the loops are restored."""

    def __init__(self, trainer: Trainer) -> None:
        self._connector, self._fit = trainer._logger_connector, trainer.fit_loop
        self._epoch = self._fit.epoch_loop
        self._was_restarting = self._epoch._restarting
        self._patches: dict[str, Patch] = {}
        self._fit._loaded_from_state_dict = False  # type: ignore[attr-defined,unused-ignore]

    def run_although_done(self, *, with_epoch: bool) -> None:
        """Replaces the fit loop's `run`, which returns at once if the checkpoint is of the last step.

        This calls the loop's start and end hooks, and opens one epoch between them if `with_epoch` is set.
        """
        fit = self._fit
        fit.reset()
        fit.on_run_start()
        while with_epoch or not fit.done:
            with_epoch = False
            fit.on_advance_start()
            fit.advance()
            fit.on_advance_end()
        fit._restarting = False
        fit.on_run_end()

    def before_start_hooks(self) -> None:
        _forget_stage(self._fit)

    def _once_before(self, method: str, action: Callable[[], None]) -> None:
        """Run `action` before the next call of this method of the logger connector.

        Lightning calls those methods between its own reading of a flag and the hooks, so a flag can be
        switched there.
        """

        def around(run: Callable[[], Any], *args: Any) -> Any:
            self._patches.pop(method).undo()
            action()
            return run()

        self._patches[method] = Patch(self._connector, method, around)

    def after_start_hooks(self) -> None:
        """Turn the epoch loop's flag off while Lightning reads it, and on again for the first step's hooks.

        The fit loop's flag stays on, since Lightning does not read it again until after the end hooks.
        """
        self._epoch._restarting = self._epoch.val_loop._restarting = False
        _forget_stage(self._epoch, self._epoch.val_loop)
        self._once_before("on_batch_start", self._show_in_first_step)

    def _show_in_first_step(self) -> None:
        self._epoch._restarting = self._was_restarting and self._connector.trainer.training

    def after_step(self) -> None:
        self._epoch._restarting = False

    def before_end_hooks(self) -> None:
        """Have the fit loop's flag turned off after the end hooks, just before Lightning reads it."""
        self._once_before("on_epoch_end", lambda: setattr(self._fit, "_restarting", False))

    def undo(self) -> None:
        """Turn all flags off, and remove any patch that is still waiting."""
        self._fit._restarting = self._epoch._restarting = self._epoch.val_loop._restarting = False
        while self._patches:
            self._patches.popitem()[1].undo()
