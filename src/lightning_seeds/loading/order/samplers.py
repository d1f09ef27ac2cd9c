"""Runs a user's sampler on generators that nothing else moves, alike on every rank."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.reseeding import Reseeder, Swap
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.sequences import length_of, take

_MOST_REHEARSED = 20_000_000  # units, over all earlier epochs: some seconds of work


def _layers(sampler: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The sampler and those that it wraps, each with its attributes."""
    for _ in range(8):
        state = {name.lstrip("_"): value for name, value in getattr(sampler, "__dict__", {}).items()}
        yield sampler, state
        sampler = state.get("sampler", state.get("batch_sampler"))


def shards_itself(sampler: Any) -> bool:
    for layer, state in _layers(sampler):
        if isinstance(layer, DistributedSampler):
            return True
        sizes = (state.get(name) for name in ("num_replicas", "world_size", "num_processes"))
        if {"rank", "global_rank", "process_index"} & set(state) and any(
            isinstance(size, int) and size > 1 for size in sizes
        ):
            return True
    return False


class SamplerRunner:
    """Calls a sampler's `set_epoch`, `__len__` and `__iter__`, each under seeds of its own."""

    def __init__(
        self,
        sampler: Any,
        path: str,
        search_context: Callable[[], SearchContext],
        loader_id: LoaderId,
        rule: Callable[[GeneratorRef], Rule],
        entropy_scope: str,
    ) -> None:
        self._sampler, self._path, self._rule, self._entropy_scope = sampler, path, rule, entropy_scope
        self._new_search_context, self._settings, self._loader_id = (
            search_context,
            search_context().settings,
            loader_id,
        )
        self.is_stock = type(sampler).__module__.startswith("torch.utils.data")
        self._told: int | None = None
        self._unread = loader_id.first_epoch  # the first epoch that the sampler has not run
        # As the uninterrupted run built it. A resumed run may build it with a count of what was consumed.
        self.first_numbers = self.numbers()
        self._knows_its_past = False
        self.last_length: int | None = None  # asking again in the middle of a pass could change the sampler
        self.search()

    def numbers(self) -> dict[str, int]:
        return {
            f"{depth}.{name}": value
            for depth, (_, state) in enumerate(_layers(self._sampler))
            for name, value in state.items()
            if type(value) is int and value >= 0
        }

    def meet(self, first_numbers: dict[str, int] | None) -> None:
        """Take over `first_numbers` from a checkpoint. A sampler that was given a count is not rehearsed."""
        if first_numbers is None:  # release 0.1.0 saved none, which leaves only the usual name to go by
            first_numbers = {name: n * ("consumed" not in name) for name, n in self.first_numbers.items()}
        self._knows_its_past |= any(
            n and first_numbers.get(name) == 0 for name, n in self.first_numbers.items()
        )
        self.first_numbers = first_numbers

    def search(self) -> None:
        self._search_context = self._new_search_context()
        self.generators = GeneratorSet(
            self._search_context,
            {self._path: self._sampler},
            self._rule,
            globals_as=f"{self._path}.global",
            modules_as=None if self.is_stock else f"{self._path}.modules",
            skip_data=self.is_stock,
        )

    @property
    def loader_id(self) -> LoaderId:
        """The site that keys the order: another loader's or rank's, if the user's seeds say so."""
        related = (s for s in self.generators.refs if s.loader is not None or s.rank is not None)
        return next(map(self._loader_id.of, related), self._loader_id)

    def _seeded(self, epoch: int, cycle: int, *use: str) -> Callable[[], Any]:
        """A maker of contexts. Each goes on with the draws where the last one stopped."""
        refs, loader_id, root = self.generators.refs, self.loader_id, self._settings.root("order")

        def tree(scope: str) -> SeedTree:
            return root.child("current", *use, scope, *loader_id.key(scope, epoch, cycle))

        swap = Swap(lambda: refs)
        context = SeedContext("a sampler", ("shared", "rank"), tree, lambda: tree(self._entropy_scope))
        with swap:
            Reseeder(refs, lambda s: (*self._loader_id.of(s).key(s.scope, epoch, cycle), *use)).apply()

        @contextlib.contextmanager
        def seeded() -> Iterator[None]:
            with swap, context:
                yield

        return seeded

    def __len__(self) -> int:
        if self.is_stock:
            return len(self._sampler)
        if self._told is None:  # so that the sampler sees one sequence of calls, whoever asks first
            self._tell(self._settings.varied(self._loader_id.stage, self._loader_id.first_epoch))
        with self._seeded(self._told or 0, 0, "len")():  # some samplers build their batches here
            self.last_length = len(self._sampler)
        return self.last_length

    def set_epoch(self, epoch: int) -> None:
        """Tell the sampler once. It first runs any epochs that it has missed, as it may build on them."""
        may_build = self._loader_id.stage == "train" and not (self.is_stock or self._knows_its_past)
        missed = range(self._unread, epoch) if may_build else range(0)
        if missed and (size := length_of(self)) and size * len(missed) <= _MOST_REHEARSED:
            for earlier in missed:
                self._tell(earlier)
                self.search()
                with self._seeded(earlier, 0)():
                    collections.deque(take(iter(self._sampler), size + 1), maxlen=0)
        self._unread = max(self._unread, epoch)
        self._tell(epoch)

    def _tell(self, epoch: int) -> None:
        if epoch == self._told:
            return
        self._told = epoch
        self.search()
        with self._seeded(epoch, 0, "set_epoch")():
            for sampler in (getattr(self._sampler, "sampler", None), self._sampler):
                if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                    set_epoch(epoch)
        length_of(self)

    def chunks(
        self, epoch: int, cycle: int, width: int, keep: Callable[[Any], Any], warn: Callable[[str], None]
    ) -> Iterator[list[Any]]:
        """One pass, `width` units at a time. Each goes through `keep` before the sampler goes on."""
        self.set_epoch(epoch)
        self._unread = max(self._unread, epoch + 1)
        self.search()
        for note in self._search_context.take_warnings():
            warn(note)
        seeded = self._seeded(epoch, cycle)
        ahead = width * max(1, len(self.generators.refs) // 8)  # many generators make a swap slow
        with seeded():
            units = iter(self._sampler)
        while True:
            with seeded():
                drawn = list(map(keep, take(units, ahead)))
            yield from (drawn[first : first + width] for first in range(0, len(drawn), width))
            if len(drawn) < ahead:
                return
