"""Counts the collective operations that the user's code makes in a step, by whatever call.

Each process group numbers its operations. So the count is the difference between two readings, less what DDP
or Lightning did in between.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_seeds.patching import Patch


class Exchanges:
    """While counting is on, `count` grows with `so_far()`, which is the number of operations until now."""

    def __init__(self, so_far: Callable[[], int]) -> None:
        self._so_far, self.count = so_far, 0
        self._is_on, self._reading = False, 0

    @torch.compiler.disable  # type: ignore[untyped-decorator,unused-ignore]
    def _switch(self, is_on: bool) -> bool:
        """Count the operations so far, and switch counting on or off. Returns the old setting."""
        now, was_on = self._so_far(), self._is_on
        self.count += now - self._reading if was_on else 0
        self._is_on, self._reading = is_on, now
        return was_on

    @contextlib.contextmanager
    def counting(self, is_on: bool = True) -> Iterator[None]:
        """These blocks nest, and the innermost one decides."""
        was_on = self._switch(is_on)
        try:
            yield
        finally:
            self._switch(was_on)

    @contextlib.contextmanager
    def in_method(self, owner: object, name: str, *, is_on: bool = True) -> Iterator[None]:
        """Within this block, each call of the method is a `counting` block."""

        def around(run: Callable[[], Any], *args: Any) -> Any:
            was_on = self._switch(is_on)
            try:
                return run()
            finally:
                self._switch(was_on)

        with Patch(owner, name, around):
            yield

    @contextlib.contextmanager
    def except_in(self, module: torch.nn.Module) -> Iterator[None]:
        """Within this block, nothing is counted during a call of `module`, its earlier hooks included."""
        was_on: list[bool] = []

        def before(*_: object) -> None:
            was_on.append(self._switch(False))

        def after(*_: object) -> None:
            self._switch(was_on.pop())

        with (
            module.register_forward_pre_hook(torch.compiler.disable(before), prepend=True),
            module.register_forward_hook(torch.compiler.disable(after)),
        ):
            yield
