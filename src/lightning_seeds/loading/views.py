"""A proxy that adds a few attributes to one of the user's objects, without changing the object itself."""

from typing import Any

from lightning_seeds.loading.sequences import unchanged


class View:
    """Reads and writes the attributes of `target`, and passes `isinstance` for its class."""

    def __init__(self, target: Any, **added: Any) -> None:
        vars(self).update(added, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_target"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._target)

    def __iter__(self) -> Any:
        return iter(self._target)

    def __len__(self) -> int:
        return len(self._target)

    def __getitem__(self, key: Any) -> Any:
        return self._target[key]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return unchanged, (self._target,)


def viewed(obj: Any) -> Any:
    """What `obj` is a view of, or `obj` itself."""
    return obj._target if type(obj) is View else obj
