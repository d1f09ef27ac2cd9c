"""What the user's seeds say about a loader's generators, beyond that loader and this rank."""

from dataclasses import dataclass, field

from lightning_seeds.generators.ref import GeneratorRef


def rank_key(ref: GeneratorRef) -> str:
    """Its entry in `Relations.by_rank`. A global generator has one entry for all the places that use it."""
    if ref.in_module:
        return f"modules.{ref.in_module}"
    return "global." + ref.path.rpartition(".")[2] if ref.is_global else ref.path


@dataclass
class Relations:
    """Worked out in the main process, before a pass. It travels to the workers."""

    # For a generator that is in step with one of an earlier loader: that loader's name and that generator's.
    linked: dict[str, tuple[str, str]] = field(default_factory=dict)
    # For a generator that the user seeded by rank: the lowest rank that gave it the same seed as this one.
    by_rank: dict[str, int] = field(default_factory=dict)
