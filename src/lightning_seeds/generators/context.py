"""`current_seeds()`, and the record of where each thread's code is running: in which sample, step or hook.

That place decides what `current_seeds` returns, and which seed a generator gets that is made without one.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import secrets
import threading
import warnings
from collections.abc import Callable, Iterator

from torch.utils.data import get_worker_info

from lightning_seeds.errors import SeedError, SeedWarning
from lightning_seeds.generators.entropy import BITS, EntropyHooks
from lightning_seeds.generators.registry import adapted_packages
from lightning_seeds.generators.settings import check_scope
from lightning_seeds.keys.tree import SeedTree

_JOB_VARIABLE = "LIGHTNING_SEEDS_JOB"  # tells a spawned process that a seeded run has started it


class SeedContext:
    """A context in which `current_seeds(scope)` answers `tree(scope)`. The first scope is the default.

    A generator that is made here with no seed gets one from `entropy()`, by default the default scope's
    tree. If that returns None, the generator gets real entropy.
    """

    def __init__(
        self,
        what: str,
        scopes: tuple[str, ...],
        tree: Callable[[str], SeedTree],
        entropy: Callable[[], SeedTree | None] | None = None,
    ) -> None:
        self.what, self.scopes, self.tree, self._entropy = what, scopes, tree, entropy
        self.was_used = False  # by `current_seeds` or for entropy
        self._calls: dict[SeedTree, int] = {}  # how many seeds each tree has given
        self.batch: int | None = None  # the running batch's number, if the trees stay the same for many
        self.is_step = False  # if not, it is a loader's or a hook's
        self._counts: dict[object, int] = {}  # see `next_call`

    @property
    def gave_entropy(self) -> bool:
        return bool(self._calls)

    def restart_entropy(self) -> None:
        """Forget the calls so far, before code runs a second time or once its trees are done with."""
        self._calls.clear()
        self._counts.clear()

    def next_call(self, caller: object) -> tuple[int, ...]:
        """What tells this call from the others that `caller` makes under the default scope's tree."""
        key = self.tree(self.scopes[0]), self.batch, caller
        number = self._counts[key] = self._counts.get(key, -1) + 1
        return (number,) if self.batch is None else (self.batch, number)

    def next_entropy(self, maker: str) -> int | None:
        """The seed for a generator that the package `maker` makes without one. Each call gives another."""
        tree = self._entropy() if self._entropy else self.tree(self.scopes[0])
        if tree is None:
            return None
        number = self._calls.get(tree, 0)
        self._calls[tree] = number + 1
        # A library that we seed by an integer asks only because `RandomState(k)` does, and drops the answer.
        self.was_used |= maker not in adapted_packages()
        return tree.child("entropy", number).seed(BITS)

    def __enter__(self) -> None:
        _HOOKS.hold()
        _THREAD.contexts.append(self)

    def __exit__(self, *error: object) -> None:
        _HOOKS.release()
        del _THREAD.contexts[-1:]  # a forked child may leave a context that only its parent entered


class _Thread(threading.local):
    """The contexts that this thread is in, innermost last, and how many jobs it runs."""

    def __init__(self) -> None:
        self.contexts: list[SeedContext] = []
        self.jobs = 0


_THREAD = _Thread()
_HOOKS = EntropyHooks(lambda maker: _THREAD.contexts[-1].next_entropy(maker) if _THREAD.contexts else None)
_WARNED = mmap.mmap(-1, 1)  # one byte that forked workers share, so that only the first of them warns


def _leave_contexts() -> None:
    """All children of a fork would draw the same in their parent's context, so they start outside it."""
    _THREAD.contexts, _THREAD.jobs = [], 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_contexts)


@contextlib.contextmanager
def running_job() -> Iterator[None]:
    """Mark this thread as running a job, such as a fit. `current_seeds` then warns in unseeded threads."""
    thread, is_outermost = vars(_THREAD), _JOB_VARIABLE not in os.environ
    _HOOKS.hold()
    thread["jobs"] += 1
    if is_outermost:
        os.environ[_JOB_VARIABLE], _WARNED[0] = "1", 0
    try:
        yield
    finally:
        thread["jobs"] -= 1
        _HOOKS.release()
        if is_outermost:
            os.environ.pop(_JOB_VARIABLE, None)


def current_context() -> SeedContext | None:
    return _THREAD.contexts[-1] if _THREAD.contexts else None


def _warn_if_unseeded() -> None:
    """Warn once if a seeded run is going on, and this thread or worker is not a part of it."""
    worker = get_worker_info()
    in_job = _HOOKS.are_held or _JOB_VARIABLE in os.environ
    is_spawned = not _HOOKS.are_held  # and so has a `_WARNED` of its own
    if in_job and not (_THREAD.jobs or _WARNED[0] or (is_spawned and worker and worker.id)):
        _WARNED[0] = 1
        warnings.warn(
            "current_seeds() was called in a thread or a worker that is not seeded, so its draws differ in "
            "each run. Call it in __getitem__ or in the step, and pass its result to the thread. For a "
            "worker, wrap its loader in seed_loader().",
            SeedWarning,
            stacklevel=3,
        )


def current_seeds(scope: str | None = None) -> SeedTree:
    """The `SeedTree` of the place that this is called from.

    With no `scope` that is the sample in `__getitem__`, the batch in a collate function, the worker in
    `__iter__`, and the rank's step in a step. `"shared"` is equal on all ranks and workers.

    Two calls in one place give the same tree, so take a child for each use:

        def __getitem__(self, index):
            noise = current_seeds().child("noise").numpy().normal(size=8)

    Outside any seeded place, as for `dataset[0]` in a notebook, each call gives a new random tree.
    """
    scope = None if scope is None else check_scope(scope)
    if (context := current_context()) is None:
        _warn_if_unseeded()
        return SeedTree(0).child("unseeded", secrets.randbits(128))
    scope = scope or context.scopes[0]
    if scope not in context.scopes:
        raise SeedError(
            f"There is no {scope!r} scope in {context.what}. Use one of {', '.join(context.scopes)}."
        )
    context.was_used = True
    return context.tree(scope)
