"""Records how the user has related a loader's generators to those of other loaders and of other ranks.

Equal seeds in two loaders keep their rows paired, and `seed + rank` makes ranks differ. Our seeds replace the
user's, and must keep both relations.
"""

from dataclasses import dataclass, field

from lightning_seeds.generators.ref import GeneratorRef


def rank_key(ref: GeneratorRef) -> str:
    """The generator's key in `Relations.by_rank`. A global one has the same key wherever it is used."""
    if ref.in_module:
        return f"modules.{ref.in_module}"
    return "global." + ref.path.rpartition(".")[2] if ref.is_global else ref.path


@dataclass
class Relations:
    """It is worked out in the main process before a pass, and sent to the workers."""

    # For a generator that is linked to one of an earlier loader: that loader's name and that generator's.
    linked: dict[str, tuple[str, str]] = field(default_factory=dict)
    # For a generator that the user seeded by rank: the lowest rank that gave it the same seed as this one.
    by_rank: dict[str, int] = field(default_factory=dict)
