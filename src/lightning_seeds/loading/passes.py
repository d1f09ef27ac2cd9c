"""The iterator that `iter(loader)` returns, and how an exception reaches it.

torch's iterator goes on after an exception from the dataset, and some programs rely on that to skip a bad
batch. Our layers are generators, which an exception would end. So it travels up as a `Failed` item, and
`Pass` raises it.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple


class Failed(NamedTuple):
    """Takes the place of a batch whose fetch raised. As with torch's iterator, the pass goes on after it."""

    error: Exception


def surviving(iterator: Iterator[Any]) -> Iterator[Any]:
    """The items of `iterator`, with a `Failed` for each exception."""
    while True:
        try:
            item = next(iterator)
        except StopIteration:
            return
        except Exception as error:
            item = Failed(error)
        yield item
        del item  # The traceback of an error refers to frames that would keep the workers alive.


class Pass(Iterator[Any]):
    """One pass over a loader. It may be pickled along with a Trainer, and arrives empty."""

    def __init__(self, batches: Generator[Any, None, None], length: Callable[[], int]) -> None:
        self._batches, self._length = batches, length

    def __next__(self) -> Any:
        batch = next(self._batches)
        if type(batch) is not Failed:
            return batch
        try:
            raise batch.error
        finally:
            del batch  # Otherwise this frame and the traceback would form a reference cycle.

    def __len__(self) -> int:
        return self._length()

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        """End the pass and its workers, unless another thread is in the middle of a fetch."""
        with contextlib.suppress(ValueError):
            self._batches.close()

    def __reduce__(self) -> Any:
        return iter, ((),)
