"""The seeds that each batch and each sample of a map-style dataset give to its generators."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_seeds.errors import any_member, with_cause
from lightning_seeds.generators.generator_set import SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.reseeding import Reseeder
from lightning_seeds.keys.counter import id_counters, narrow_spreads, spread, wide_spreads
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.mapped.dataset_generators import DatasetGenerators
from lightning_seeds.loading.mapped.members import Route
from lightning_seeds.loading.mapped.sample_ids import Ids
from lightning_seeds.loading.order.sharding import Step
from lightning_seeds.loading.sequences import length_of, position_of

_MANY_SPREADS = 24  # for a batch of this size or more, NumPy works them out faster than Python
_MANY_GENERATORS = 200  # seeding so many takes about half a millisecond for each sample


class MapRequest(NamedTuple):
    """Asks for one batch. It holds all that the seeds depend on, so any worker can serve it."""

    epoch: int
    cycle: int
    number: int
    step: Step
    micro_batch: int = 0  # which of the device's logical ranks it is for


class Plan(NamedTuple):
    """Some generators with their keys for one pass, grouped by when they are reseeded.

    No generator runs on from one batch to the next, or its draws would depend on the number of workers.
    """

    sample: Reseeder  # the scope "sample": new seeds for each sample
    batch: Reseeder  # the scope "worker": new seeds for each batch
    fixed: Reseeder  # the scopes "rank" and "shared": the same seeds again before each sample


@dataclass
class SampleSeeds:
    """Makes the `Plan` for a sample or a collate function. Keys are hashes, so it keeps each plan."""

    dataset: Any
    generators: DatasetGenerators
    context: SearchContext
    loader_id: LoaderId
    per_rank: bool  # see `Order`

    def __post_init__(self) -> None:
        self.size = length_of(self.dataset) or 0
        self._ids: Ids | None = None
        # Under `sample_ids`, this has the counter of each index object in the batch, by the object's `id`.
        self._counters: dict[int, int] = {}
        self._valid_for = (-1, -1, -1)  # the epoch, the cycle and the version of the generators
        self._plans: dict[tuple[Route | str, int], Plan] = {}  # by what they are for, and the micro-batch

    def prepare(self, request: MapRequest) -> None:
        """Call it before each batch. It drops the plans if the pass or the generators have changed."""
        if self._valid_for != (now := (request.epoch, request.cycle, self.generators.version)):
            self._valid_for, self._plans = now, {}
            if (sample_ids := self.context.settings.sample_ids) is not None:
                self._ids = Ids(self.dataset, sample_ids)
        if self._ids:  # A lookup may read the row, which must happen before the generators are seeded.
            indices = request.step.indices
            ids = list(map(self._ids.of, indices))
            self.context.warnings += self._ids.shared(indices, ids)
            self._counters = dict(zip(map(id, indices), id_counters(request.epoch, ids), strict=True))

    def key(self, scope: str, request: MapRequest, loader_id: LoaderId) -> tuple[str | int, ...]:
        """The part of a key that says where a generator of `scope` is used. See docs/stream-format.md."""
        if scope != "sample":
            return loader_id.key(scope, request.epoch, request.cycle)
        rank = loader_id.rank if self.per_rank else -1
        return loader_id.stage, loader_id.name, "id" if self._ids else self.size, request.cycle, rank

    def _plan(self, refs: list[GeneratorRef], request: MapRequest, use: str) -> Plan:
        loader_id = self.loader_id.for_micro_batch(request.micro_batch)

        def bound(*scopes: str) -> Reseeder:
            chosen = (ref for ref in refs if ref.scope in scopes)
            return Reseeder(chosen, lambda ref: (*self.key(ref.scope, request, loader_id.of(ref)), use))

        return Plan(bound("sample"), bound("worker"), bound("rank", "shared"))

    def for_sample(self, route: Route, request: MapRequest) -> Plan:
        """The plan for the samples on `route`: the generators that all samples have, and then its own."""
        if (key := (route, request.micro_batch)) not in self._plans:
            own = self.generators.for_sample(route)
            self._warn_if_many(own)
            self._plans[key] = self._plan(self.generators.for_all_samples() + own, request, "fetch")
        return self._plans[key]

    def for_collate(self, request: MapRequest) -> Plan:
        if (key := ("collate", request.micro_batch)) not in self._plans:
            self._plans[key] = self._plan(self.generators.for_collate(), request, "collate")
        return self._plans[key]

    def _warn_if_many(self, refs: list[GeneratorRef]) -> None:
        undeclared = [ref for ref in refs if ref.scope == "sample" and ref.pattern is None]
        if len(undeclared) >= _MANY_GENERATORS and "*" not in self.context.settings.scopes:
            text = (
                f"Its dataset holds {len(undeclared):,} generators, such as {any_member(undeclared[-1].path)}"
                ", and all of them are seeded for each sample, which is slow. If they belong to datasets "
                "that it joins, join those with torch's ConcatDataset, and do not override its __getitem__: "
                "then only the sample's own are seeded. Or let them share one generator. To accept the "
                "cost, declare scopes={'*': 'sample'}."
            )
            self.context.warnings.append(with_cause(text, "many generators"))

    def counter(self, index: Any, epoch: int) -> int:
        """The number that tells this sample in this epoch from all others. An index may be any key."""
        if self._ids and index is not None:
            return self._counters[id(index)]
        if (position := position_of(index, self.size)) is not None:
            return epoch * self.size + position
        return int.from_bytes(digest((epoch, index))[:8], "little")

    def spreads(self, request: MapRequest, seeds: list[Reseeder]) -> Iterable[tuple[int, int]]:
        """`spread` of each sample's counter. That is quicker for a whole batch than between its samples."""
        (indices, repeats, _), epoch, size = request.step, request.epoch, self.size
        if not any(seeds):
            return [(0, 0)] * len(indices)
        if self._ids:
            counters = [self._counters[id(index)] for index in indices]
        else:
            first = epoch * size
            counters = [
                first + i if type(i) is int and 0 <= i < size else self.counter(i, epoch) for i in indices
            ]
        if len(indices) < _MANY_SPREADS or any(repeats):
            return list(map(spread, counters, repeats))
        wide = wide_spreads(counters) if any(each.is_wide for each in seeds) else [0] * len(counters)
        return zip(narrow_spreads(counters), wide, strict=True)
