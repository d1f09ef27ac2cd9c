"""Holds SLURM's requeue signal and SIGTERM back until the next safe point, which is the same on all ranks."""

import contextlib
import math
import pickle
import threading
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.loading.loader import process_layout
from lightning_seeds.loading.torch_private import default_store
from lightning_seeds.plugin.lightning_private import signal_connector, strategies
from lightning_seeds.plugin.patching import Patch
from lightning_seeds.plugin.resume.snapshot import copied

_POLL = 0.2  # seconds
_AS_IT_IS = ("optimizer_states", "hyper_parameters")  # a validation leaves these alone

# The number of a safe point, and the batches done in the validation that follows it.
Point = tuple[float, float]


class _Agreement:
    """Finds a point that no rank has passed, once some rank has a request. Until then nothing is sent.

    A rank cannot wait for the others' main threads, which may be waiting for it in the next all-reduce.
    So each rank has a thread that watches the store. It answers with the last point that its rank has passed,
    and from then on that rank passes no other before it has read all the answers.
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
        with contextlib.suppress(RuntimeError):  # the process that holds the store has ended
            while not self._closed.wait(_POLL):
                with self._lock:
                    if not self._has_answered and self._store.check([f"{self._name}/{self._round}"]):
                        self._answer({})

    def _answer(self, requests: dict[str, int]) -> None:
        self._store.set(f"{self._name}/{self._round}/{self._rank}", pickle.dumps((self._passed, requests)))
        self._has_answered = True

    def reach(self, point: Point, requests: dict[str, int]) -> dict[str, int]:
        """The requests of all ranks, if this is the point for them. Sending empties `requests`."""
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
        """A rank that has ended must not leave another one waiting for its answer."""
        self._closed.set()
        self._thread.join()
        self._passed = math.inf, math.inf
        with contextlib.suppress(RuntimeError):
            if not self._has_answered:
                self._answer({})


class Signals:
    """For a `fit` in which a signal leads to a checkpoint. All ranks must make the same calls."""

    def __init__(self, trainer: Trainer, name: str) -> None:
        """`name` is a key in the ranks' store that nothing else uses."""
        self._trainer, self._count, self._is_validating = trainer, 0, False
        self._received: dict[str, int] = {}  # the signal's number, by the handler that Lightning has for it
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
        self._count += 1
        self._reach((self._count, 0))

    @contextlib.contextmanager
    def validation(self) -> Iterator[None]:
        """A validation may take longer than the job has left, so a signal in it saves the point before it.

        By then its hooks may have swapped the weights or counted batches, so that checkpoint is made now and
        kept in memory. It is saved from within the validation instead if it is sharded, and so too large,
        or if making it would call a hook of the user's, which may write files.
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
        """After each batch, and with infinity after the last, as the ranks may have different numbers."""
        if self._is_validating:  # and not checking its sanity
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
        for kind in requests:  # this rank may have answered another's request before it sent its own
            self._received.pop(kind, None)

    def end_substitution(self) -> None:
        """After SIGTERM this waits for the Trainer's next call, since `on_exception` hooks save later."""
        if self._substitute:
            self._substitute.undo()
        self._substitute = None
