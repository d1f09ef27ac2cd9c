"""Calls the hooks that lead up to a safe point, in an order in which `Checkpoint` callbacks save there.

Lightning calls all callbacks and then the module, so a checkpoint would come before the module's own hook.
Making these calls ourselves also shows who has not yet had a hook when some other code saves.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.lightning_private.callbacks import is_a, only_reports, waits_for_optimizer
from lightning_seeds.plugin.lightning_private.calls import call_one
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, imported
from lightning_seeds.plugin.resume import inexact, snapshot

EPOCH_START, BATCH_END, VALIDATION_END = "on_train_epoch_start", "on_train_batch_end", "on_validation_end"
EPOCH_END, TRAIN_END = "on_train_epoch_end", "on_train_end"
_OURS = frozenset({EPOCH_START, BATCH_END, VALIDATION_END, EPOCH_END, TRAIN_END})
_NOT_OF_THE_RUN = frozenset({"on_save_checkpoint", "on_exception", "train_dataloader", "val_dataloader"})


class Rest(NamedTuple):
    """A call of a hook after a resume, without the steps and the hooks that led up to it."""

    pending_owners: Collection[str] | None  # the listeners that are to get it, or None for all
    is_checked: bool = False  # it follows a save by hand, and should change nothing


class HookCalls:
    """For one `fit`. The first two methods go around Lightning's own, which is `run`."""

    def __init__(self, loops: Loops, warn: Callable[[str], None]) -> None:
        self._loops, self._warn = loops, warn
        self._trainer: Trainer = loops.trainer
        kinds = imported(self._trainer, "callbacks")
        self._last = dict.fromkeys(_OURS, (kinds.Checkpoint,))
        self._last |= {EPOCH_END: (kinds.EarlyStopping, kinds.Checkpoint), TRAIN_END: ()}  # as in Lightning
        self.rest: dict[str, Rest] = {}  # each for the next call of its hook
        self.before: dict[str, Callable[[], None]] = {}  # likewise, an action to run first
        self.unsafe: dict[str, str] = {}  # by hook, what was seen to change after a save in it
        self._called: str | None = None  # a hook that the module has had, and Lightning is about to ask for
        self.reset()

    def reset(self) -> None:
        """At the start of each part of the loop."""
        self.latest: str | None = None  # any hook that has begun
        self.hook: str | None = None  # the latest of ours
        self.arguments: tuple[Any, ...] = ()
        self.current: Any = None  # the listener that is running, or that has raised
        self._waiting: list[Any] = []
        self._at_save: dict[str, object] | None = None

    def of_callbacks(self, run: Any, trainer: Trainer, hook: str, *args: Any) -> None:
        if trainer is not self._trainer or hook in _NOT_OF_THE_RUN or self.current is not None:
            run()
            return
        self.latest = hook
        if hook in self.before:
            self.before.pop(hook)()
        if hook not in _OURS or trainer.sanity_checking:
            run()
        elif not run.keywords.get("monitoring_callbacks"):  # Lightning asks for these apart, and last
            self._call_all(hook, args)
            self._called = hook

    def of_module(self, run: Callable[[], Any], trainer: Trainer, hook: str, *args: Any) -> Any:
        if trainer is self._trainer and hook not in _NOT_OF_THE_RUN and self.current is None:
            if hook == self._called:
                self._called = None
                return None
            self.latest = hook
        return run()

    def _call_all(self, hook: str, args: tuple[Any, ...]) -> None:
        trainer, last, rest = self._trainer, self._last[hook], self.rest.pop(hook, None)
        waiting = sorted(
            [*callbacks_of(trainer), trainer.lightning_module], key=lambda x: isinstance(x, last)
        )
        if hook == BATCH_END and self._loops.has_pending_gradients:
            waiting = [hook_owner for hook_owner in waiting if not waits_for_optimizer(trainer, hook_owner)]
        if rest and rest.pending_owners is not None:
            pending_owners = {
                id(hook_owner)
                for name, hook_owner in hook_owners.named(trainer).items()
                if name in rest.pending_owners
            }
            is_shown = hook in (EPOCH_END, TRAIN_END)  # progress bars have seen those begin
            waiting = [
                x for x in waiting if id(x) in pending_owners or (is_shown and only_reports(trainer, x))
            ]
        self.hook, self.arguments, self._waiting = hook, args, waiting
        self._at_save = snapshot.fingerprints(trainer) if rest and rest.is_checked else None
        while waiting:
            self.current = hook_owner = waiting.pop(0)
            try:
                call_one(trainer, hook_owner, hook, *args)
            except Exception as error:
                if rest is None:
                    raise
                # Stock Lightning would not have made this call at all, so it must not end the run.
                if not rest.is_checked:
                    self._warn(inexact.unfinished(self._name_of(hook_owner), hook, error))
            self.current = None
        self._check_after_save(hook)

    def _name_of(self, hook_owner: Any) -> str:
        return next(name for name, other in hook_owners.named(self._trainer).items() if other is hook_owner)

    def pending_owners(self) -> list[str]:
        """The listeners that may change the run, and have yet to get `hook` or were interrupted in it."""
        acting = hook_owners.acting(self._trainer, self.hook, savers=False) if self.hook else {}
        waiting = [*self._waiting, self.current] if self._trainer.interrupted else self._waiting
        return [name for name, hook_owner in acting.items() if any(hook_owner is x for x in waiting)]

    @property
    def is_by_hand(self) -> bool:
        """Whether a save at this moment comes from a listener that is no `Checkpoint` callback."""
        return self.current is not None and not is_a(self._trainer, self.current, "Checkpoint")

    def note_save(self) -> None:
        """A save by hand is at a safe point if nothing after it in its hook changes the run."""
        if self.is_by_hand and self._at_save is None and not self._trainer.interrupted:
            self._at_save = snapshot.fingerprints(self._trainer)

    def _check_after_save(self, hook: str) -> None:
        before, self._at_save = self._at_save, None
        if before is not None and (changed := snapshot.changed_since(self._trainer, before)):
            self.unsafe[hook] = f"it was saved in the middle of {hook}, and the rest changes {changed[0]}"
            self._warn(inexact.unsafe(self.unsafe[hook]))
