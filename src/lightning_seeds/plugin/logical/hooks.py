"""Who gets a batch's hooks for each logical rank, and who once.

On real ranks each process has a call. One that does not look at the batch does the same in all of them, as
an average of the weights does, so a device must make it once.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.plugin import listeners
from lightning_seeds.plugin.loops import moments
from lightning_seeds.plugin.loops.trainer import package_of
from lightning_seeds.plugin.options import Onlooker
from lightning_seeds.plugin.patches import unpatched

START, END = "on_train_batch_start", "on_train_batch_end"


def _is_lightnings(trainer: Trainer, method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith(f"{package_of(trainer)}.")


@functools.lru_cache(maxsize=256)
def _loaded_names(code: CodeType) -> set[str]:
    loads = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    names = {name for load in loads for name in (load if isinstance(load, tuple) else (load,))}
    return names | set(code.co_cellvars)


def _reads_batch(method: Any, *, is_module: bool) -> bool:
    """Whether this `on_train_batch_end` uses its outputs or its batch. If that cannot be told, it does."""
    if (code := getattr(inspect.unwrap(getattr(method, "__func__", method)), "__code__", None)) is None:
        return True
    data = object()
    given = inspect.signature(method).bind(*(() if is_module else (None, None)), data, data, None).arguments
    holders = {name for name, value in given.items() if data in (value if type(value) is tuple else (value,))}
    return bool(holders & _loaded_names(code))


def batch_readers(trainer: Trainer) -> dict[str, Any]:
    """The listeners, by name, that are to get `END` for each logical rank."""
    return {
        name: listener
        for name, listener in moments.listeners(trainer).items()
        if not (isinstance(listener, Onlooker) or _is_lightnings(trainer, unpatched(listener, END)))
        if _reads_batch(unpatched(listener, END), is_module=name == moments.MODULE)
    }


def further_starts(trainer: Trainer) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Makes a context for `START` in a further turn. Lightning's own callbacks only log and count there."""
    muted = [
        (listener, listeners.mute)
        for listener in moments.listeners(trainer).values()
        if listeners.has_code(trainer, listener, START)
        and _is_lightnings(trainer, unpatched(listener, START))
    ]
    return lambda: listeners.wrapped(START, list(muted))


def runs_once(name: str) -> str:
    return (
        f"{name}.{END} takes the batch or the outputs, and changes what a checkpoint holds. So that it does "
        "not do so several times, a device calls it for its first logical rank alone. If it must see every "
        "batch, move that part into training_step."
    )
