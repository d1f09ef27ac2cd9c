"""What exact_weights launches and holds at scale. The real sum runs on meta tensors, which have no memory."""

import collections
import types
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_seeds.plugin.logical import gradient_sum

# The shapes of a Transformer with 20 layers of width 2,000, whose embedding brings it to 10⁹ weights.
LAYER = [(6000, 2000), (2000, 2000), (8000, 2000), (2000, 8000), (6000,), (8000,), *[(2000,)] * 6]
BILLION = [(19_740, 2000), *LAYER * 20]


class Counts(NamedTuple):
    exchanges: int  # The first three are those of one micro-batch.
    additions: int
    launches: int
    launches_of_step: int  # This is for a step with one micro-batch, and includes collecting the sum.
    memory: int


class Launches(TorchDispatchMode):
    """Counts the operations that touch elements. One on a list counts once for each of its tensors."""

    def __init__(self):
        super().__init__()
        self.counts, self.allocated = collections.Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if not (func.is_view or name == "empty_like"):
            self.counts[name] += len(args[0]) if name.startswith("_foreach") else 1
        if not (func.is_view or name.endswith("_")):
            self.allocated += result.nbytes
        return result

    def exchange(self, *args, **kwargs):
        self.counts["exchange"] += 1


def count(shapes, devices):
    """The counts of one device, in a step after the first."""
    weights = [torch.empty(shape, device="meta", requires_grad=True) for shape in shapes]
    group = types.SimpleNamespace(rank=lambda: 0, size=lambda: devices)
    total, first = gradient_sum.GradientSum(devices, group), Launches()
    with first:
        total.begin(weights)
    ends, micro_batch = Launches(), Launches()
    with ends:
        total.begin(weights)
    for weight in weights:
        weight.grad = torch.empty_like(weight)
    with micro_batch, mock.patch("torch.distributed.all_to_all_single", micro_batch.exchange):
        total.add()
    with ends, mock.patch.object(gradient_sum, "_all_gather", ends.exchange):
        total.finish()
    counts = micro_batch.counts
    # The sum learns a weight's strides from a meta tensor like it, which takes no memory in a real run.
    memory = first.allocated + micro_batch.allocated - sum(weight.nbytes for weight in weights)
    return Counts(counts["exchange"], counts["add_"], counts.total(), (counts + ends.counts).total(), memory)


def count_with_fixed_pieces(shapes, devices):
    """The counts if the pieces did not grow with the number of devices."""
    with mock.patch.object(gradient_sum, "_EFFICIENT_ROW", 0):
        return count(shapes, devices)
