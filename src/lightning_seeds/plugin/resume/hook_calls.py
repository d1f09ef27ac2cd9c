"""Calls the hooks that lead up to a safe point, in an order that lets `Checkpoint` callbacks save there.

Lightning calls all callbacks and then the module, so a checkpoint would be saved before the module's own hook
had run. For five hooks we therefore make the calls ourselves, with `Checkpoint` callbacks last. That also
tells us which hook owners have not been called yet when some other code saves, so that a resume can call
them.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.lightning_private.callbacks import is_a, only_reports, waits_for_optimizer
from lightning_seeds.plugin.lightning_private.calls import call_one
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, imported
from lightning_seeds.plugin.resume import inexact, snapshot
from lightning_seeds.plugin.resume.state import RunState

EPOCH_START, BATCH_END, VALIDATION_END = "on_train_epoch_start", "on_train_batch_end", "on_validation_end"
EPOCH_END, TRAIN_END = "on_train_epoch_end", "on_train_end"
_OURS = frozenset({EPOCH_START, BATCH_END, VALIDATION_END, EPOCH_END, TRAIN_END})
# These hooks can be called at any point of the loop, so they say nothing about how far the run has got.
_NOT_OF_THE_RUN = frozenset({"on_save_checkpoint", "on_exception", "train_dataloader", "val_dataloader"})


class _ResumedCall(NamedTuple):
    """A hook call that a resume makes, although the steps that led up to it ran in the earlier process."""

    owners: Collection[str] | None  # The names of the hook owners to call, or None for all of them.
    is_checked: bool = False  # The call finishes a hook in which a user saved, and should change nothing.


class HookCalls:
    """Makes and follows the hook calls of one `fit`.

    `of_callbacks` and `of_module` wrap Lightning's two functions that call hooks. Their `run` argument is
    Lightning's own call.
    """

    def __init__(self, loops: Loops, warn: Callable[[str], None]) -> None:
        self._loops, self._warn = loops, warn
        self._trainer: Trainer = loops.trainer
        kinds = imported(self._trainer, "callbacks")
        # For each hook, these are the classes of callbacks that are called last, after the module.
        self._last = dict.fromkeys(_OURS, (kinds.Checkpoint,))
        # These two hooks keep the order that Lightning gives them.
        self._last |= {EPOCH_END: (kinds.EarlyStopping, kinds.Checkpoint), TRAIN_END: ()}
        self._resumed: dict[str, _ResumedCall] = {}  # Each entry applies to the next call of its hook only.
        self.before: dict[str, Callable[[], None]] = {}  # Each action runs once, before its hook's next call.
        self.unsafe: dict[str, str] = {}  # By hook, this says why a user's save in it was not a safe point.
        # We have called the module's hook of this name already, so Lightning's own call must be skipped.
        self._called: str | None = None
        self.reset()

    def reset(self) -> None:
        """Forget the calls so far. The tracker does this at the start of each part of the loop."""
        self.latest: str | None = None  # This is the latest hook of any kind that has begun.
        self.hook: str | None = None  # This is the latest of the hooks that we call ourselves.
        self.arguments: tuple[Any, ...] = ()
        self.current: Any = None  # This is the hook owner that is running, or that has raised.
        self._waiting: list[Any] = []
        self._at_save: dict[str, object] | None = None  # See `after_save`.

    def resume_hook(self, hook: str, state: RunState) -> None:
        """Mark the next call of `hook` as one that was still to come when `state` was saved.

        If the state was saved in the middle of that hook, only the remaining owners are called, and we warn
        if they change the run. States of version 1 get no such check, as their releases promised that the
        hook would be finished.
        """
        if state.position.hook == hook:
            is_checked = state.records.older is None
            self._resumed[hook] = _ResumedCall(state.position.not_yet_called or [], is_checked)
        else:
            self._resumed[hook] = _ResumedCall(None)

    def of_callbacks(self, run: functools.partial[None], trainer: Trainer, hook: str, *args: Any) -> None:
        """If `hook` is one of ours, call it for the callbacks and the module together."""
        if trainer is not self._trainer or hook in _NOT_OF_THE_RUN or self.current is not None:
            run()
            return
        self.latest = hook
        if hook in self.before:
            self.before.pop(hook)()
        if hook not in _OURS or trainer.sanity_checking:
            run()
        elif not run.keywords.get("monitoring_callbacks"):
            # At an epoch's end Lightning makes a second call, for the monitoring callbacks. It is dropped,
            # because this call includes them.
            self._call_all(hook, args)
            self._called = hook

    def of_module(self, run: Callable[[], Any], trainer: Trainer, hook: str, *args: Any) -> Any:
        """Call the module's hook, unless `of_callbacks` has just done so."""
        if trainer is self._trainer and hook not in _NOT_OF_THE_RUN and self.current is None:
            if hook == self._called:
                self._called = None
                return None
            self.latest = hook
        return run()

    def _call_all(self, hook: str, args: tuple[Any, ...]) -> None:
        trainer, last, resumed = self._trainer, self._last[hook], self._resumed.pop(hook, None)
        waiting = sorted(
            [*callbacks_of(trainer), trainer.lightning_module], key=lambda x: isinstance(x, last)
        )
        if hook == BATCH_END and self._loops.has_pending_gradients:
            waiting = [hook_owner for hook_owner in waiting if not waits_for_optimizer(trainer, hook_owner)]
        if resumed and resumed.owners is not None:
            wanted = {
                id(owner) for name, owner in hook_owners.named(trainer).items() if name in resumed.owners
            }
            # Progress bars have seen the epoch and the run begin in this process, and need to see them end.
            with_reporters = hook in (EPOCH_END, TRAIN_END)
            waiting = [x for x in waiting if id(x) in wanted or (with_reporters and only_reports(trainer, x))]
        self.hook, self.arguments, self._waiting = hook, args, waiting
        self._at_save = snapshot.fingerprints(trainer) if resumed and resumed.is_checked else None
        while waiting:
            self.current = hook_owner = waiting.pop(0)
            try:
                call_one(trainer, hook_owner, hook, *args)
            except Exception as error:
                if resumed is None:
                    raise
                # Stock Lightning would not have made this call at all, so it must not end the run.
                if not resumed.is_checked:
                    self._warn(inexact.unfinished(self._name_of(hook_owner), hook, error))
            self.current = None
        self._check_after_save(hook)

    def _name_of(self, hook_owner: object) -> str:
        return next(name for name, other in hook_owners.named(self._trainer).items() if other is hook_owner)

    def not_yet_called(self) -> list[str]:
        """The names of the owners that `hook` has not reached yet, or in which it was interrupted.

        Callbacks that only report or save are left out, as they cannot change the run.
        """
        owners = hook_owners.acting(self._trainer, self.hook, savers=False) if self.hook else {}
        waiting = [*self._waiting, self.current] if self._trainer.interrupted else self._waiting
        return [name for name, hook_owner in owners.items() if any(hook_owner is x for x in waiting)]

    @property
    def is_by_hand(self) -> bool:
        """Whether a save at this moment comes from a hook owner that is not a `Checkpoint` callback."""
        return self.current is not None and not is_a(self._trainer, self.current, "Checkpoint")

    def after_save(self) -> None:
        """If a user's hook has just saved, remember the state of the run.

        That save is at a safe point only if the rest of the hook changes nothing, which `_check_after_save`
        tests once all owners have been called.
        """
        if self.is_by_hand and self._at_save is None and not self._trainer.interrupted:
            self._at_save = snapshot.fingerprints(self._trainer)

    def _check_after_save(self, hook: str) -> None:
        before, self._at_save = self._at_save, None
        if before is not None and (changed := snapshot.changed_since(self._trainer, before)):
            self.unsafe[hook] = f"it was saved in the middle of {hook}, and the rest changes {changed[0]}"
            self._warn(inexact.unsafe(self.unsafe[hook]))
