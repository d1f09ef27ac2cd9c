"""Which hook Lightning is calling, and which callbacks have had it. A checkpoint can fall between two."""

import collections
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.plugin.loops.trainer import callbacks_of, imported

MODULE = "LightningModule"
CALLERS = ("_call_callback_hooks", "_call_lightning_module_hook")
_NOT_OF_THE_RUN = ("on_save_checkpoint", "on_exception")


@dataclass(frozen=True)
class Moment:
    """A point within Lightning's calls of one hook."""

    hook: str
    heard: list[str]  # the `listeners` that have had the call. One that saves a checkpoint counts
    val_batches: int = 0  # begun in the running validation
    interrupted: str | None = None  # the listener that a signal or Ctrl-C has cut short. It has not heard


def listeners(trainer: Trainer, hook: str = "") -> dict[str, Any]:
    """The callbacks and the module by name, in the order in which they get `hook`."""
    counts: collections.Counter[str] = collections.Counter()
    named = {}
    for callback in callbacks_of(trainer):
        counts[key := callback.state_key] += 1
        named[key if counts[key] == 1 else f"{key} #{counts[key]}"] = callback
    named[MODULE] = trainer.lightning_module
    if hook != "on_train_epoch_end":
        return named
    kinds = imported(trainer, "callbacks")
    return dict(
        sorted(named.items(), key=lambda item: isinstance(item[1], (kinds.EarlyStopping, kinds.Checkpoint)))
    )


def val_batches(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.val_loop.batch_progress.current.ready if trainer.validating else 0


def _is_handler(frame: FrameType) -> bool:
    """Python gives a signal's handler the frame that was running."""
    arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    return any(frame.f_locals.get(name) is frame.f_back for name in arguments) and frame.f_back is not None


def _moment_in(trainer: Trainer, frames: Iterable[FrameType], error: BaseException | None) -> Moment | None:
    """`frames` go from the innermost outwards. Reading them costs nothing until a checkpoint is saved."""
    is_sudden = error is not None and not isinstance(error, Exception)
    for frame in frames:
        is_sudden = is_sudden or _is_handler(frame)
        variables = frame.f_locals if frame.f_code.co_name in CALLERS else {}
        if variables.get("trainer") is not trainer or (hook := variables["hook_name"]) in _NOT_OF_THE_RUN:
            continue
        is_module = frame.f_code.co_name == CALLERS[1]
        current = trainer.lightning_module if is_module else variables.get("callback")
        named = listeners(trainer, hook)
        place = next((n for n, other in enumerate(named.values()) if other is current), None)
        if place is None:  # the first callback's turn has not come
            count = list(named).index(MODULE) + 1 if variables.get("monitoring_callbacks") else 0
            return Moment(hook, list(named)[:count], val_batches(trainer))
        names, is_finished = list(named), not (is_sudden or error)
        return Moment(
            hook, names[: place + is_finished], val_batches(trainer), names[place] if is_sudden else None
        )
    return None


def current_moment(trainer: Trainer) -> Moment | None:
    return _moment_in(trainer, (frame for frame, _ in traceback.walk_stack(None)), None)


def moment_of(trainer: Trainer, error: BaseException) -> Moment | None:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return _moment_in(trainer, reversed(frames), error)


def outputs_of_step(trainer: Trainer) -> Any:
    """What the running `on_train_batch_end` was given."""
    for frame, _ in traceback.walk_stack(None):
        variables = frame.f_locals if frame.f_code.co_name in CALLERS else {}
        if variables.get("trainer") is trainer and variables["hook_name"] == "on_train_batch_end":
            return variables["args"][0]
    return None


def call_hook(trainer: Trainer, hook: str, *args: Any) -> None:
    """As Lightning does, so that `self.log` works there."""
    call = imported(trainer, "trainer.call")
    call._call_callback_hooks(trainer, hook, *args)
    call._call_lightning_module_hook(trainer, hook, *args)


def on_device(trainer: Trainer, batch: Any) -> Any:
    """`batch` as a training step gets it."""
    batch = trainer.precision_plugin.convert_input(batch)
    batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
    return trainer.strategy.batch_to_device(batch, dataloader_idx=0)
