"""Counts the collective operations that the user's code makes in a step, by whatever call.

Each process group numbers its operations. So the count is the difference between two readings, less what DDP
or Lightning did in between.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_seeds.loading import torch_private
from lightning_seeds.plugin.patching import Patch


class Exchanges:
    """`count` grows with the operations of all process groups but `apart`, while counting is on."""

    def __init__(self, apart: object = None) -> None:
        self._apart, self.count = apart, 0
        self._is_on, self._reading = False, 0

    @torch.compiler.disable  # type: ignore[untyped-decorator,unused-ignore]
    def _switch(self, is_on: bool) -> bool:
        """Count the operations so far, and switch counting on or off. Returns the old setting."""
        now, was_on = torch_private.collectives_so_far(self._apart), self._is_on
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
