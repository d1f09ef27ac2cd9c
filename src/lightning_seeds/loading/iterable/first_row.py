"""Sees whether an iterable draws at the start of a pass, as a shuffle does, and not only row after row.

A count of draws cannot tell a shuffle of a few files from an augmentation. Where they happen can: a shuffle
is on a line that draws before the first row and not again. So the first rows of one shard are traced.
"""

import contextlib
import inspect
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch

from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.loading.sequences import take

LATER_ROWS = 64  # a line that draws for none of these belongs to the start
_MOST_LINES = 2000  # after which the states are read

Line = tuple[str, int, str]  # its file, its number and its function
_UNTRACED: Line = ("", 0, "")  # stands for what ran under a debugger, or beyond `_MOST_LINES`


@contextlib.contextmanager
def _tracing(on_line: Callable[[Line], None]) -> Iterator[None]:
    """Report the lines of generators, and of what `iter` and `next` call. A helper's work counts for the
    line that calls it, so that a rare branch deep in a transform is not taken for the start.
    """

    def line_of(frame: FrameType) -> Line:
        return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name

    def is_ours(frame: FrameType | None) -> bool:
        return frame is not None and str(frame.f_globals.get("__name__")).startswith(
            "lightning_seeds.loading"
        )

    def is_followed(frame: FrameType) -> bool:
        """A generator that only a helper runs is part of that helper."""
        caller, code = frame.f_back, frame.f_code
        if is_ours(frame) or caller is None or code.co_name in ("__enter__", "__exit__"):
            return False
        iterates = code.co_flags & inspect.CO_GENERATOR or code.co_name in ("__iter__", "__next__")
        return is_ours(caller) or (caller.f_trace is local and bool(iterates))

    def local(frame: FrameType, event: str, argument: Any) -> Any:
        caller = frame.f_back
        if event == "line":
            on_line(line_of(frame))
        elif event == "return" and caller and caller.f_trace is local:
            on_line(line_of(caller))  # the caller's line goes on
        return local

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        if not is_followed(frame):
            frame.f_trace = None  # a generator keeps it from an earlier row
            return None
        on_line(line_of(frame))
        return local

    if sys.gettrace() is not None:  # a debugger or a coverage tool has the one slot
        yield
        return
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(None)


@contextlib.contextmanager
def _noting_initial_seed(reads: list[int]) -> Iterator[None]:
    """`torch.initial_seed()` moves no state, yet it may seed a local generator."""
    original = torch.initial_seed

    def initial_seed() -> int:
        reads.append(original())
        return reads[-1]

    torch.initial_seed = initial_seed
    try:
        yield
    finally:
        torch.initial_seed = original


class _DrawingLines:
    """For each generator, the lines that have moved it. With `only`, all other lines count as one."""

    def __init__(self, refs: Iterable[GeneratorRef], only: set[Line] | None = None) -> None:
        self.lines: dict[GeneratorRef, set[Line]] = {ref: set() for ref in refs}
        self._activity, self._only = Activity(self.lines), only
        self._running, self._left = _UNTRACED, _MOST_LINES

    def enter(self, line: Line) -> None:
        line = line if self._only is None or line in self._only else _UNTRACED
        if self._left > 0 and line != self._running:
            self._left -= 1
            self.settle()
            self._running = line if self._left else _UNTRACED

    def settle(self) -> None:
        for ref in self._activity.moved():
            self.lines[ref].add(self._running)


class WatchedRows(Iterator[Any]):
    """The rows of `dataset`. `found` gets the path of each generator that is used at the start, and where."""

    def __init__(
        self,
        dataset: Iterable[Any],
        refs: list[GeneratorRef],
        found: Callable[[str, str], None],
        *,
        in_worker: bool,
    ) -> None:
        started: list[Iterator[Any]] = []
        self._started, self._watch = started, _watch(dataset, started, refs, found, in_worker)

    def __next__(self) -> Any:
        # The watch ends after a few rows, or at an exception, which the dataset's iterator may survive.
        for row in self._watch:
            return row
        return next(self._started[0] if self._started else iter(()))


def _watch(
    dataset: Iterable[Any],
    started: list[Iterator[Any]],
    refs: list[GeneratorRef],
    found: Callable[[str, str], None],
    in_worker: bool,
) -> Iterator[Any]:
    ours, reads = torch.initial_seed(), list[int]()
    activity, drawing, began = Activity(refs), _DrawingLines(refs), time.perf_counter()
    # In a worker, torch's seed is that worker's own without us too.
    with contextlib.nullcontext() if in_worker else _noting_initial_seed(reads), _tracing(drawing.enter):
        started.append(rows := iter(dataset))
        row = list(take(rows, 1))
    drawing.settle()
    if ours in reads and any(ref.path == "global.torch" for ref in refs):
        found("global.torch", "through torch.initial_seed()")
    # No generator gives more words than this in that time. One that the dataset has reseeded drops out.
    drawn = activity.drawn(most=min(2**22 + int((time.perf_counter() - began) * 2e8), 2**28))
    at_start, later = {ref: drawing.lines[ref] for ref in drawn}, 0
    while row and later < LATER_ROWS and any(at_start.values()):
        yield from row
        drawing = _DrawingLines(at_start, only=set().union(*at_start.values()))
        with _tracing(drawing.enter):
            row = list(take(rows, 1))
        drawing.settle()
        later += len(row)
        at_start = {s: rest for s, lines in at_start.items() if (rest := lines - drawing.lines[s])}
    for ref, lines in at_start.items():
        if lines and later:
            file, number, _ = max(lines)
            found(ref.path, f"at {file}:{number}" if file else "before its first row")
    if not row:
        started.clear()
    yield from row
