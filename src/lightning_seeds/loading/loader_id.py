"""Which loader of a run this is, and the part of a key that says so."""

from dataclasses import dataclass, replace

from lightning_seeds.generators.ref import GeneratorRef

STAGES = ("train", "val", "test", "predict")


@dataclass(frozen=True)
class LoaderId:
    """A loader's stage and name, and the rank that reads it."""

    stage: str = "train"
    name: str = "0"  # the loader's position or key in its list or dict
    rank: int = 0
    world_size: int = 1
    shard: bool = True  # whether we deal the samples out to the ranks
    first_epoch: int = 0  # the one at which the loader was built
    # A device may play several logical ranks. `rank` is then the first of them, and `world_size` counts all.
    ranks_per_device: int = 1
    pads: bool = True  # whether samples are repeated to give each rank as many
    is_logical: bool = False  # the user has asked for `world_size` ranks, whatever the devices
    workers: int | None = None  # the logical workers of an iterable, if the user has asked for a number

    @property
    def devices(self) -> int:
        return self.world_size // self.ranks_per_device

    @property
    def ranks(self) -> range:
        """Those that this device plays, in their order within a batch."""
        return range(self.rank, self.world_size, self.devices)

    def for_micro_batch(self, micro_batch: int) -> "LoaderId":
        """That of one of `ranks`, as it would be on a device of its own."""
        return (
            self
            if self.ranks_per_device == 1
            else replace(self, rank=self.ranks[micro_batch], ranks_per_device=1)
        )

    def __str__(self) -> str:
        return f"{self.stage} loader" + ("" if self.name == "0" else f" {self.name!r}")

    def key(self, scope: str, epoch: int, cycle: int) -> tuple[str | int, ...]:
        """`cycle` counts the passes over a short loader within one epoch."""
        shared = (self.stage, self.name, epoch, cycle)
        return shared if scope == "shared" else (*shared, self.rank)

    def of(self, ref: GeneratorRef) -> "LoaderId":
        """The site whose key `ref` takes: that of its twin in another loader, or of its peer's rank."""
        if ref.loader is None and ref.rank is None:
            return self
        name, rank = ref.loader or self.name, self.rank if ref.rank is None else ref.rank
        return replace(self, name=name, rank=rank)
