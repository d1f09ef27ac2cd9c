"""What training changes and Lightning does not save: torchmetrics objects and non-persistent buffers."""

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

MOST_BYTES = 2**26  # over all ranks, each of which gets all the others' parts
_TENSOR_BYTES = 256  # what a tensor takes in a file, besides its elements


@dataclass(frozen=True)
class Held:
    """One rank's part, by path."""

    metrics: dict[str, Any]  # the states of each metric that has been updated
    variables: dict[str, Any]  # the buffers, and the metrics' other attributes, that have changed
    lost: list[str]  # too large, or more than tensors and numbers


def _size(value: Any) -> int:
    sizes: list[int] = []
    apply_to_collection(value, torch.Tensor, lambda tensor: sizes.append(tensor.nbytes + _TENSOR_BYTES))
    return sum(sizes)


class Unsaved:
    """Make it before training, and before a checkpoint's values are put in."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._as_built = {path: fingerprint(getattr(*place)) for path, place in self._variables()}

    def _variables(self) -> Iterator[tuple[str, tuple[torch.nn.Module, str]]]:
        for path, owner in metrics.modules(self._trainer).items():
            names = [name for name in buffers_of(owner) if not is_saved_buffer(owner, name)]
            if isinstance(owner, Metric):  # a wrapper such as `MinMaxMetric` keeps more than its states
                own = (name for name, value in vars(owner).items() if type(value) in (int, torch.Tensor))
                names += [name for name in own if name not in (*owner.metric_state, metrics.COUNT)]
            yield from ((f"{path}.{name}", (owner, name)) for name in names)

    def read(self, left_out: Collection[Metric] = (), *, most_bytes: float = MOST_BYTES) -> Held:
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
        kept, room = {}, most_bytes / self._trainer.world_size
        for path, value in sorted({**states, **variables}.items(), key=lambda item: _size(item[1])):
            is_whole = is_plain(value) if isinstance(value, torch.Tensor) else stored.is_plain(value)
            if is_whole and _size(value) <= room:
                kept[path], room = copied(value), room - _size(value)
        return Held(
            {path: kept[path] for path in states if path in kept},
            {path: kept[path] for path in variables if path in kept},
            [path for path in (*states, *variables) if path not in kept],
        )

    def share_of(self, by_rank: list[Held]) -> Held:
        """This rank's. With fewer ranks than before, the metrics' states are joined as `compute` would."""
        rank, size = self._trainer.global_rank, self._trainer.world_size
        modules, states = metrics.modules(self._trainer), {}
        lost = sorted({path for held in by_rank for path in (*held.lost, *(held.metrics.keys() - modules))})
        for path, metric in modules.items():
            parts = [held.metrics.get(path) for held in by_rank]
            if isinstance(metric, Metric) and any(parts) and path not in lost:
                if len(parts) > size and not metrics.can_join(metric):
                    lost.append(path)
                elif ours := list(filter(None, parts[rank::size])):
                    states[path] = metrics.joined(metric, ours)
        return Held(states, by_rank[rank % len(by_rank)].variables, lost)

    def put(self, held: Held) -> None:
        """The sanity check and the start hooks may have updated or reset the metrics since the last time."""
        modules, device = metrics.modules(self._trainer), self._trainer.strategy.root_device
        for path, metric in modules.items():
            if isinstance(metric, Metric) and path not in held.lost:
                metric.reset()
        for path, state in held.metrics.items():
            if isinstance(target := modules.get(path), Metric):
                vars(target).update(move_data_to_device(copied(state), target.device))
        for path, (owner, name) in list(self._variables()):
            if path in held.variables:
                now = getattr(owner, name)
                value = move_data_to_device(copied(held.variables[path]), getattr(now, "device", device))
                setattr(owner, name, value)
