"""Finds the generators that the user has seeded by rank, by comparing the ranks' seeds."""

from collections.abc import Iterable

from lightning.pytorch import Trainer

from lightning_seeds.generators.origins import seed_of
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.relations import rank_key
from lightning_seeds.plugin import distributed


def seeded_by_rank(trainer: Trainer, generators: Iterable[GeneratorRef]) -> dict[str, int]:
    """Entries for `Relations.by_rank`. All ranks must call this, when our own seeds are alike on them.

    States would not do: they also differ where the system gave the seed, or where one rank has drawn more.
    """
    rank, size = distributed.data_parallel_layout(trainer)
    if size == 1:
        return {}
    ours = {rank_key(ref): seed_of(ref) for ref in generators if ref.adapter.get_state}
    everyone = distributed.gather(trainer, (rank, ours))
    result = {}
    for key, seed in ours.items():
        seeds = {theirs.get(key) for _, theirs in everyone}
        if None not in seeds and len(seeds) > 1:
            result[key] = min(other for other, theirs in everyone if theirs[key] == seed)
    return result
