"""Saves and restores what training changes in a model and Lightning leaves out of a checkpoint.

`Unsaved` handles torchmetrics objects and non-persistent buffers. `TrainingFlags` handles the layers that
training has frozen, thawed or put in evaluation mode.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from lightning_utilities import apply_to_collection
from torchmetrics import Metric

from lightning_seeds.loading.state import stored
from lightning_seeds.loading.torch_private import buffers_of, is_saved_buffer
from lightning_seeds.plugin.checks.replicas import is_plain
from lightning_seeds.plugin.lightning_private import metrics
from lightning_seeds.plugin.resume.snapshot import copied, fingerprint

MOST_BYTES = 2**26  # This limit is for all ranks together, since each rank receives the parts of all others.
_TENSOR_BYTES = 256  # A tensor takes about this much in a file, besides its elements.
_MODE = "training"
_MODULE_FLAGS = (_MODE, "track_running_stats")  # Fine-tuning turns the second off for a frozen BatchNorm.


@dataclass(frozen=True)
class UnsavedValues:
    """One rank's metrics and non-persistent buffers, by path."""

    metrics: dict[str, Any]  # These are the states of each metric that has been updated.
    variables: dict[str, Any]  # These are the buffers, and other attributes of metrics, that have changed.
    lost: list[str]  # These were too large to save, or held more than tensors and numbers.


def _size(value: Any) -> int:
    sizes: list[int] = []
    apply_to_collection(value, torch.Tensor, lambda tensor: sizes.append(tensor.nbytes + _TENSOR_BYTES))
    return sum(sizes)


class Unsaved:
    """Reads and sets the metrics and non-persistent buffers of one `fit`.

    Only buffers that have changed are saved. So create it before training, and before a checkpoint's values
    are put in.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._as_built = {path: fingerprint(getattr(*place)) for path, place in self._variables()}

    def _variables(self) -> Iterator[tuple[str, tuple[torch.nn.Module, str]]]:
        """The path, owner and name of each non-persistent buffer, and of each extra attribute of a metric."""
        for path, owner in metrics.modules(self._trainer).items():
            names = [name for name in buffers_of(owner) if not is_saved_buffer(owner, name)]
            if isinstance(owner, Metric):  # A wrapper such as `MinMaxMetric` keeps values outside its states.
                own = (name for name, value in vars(owner).items() if type(value) in (int, torch.Tensor))
                names += [name for name in own if name not in (*owner.metric_state, metrics.COUNT)]
            yield from ((f"{path}.{name}", (owner, name)) for name in names)

    def read(self, left_out: Collection[Metric] = ()) -> UnsavedValues:
        """Copy this rank's values, except for the metrics in `left_out`. The smallest get room first."""
        ids = {id(part) for metric in left_out for part in metric.modules()}
        states = {
            path: metrics.state_of(metric)
            for path, metric in metrics.modules(self._trainer).items()
            if isinstance(metric, Metric) and id(metric) not in ids and metrics.has_state(metric)
        }
        variables = {
            path: value
            for path, (owner, name) in self._variables()
            if id(owner) not in ids and self._as_built.get(path) != fingerprint(value := getattr(owner, name))
        }
        kept, room = {}, MOST_BYTES / self._trainer.world_size
        for path, value in sorted({**states, **variables}.items(), key=lambda item: _size(item[1])):
            is_whole = is_plain(value) if isinstance(value, torch.Tensor) else stored.is_plain(value)
            if is_whole and _size(value) <= room:
                kept[path], room = copied(value), room - _size(value)
        return UnsavedValues(
            {path: kept[path] for path in states if path in kept},
            {path: kept[path] for path in variables if path in kept},
            [path for path in (*states, *variables) if path not in kept],
        )

    def share_of(self, by_rank: list[UnsavedValues]) -> UnsavedValues:
        """The values that this rank goes on with.

        With fewer ranks than before, each takes the metric states of several, and joins them as `compute`
        would.
        """
        rank, size = self._trainer.global_rank, self._trainer.world_size
        modules, states = metrics.modules(self._trainer), {}
        lost = sorted({path for own in by_rank for path in (*own.lost, *(own.metrics.keys() - modules))})
        for path, metric in modules.items():
            parts = [own.metrics.get(path) for own in by_rank]
            if isinstance(metric, Metric) and any(parts) and path not in lost:
                if len(parts) > size and not metrics.can_join(metric):
                    lost.append(path)
                elif ours := list(filter(None, parts[rank::size])):
                    states[path] = metrics.joined(metric, ours)
        return UnsavedValues(states, by_rank[rank % len(by_rank)].variables, lost)

    def put(self, values: UnsavedValues) -> None:
        """Set the metrics and buffers to `values`, and reset the metrics that had no state.

        A resume calls this several times, because the sanity check and the start hooks may update or reset
        the metrics in between.
        """
        modules, device = metrics.modules(self._trainer), self._trainer.strategy.root_device
        for path, metric in modules.items():
            if isinstance(metric, Metric) and path not in values.lost:
                metric.reset()
        for path, state in values.metrics.items():
            if isinstance(target := modules.get(path), Metric):
                vars(target).update(move_data_to_device(copied(state), target.device))
        for path, (owner, name) in list(self._variables()):
            if path in values.variables:
                now = getattr(owner, name)
                value = move_data_to_device(copied(values.variables[path]), getattr(now, "device", device))
                setattr(owner, name, value)


def _flags(module: torch.nn.Module) -> dict[str, bool]:
    """The mode flags of each submodule and the `requires_grad` of each weight, by path."""
    own = (
        (f"{path}.{name}", vars(m).get(name)) for path, m in module.named_modules() for name in _MODULE_FLAGS
    )
    weights = {name: weight.requires_grad for name, weight in module.named_parameters()}
    return {name: on for name, on in own if isinstance(on, bool)} | weights


def _is_mode(name: str) -> bool:
    return name.endswith(f".{_MODE}")


class TrainingFlags:
    """Keeps track of the frozen and eval flags that training has changed.

    A new process starts with the flags as the model was built. Only changes are saved, so that a user can
    still build the model with other layers frozen for a resume.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._as_built = module, _flags(module)
        self._recorded: dict[str, bool] = {}

    def _changes(self) -> dict[str, bool]:
        return {name: on for name, on in _flags(self._module).items() if self._as_built.get(name, on) != on}

    def record(self, *, modes: bool = True) -> None:
        """Record the flags as they are now. Pass `modes=False` while a validation has set evaluation mode.

        Do not call it within a user's hook, which may freeze the model only for a moment in order to save it.
        """
        kept = {name: on for name, on in self._recorded.items() if _is_mode(name) and not modes}
        self._recorded = kept | {
            name: on for name, on in self._changes().items() if modes or not _is_mode(name)
        }

    def changed(self) -> dict[str, bool]:
        """The changes to save: those recorded, and any layer that has been thawed since."""
        return self._recorded | {
            name: on for name, on in self._changes().items() if on and not _is_mode(name)
        }

    def set(self, changed: dict[str, bool]) -> None:
        """Apply saved changes. Layers that the model no longer has are ignored."""
        weights, modules = dict(self._module.named_parameters()), dict(self._module.named_modules())
        for name, on in changed.items():
            if name in weights:
                weights[name].requires_grad_(on)
            elif name in self._as_built:
                path, _, attribute = name.rpartition(".")
                setattr(modules[path], attribute, on)
        self.record()
