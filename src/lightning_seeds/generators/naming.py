"""Gives each generator the name from which its seeds are derived. Usually that is its path.

Users seed two generators alike on purpose, such as one that crops an image and one that crops its mask. Those
are *linked*: both take the path of the first as their name, so that they go on drawing the same numbers.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.keys.digest import digest
from lightning_seeds.memo import ObjectMemo

# For each dataset or model, its generators by id, each with a digest of the state in which it was first seen.
# Links are decided by those states, so that later draws do not break them.
_FIRST_STATES: ObjectMemo[dict[int, tuple[Any, bytes]]] = ObjectMemo()
# An integer seed is not put back after a pass, so the one that the user gave is kept here.
_GIVEN_SEEDS: ObjectMemo[Any] = ObjectMemo()


def state_digest(ref: GeneratorRef) -> bytes | None:
    """A digest of the generator's present state, or None if that cannot be read."""
    read = ref.adapter.get_state
    unread: set[str] = set()
    result = digest(read(ref.obj), unread) if read else None
    return None if unread else result


def users_state(ref: GeneratorRef) -> bytes | None:
    """A digest that is equal for two generators that the user has seeded alike. Call it between passes."""
    if (read := ref.adapter.given_seed) is None:
        return state_digest(ref)
    seed = _GIVEN_SEEDS.get(ref.obj, lambda: read(ref.obj))
    return None if seed is None else digest(seed)


@dataclass
class Names:
    """The names of one loader's or model's generators.

    They are decided in the main process and sent to the workers.
    """

    by_path: dict[str, str] = field(default_factory=dict)  # each path's name
    paths: dict[str, list[str]] = field(default_factory=dict)  # all the paths that have each name
    _by_identity: dict[int, tuple[object, str]] = field(default_factory=dict)  # each generator and its name

    def assign(self, owner: object, generators: list[tuple[GeneratorRef, object]]) -> None:
        """Name the generators that a search of `owner` has found. A path or an object keeps its earlier name.

        Each generator comes with a group. Two are linked if they are of one group, one pipeline and one kind,
        and were in the same state when they were first seen.
        """
        remembered = _FIRST_STATES.get(owner, dict)
        current = {}
        leaders: dict[object, str] = {}  # the first path with each such combination
        for ref, group in generators:
            path, identity = ref.path, id(ref.obj)
            if identity in remembered:
                current[identity] = remembered[identity]
            if path in self.by_path:
                name = self.by_path[path]
            elif identity in self._by_identity and ref.may_be_linked:
                name = self._by_identity[identity][1]
            else:
                name = path
                if identity not in current and ref.may_be_linked and (state := users_state(ref)):
                    # The owner itself is not held here, or it would never be freed.
                    current[identity] = None if ref.obj is owner else ref.obj, state
                if identity in current:
                    alike = ref.pipeline, ref.adapter, group, current[identity][1]
                    name = leaders.setdefault(alike, path)
            self._by_identity[identity] = ref.obj, name
            if path not in self.by_path:
                self.by_path[path] = name
                self.paths.setdefault(name, []).extend(ref.paths)
        if len(remembered) > len(current) + 1000:  # the owner keeps replacing its generators
            remembered.clear()
        remembered.update(current)

    def regroup(
        self, generators: Iterable[tuple[GeneratorRef, object]], before: Mapping[str, bytes | None]
    ) -> None:
        """Decide again which generators are linked, after a `worker_init_fn` may have reseeded some.

        `before` has each path's earlier state. Those that the function seeded alike become linked, and those
        that it seeded apart no longer are.
        """
        leaders: dict[object, str] = {}
        taken: set[tuple[str, str]] = set()
        for ref, group in generators:
            path, state = ref.path, state_digest(ref)
            if not ref.may_be_linked or state is None:
                continue
            was = self.by_path[path]
            alike: list[object] = [(ref.pipeline, ref.adapter, group, state)]
            if state == before.get(path):  # those that it left alone stay linked, whatever they have drawn
                alike.insert(0, (ref.pipeline, was))
            name = next((leaders[key] for key in alike if key in leaders), None)
            name = name or (path if (ref.pipeline, was) in taken else was)
            taken.add((ref.pipeline, name))
            leaders.update(dict.fromkeys(alike, name))
            self.by_path[path] = name
            self._by_identity[id(ref.obj)] = ref.obj, name
            if name != was:
                self.paths[was] = [other for other in self.paths[was] if other not in ref.paths]
                self.paths.setdefault(name, []).extend(ref.paths)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_by_identity": {}}
