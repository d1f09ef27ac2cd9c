"""What training has logged. Lightning saves none of it, though schedulers and callbacks act on it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer

from lightning_seeds.plugin.loops.trainer import imported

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


def _tensor(value: float) -> torch.Tensor:
    """In the default precision, unless that would round it."""
    tensor = torch.tensor(value)
    return tensor if tensor.item() == value else torch.tensor(value, dtype=torch.float64)


def _can_save(result: Any) -> bool:
    """A torchmetrics object has a state of its own."""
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
        metrics = dict(self._connector._callback_metrics)
        in_step = self._connector._first_loop_iter is not None
        for _, result in self._open() if self._trainer.training else ():
            meta = result.meta
            value = (result._forward_cache if meta.on_step else None) if in_step else result._computed
            if value is not None:
                metrics[meta.name] = metrics[meta.forked_name(in_step)] = value
        tensors = {
            name: torch.as_tensor(v)
            for name, v in metrics.items()
            if isinstance(v, (torch.Tensor, int, float))
        }
        return {name: float(value.detach()) for name, value in tensors.items() if value.numel() == 1}

    def running(self) -> dict[str, Running]:
        self.merge()
        return {
            key.removesuffix(_STAND_IN): Running(
                meta.fx,
                meta.name,
                meta.reduce_fx.__name__,
                bool(meta.on_step),
                bool(meta.prog_bar),
                bool(meta.logger),
                bool(meta.sync.should and not meta.sync.rank_zero_only),
                float(result.value.detach()),
                int(result.cumulated_batch_size) if meta.is_mean_reduction else 0,
            )
            for key, result in self._open()
            if (meta := result.meta).on_epoch and _can_save(result)
        }

    def unfinished(self, *, even_if_saved: bool) -> Iterator[str]:
        """The names of what is still being reduced over the epoch, and is not in `running`."""
        is_over = self._connector._first_loop_iter is None and self._trainer.training
        for _, result in self._open():
            meta = result.meta
            is_open = meta.on_epoch and not (is_over and result._computed is not None)
            if is_open and (even_if_saved or not _can_save(result)):
                yield from (meta.name, meta.forked_name(False))

    def restore(
        self, latest: Mapping[str, float], running: list[dict[str, Running]], *, in_epoch: bool
    ) -> None:
        """`running` is by rank. Under another world size, each saved part goes to one of today's ranks."""
        trainer, device = self._trainer, self._trainer.strategy.root_device
        self._connector._callback_metrics.update({name: _tensor(v).to(device) for name, v in latest.items()})
        self.merge()
        ours = running[trainer.global_rank :: trainer.world_size]
        for key, first in (running[0] if running else {}).items():
            result = self._results[key] if key in self._results else self._stand_in(key, first).to(device)
            result.value, result.has_reset = torch.tensor(_START[first.reduce], device=device), False
            if first.reduce == "mean":
                result.cumulated_batch_size = torch.tensor(0, device=device)
            for part in (parts[key] for parts in ours if key in parts):
                _add(result, _tensor(part.value), part.count)
        if in_epoch and self._connector._first_loop_iter is None and trainer.training:
            self._connector._first_loop_iter = False  # or the next call of `log` would start afresh

    def _stand_in(self, key: str, saved: Running) -> Any:
        """Holds a sum until it is logged again. Under the real key, it would have to match that call."""
        home = imported(self._trainer, "trainer.connectors.logger_connector.result")
        meta = home._Metadata(
            saved.hook, saved.name, saved.prog_bar, saved.logger, saved.on_step, True, saved.reduce
        )
        meta.sync = home._Sync(self._trainer.strategy.reduce, saved.sync_dist)
        result = self._results[key + _STAND_IN] = home._ResultMetric(meta, True)
        result._update_count = 1
        self._stand_ins += [key] * (key not in self._stand_ins)
        return result

    def merge(self) -> None:
        """Hand each restored sum over to the result that a step has made for it."""
        for key in [key for key in self._stand_ins if key in self._results]:
            self._stand_ins.remove(key)
            saved, result = self._results.pop(key + _STAND_IN), self._results[key]
            if _can_save(result) and result.meta.reduce_fx is saved.meta.reduce_fx:
                _add(result, saved.value, getattr(saved, "cumulated_batch_size", 0))

    def end_epoch(self) -> None:
        while self._stand_ins:
            del self._results[self._stand_ins.pop() + _STAND_IN]

    def settle(self) -> None:
        """Reduce what was restored of an epoch that will not run again."""
        self._connector.on_epoch_end()
        self.end_epoch()
