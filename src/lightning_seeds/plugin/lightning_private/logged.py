"""Saves and restores the values that training has logged with `self.log`.

Lightning saves none of them, although schedulers and callbacks act on them. There are two kinds: the latest
value of each name, and the running sums of what is averaged over the epoch. Lightning keeps each sum in a
result object, which it creates when the name is first logged.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from lightning_seeds.loading.state.stored import optional
from lightning_seeds.plugin.lightning_private import metrics
from lightning_seeds.plugin.lightning_private.trainer import imported

if TYPE_CHECKING:
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric

_STAND_IN = " (resumed)"  # This ends the key of a result that we have made. See `Logged._stand_in`.
_START = {"mean": 0.0, "sum": 0.0, "min": float("inf"), "max": float("-inf")}


@dataclass(frozen=True)
class Running:
    """One rank's part of a value that `self.log` reduces over the training epoch."""

    hook: str
    name: str
    reduce: Literal["mean", "sum", "min", "max"]
    on_step: bool
    prog_bar: bool
    logger: bool
    sync_dist: bool
    value: float
    # For a mean, this is the number of samples so far. At the epoch's end, `sync_dist` replaces it by its
    # mean over the ranks, which is a float after `steps.count_in_floats`.
    count: int | float
    # If a torchmetrics object was logged, this is its path, and `value` and `count` are not used.
    metric: str | None = optional()


def _dtype(*values: float) -> torch.dtype:
    """Torch's default dtype, or float64 if the default would round one of the values."""
    return torch.get_default_dtype() if torch.tensor(values).tolist() == list(values) else torch.float64


def _can_save(result: _ResultMetric) -> bool:
    """Whether the result reduces single numbers, and over no process group of the user's own."""
    return bool(result.is_tensor and result.value.numel() == 1 and result.meta.sync.group is None)


def _add(result: _ResultMetric, value: torch.Tensor, count: torch.Tensor | float) -> None:
    """Add a partial sum, minimum or maximum over `count` samples to `result`."""
    meta, value = result.meta, value.to(result.value.device)
    is_extreme = meta.is_max_reduction or meta.is_min_reduction
    result.value = meta.reduce_fx(result.value, value) if is_extreme else result.value + value
    if meta.is_mean_reduction:
        result.cumulated_batch_size = result.cumulated_batch_size + count
    result._computed = None


