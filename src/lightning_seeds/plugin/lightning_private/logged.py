"""What training has logged. Lightning saves none of it, though schedulers and callbacks act on it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer

from lightning_seeds.loading.state.stored import optional
from lightning_seeds.plugin.lightning_private import metrics
from lightning_seeds.plugin.lightning_private.trainer import imported

_STAND_IN = " (resumed)"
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
    count: int  # of samples, for a mean
    metric: str | None = optional()  # the path of the torchmetrics object that was logged, in place of a sum


def _dtype(*values: float) -> torch.dtype:
    """The default precision, unless that would round one of them."""
    return torch.get_default_dtype() if torch.tensor(values).tolist() == list(values) else torch.float64


def _can_save(result: Any) -> bool:
    """Whether it is a sum of single numbers."""
    return bool(result.is_tensor and result.value.numel() == 1 and result.meta.sync.group is None)


def _add(result: Any, value: torch.Tensor, count: torch.Tensor | int) -> None:
    meta, value = result.meta, value.to(result.value.device)
    is_extreme = meta.is_max_reduction or meta.is_min_reduction
    result.value = meta.reduce_fx(result.value, value) if is_extreme else result.value + value
    if meta.is_mean_reduction:
        result.cumulated_batch_size = result.cumulated_batch_size + count
    result._computed = None


class Logged:
    """Reads and restores the logged values of one `fit`. Only `settle` needs all ranks."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._connector = trainer, trainer._logger_connector
        self._results: Any = trainer.fit_loop.epoch_loop._results
        self._stand_ins: list[str] = []

    def _open(self) -> Iterator[tuple[str, Any]]:
        return ((key, result) for key, result in self._results.items() if not result.has_reset)

    def latest(self) -> dict[str, float]:
        """`trainer.callback_metrics`, without the reduction across ranks that reading it can start."""
        values = dict(self._connector._callback_metrics)
        in_step = self._connector._first_loop_iter is not None
        for _, result in self._open() if self._trainer.training else ():
            meta = result.meta
            value = (result._forward_cache if meta.on_step else None) if in_step else result._computed
            if value is not None:
                values[meta.name] = values[meta.forked_name(in_step)] = value
        tensors = {
            name: torch.as_tensor(v)
            for name, v in values.items()
            if isinstance(v, (torch.Tensor, int, float))
        }
        return {name: float(value.detach()) for name, value in tensors.items() if value.numel() == 1}

    def running(self) -> dict[str, Running]:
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
                int(result.cumulated_batch_size) if result.is_tensor and meta.is_mean_reduction else 0,
                paths.get(id(result.value)),
            )
            for key, result in self._open()
            if (meta := result.meta).on_epoch and (_can_save(result) or id(result.value) in paths)
        }

    def _metric_paths(self) -> dict[int, str]:
        has_metrics = not all(result.is_tensor for _, result in self._open())
        return (
            {id(part): path for path, part in metrics.modules(self._trainer).items()} if has_metrics else {}
        )

    def metrics_of_validation(self) -> list[Any]:
        """The torchmetrics objects that Lightning will reset when the running validation ends."""
        results = self._trainer.fit_loop.epoch_loop.val_loop._results.values()
        return [result.value for result in results if not (result.is_tensor or result.has_reset)]

    def unfinished(self, *, even_if_saved: bool) -> Iterator[str]:
        """The names of what is still being reduced over the epoch, and is not in `running`."""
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
        """`running` is by rank. Under another world size, each saved part goes to one of today's ranks."""
        trainer, device = self._trainer, self._trainer.strategy.root_device
        self._connector._callback_metrics.update(
            {name: torch.tensor(v, dtype=_dtype(v), device=device) for name, v in latest.items()}
        )
        self.merge()
        ours = running[trainer.global_rank :: trainer.world_size]
        for key, first in (running[0] if running else {}).items():
            metric = metrics.modules(trainer).get(first.metric) if first.metric else None
            if first.metric and metric is None:  # the module no longer has it
                continue
            result = self._results[key] if key in self._results else self._stand_in(key, first).to(device)
            result.has_reset = False
            if metric is not None:
                result.value = metric
                continue
            # All ranks need one type, or their all-reduce aborts.
            dtype = _dtype(*(parts[key].value for parts in running if key in parts))
            result.value = torch.tensor(_START[first.reduce], dtype=dtype, device=device)
            if first.reduce == "mean":
                result.cumulated_batch_size = torch.tensor(0, device=device)
            for part in (parts[key] for parts in ours if key in parts):
                _add(result, torch.tensor(part.value, dtype=dtype), part.count)
        if in_epoch and self._connector._first_loop_iter is None and trainer.training:
            self._connector._first_loop_iter = False  # or the next call of `log` would start afresh

    def _stand_in(self, key: str, saved: Running) -> Any:
        """Holds a sum until it is logged again. Under the real key, it would have to match that call."""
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
        """Hand each restored sum over to the result that a step has made for it."""
        for key in [key for key in self._stand_ins if key in self._results]:
            self._stand_ins.remove(key)
            saved, result = self._results.pop(key + _STAND_IN), self._results[key]
            if saved.is_tensor and _can_save(result) and result.meta.reduce_fx is saved.meta.reduce_fx:
                _add(result, saved.value, getattr(saved, "cumulated_batch_size", 0))

    def end_epoch(self) -> None:
        while self._stand_ins:
            del self._results[self._stand_ins.pop() + _STAND_IN]

    def settle(self) -> None:
        """Reduce what was restored of an epoch that will not run again."""
        self._connector.on_epoch_end()

    def reset(self) -> None:
        """As Lightning does after that epoch. It resets the torchmetrics objects that were logged too."""
        self._results.reset()
        self.end_epoch()
