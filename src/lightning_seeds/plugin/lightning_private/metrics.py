"""Finds the torchmetrics objects of a run, and reads and joins their states, which takes private names."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric, MetricCollection

from lightning_seeds.plugin import hook_owners

COUNT = "_update_count"
_MOST = 256  # Only this many members of a container are looked at.


def _held_by(owner: object, path: str) -> Iterator[tuple[str, torch.nn.Module]]:
    """The metrics that `owner` has outside its submodules: as attributes, or in plain dicts and lists."""
    for name, value in vars(owner).items():
        members = value.items() if type(value) is dict else enumerate(value) if type(value) is list else ()
        for key, member in (("", value), *itertools.islice(members, _MOST)) if name != "_modules" else ():
            if issubclass(type(member), (Metric, MetricCollection)):
                yield f"{path}.{name}.{key}".rstrip("."), member


def modules(trainer: Trainer) -> dict[str, torch.nn.Module]:
    """All submodules by path, with the metrics that the module or a callback holds in some other way."""
    held = (pair for name, owner in hook_owners.named(trainer).items() for pair in _held_by(owner, name))
    roots = (hook_owners.MODULE, trainer.lightning_module), *held
    seen: set[torch.nn.Module] = set()
    return {path: part for name, root in roots for path, part in root.named_modules(seen, name)}


def has_state(metric: Metric) -> bool:
    """Whether the metric has anything to save.

    Some keep part of their state through `reset`, as FID can with the features of the real images.
    """
    return metric.update_called or any(
        isinstance(state, torch.Tensor) and not state.equal(torch.as_tensor(metric._defaults[name]).to(state))
        for name, state in metric.metric_state.items()
    )


def state_of(metric: Metric) -> dict[str, Any]:
    """The metric's state, as values for its attributes."""
    return {**metric.metric_state, COUNT: metric.update_count}


def can_join(metric: Metric) -> bool:
    """Whether each of the metric's states is a list or has a reduction, which `joined` needs."""
    return all(
        isinstance(state, list) or metric._reductions[name] for name, state in metric.metric_state.items()
    )


def joined(metric: Metric, parts: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine the states of several ranks into one, as the metric does when it synchronises."""
    result = {**parts[0], COUNT: sum(part[COUNT] for part in parts)}
    for name in metric.metric_state if len(parts) > 1 else ():
        values: list[Any] = [part[name] for part in parts]
        reduce: Any = metric._reductions[name]
        is_list = isinstance(values[0], list)
        result[name] = (
            [item for value in values for item in value] if is_list else reduce(torch.stack(values))
        )
    return result
