"""What the user's seeds say about a loader's generators, beyond that loader and this rank."""

from dataclasses import dataclass, field

from lightning_seeds.generators.search import Found


def rank_key(found: Found) -> str:
    """Its entry in `Relations.by_rank`. A global generator has one entry for all the places that use it."""
    return "global." + found.paths[0].rpartition(".")[2] if found.is_global else found.paths[0]


@dataclass
class Relations:
    """Worked out in the main process, before a pass. It travels to the workers."""

    # For a generator that is in step with one of an earlier loader: that loader's name and that generator's.
    twins: dict[str, tuple[str, str]] = field(default_factory=dict)
    # For a generator that the user seeded by rank: the lowest rank that gave it the same seed as this one.
    by_rank: dict[str, int] = field(default_factory=dict)
