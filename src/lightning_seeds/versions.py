"""Whether the installed torch and Lightning are versions whose private names we have tested."""

from collections.abc import Mapping
from operator import attrgetter

from packaging.version import Version

from lightning_seeds.errors import SeedError

TESTED = {"Lightning": ("2.4", "2.6"), "torch": ("2.4", "2.14")}  # the oldest and the newest minor release


def _tested(library: str) -> str:
    return "lightning-seeds is tested with {} {} to {}".format(library, *TESTED[library])


def require(library: str, version: str, root_name: str, root: object, table: Mapping[str, str]) -> None:
    """Raise unless `root` has all that `table` lists for it.

    A key of the table is a dotted path that begins with some root's name. Its value names attributes of the
    object there, with spaces between them.
    """
    owners = (owner for owner in table if owner.partition(".")[0] == root_name)
    for name in (f"{owner}.{attribute}" for owner in owners for attribute in table[owner].split()):
        try:
            attrgetter(name.partition(".")[2])(root)
        except AttributeError:
            raise SeedError(
                f"{library} {version} has no {name}, which we need. {_tested(library)}: install one of "
                "those, or upgrade lightning-seeds."
            ) from None


def warning_if_newer(installed: dict[str, str]) -> str | None:
    """A warning's text if any of the libraries is of a later minor release than we have tested."""
    newer = [
        f"{library} is at {version}, and {_tested(library)}."
        for library, version in installed.items()
        if Version(version).release[:2] > Version(TESTED[library][1]).release
    ]
    return (
        " ".join([*newer, "Check that a resume repeats your run, or upgrade lightning-seeds."])
        if newer
        else None
    )
