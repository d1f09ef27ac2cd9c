"""Who gets a batch's hooks for each logical rank, and who once.

On real ranks each process has a call. One that does not look at the batch does the same in all of them, as
an average of the weights does, so a device must make it once.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.lightning_private.trainer import package_of
from lightning_seeds.plugin.options import ReportingCallback
from lightning_seeds.plugin.patching import unpatched

START, ZERO_GRAD, END = "on_train_batch_start", "on_before_zero_grad", "on_train_batch_end"


def _is_lightnings(trainer: Trainer, method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith(f"{package_of(trainer)}.")


@functools.lru_cache(maxsize=256)
def _loaded_names(code: CodeType) -> set[str]:
    """The variables that `code` reads, other than to pass them to the same hook of `super()`."""
    names, follows_super, is_passing = set(code.co_cellvars), False, False
    for step in dis.get_instructions(code):
        if "LOAD_FAST" in step.opname and not is_passing:
            names.update(step.argval if isinstance(step.argval, tuple) else (step.argval,))
        elif step.opname.startswith("LOAD_") and step.argval == END:
            is_passing, follows_super = follows_super, False
        elif step.opname.startswith("CALL"):
            is_passing = False
        follows_super |= step.argval == "super"
    return names


def _reads_batch(method: Any, *, is_module: bool) -> bool:
    """Whether this `on_train_batch_end` uses its outputs or its batch. If that cannot be told, it does."""
    if (code := getattr(inspect.unwrap(getattr(method, "__func__", method)), "__code__", None)) is None:
        return True
    data = object()
    given = inspect.signature(method).bind(*(() if is_module else (None, None)), data, data, None).arguments
    holders = {name for name, value in given.items() if data in (value if type(value) is tuple else (value,))}
    return bool(holders & _loaded_names(code))


def _bodies(hook_owner: Any) -> Iterator[Any]:
    """Its `END`, and those of its base classes that this may reach through `super()`."""
    method = unpatched(hook_owner, END)
    for base in (base for base in type(hook_owner).__mro__ if END in vars(base)):
        yield method
        if "super" not in getattr(getattr(inspect.unwrap(method), "__code__", None), "co_names", ()):
            return
        method = getattr(super(base, hook_owner), END, None)


def batch_readers(trainer: Trainer) -> dict[str, Any]:
    """The listeners, by name, that are to get `END` for each logical rank."""
    return {
        name: hook_owner
        for name, hook_owner in hook_owners.named(trainer).items()
        if not isinstance(hook_owner, ReportingCallback)
        if any(
            not _is_lightnings(trainer, body) and _reads_batch(body, is_module=name == hook_owners.MODULE)
            for body in _bodies(hook_owner)
        )
    }


def further_starts(trainer: Trainer) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes a context for `START` in a further turn. Lightning's own callbacks only log and count there."""
    muted = [
        (hook_owner, hook_owners.mute)
        for hook_owner in hook_owners.named(trainer).values()
        if hook_owners.has_code(trainer, hook_owner, START)
        and _is_lightnings(trainer, unpatched(hook_owner, START))
    ]
    return lambda: hook_owners.wrapped(START, list(muted))


def kept_by_step(module: Any, before: dict[str, Any]) -> dict[str, Any]:
    """The attributes that a turn has set, as `self.last_logits = logits` does for a callback."""
    return {name: value for name, value in vars(module).items() if value is not before.get(name)}


@contextlib.contextmanager
def as_kept(module: Any, kept: dict[str, Any], last: dict[str, Any]) -> Iterator[None]:
    """Show what one turn has kept in place of what the last one has, unless a hook has changed that."""
    own = vars(module)
    shown = [name for name in kept.keys() & last.keys() if own.get(name) is last[name]]
    own.update({name: kept[name] for name in shown})
    try:
        yield
    finally:
        own.update({name: last[name] for name in shown if own.get(name) is kept[name]})


def runs_once(name: str) -> str:
    return (
        f"{name}.{END} takes the batch or the outputs, and changes what a checkpoint holds. So that it does "
        "not do so several times, a device calls it for its first logical rank alone. If it must see every "
        "batch, move that part into training_step."
    )
