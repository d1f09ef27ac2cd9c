"""Runs a user's sampler so that its order is the same on every rank, whatever else draws in between.

Some samplers resume by themselves, as Megatron's do from a count of consumed samples, and begin with the
first batch that is still to do. They are recognised here, since skipping the finished batches would lose as
many again.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DistributedSampler

from lightning_seeds.generators.context import SeedContext
from lightning_seeds.generators.generator_set import GeneratorSet, Rule, SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.reseeding import Reseeder, Swap
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.order.sharding import Step
from lightning_seeds.loading.sequences import length_of, take

_MOST_UNITS_RUN_AGAIN = 20_000_000  # This is for all earlier epochs together, and takes some seconds.


def layers(sampler: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The sampler and those that it wraps, each with its attributes."""
    for _ in range(8):
        state = {name.lstrip("_"): value for name, value in getattr(sampler, "__dict__", {}).items()}
        yield sampler, state
        sampler = state.get("sampler", state.get("batch_sampler"))


def shards_itself(sampler: Any) -> bool:
    """Whether the sampler, or one that it wraps, already gives only this rank's share."""
    for layer, state in layers(sampler):
        if isinstance(layer, DistributedSampler):
            return True
        sizes = (state.get(name) for name in ("num_replicas", "world_size", "num_processes"))
        if {"rank", "global_rank", "process_index"} & set(state) and any(
            isinstance(size, int) and size > 1 for size in sizes
        ):
            return True
    return False


