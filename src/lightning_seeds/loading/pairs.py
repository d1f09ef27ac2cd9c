"""Keeps loaders in step where the user's seeds or objects say so, as for inputs and their targets."""

from collections.abc import Hashable
from dataclasses import dataclass

from lightning_seeds.generators.naming import users_state
from lightning_seeds.generators.sources import Source
from lightning_seeds.loading.readers import Reader
from lightning_seeds.loading.sequences import length_of


def _by_state(sources: list[Source]) -> dict[Hashable, list[Source]]:
    groups: dict[Hashable, list[Source]] = {}
    for source in sources:
        if source.scope != "off" and not source.found.is_global and (state := users_state(source.found)):
            groups.setdefault((source.found.adapter, source.scope, state), []).append(source)
    return groups


@dataclass
class _Loader:
    """A loader's generators, grouped by the state that the user gave them."""

    reader: Reader
    size: int | None
    ordering: dict[Hashable, list[Source]]
    augmenting: dict[Hashable, list[Source]]
    is_in_order: bool

    @classmethod
    def of(cls, reader: Reader) -> "_Loader":
        fetching, order = reader.fetching_sources(), reader.order
        if order is None:
            own = [s for s in fetching if not (s.found.is_global or s.found.in_transform or s.scope == "off")]
            ordering = [source for source in fetching if source.scope == "shared"]
            return cls(reader, None, _by_state(ordering), _by_state(fetching), not own)
        in_dataset = {id(source.found.obj) for source in fetching}
        ordering = [source for source in order.runner.bank.sources if id(source.found.obj) not in in_dataset]
        size = length_of(reader.loader.dataset)
        # A list, or a sampler of the user's that holds no generator, is taken to have an order of its own.
        is_own = order.shuffled is None and not order.runner.is_stock
        is_in_order = order.shuffled is False or (is_own and all(s.found.is_global for s in ordering))
        return cls(reader, size, _by_state(ordering), _by_state(fetching), is_in_order)


def _twins(ours: dict[Hashable, list[Source]], theirs: dict[Hashable, list[Source]]) -> dict[str, Source]:
    """For each of our paths, its twin. One generator that two loaders draw from in turn is not its own."""
    return {
        source.path: twin
        for state, sources in ours.items()
        for twin in theirs.get(state, [])[:1]
        for source in sources
        if source.found.obj is not twin.found.obj or not source.found.adapter.get_state
    }


class Pairs:
    """The loaders of one stage. `zipped`: a step takes a batch of each."""

    def __init__(self, *, zipped: bool) -> None:
        self._zipped = zipped
        self._leaders: list[_Loader] = []

    def add(self, reader: Reader) -> None:
        """Give `reader` the keys of an earlier loader for all that it has in step with that one."""
        ours = _Loader.of(reader)
        for leader in self._leaders:
            if twins := self._in_step(ours, leader):
                name = leader.reader.site.name
                reader.relations.twins.update({path: (name, twin.name) for path, twin in twins.items()})
                self._doubt_globals(reader, leader.reader)
                return
        self._leaders.append(ours)

    def _in_step(self, ours: _Loader, theirs: _Loader) -> dict[str, Source]:
        order, their_order = ours.reader.order, theirs.reader.order
        if (order is None) != (their_order is None):
            return {}
        if order is not None and their_order is not None and order.sampler is their_order.sampler:
            twins = {source.path: source for source in their_order.runner.bank.sources}
        elif ours.size == theirs.size:
            twins = _twins(ours.ordering, theirs.ordering)
        else:
            return {}
        if twins or (self._zipped and ours.is_in_order and theirs.is_in_order):
            return {**_twins(ours.augmenting, theirs.augmenting), **twins}
        return {}

    @staticmethod
    def _doubt_globals(reader: Reader, leader: Reader) -> None:
        """torch seeds workers from a loader's `generator`, so equal ones also pair the global draws. Without
        workers they do not, and we cannot tell which the user relies on.
        """
        if all(r.num_workers and getattr(r.loader, "generator", None) is not None for r in (reader, leader)):
            scope = "worker" if reader.order is None else "sample"
            reader.observed.doubt_if_globals_are_drawn = (
                f"It reads in step with the {leader.site}, but draws from the global generators apart from "
                "it. If their augmentations must match, give the two transforms generators with one seed. If "
                f"not, declare scopes={{'global': {scope!r}}}."
            )
