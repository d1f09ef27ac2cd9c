"""The name that keys a generator's stream: its own path, or that of its first twin."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from lightning_seeds.generators.search import Found
from lightning_seeds.keys.digest import digest

# For each live owner, each of its generators and the state in which it was first seen.
_FIRST_STATES: dict[int, dict[int, tuple[Any, bytes]]] = {}


def state_digest(found: Found) -> bytes | None:
    read = found.adapter.get_state
    unread: set[str] = set()
    result = digest(read(found.obj), unread) if read else None
    return None if unread else result


def _first_states(owner: object) -> dict[int, tuple[Any, bytes]]:
    if id(owner) not in _FIRST_STATES:
        try:
            weakref.finalize(owner, _FIRST_STATES.pop, id(owner), None)
        except TypeError:
            return {}
    return _FIRST_STATES.setdefault(id(owner), {})


@dataclass
class Names:
    """Decided in the main process and sent to the workers, whose `worker_init_fn` may change the states."""

    by_path: dict[str, str] = field(default_factory=dict)
    paths: dict[str, list[str]] = field(default_factory=dict)
    _by_identity: dict[int, tuple[Any, str]] = field(default_factory=dict)

    def assign(self, owner: object, generators: list[tuple[Found, object]]) -> None:
        """Name the generators of one search. Only those with an equal second member can be twins."""
        remembered = _first_states(owner)
        current = {}
        leaders: dict[object, str] = {}
        for found, group in generators:
            path, identity = found.paths[0], id(found.obj)
            if identity in remembered:
                current[identity] = remembered[identity]
            if path in self.by_path:
                name = self.by_path[path]
            elif identity in self._by_identity and not found.is_global:
                name = self._by_identity[identity][1]
            else:
                name = path
                if identity not in current and not found.is_global and (state := state_digest(found)):
                    current[identity] = found.obj, state
                if identity in current:
                    alike = found.pipeline, found.adapter, group, current[identity][1]
                    name = leaders.setdefault(alike, path)
            self._by_identity[identity] = found.obj, name
            if path not in self.by_path:
                self.by_path[path] = name
                self.paths.setdefault(name, []).extend(found.paths)
        if len(remembered) > len(current) + 1000:  # the owner keeps replacing its generators
            remembered.clear()
        remembered.update(current)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_by_identity": {}}
