"""What a pass needs of the other devices, if they take it together."""

from collections.abc import Mapping
from typing import Any, Protocol


class Devices(Protocol):
    """The devices that take a pass together. All must make the same calls, but for `must_keep_step`."""

    count: int

    def share(self, numbers: Mapping[int, int], failure: Exception | None = None) -> Mapping[int, int]:
        """The number of each logical rank, given those of our own. A failure on one device raises on all."""

    def move(self, value: Any, source: int, destination: int) -> Any:
        """Bring `value` from the device that plays `source` to the one that plays `destination`."""

    def must_keep_step(self) -> bool:
        """Whether a device that takes one step less than another would leave that one waiting."""


class Alone:
    """For a device that plays all ranks, and for a pass that a hook takes on one device."""

    count = 1

    def share(self, numbers: Mapping[int, int], failure: Exception | None = None) -> Mapping[int, int]:
        if failure:
            raise failure
        return numbers

    def move(self, value: Any, source: int, destination: int) -> Any:
        return value

    def must_keep_step(self) -> bool:
        return False
