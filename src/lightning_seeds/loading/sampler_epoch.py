"""Lets a seeded loader follow a plain loop that calls `sampler.set_epoch(epoch)`, as PyTorch's examples do.

A sampler does not say when it was told, and may keep its epoch under any name or none. So its `set_epoch` is
wrapped, on that one object. An iterable dataset with such a method is treated in the same way.
"""

import itertools
import numbers
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from lightning_seeds.generators.context import current_context
from lightning_seeds.generators.edges import instance_dict
from lightning_seeds.loading.order.samplers import layers
from lightning_seeds.loading.sequences import plain_index
from lightning_seeds.patching import Call, Patch

_SERIALS = itertools.count(1)


class _Told(NamedTuple):
    serial: int  # A later call has a higher one.
    epoch: int


class _Recorder(Patch):
    """Remembers the user's latest call of one object's `set_epoch`, for all the loaders that share it."""

    def __init__(self, owner: object) -> None:
        super().__init__(owner, "set_epoch", self._call)
        self.latest = _Told(0, 0)
        # The user may have called it before the loader was seeded. torch's sampler keeps the value here.
        self._record(getattr(owner, "epoch", None) or None)

    def _record(self, epoch: object) -> None:
        epoch = plain_index(epoch)
        if isinstance(epoch, numbers.Integral) and int(epoch) >= 0:
            self.latest = _Told(next(_SERIALS), int(epoch))

    def _call(self, run: Call, *args: Any) -> Any:
        result = run()
        # Our own calls, and those that a sampler makes in a pass, run in a loader's context.
        if (context := current_context()) is None or context.is_step:
            self._record(next(iter((*args, *run.keywords.values())), None))
        return result


class SamplerEpoch:
    """The epochs that the user gives to one loader's samplers, or to its iterable dataset.

    The loader's own `set_epoch` wins for the pass that follows it. Once the loader has been given an epoch or
    a state, a sampler can only move it forward. That is because Fabric tells the sampler how many passes this
    process has made, which after a resume is less than the epoch.
    """

    def __init__(self, loader: Any = None) -> None:
        self._recorders: list[_Recorder] = []
        self._seen = 0  # The serial number of the latest call that `take` has dealt with.
        self.is_placed = False  # The loader itself has been given an epoch or a state.
        self.is_overruled = False  # It has been given the epoch of its next pass.
        dataset = getattr(loader, "dataset", loader)
        if isinstance(dataset, IterableDataset):
            self.watch(dataset)
        else:
            for name in ("batch_sampler", "sampler"):
                for layer, _ in layers(getattr(loader, name, None)):
                    self.watch(layer)

    def watch(self, owner: object) -> None:
        if instance_dict(owner) is not None and callable(method := getattr(owner, "set_epoch", None)):
            self._recorders.append(method if isinstance(method, _Recorder) else _Recorder(owner))

    def take(self, present: int) -> int | None:
        """The epoch to go to from the `present` one, if the user has given one since this was last asked."""
        latest = max((recorder.latest for recorder in self._recorders), default=_Told(0, 0))
        is_new, self._seen = latest.serial > self._seen, latest.serial
        is_ignored = self.is_overruled or (self.is_placed and latest.epoch < present)
        return latest.epoch if is_new and not is_ignored else None

    def on_placed(self, *, by_set_epoch: bool = False) -> None:
        self.take(0)
        self.is_placed, self.is_overruled = True, by_set_epoch
