"""Lists and wraps the hook owners: the callbacks and the module, all of which Lightning calls for a hook."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.patching import Around, Patch, unpatched
from lightning_seeds.plugin.lightning_private.callbacks import is_a, only_reports
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, imported

MODULE = "LightningModule"


def named(trainer: Trainer) -> dict[str, Any]:
    """The callbacks and then the module, by the names that a checkpoint has for them."""
    counts: collections.Counter[str] = collections.Counter()
    found = {}
    for callback in callbacks_of(trainer):
        counts[key := str(callback.state_key)] += 1  # some callbacks give their class as the key
        found[key if counts[key] == 1 else f"{key} #{counts[key]}"] = callback
    return {**found, MODULE: trainer.lightning_module}


def has_code(trainer: Trainer, hook_owner: object, hook: str) -> bool:
    """Whether the owner implements `hook`, as opposed to inheriting Lightning's empty method."""
    core = imported(trainer, "core")
    empty = (imported(trainer, "callbacks").Callback, core.LightningModule, core.LightningDataModule)
    method = unpatched(hook_owner, hook)
    function = getattr(method, "__func__", method)
    return callable(function) and not any(function is getattr(base, hook, None) for base in empty)


def acting(trainer: Trainer, hook: str, *, savers: bool = True) -> dict[str, Any]:
    """By name, the owners whose `hook` may change the course of the run.

    Callbacks that only report, such as progress bars, are left out. So are `Checkpoint` callbacks if `savers`
    is False.
    """
    return {
        name: hook_owner
        for name, hook_owner in named(trainer).items()
        if has_code(trainer, hook_owner, hook) and not only_reports(trainer, hook_owner)
        if savers or not is_a(trainer, hook_owner, "Checkpoint")
    }


@contextlib.contextmanager
def wrapped(hook: str, arounds: list[tuple[Any, Around]]) -> Iterator[None]:
    """Within this block, `hook` of each listed owner is wrapped by the function that is paired with it."""
    with contextlib.ExitStack() as patches:
        for hook_owner, around in arounds:
            if callable(getattr(hook_owner, hook)):
                patches.enter_context(Patch(hook_owner, hook, around))
        yield


def mute(run: Callable[[], Any], *args: Any) -> None:
    """A wrapper that skips the call."""
