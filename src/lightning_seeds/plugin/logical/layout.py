"""Works out which logical ranks each device runs, and refuses a run in which that cannot work."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private import strategies
from lightning_seeds.plugin.options import Options

# Each message about code that cannot run as micro-batches ends with one or both of these.
CONTRACT = "Under logical_ranks, a step may depend only on its own batch, the weights and its draws."
REAL_RANKS = (
    "To keep this code, leave logical_ranks out and run as many real ranks. If memory allows, several can "
    'use one GPU over gloo: see "Real ranks that share a GPU" in docs/recipes.md.'
)


@dataclass(frozen=True)
class Layout:
    """How the logical ranks are spread over the devices.

    With two devices and six logical ranks, device 0 runs ranks 0, 2 and 4, and device 1 runs 1, 3 and 5.
    Without `logical_ranks`, each device is one rank.
    """

    rank: int  # This is the device's data-parallel rank, and so also its first logical rank.
    devices: int
    size: int  # This is the number of logical ranks on all devices together.
    is_logical: bool = False  # The user has set `logical_ranks`.
    is_exact: bool = False  # The user has set `exact_weights`.
    pads_eval: bool = True
    workers: int | None = None  # This is `logical_workers`, which counts those of one rank.

    @classmethod
    def agreed(cls, trainer: Trainer, options: Options | None) -> "Layout":
        """This device's layout. All ranks raise an error unless all have asked for the same."""
        layouts = distributed.on_all_ranks(trainer, lambda: cls.of(trainer, options))
        if len({dataclasses.replace(layout, rank=0) for layout in layouts}) > 1:
            raise SeedError(
                "The ranks have different logical_ranks, logical_workers, exact_weights or pad_eval. Give "
                "all the same."
            )
        return cls.of(trainer, options)

    @classmethod
    def of(cls, trainer: Trainer, options: Options | None) -> "Layout":
        rank, devices = distributed.data_parallel_layout(trainer)
        if options is None:
            return cls(rank, devices, devices)
        size = options.logical_ranks or devices
        if size % devices:
            counts = ", ".join(str(count) for count in range(1, size + 1) if size % count == 0)
            raise SeedError(
                f"logical_ranks={size} cannot be divided evenly among {devices} data-parallel devices. Use "
                f"one of these counts of devices, over all nodes: {counts}."
            )
        is_logical = options.logical_ranks is not None
        return cls(
            rank, devices, size, is_logical, options.exact_weights, options.pad_eval, options.logical_workers
        )

    @property
    def ranks_per_device(self) -> int:
        return self.size // self.devices

    @property
    def summed_by(self) -> str | None:
        """How the gradients are summed, or None for DDP's ordinary way.

        Two runs with as many logical ranks get the same bits if this is equal. A checkpoint stores it.
        """
        if self.is_exact:
            return "logical order"
        return f"{self.devices} devices" if self.ranks_per_device > 1 else None

    def rank_of(self, micro_batch: int) -> int:
        """The logical rank that this device's micro-batch with that number belongs to."""
        return micro_batch * self.devices + self.rank

    def require_device_per_rank(self, obstacle: str, warn: Callable[[str], None]) -> None:
        """Raise an error unless each logical rank has a device of its own, as `obstacle` demands.

        If each has one, warn instead. The user should learn now that the run cannot later resume on fewer
        devices.
        """
        if self.ranks_per_device > 1:
            raise SeedError(
                f"With logical_ranks={self.size}, each device must run {self.ranks_per_device} ranks, but "
                f"{obstacle} Or run on {self.size} devices. {REAL_RANKS}"
            )
        if self.is_logical and self.size > 1:
            warn(
                f"This run cannot go on with fewer devices than its {self.size} logical ranks: {obstacle} "
                f"{REAL_RANKS}"
            )


_MANUAL = "the module steps its optimizers by itself (manual optimisation). Use automatic_optimization=True."


def obstacles_to_micro_batches(trainer: Trainer) -> Iterator[str]:
    """The reasons why one device could not run this training step for several ranks."""
    module: Any = trainer.lightning_module
    if not module.automatic_optimization:
        yield _MANUAL
    if "dataloader_iter" in inspect.signature(module.training_step).parameters:
        yield "training_step takes dataloader_iter, and so reads its own batches. Let it take a batch."
    if trainer.strategy.handles_gradient_accumulation:
        yield f"{type(trainer.strategy).__name__} counts the backward passes by itself. Use DDP or FSDP."
    if strategies.offloads_gradients(trainer):
        yield "FSDP with cpu_offload keeps only the gradients of the last backward pass. Remove cpu_offload."
    if strategies.syncs_batch_norm(trainer) or any(
        isinstance(part, torch.nn.SyncBatchNorm) for part in module.modules()
    ):
        yield f"SyncBatchNorm needs the batches of all ranks at once. {CONTRACT} Use BatchNorm or GroupNorm."


def _obstacles_to_exact_sums(trainer: Trainer) -> Iterator[str]:
    """The reasons why `GradientSum` could not sum this run's gradients."""
    module = trainer.lightning_module
    if not strategies.keeps_whole_replicas(trainer):
        yield f"{type(trainer.strategy).__name__} sums the gradients in its own way. Use one device or DDP."
    if not module.automatic_optimization:
        yield _MANUAL
    if option := strategies.own_reduction(trainer):
        yield f"DDP has {option}, which changes how the gradients are summed. Remove that."
    for name, part in module.named_modules():
        if isinstance(part, (torch.nn.Embedding, torch.nn.EmbeddingBag)) and part.sparse:
            yield f"{name} has sparse gradients. Pass sparse=False to it."


def refuse_exact_weights(obstacle: str) -> NoReturn:
    raise SeedError(f"exact_weights=True cannot hold here: {obstacle} Or leave exact_weights out.")


def check_training(trainer: Trainer, layout: Layout, warn: Callable[[str], None]) -> None:
    """Refuse a `fit` that cannot keep the promise of `logical_ranks` or `exact_weights`."""
    for obstacle in _obstacles_to_exact_sums(trainer) if layout.is_exact else ():
        refuse_exact_weights(obstacle)
    for obstacle in obstacles_to_micro_batches(trainer) if layout.is_logical else ():
        layout.require_device_per_rank(obstacle, warn)
    if (
        layout.is_exact
        and trainer.strategy.root_device.type == "cuda"
        and (torch.backends.cudnn.benchmark or not torch.are_deterministic_algorithms_enabled())
    ):
        warn(
            "exact_weights=True sums the gradients in one order, but some of a GPU's kernels give other "
            "bits at each call. Pass Trainer(deterministic=True), without benchmark=True."
        )
