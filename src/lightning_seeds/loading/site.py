"""Which loader of a run this is, and the part of a key that says so."""

from dataclasses import dataclass

from lightning_seeds.generators.settings import Settings

STAGES = ("train", "val", "test", "predict")


@dataclass(frozen=True)
class Site:
    stage: str = "train"
    name: str = "0"  # the loader's position or key in its list or dict
    rank: int = 0
    world_size: int = 1
    shard: bool = True  # whether we deal the samples out to the ranks
    first_epoch: int = 0  # the one at which the loader was built

    def __str__(self) -> str:
        return f"{self.stage} loader" + ("" if self.name == "0" else f" {self.name!r}")

    def varied(self, epoch: int, settings: Settings) -> int:
        """The epoch as this loader's streams see it."""
        return epoch if self.stage == "train" or settings.vary_eval else 0

    def key(self, scope: str, epoch: int, cycle: int) -> tuple[str | int, ...]:
        """`cycle` counts the passes over a short loader within one epoch."""
        shared = (self.stage, self.name, epoch, cycle)
        return shared if scope == "shared" else (*shared, self.rank)
