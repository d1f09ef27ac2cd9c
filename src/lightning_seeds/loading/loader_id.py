"""Says which loader of a run this is and which rank reads it. That goes into the key of each draw."""

from dataclasses import dataclass, replace

from lightning_seeds.generators.ref import GeneratorRef

STAGES = ("train", "val", "test", "predict")


@dataclass(frozen=True)
class LoaderId:
    """A loader's stage and name, and the rank that reads it."""

    stage: str = "train"
    name: str = "0"  # The loader's position or key in its list or dict.
    rank: int = 0
    world_size: int = 1
    shard: bool = True  # Whether we shard the samples among the ranks.
    first_epoch: int = 0  # The epoch at which the loader was built.
    # A device may run several logical ranks. `rank` is then the first of them, and `world_size` counts the
    # logical ranks of all devices.
    ranks_per_device: int = 1
    pads: bool = True  # Whether samples are repeated so that each rank gets the same number.
    is_logical: bool = False  # The user has asked for `world_size` ranks, whatever the number of devices.
    # The number of logical workers for an iterable dataset, if the user has asked for one.
    workers: int | None = None
    is_before_launch: bool = (
        False  # `seed_loader` took it for one process, as there was no process group yet.
    )

    @property
    def devices(self) -> int:
        return self.world_size // self.ranks_per_device

    @property
    def ranks(self) -> range:
        """The ranks that this device runs, in the order of their micro-batches."""
        return range(self.rank, self.world_size, self.devices)

    def for_micro_batch(self, micro_batch: int) -> "LoaderId":
        """The id that the rank of this micro-batch would have on a device of its own."""
        if self.ranks_per_device == 1:
            return self
        return replace(self, rank=self.ranks[micro_batch], ranks_per_device=1)

    def __str__(self) -> str:
        return f"{self.stage} loader" + ("" if self.name == "0" else f" {self.name!r}")

    def key(self, scope: str, epoch: int, cycle: int) -> tuple[str | int, ...]:
        """The loader's part of a key. `cycle` counts the passes over a short loader within one epoch."""
        shared = (self.stage, self.name, epoch, cycle)
        return shared if scope == "shared" else (*shared, self.rank)

    def of(self, ref: GeneratorRef) -> "LoaderId":
        """The id that keys the draws of `ref`.

        It is another loader's if the user has seeded a generator there alike, and another rank's if the user
        has given the two ranks one seed.
        """
        if ref.loader is None and ref.rank is None:
            return self
        name, rank = ref.loader or self.name, self.rank if ref.rank is None else ref.rank
        return replace(self, name=name, rank=rank)
