"""Recognises a sampler that has resumed by itself, as Megatron's do from a count of consumed samples.

Such a sampler begins with the first batch that is still to do. If we then skipped the batches that were done,
as many again would be lost.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from lightning_seeds.loading.order.sharding import Step

_MOST_LISTED = 2_000_000  # At most this many indices are read ahead to count the steps that are left.

SKIPS_AGAIN = (
    "Its sampler resumed by itself, and leaves the same batches out of this epoch too. Let it start later "
    "epochs from 0, or give it no count: lightning-seeds skips the batches that were done."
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
