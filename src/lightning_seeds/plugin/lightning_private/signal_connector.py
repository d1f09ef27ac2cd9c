"""Intercepts Lightning's signal handlers and the checkpoint that they save, for `resume/signals.py`."""

from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.patching import Patch, unpatched
from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.lightning_private.trainer import imported

_REQUEUE, _SIGTERM = "_slurm_sigusr_handler_fn", "_sigterm_notifier_fn"


def lead_to_checkpoint(trainer: Trainer) -> bool:
    """Whether a signal can lead to a checkpoint.

    That is so if SLURM's signal requeues the job, or if a callback may save in `on_exception`, which
    Lightning calls after SIGTERM.
    """
    environment = trainer._accelerator_connector.cluster_environment
    is_slurm = isinstance(environment, imported(trainer, "plugins.environments").SLURMEnvironment)
    savers = hook_owners.acting(trainer, "on_exception").values()
    return (is_slurm and vars(environment)["auto_requeue"]) or any(
        getattr(callback, "save_on_exception", True) for callback in savers
    )


def intercept(trainer: Trainer, receive: Callable[[str, int], None]) -> list[Patch]:
    """Make Lightning's two handlers do nothing but call `receive` with their name and the signal's number.

    Call it before Lightning registers the handlers.
    """

    def patch(name: str) -> Patch:
        return Patch(trainer._signal_connector, name, lambda run, number, frame: receive(name, int(number)))

    return [patch(_REQUEUE), patch(_SIGTERM)]


def handle(trainer: Trainer, requests: Mapping[str, int]) -> None:
    """Do now what Lightning's handlers would have done for the signals that `intercept` has held back."""
    connector = trainer._signal_connector
    if _REQUEUE in requests:
        unpatched(connector, _REQUEUE)(requests[_REQUEUE], None)
    if _SIGTERM in requests:
        connector.received_sigterm = True
        raise imported(trainer, "utilities.exceptions").SIGTERMException


def has_saving_hook(trainer: Trainer) -> bool:
    """Whether there is an `on_save_checkpoint` that is neither Lightning's nor ours."""
    hooks = (each.on_save_checkpoint for each in hook_owners.acting(trainer, "on_save_checkpoint").values())
    home = imported(trainer, "callbacks").__name__
    return not all(str(getattr(hook, "__module__", "")).startswith(home) for hook in hooks)


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(False)


def substitute_checkpoint(trainer: Trainer, checkpoint: dict[str, Any]) -> Patch:
    """Make `save_checkpoint` write `checkpoint` until the patch is undone, unless it saves only weights."""

    def dump(run: Callable[[], Any], weights_only: bool | None = None) -> Any:
        return run() if weights_only else dict(checkpoint)

    return Patch(trainer._checkpoint_connector, "dump_checkpoint", dump)
