"""Adapts Lightning's steps, logging and batch limits to a device that runs several logical ranks."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.loader import driver_of
from lightning_seeds.loading.sequences import length_of, take
from lightning_seeds.patching import Call
from lightning_seeds.plugin.lightning_private import calls
from lightning_seeds.plugin.lightning_private.trainer import imported


class DeviceStepFetcher:
    """Stands in for the training loop's fetcher during one step.

    When Lightning asks for a batch, it takes one for each of the device's logical ranks and returns the
    first.
    """

    def __init__(self, fetcher: Any, ranks_per_device: int, batches: list[Any]) -> None:
        """The list `batches` is filled with all the batches that are taken."""
        self._fetcher, self._ranks_per_device, self._batches = fetcher, ranks_per_device, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fetcher, name)

    def __next__(self) -> Any:
        items = [next(self._fetcher), *take(self._fetcher, self._ranks_per_device - 1)]
        self._batches[:] = [batch for batch, *_ in items]
        if len(items) < self._ranks_per_device or len({batch is None for batch in self._batches}) > 1:
            raise SeedError(
                "The training loader has left out a batch of one logical rank, or has given None for it. "
                "Each rank needs one at each step, as under DDP. Replace bad samples in the dataset instead."
            )
        return items[0]


def start_micro_batch(trainer: Trainer, batch: Any) -> Any:
    """Move a later micro-batch to the device and call its start hooks, as Lightning did for the first."""
    batch = calls.on_device(trainer, batch)
    trainer._logger_connector.on_batch_start(batch)
    calls.call_hook(trainer, "on_train_batch_start", batch, trainer.fit_loop.epoch_loop.batch_idx)
    return batch


def transfer_methods(trainer: Trainer) -> list[tuple[object, str]]:
    """The methods that call the transfer hooks, as pairs of an object and a method's name."""
    return [(trainer.lightning_module, "_on_before_batch_transfer"), (trainer.strategy, "batch_to_device")]


def training_results(trainer: Trainer) -> Any:
    """The collection of Lightning's that `self.log` writes to during training."""
    return trainer.fit_loop.epoch_loop._results


def log_for(trainer: Trainer, batch: Any) -> None:
    """Let `self.log` take its batch size from `batch`."""
    trainer._logger_connector.on_batch_start(batch)


class StepLogs:
    """Gives each value that is logged with `on_step` the result that real ranks would give.

    Each micro-batch overwrites the value of the one before. Real ranks would show rank 0's, or with
    `sync_dist` the reduction over all.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._results = training_results(trainer)
        self._before = {key: result._forward_cache for key, result in self._results.items()}
        self._values: dict[str, list[Any]] = {}

    def collect(self) -> None:
        """Keep the values that have been logged since the last call."""
        for key, result in self._results.items():
            if result._forward_cache is not self._before.get(key):
                self._before[key] = result._forward_cache
                self._values.setdefault(key, []).append(result._forward_cache)

    def merge(self) -> None:
        """Write the value for the whole step back, where Lightning's loggers read it."""
        for key, values in self._values.items():
            result = self._results[key]
            is_reduced = result.is_tensor and result.meta.sync.should and not result.meta.sync.rank_zero_only
            result._forward_cache = result.meta.reduce_fx(torch.stack(values)) if is_reduced else values[0]


@contextlib.contextmanager
def keeping_sync_dist(trainer: Trainer) -> Iterator[None]:
    """Make the strategy look distributed.

    On one device `self.log` otherwise drops its `sync_dist` argument, which `StepLogs` needs to know.
    """
    own = {} if trainer._accelerator_connector.is_distributed else vars(trainer.strategy)
    own["is_distributed"] = True
    try:
        yield
    finally:
        del own["is_distributed"]


def scale_limits(trainer: Trainer, loop: Any, stage: str) -> None:
    """Multiply `limit_val_batches` and the like by the number of logical ranks on this device.

    The user's limit is meant for each rank, and Lightning counts the batches of all of them.
    """
    parse = imported(trainer, "trainer.connectors.data_connector")._parse_num_batches
    limits = loop.max_batches if stage == "predict" else loop._max_batches
    for position, leaf in enumerate(() if loop._combined_loader is None else loop._combined_loader.flattened):
        ranks_per_device = driver.loader_id.ranks_per_device if (driver := driver_of(leaf)) else 1
        if ranks_per_device > 1 and (length := length_of(leaf)) != 0:
            device_steps = float("inf") if length is None else -(-length // ranks_per_device)
            limit = (
                parse(trainer.state.stage, device_steps, getattr(trainer, f"limit_{stage}_batches"))
                * ranks_per_device
            )
            limits[position] = limit if length is None else min(length, limit)


@contextlib.contextmanager
def scaled_sanity_check(trainer: Any, ranks_per_device: int) -> Iterator[None]:
    """Multiply `num_sanity_val_steps` within this block, for the same reason as `scale_limits`."""
    steps = trainer.num_sanity_val_steps
    trainer.num_sanity_val_steps = steps * ranks_per_device if trainer.sanity_checking else steps
    try:
        yield
    finally:
        trainer.num_sanity_val_steps = steps


def count_in_floats(trainer: Trainer) -> None:
    """Make Lightning count the samples behind each logged mean in floats.

    `sync_dist` averages the ranks' counts, and rounds the result down if they are integers. That gives a
    wrong mean if the ranks have read different numbers of samples.
    """
    for result in (trainer._results or {}).values():
        if result.is_tensor and result.meta.is_mean_reduction:
            result.cumulated_batch_size = result.cumulated_batch_size.to(result.value.dtype)


def closure_of_micro_batches(
    run_all: Callable[[Any, Callable[[Any], Any]], Any], run: Call, kwargs: dict[str, Any], *others: Any
) -> Any:
    """Build the closure that Lightning hands to the optimizer, so that it runs all micro-batches.

    `run` is Lightning's own way to build one, and the first of `kwargs` is the batch. The result calls
    `run_all(batch, step)`, where `step(batch)` runs Lightning's closure for one micro-batch.
    """
    first = next(iter(kwargs))

    def step(batch: Any) -> Any:
        return run.func(type(kwargs)({**kwargs, first: batch}), *others).closure()

    closure = run()
    closure.closure = torch.enable_grad()(lambda: run_all(kwargs[first], step))
    return closure
