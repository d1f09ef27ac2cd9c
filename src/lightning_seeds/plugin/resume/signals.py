"""Holds SLURM's requeue signal and SIGTERM back until the next safe point, which is the same on all ranks.

A signal can arrive at any line of code, and often reaches only one rank. So our handler only records it, and
Lightning's own handling follows when the loop next gets to a safe point.
"""

import contextlib
import math
import pickle
import threading
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.loading.loader import process_layout
from lightning_seeds.loading.torch_private import default_store
from lightning_seeds.patching import Patch
from lightning_seeds.plugin.lightning_private import signal_connector, strategies
from lightning_seeds.plugin.resume.snapshot import copied

_POLL = 0.2  # This many seconds pass between two looks at the store.
# A validation does not change these, so they need no copy.
_AS_IT_IS = ("optimizer_states", "hyper_parameters")

# A place where a signal can be handled: the count of safe points so far, and the number of batches done in
# the validation that follows that safe point. Later places compare as greater.
Point = tuple[float, float]


class _Agreement:
    """Lets the ranks agree on a point at which to handle a signal that any of them has received.

    Nothing is sent until a signal comes. The rank that got it then sets a key in the process group's store.
    It cannot wait for the others' main threads, which may be waiting for it in the next all-reduce. So each
    rank has a thread that watches for that key, and answers with the last point that its rank has passed.
    From then on the rank passes no further point until it has read all the answers. The signal is handled at
    the first point that lies beyond every answer.

    A request is a received signal, as its number by the name of Lightning's handler for it.
    """

    def __init__(self, name: str) -> None:
        self._name, self._store, (self._rank, self._size) = name, default_store(), process_layout()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._round, self._has_answered = 0, False
        self._passed: Point = (0, 0)
        self._answers: list[tuple[Point, dict[str, int]]] = []
        self._thread = threading.Thread(target=self._watch, name="lightning-seeds signals", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        with contextlib.suppress(RuntimeError):  # The process that holds the store may have ended.
            while not self._closed.wait(_POLL):
                with self._lock:
                    if not self._has_answered and self._store.check([f"{self._name}/{self._round}"]):
                        self._answer({})

    def _answer(self, requests: dict[str, int]) -> None:
        self._store.set(f"{self._name}/{self._round}/{self._rank}", pickle.dumps((self._passed, requests)))
        self._has_answered = True

    def reach(self, point: Point, requests: dict[str, int]) -> dict[str, int]:
        """Pass `point`, and return the requests of all ranks if they are to be handled here.

        This rank's own `requests` are removed from that dict when they are sent.
        """
        with self._lock:
            key = f"{self._name}/{self._round}"
            if requests and not self._has_answered:
                self._answer({kind: requests.pop(kind) for kind in list(requests)})
                self._store.set(key, "")
            if self._has_answered and not self._answers:
                self._answers = [pickle.loads(self._store.get(f"{key}/{rank}")) for rank in range(self._size)]
            self._passed, answers = point, self._answers
            if not answers or point <= max(passed for passed, _ in answers):
                return {}
            self._round, self._has_answered, self._answers = self._round + 1, False, []
        return {kind: number for _, theirs in answers for kind, number in theirs.items()}

    def close(self) -> None:
        """Stop the thread, and leave a last answer so that no other rank waits for this one."""
        self._closed.set()
        self._thread.join()
        self._passed = math.inf, math.inf
        with contextlib.suppress(RuntimeError):
            if not self._has_answered:
                self._answer({})


class Signals:
    """Defers signals during a `fit` in which they lead to a checkpoint.

    All ranks must make the same calls.
    """

    def __init__(self, trainer: Trainer, name: str) -> None:
        """`name` is a key in the ranks' store that nothing else uses."""
        self._trainer, self._count, self._is_validating = trainer, 0, False
        # This has the number of each signal that is waiting, by the name of Lightning's handler for it.
        self._received: dict[str, int] = {}
        self._patches = signal_connector.intercept(trainer, self._received.__setitem__)
        self._agreement = _Agreement(name) if trainer.world_size > 1 and process_layout()[1] > 1 else None
        self._before_validation: dict[str, Any] | None = None
        self._substitute: Patch | None = None

    def close(self) -> None:
        while self._patches:
            self._patches.pop().undo()
        if self._agreement:
            self._agreement.close()
        self._agreement = None

    def at_safe_point(self) -> None:
        """Handle any signal that is waiting. That may save a checkpoint, or raise to end the run."""
        self._count += 1
        self._reach((self._count, 0))

    @contextlib.contextmanager
    def validation(self) -> Iterator[None]:
        """Wraps a validation, so that a signal during it saves the safe point before it.

        A validation may take longer than the job has left, so a signal cannot wait for its end. But by then
        its hooks may have swapped the weights or counted batches. So the checkpoint is made now, and kept in
        memory.

        That is not done for a sharded model, which is too large, or if it would call an `on_save_checkpoint`
        of the user's, which may write files. A signal then saves from within the validation.
        """
        self._count, self._is_validating = self._count + 1, True
        if strategies.keeps_whole_replicas(self._trainer) and not signal_connector.has_saving_hook(
            self._trainer
        ):
            checkpoint = signal_connector.dump_checkpoint(self._trainer)
            kept = [key for key in checkpoint if key not in _AS_IT_IS] if self._trainer.is_global_zero else []
            self._before_validation = checkpoint | copied({key: checkpoint[key] for key in kept})
        try:
            yield
        finally:
            self._before_validation, self._is_validating = None, False

    def in_validation(self, batches: float) -> None:
        """Handle any signal that is waiting, after this many batches of a validation.

        The ranks may have different numbers of batches, so all of them call it once more with infinity.
        """
        if self._is_validating:  # This is false during the sanity check.
            self._reach((self._count, batches))

    def _reach(self, point: Point) -> None:
        if self._agreement:
            requests = self._agreement.reach(point, self._received)
        else:
            requests = {kind: self._received.pop(kind) for kind in list(self._received)}
        if not requests:
            return
        if self._before_validation:
            self._substitute = signal_connector.substitute_checkpoint(self._trainer, self._before_validation)
        signal_connector.handle(self._trainer, requests)
        self.end_substitution()
        # This rank may have got the same signal too, after it had answered another rank's request. That one
        # must not be handled a second time.
        for kind in requests:
            self._received.pop(kind, None)

    def end_substitution(self) -> None:
        """Let `save_checkpoint` write the current state again, instead of the one from before the validation.

        For SIGTERM, `_reach` raises before it gets here, and `on_exception` hooks save after that. The
        substitution then lasts until the Trainer's next call.
        """
        if self._substitute:
            self._substitute.undo()
        self._substitute = None
