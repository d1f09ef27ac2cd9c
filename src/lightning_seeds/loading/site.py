"""Which loader of a run this is, and the part of a key that says so."""

from dataclasses import dataclass

STAGES = ("train", "val", "test", "predict")


@dataclass(frozen=True)
class Site:
    stage: str = "train"
    name: str = "0"  # the loader's position or key in its list or dict
    rank: int = 0
    world_size: int = 1
    shard: bool = True  # whether we deal the samples out to the ranks

    def __str__(self) -> str:
        return f"{self.stage} loader" + ("" if self.name == "0" else f" {self.name!r}")

    def key(self, scope: str, epoch: int, cycle: int) -> tuple[str | int, ...]:
        """`cycle` counts the passes over a short loader within one epoch."""
        shared = (self.stage, self.name, epoch, cycle)
        return shared if scope == "shared" else (*shared, self.rank)
