"""The table of adapters. An adapter says how to reseed one kind of generator, or one library's objects.

The built-in ones are in `adapters/`, and users add theirs with `register_adapter`.
"""

import functools
import importlib.metadata
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from packaging.version import InvalidVersion, Version

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import check_scope


class Structure(NamedTuple):
    """What one object of a library means for the generators at and below it. Paths are relative to it."""

    # The order at these paths decides which rows are read at all, as before a `take`. It is left alone.
    fixed: tuple[str, ...] = ()
    steady: bool = False  # the library changes its order by itself, so its seeds stay the same in each epoch
    keeps_epoch: bool = False  # its `set_epoch` would change which rows it has, and is not called
    loader_resumes: bool = False  # though its adapter says `replay`, its library's loader resumes it exactly
    is_cut: bool = False  # it ends after a set number of rows
    members: str = ""  # the path of a list of datasets that are not read in step, and so are never linked


@dataclass(frozen=True, eq=False)
class Adapter:
    """The arguments of `register_adapter`, and some more that only the built-in adapters use."""

    target: type | str
    seed: Callable[[Any, int], object] | None = None
    bits: int = 32
    get_state: Callable[[Any], Any] | None = None
    set_state: Callable[[Any, Any], object] | None = None
    prepare: Callable[[Any], str | None] | None = None
    scopes: Mapping[str, str] = field(default_factory=dict)
    replay: bool = False
    versions: tuple[str, str] | None = None
    # For an object that is seeded by integers, this returns those that the user gave it, or None. Two objects
    # with equal ones are linked.
    given_seed: Callable[[Any], Any] | None = None
    # This is called with the object and the number of data-parallel ranks.
    structure: Callable[[Any, int], Structure] | None = None
    is_elastic: bool = False  # it is an iterable dataset that shards itself over any ranks and workers
    # The last two are for an iterable dataset whose workers are sharded over logical ranks. This one changes
    # a worker's copy so that it shards by its worker info alone.
    ignore_rank: Callable[[Any], None] | None = None
    # This one names the user's code by which the dataset still shards by rank, or returns None.
    rank_code: Callable[[Any], str | None] | None = None

    def install(self) -> None:
        """As `register_adapter`, with no checks and with all the fields."""
        _ADAPTERS[self.target] = self
        _lookup.cache_clear()
        adapter_version_warning.cache_clear()
        adapted_packages.cache_clear()


_ADAPTERS: dict[type | str, Adapter] = {}


def register_adapter(
    target: type | str,
    *,
    seed: Callable[[Any, int], object] | None = None,
    bits: int = 32,
    get_state: Callable[[Any], Any] | None = None,
    set_state: Callable[[Any, Any], object] | None = None,
    prepare: Callable[[Any], str | None] | None = None,
    scope: str | Mapping[str, str] | None = None,
    replay: bool = False,
    versions: tuple[str, str] | None = None,
) -> None:
    """Teach the search one more kind of generator. A later call for the same target replaces the earlier.

    Spawned workers receive the adapter by pickle, so a lambda reaches them only if this call
    runs when its module is imported.

        register_adapter(Dice, seed=Dice.reseed)

    Args:
        target: A class; `"package.ClassName"`, which imports nothing; or a module's name, for a
            process-wide generator that is seeded whenever that module has been imported.
        seed: Called as `seed(obj, value)`, with `value` below `2**bits`.
        bits: 32 or 128.
        get_state: With `set_state`, lets the generator be put back after a fetch, and be linked to those
            that were seeded alike. The search does not look inside an object that has these.
        set_state: Called as `set_state(obj, state)`.
        prepare: Called before each search looks inside the object. It may return a warning's text.
        scope: The default scope of the object, or of paths inside it: `{"rng": "worker"}`.
        replay: An iterable dataset that holds this has an inexact `state_dict`, so a resume fast-forwards.
        versions: The first version that the adapter understands and the first that it does not.
    """
    if not isinstance(target, (type, str)):
        raise SeedError(f"The adapter's target is {target!r}. Pass a class or a name such as 'pkg.Class'.")
    if bits not in (32, 128):
        raise SeedError(f"The adapter's bits is {bits!r}. Pass 32 or 128.")
    if (get_state is None) != (set_state is None):
        raise SeedError("The adapter has one of get_state and set_state. Pass both or neither.")
    if not (seed or prepare or scope or replay):
        raise SeedError(f"The adapter for {target!r} does nothing. Pass seed, prepare, scope or replay.")
    inside = {"": scope} if isinstance(scope, str) else scope or {}
    scopes = {path: check_scope(value) for path, value in inside.items()}
    Adapter(target, seed, bits, get_state, set_state, prepare, scopes, replay, versions).install()


def registered() -> list[Adapter]:
    return list(_ADAPTERS.values())


@functools.cache
def adapted_packages() -> frozenset[str]:
    """The libraries whose objects an adapter seeds by an integer."""
    targets = (a.target for a in _ADAPTERS.values() if a.given_seed)
    return frozenset(target.partition(".")[0] for target in targets if isinstance(target, str))


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def adapter_for(cls: type) -> Adapter | None:
    """The adapter of the nearest base class that has one."""
    return _lookup(cls)


@functools.lru_cache(maxsize=4096)
def _lookup(cls: type) -> Adapter | None:
    for base in cls.__mro__:
        if adapter := _ADAPTERS.get(base) or _ADAPTERS.get(f"{package_of(base)}.{base.__name__}"):
            return adapter
    return None


def imported_module_adapters() -> list[tuple[str, Adapter]]:
    """The adapters for process-wide generators, such as OpenCV's, whose libraries have been imported."""
    return [
        (name, adapter)
        for name, adapter in _ADAPTERS.items()
        if isinstance(name, str) and adapter.seed and name in sys.modules
    ]


def _is_within(version: str, low: str, high: str) -> bool:
    try:
        return Version(low).release <= Version(version).release < Version(high).release
    except InvalidVersion:
        return False


@functools.cache
def adapter_version_warning(package: str) -> str | None:
    """A warning's text if an adapter for `package` does not know the installed version."""
    for target, adapter in _ADAPTERS.items():
        name = target.partition(".")[0] if isinstance(target, str) else package_of(target)
        if name != package or adapter.versions is None:
            continue
        try:  # the metadata comes first: FFCV 1.0's `__version__` says 0.0.3
            version = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:  # a fork, such as AlbumentationsX
            version = getattr(sys.modules.get(name), "__version__", "of unknown version")
        low, high = adapter.versions
        if not _is_within(str(version), low, high):
            return (
                f"{name} {version} is outside the versions that its adapter knows ({low} up to {high}), so "
                "some of its draws may ignore the seed. Check with `lightning-seeds audit --with-plugin`, or "
                "install a version in that range."
            )
    return None