class Logged:
    """Reads and restores the logged values of one `fit`. Only `reduce_epoch` must be called on all ranks."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._connector = trainer, trainer._logger_connector
        self._results: Any = trainer.fit_loop.epoch_loop._results
        self._stand_ins: list[str] = []

    def _open(self) -> Iterator[tuple[str, Any]]:
        """The results that have been logged to since their last reset, with their keys."""
        return ((key, result) for key, result in self._results.items() if not result.has_reset)

    def latest(self) -> dict[str, float]:
        """The values of `trainer.callback_metrics`.

        Reading that property can start a reduction across ranks, which would hang if only this rank is
        saving.
        """
        values = dict(self._connector._callback_metrics)
        in_step = self._connector._first_loop_iter is not None
        for _, result in self._open() if self._trainer.training else ():
            meta = result.meta
            value = (result._forward_cache if meta.on_step else None) if in_step else result._computed
            if value is not None:
                values[meta.name] = values[meta.forked_name(in_step)] = value
        numbers = {name: v for name, v in values.items() if isinstance(v, (torch.Tensor, int, float))}
        tensors = {name: torch.as_tensor(v) for name, v in numbers.items()}
        return {name: float(value.detach()) for name, value in tensors.items() if value.numel() == 1}

    def running(self) -> dict[str, Running]:
        """This rank's running sums, by Lightning's key for each."""
        self.merge()
        paths = self._metric_paths()
        return {
            key.removesuffix(_STAND_IN): Running(
                meta.fx,
                meta.name,
                meta.reduce_fx.__name__ if result.is_tensor else "mean",
                bool(meta.on_step),
                bool(meta.prog_bar),
                bool(meta.logger),
                bool(meta.sync.should and not meta.sync.rank_zero_only),
                float(result.value.detach()) if result.is_tensor else 0.0,
                result.cumulated_batch_size.item() if result.is_tensor and meta.is_mean_reduction else 0,
                paths.get(id(result.value)),
            )
            for key, result in self._open()
            if (meta := result.meta).on_epoch and (_can_save(result) or id(result.value) in paths)
        }

    def _metric_paths(self) -> dict[int, str]:
        """The path of each module and metric, by its id."""
        return {id(part): path for path, part in metrics.modules(self._trainer).items()}

    def metrics_of_validation(self) -> list[Metric]:
        """The torchmetrics objects that Lightning will reset when the running validation ends."""
        results = self._trainer.fit_loop.epoch_loop.val_loop._results.values()
        return [result.value for result in results if not (result.is_tensor or result.has_reset)]

    def unfinished(self, *, even_if_saved: bool) -> Iterator[str]:
        """The names that are still being reduced over the epoch.

        Those that `running` can save are left out, unless `even_if_saved` is set.
        """
        is_over = self._connector._first_loop_iter is None and self._trainer.training
        paths = self._metric_paths()
        for _, result in self._open():
            meta = result.meta
            is_open = meta.on_epoch and not (is_over and result._computed is not None)
            if is_open and (even_if_saved or not (_can_save(result) or id(result.value) in paths)):
                yield from (meta.name, meta.forked_name(False))

    def restore(
        self, latest: Mapping[str, float], running: list[dict[str, Running]], *, in_epoch: bool
    ) -> None:
        """Put back what `latest` and `running` returned. `in_epoch` says that more batches will add to it.

        `running` has one entry for each rank that saved. Under another world size, each entry goes to exactly
        one of the current ranks, so that the total stays the same.
        """
        trainer, device = self._trainer, self._trainer.strategy.root_device
        self._connector._callback_metrics.update(
            {name: torch.tensor(v, dtype=_dtype(v), device=device) for name, v in latest.items()}
        )
        self.merge()
        ours = running[trainer.global_rank :: trainer.world_size]
        for key, first in (running[0] if running else {}).items():
            metric = metrics.modules(trainer).get(first.metric) if first.metric else None
            if first.metric and metric is None:  # The module no longer has that metric.
                continue
            result = self._results[key] if key in self._results else self._stand_in(key, first).to(device)
            result.has_reset = False
            if metric is not None:
                result.value = metric
                continue
            # All ranks must choose the same dtype, or their all-reduce aborts.
            dtype = _dtype(*(parts[key].value for parts in running if key in parts))
            result.value = torch.tensor(_START[first.reduce], dtype=dtype, device=device)
            if first.reduce == "mean":
                kind = dtype if isinstance(first.count, float) else torch.int64
                result.cumulated_batch_size = torch.tensor(0, dtype=kind, device=device)
            for part in (parts[key] for parts in ours if key in parts):
                _add(result, torch.tensor(part.value, dtype=dtype), part.count)
        if in_epoch and self._connector._first_loop_iter is None and trainer.training:
            # Otherwise Lightning takes the next call of `log` for the epoch's first, and resets the sums.
            self._connector._first_loop_iter = False

    def _stand_in(self, key: str, saved: Running) -> Any:
        """Make a result that holds a restored sum until the step logs that name again.

        It has a key of its own, because Lightning raises if a call of `log` differs in any argument from the
        result that is already under its key.
        """
        home = imported(self._trainer, "trainer.connectors.logger_connector.result")
        meta = home._Metadata(
            saved.hook, saved.name, saved.prog_bar, saved.logger, saved.on_step, True, saved.reduce
        )
        meta.sync = home._Sync(self._trainer.strategy.reduce, saved.sync_dist)
        result = self._results[key + _STAND_IN] = home._ResultMetric(meta, saved.metric is None)
        result._update_count = 1
        self._stand_ins += [key] * (key not in self._stand_ins)
        return result

    def merge(self) -> None:
        """Move each restored sum from its stand-in into the real result, once a step has created that."""
        for key in [key for key in self._stand_ins if key in self._results]:
            self._stand_ins.remove(key)
            saved, result = self._results.pop(key + _STAND_IN), self._results[key]
            if saved.is_tensor and _can_save(result) and result.meta.reduce_fx is saved.meta.reduce_fx:
                _add(result, saved.value, getattr(saved, "cumulated_batch_size", 0))

    def end_epoch(self) -> None:
        """Remove the stand-ins whose names were not logged again."""
        while self._stand_ins:
            del self._results[self._stand_ins.pop() + _STAND_IN]

    def reduce_epoch(self) -> None:
        """Reduce the restored sums to the epoch's values, for an epoch that will not be opened again."""
        self._connector.on_epoch_end()

    def reset(self) -> None:
        """Reset the sums as Lightning does after an epoch. That also resets logged torchmetrics objects."""
        self._results.reset()
        self.end_epoch()
