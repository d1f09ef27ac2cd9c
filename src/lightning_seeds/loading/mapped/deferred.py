"""Leaves a generator unseeded until a sample reaches for it. Each draw is what it would have been.

That pays for Python's and NumPy's global generators, which many pipelines never use, and for those of a
wrapper's many member datasets, of which a sample uses one.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator

from lightning_seeds.generators import tripwires
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.reseeding import Reseeder, Saved

_MANY = 16  # generators of members. Fewer are seeded more quickly than they are watched
_LEAST_BATCH = 4  # a smaller one does not repay the wires on the global generators
_WIRES = threading.Lock()  # they belong to the process

Bind = Callable[[list[GeneratorRef]], Reseeder]
Counts = Callable[[int], tuple[int, int]]  # the counter and the repeat of the sample at a position


def _holders(refs: list[GeneratorRef]) -> list[int]:
    return [sys.getrefcount(obj) for ref in refs for obj in (*ref.way, ref.obj)]


class Deferred:
    """What one fetcher defers. That ends for a global generator once it has been used, and for a member
    once something has kept a part of it.
    """

    def __init__(self) -> None:
        self._used: set[int] = set()
        self.assign([], [])

    def assign(self, global_refs: list[GeneratorRef], held: list[GeneratorRef]) -> None:
        """`held` are the dataset's generators that nothing else draws from."""
        self._wired = [
            (s, wire) for s in global_refs if s.scope == "sample" and (wire := tripwires.wire_on(s.obj))
        ]
        of_members = [
            ref
            for ref in held
            if ref.member is not None and ref.scope == "sample" and id(ref.member) not in self._used
        ]
        self._members: dict[int, list[GeneratorRef]] = {}
        for ref in of_members if len(of_members) > _MANY else ():
            self._members.setdefault(id(ref.member), []).append(ref)
        self._classes = {type(refs[0].member) for refs in self._members.values()}

    @contextlib.contextmanager
    def batch(self, size: int, bind: Bind, counts: Counts) -> Iterator["DeferredBatch | None"]:
        """None if nothing can be deferred in this batch."""
        wired = (
            [pair for pair in self._wired if id(pair[0].obj) not in self._used]
            if size >= _LEAST_BATCH
            else []
        )
        if not ((wired or self._members) and _WIRES.acquire(blocking=False)):
            yield None
            return
        try:
            self._used.update(id(ref.obj) for ref, wire in wired if not wire.is_tight())
            tight = [pair for pair in wired if id(pair[0].obj) not in self._used]
            yield DeferredBatch(tight, self._members, self._classes, self._used, bind, counts)
        finally:
            _WIRES.release()


class DeferredBatch:
    """Before each sample, the fetcher settles what was `reached`, sets `position` and applies `woken`."""

    def __init__(
        self,
        wired: list[tuple[GeneratorRef, tripwires.Tripwire]],
        members: dict[int, list[GeneratorRef]],
        classes: set[type],
        used: set[int],
        bind: Bind,
        counts: Counts,
    ) -> None:
        self.bind, self.counts = bind, counts
        self._wired, self._members, self._classes, self._used = wired, members, classes, used
        self.key = tuple(ref.path for ref, _ in wired), len(members)  # says which are deferred
        self.position, self.was_late = 0, False
        self.woken: list[Reseeder] = []
        self.reached: dict[int, list[int]] = {}  # this sample's members, with `_holders` from before
        self._seeded_at: dict[int, int] = {}
        self._saved: list[Saved] = []

    def defers(self, ref: GeneratorRef) -> bool:
        return any(ref is own for own, _ in self._wired) or ref in self._members.get(id(ref.member), ())

    def _wake(self, ref: GeneratorRef, needs_seed: bool) -> None:
        self._used.add(id(ref.obj))
        self.woken.append(seeds := self.bind([ref]))
        if needs_seed:
            seeds.apply(*self.counts(self.position))

    @contextlib.contextmanager
    def on_globals(self) -> Iterator[None]:
        try:
            for ref, wire in self._wired:
                wire.arm(functools.partial(self._wake, ref))
            yield
        finally:
            for ref, wire in self._wired:
                if not wire.disarm():
                    self._used.add(id(ref.obj))
                    self.was_late = True

    def _reach(self, member: object) -> None:
        key = id(member)
        if (last := self._seeded_at.get(key)) != self.position and (refs := self._members.get(key)):
            self._seeded_at[key] = self.position
            self._saved += [Saved(refs)] if last is None else []
            self.bind(refs).apply(*self.counts(self.position))
            self.reached[key] = _holders(refs)

    def settle(self) -> None:
        """After a sample. A transform that a cache or a row now holds can be used past its member."""
        for key, before in self.reached.items():
            if any(now > was for now, was in zip(_holders(self._members[key]), before, strict=True)):
                self._used.add(key)
                self.woken.append(self.bind(self._members.pop(key)))
        self.reached = {}

    @contextlib.contextmanager
    def on_members(self) -> Iterator[None]:
        """Their generators are put back afterwards."""
        try:
            with (
                tripwires.on_attributes(self._classes, self._reach)
                if self._classes
                else contextlib.nullcontext()
            ):
                yield
        finally:
            self.settle()
            for saved in self._saved:
                saved.restore()
