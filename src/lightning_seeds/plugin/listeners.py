"""Steps in between the calls that Lightning makes of one hook, to finish what a checkpoint has cut."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.errors import note
from lightning_seeds.plugin.loops.callbacks import is_a, is_onlooker
from lightning_seeds.plugin.loops.moments import Moment, listeners
from lightning_seeds.plugin.loops.trainer import imported
from lightning_seeds.plugin.patches import Around, Patch, unpatched


def has_code(trainer: Trainer, listener: Any, hook: str) -> bool:
    core = imported(trainer, "core")
    empty = (imported(trainer, "callbacks").Callback, core.LightningModule, core.LightningDataModule)
    method = unpatched(listener, hook)
    function = getattr(method, "__func__", method)
    return callable(function) and not any(function is getattr(base, hook, None) for base in empty)


def acting(trainer: Trainer, hook: str, *, savers: bool = True) -> dict[str, Any]:
    """The listeners whose `hook` may bear on the run. Those that only write checkpoints count if `savers`."""
    return {
        name: listener
        for name, listener in listeners(trainer, hook).items()
        if has_code(trainer, listener, hook) and not is_onlooker(trainer, listener)
        if savers or not is_a(trainer, listener, "Checkpoint")
    }


def still_due(trainer: Trainer, moment: Moment, *, savers: bool = True) -> list[str]:
    return [name for name in acting(trainer, moment.hook, savers=savers) if name not in moment.heard]


@contextlib.contextmanager
def wrapped(hook: str, arounds: list[tuple[Any, Around]]) -> Iterator[None]:
    patches = [
        Patch(listener, hook, around) for listener, around in arounds if callable(getattr(listener, hook))
    ]
    try:
        yield
    finally:
        for patch in reversed(patches):
            patch.undo()


def mute(run: Callable[[], Any], *args: Any) -> None:
    pass


def unfinished(name: str, hook: str, why: str) -> str:
    text = (
        f"The checkpoint was saved before {name}.{hook}, and a call of that now {why}. If it changes "
        "weights or other state, this run misses that once. Let it cope without what earlier hooks and "
        "steps collect, or resume from a checkpoint saved in another hook."
    )
    return note(text, f"{name}.{hook} was not finished")


def finishing(
    trainer: Trainer, hook: str, due: Collection[str], warn: Callable[[str], None], *, onlookers: bool
) -> contextlib.AbstractContextManager[None]:
    """Within this, only `due` get `hook`, and progress bars and their like if `onlookers`.

    The call comes without those that led up to it, and stock Lightning would not make it at all. So an error
    in it ends nothing.
    """

    def guarded(name: str, run: Callable[[], Any], *args: Any) -> None:
        try:
            run()
        except Exception as error:
            warn(unfinished(name, hook, f"raised {error!r}"))

    arounds: list[tuple[Any, Around]] = [
        (listener, functools.partial(guarded, name) if name in due else mute)
        for name, listener in listeners(trainer, hook).items()
        if not (onlookers and is_onlooker(trainer, listener))
    ]
    return wrapped(hook, arounds)


def at_moment(
    trainer: Trainer, moment: Moment, action: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    """Within this, `action` runs whenever the calls of the moment's hook get past those who had heard it."""

    def before(run: Callable[[], Any], *args: Any) -> Any:
        action()
        return run()

    def after(run: Callable[[], Any], *args: Any) -> Any:
        result = run()
        action()
        return result

    named = listeners(trainer, moment.hook)
    heard = [listener for name, listener in named.items() if name in moment.heard]
    return wrapped(moment.hook, [(heard[-1], after) if heard else (next(iter(named.values())), before)])