@dataclass(eq=False, repr=False)
class SamplerRunner:
    """Calls a sampler's `set_epoch`, `__len__` and `__iter__`, each under seeds of its own."""

    sampler: Any
    path: str
    new_search_context: Callable[[], SearchContext]
    loader_id: LoaderId
    rule: Callable[[GeneratorRef], Rule]
    entropy_scope: str  # The scope of a generator that the sampler makes with no seed.

    def __post_init__(self) -> None:
        self._settings = self.new_search_context().settings
        self.is_stock = type(self.sampler).__module__.startswith("torch.utils.data")
        self._told_epoch: int | None = None
        self._first_missed_epoch = self.loader_id.first_epoch  # The first epoch that the sampler has not run.
        # The sampler's numbers as the uninterrupted run built it. A resumed run may build it with a count of
        # what was consumed, and the difference shows that.
        self.first_numbers = self.numbers()
        self._was_given_a_count = False
        # The latest length is kept, as asking again in the middle of a pass could change the sampler.
        self.last_length: int | None = None
        self.search()

    def numbers(self) -> dict[str, int]:
        """The integer attributes of the sampler and of those that it wraps."""
        return {
            f"{depth}.{name}": value
            for depth, (_, state) in enumerate(layers(self.sampler))
            for name, value in state.items()
            if type(value) is int and value >= 0
        }

    def meet(self, first_numbers: dict[str, int] | None) -> None:
        """Take over `first_numbers` from a checkpoint.

        If one of them was 0 then and is not now, the user has told the sampler how far the run has got. It
        must then not be run through the earlier epochs.
        """
        # Release 0.1.0 saved none, which leaves only the usual name to go by.
        if first_numbers is None:
            first_numbers = {name: n * ("consumed" not in name) for name, n in self.first_numbers.items()}
        self._was_given_a_count |= any(
            n and first_numbers.get(name) == 0 for name, n in self.first_numbers.items()
        )
        self.first_numbers = first_numbers

    def search(self) -> None:
        self._search_context = self.new_search_context()
        self.generators = GeneratorSet(
            self._search_context,
            {self.path: self.sampler},
            self.rule,
            globals_as=f"{self.path}.global",
            modules_as=None if self.is_stock else f"{self.path}.modules",
            skip_data=self.is_stock,
        )

    @property
    def keying_id(self) -> LoaderId:
        """The id that keys the order. It is another loader's or rank's if the user's seeds relate the two."""
        related = (ref for ref in self.generators.refs if ref.loader is not None or ref.rank is not None)
        return next(map(self.loader_id.of, related), self.loader_id)

    def _seeded(
        self, epoch: int, cycle: int, *use: str
    ) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """Seed the sampler's generators, and return a function that makes a context for running its code.

        Each such context goes on with the draws where the last one stopped, and code outside sees none of
        them.
        """
        refs, loader_id, root = self.generators.refs, self.keying_id, self._settings.root("order")

        def tree(scope: str) -> SeedTree:
            return root.child("current", *use, scope, *loader_id.key(scope, epoch, cycle))

        swap = Swap(lambda: refs)
        context = SeedContext("a sampler", ("shared", "rank"), tree, lambda: tree(self.entropy_scope))
        with swap:
            Reseeder(refs, lambda ref: (*self.loader_id.of(ref).key(ref.scope, epoch, cycle), *use)).apply()

        @contextlib.contextmanager
        def seeded() -> Iterator[None]:
            with swap, context:
                yield

        return seeded

    def __len__(self) -> int:
        if self.is_stock:
            return len(self.sampler)
        # The sampler must see one sequence of calls, whoever asks for its length first.
        if self._told_epoch is None:
            self._tell(self._settings.varied(self.loader_id.stage, self.loader_id.first_epoch))
        # Some samplers build their batches in `__len__`.
        with self._seeded(self._told_epoch or 0, 0, "len")():
            self.last_length = len(self.sampler)
        return self.last_length

    def set_epoch(self, epoch: int) -> None:
        """Tell the sampler its epoch, once.

        After a resume it is first run through the epochs that it has missed, since it may shuffle in place or
        count its passes.
        """
        may_build = self.loader_id.stage == "train" and not (self.is_stock or self._was_given_a_count)
        missed = range(self._first_missed_epoch, epoch) if may_build else range(0)
        if missed and (size := length_of(self)) and size * len(missed) <= _MOST_UNITS_RUN_AGAIN:
            for earlier in missed:
                self._tell(earlier)
                self.search()
                with self._seeded(earlier, 0)():
                    collections.deque(take(iter(self.sampler), size + 1), maxlen=0)
        self._first_missed_epoch = max(self._first_missed_epoch, epoch)
        self._tell(epoch)

    def _tell(self, epoch: int) -> None:
        if epoch == self._told_epoch:
            return
        self._told_epoch = epoch
        self.search()
        with self._seeded(epoch, 0, "set_epoch")():
            for sampler in (getattr(self.sampler, "sampler", None), self.sampler):
                if callable(set_epoch := getattr(sampler, "set_epoch", None)):
                    set_epoch(epoch)
        length_of(self)

    def chunks(
        self, epoch: int, cycle: int, width: int, keep: Callable[[Any], Any], warn: Callable[[str], None]
    ) -> Iterator[list[Any]]:
        """The units of one pass, `width` at a time.

        Each unit goes through `keep` before the sampler goes on, as a batch sampler may use one list for all
        batches.
        """
        self.set_epoch(epoch)
        self._first_missed_epoch = max(self._first_missed_epoch, epoch + 1)
        self.search()
        for text in self._search_context.take_warnings():
            warn(text)
        seeded = self._seeded(epoch, cycle)
        # With many generators, entering the context is slow, so more units are drawn at once.
        ahead = width * max(1, len(self.generators.refs) // 8)
        with seeded():
            units = iter(self.sampler)
        while True:
            with seeded():
                drawn = list(map(keep, take(units, ahead)))
            yield from (drawn[first : first + width] for first in range(0, len(drawn), width))
            if len(drawn) < ahead:
                return


_MOST_LISTED = 2_000_000  # At most this many indices are read ahead to count the steps that are left.

SKIPS_AGAIN = (
    "Its sampler resumed by itself, and leaves the same batches out of this epoch too. Let it start later "
    "epochs from 0, or remove its resume code: lightning-seeds skips the batches that were done."
)
_REPEATS = (
    "Its sampler resumed by itself, and gives an index more than once in an epoch. A sample's draws depend "
    "on how often it has come up, which is not known for the part that was left out, so they may repeat "
    "earlier ones. For equal draws, let the sampler start from 0: lightning-seeds skips the batches that "
    "were done."
)


@dataclass(frozen=True)
class SavedPass:
    """What a checkpoint knows of the pass that it interrupted. Steps are counted in this run's layout."""

    epoch: int
    cycle: int
    done: int
    first_digest: str  # A digest of its first `width` units.
    width: int
    last_step: Step | None
    consumed: frozenset[int]  # How many batches or optimizer steps were done, in the epoch and in the run.
    report: Callable[[], None]  # Call this to report that the order has changed.


def growth(before: Mapping[str, int], now: Mapping[str, int]) -> set[int]:
    """By how much a sampler's numbers have grown."""
    return {now[name] - was for name, was in before.items() if now.get(name, 0) > was}


def done_before(
    saved: SavedPass, steps: Iterator[Step], grown: set[int], length: int | None, world_size: int
) -> tuple[int, Iterator[Step]]:
    """For a pass that begins differently from `saved`, return how many steps it leaves out, and its steps.

    The sampler has resumed by itself if one of its numbers has grown by what was consumed, or if exactly the
    remaining steps are left. In any other case the change of order is reported.
    """
    ahead = list(itertools.islice(steps, 1))
    size = len(ahead[0].indices) if ahead else 1
    sizes = {1, size, len(saved.last_step.indices) if saved.last_step else 1}
    is_counted = any(n * k * w in grown for n in saved.consumed for k in sizes for w in (1, world_size))
    is_resumed = is_certain = is_counted
    if not is_counted and length is not None and length * size <= _MOST_LISTED:
        left = length - saved.done
        ahead += itertools.islice(steps, left)
        is_resumed, is_certain = len(ahead) <= left, len(ahead) == left
    elif not is_counted:
        is_resumed = bool(grown)
    if not is_certain:
        saved.report()
    return saved.done if is_resumed else 0, itertools.chain(ahead, steps)


def warning_of_repeats(
    saved: SavedPass, steps: Iterator[Step], warn: Callable[[str], None]
) -> Iterator[Step]:
    """Yield `steps`, and warn once if the sampler gives an index more than once in the epoch."""
    has_repeated = saved.last_step is not None and any(saved.last_step.repeats)
    for step in steps:
        if has_repeated or any(step.repeats):
            warn(_REPEATS)
            yield step
            break
        yield step
    yield from steps
