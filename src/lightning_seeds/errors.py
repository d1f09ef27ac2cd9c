"""The package's exception and warning, and the helpers that word and issue them."""

import difflib
import re
import warnings
from collections.abc import Iterable


class SeedError(ValueError):
    """A setting or a checkpoint that would give wrong data. The message names the fix."""


class SeedWarning(UserWarning):
    """A promise that does not hold for some loader or generator. The message says which and why."""


def printable(text: object) -> str:
    """Escape control characters, so that a user's name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def nearest(name: object, options: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest option, or nothing if none is close."""
    close = difflib.get_close_matches(str(name), list(options), n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_count(name: str, value: object, least: int) -> None:
    """Raise a `SeedError` unless the argument `name` is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise SeedError(f"{name} is {value!r}. Pass a whole number of at least {least}.")


def check_flag(name: str, value: object) -> None:
    """Raise a `SeedError` unless the argument `name` is True or False."""
    if not isinstance(value, bool):
        raise SeedError(f"{name} is {value!r}. Pass True or False.")


def any_member(path: str) -> str:
    """The pattern for `path` in each member of its lists: `datasets[3].rng` gives `datasets[*].rng`."""
    return re.sub(r"\[\d+\]", "[*]", path)


class WarningText(str):
    """A warning's text, with its cause. Texts with the same cause give one warning between them."""

    cause: str


def with_cause(text: str, cause: str) -> WarningText:
    """Mark `text` with its cause. Use it where the wording varies, as with a count or a loader's name."""
    result = WarningText(text)
    result.cause = cause
    return result


def cause_of(text: str) -> str:
    """What `Warner` tells warnings apart by.

    A plain text is its own cause. List indices are ignored, so that a thousand members of one `ConcatDataset`
    give one warning.
    """
    return any_member(text.cause if isinstance(text, WarningText) else text)


class Warner:
    """Warns once for each cause, and on the first rank only."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self._said: set[str] = set()

    def __call__(self, message: str) -> None:
        if self._rank == 0 and (cause := cause_of(message)) not in self._said:
            self._said.add(cause)
            warnings.warn(printable(message), SeedWarning, stacklevel=2)
