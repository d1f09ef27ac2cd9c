"""Keeps two loaders in step where the user meant them to be, as for inputs and their targets.

Each loader normally has keys of its own. But if the user has seeded generators in two loaders alike, or given
both one sampler, their orders must stay equal. The later loader then takes the earlier one's keys.
"""

from collections.abc import Hashable
from dataclasses import dataclass

from lightning_seeds.generators.naming import users_state
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.loading.reader import Reader
from lightning_seeds.loading.sequences import length_of


def _by_state(refs: list[GeneratorRef]) -> dict[Hashable, list[GeneratorRef]]:
    """Group the generators that the user has seeded, so that those which would draw alike share a key."""
    groups: dict[Hashable, list[GeneratorRef]] = {}
    for ref in refs:
        if ref.scope != "off" and not ref.is_global and (state := users_state(ref)):
            groups.setdefault((ref.adapter, ref.scope, state), []).append(ref)
    return groups


@dataclass
class _Loader:
    """A loader's generators, grouped by the state that the user gave them."""

    reader: Reader
    size: int | None
    ordering: dict[Hashable, list[GeneratorRef]]  # These decide the order of the rows.
    augmenting: dict[Hashable, list[GeneratorRef]]  # These are used while the rows are read.
    is_in_order: bool  # The loader does not shuffle.

    @classmethod
    def of(cls, reader: Reader) -> "_Loader":
        fetching, order = reader.fetching_refs(), reader.order
        if order is None:
            own = [ref for ref in fetching if not (ref.is_global or ref.in_transform or ref.scope == "off")]
            ordering = [ref for ref in fetching if ref.scope == "shared"]
            return cls(reader, None, _by_state(ordering), _by_state(fetching), not own)
        in_dataset = {id(ref.obj) for ref in fetching}
        ordering = [ref for ref in order.runner.generators.refs if id(ref.obj) not in in_dataset]
        size = length_of(reader.loader.dataset)
        # A list of indices, or a sampler of the user's that holds no generator, is taken to have a fixed
        # order.
        is_own = order.shuffled is None and not order.runner.is_stock
        is_in_order = order.shuffled is False or (is_own and all(ref.is_global for ref in ordering))
        return cls(reader, size, _by_state(ordering), _by_state(fetching), is_in_order)


def _linked(
    ours: dict[Hashable, list[GeneratorRef]], theirs: dict[Hashable, list[GeneratorRef]]
) -> dict[str, GeneratorRef]:
    """For each of our paths, the generator of the other loader that was seeded alike.

    One object that both loaders hold is not linked to itself: they draw from it in turn, and get different
    numbers.
    """
    return {
        ref.path: partner
        for state, refs in ours.items()
        for partner in theirs.get(state, [])[:1]
        for ref in refs
        if ref.obj is not partner.obj or not ref.adapter.get_state
    }


def _keep_rows_aligned(*loaders: _Loader) -> None:
    """A sampler with a fixed order may match a `shuffle=False` loader row by row, so shard both alike."""
    orders = [each.reader.order for each in loaders if each.reader.order is not None and each.is_in_order]
    if len(orders) == 2 and loaders[0].size == loaders[1].size and any(o.shuffled is False for o in orders):
        for order in orders:
            order.is_consecutive = False


class Pairs:
    """Finds the pairs among the loaders of one stage. `zipped` says that a step takes a batch of each."""

    def __init__(self, *, zipped: bool) -> None:
        self._zipped = zipped
        self._leaders: list[_Loader] = []

    def add(self, reader: Reader) -> None:
        """Give `reader` the keys of an earlier loader for all that it has in step with that one."""
        ours = _Loader.of(reader)
        for leader in self._leaders if self._zipped else ():
            _keep_rows_aligned(ours, leader)
        for leader in self._leaders:
            if linked := self._in_step(ours, leader):
                name = leader.reader.loader_id.name
                reader.relations.linked.update(
                    {path: (name, partner.name) for path, partner in linked.items()}
                )
                self._warn_of_globals(reader, leader.reader)
                return
        self._leaders.append(ours)

    def _in_step(self, ours: _Loader, theirs: _Loader) -> dict[str, GeneratorRef]:
        """The generators to link, by our path. There are none unless the two loaders' rows come in step."""
        order, their_order = ours.reader.order, theirs.reader.order
        if (order is None) != (their_order is None):
            return {}
        if order is not None and their_order is not None and order.sampler is their_order.sampler:
            linked = {ref.path: ref for ref in their_order.runner.generators.refs}
        elif ours.size == theirs.size:
            linked = _linked(ours.ordering, theirs.ordering)
        else:
            return {}
        if linked or (self._zipped and ours.is_in_order and theirs.is_in_order):
            return {**_linked(ours.augmenting, theirs.augmenting), **linked}
        return {}

    @staticmethod
    def _warn_of_globals(reader: Reader, leader: Reader) -> None:
        """Have `reader` warn if it draws from a global generator, which may or may not be meant as a pair.

        torch seeds workers from a loader's `generator`, so equal generators also give equal global draws.
        Without workers they do not, and the user may rely on either.
        """
        if all(r.num_workers and getattr(r.loader, "generator", None) is not None for r in (reader, leader)):
            scope = "worker" if reader.order is None else "sample"
            reader.draws.warn_if_globals_are_drawn(
                f"It reads in step with the {leader.loader_id}, but the two get different numbers from the "
                "global generators. If their augmentations must match, give the two transforms generators "
                f"with one seed. If not, declare scopes={{'global': {scope!r}}}."
            )
