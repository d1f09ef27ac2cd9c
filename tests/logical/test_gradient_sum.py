"""The sum of exact_weights: its bits, its launches and its memory."""

import ctypes
import gc
import os
import random

import lightning.pytorch as L
import pytest
import torch

from lightning_seeds.plugin.logical import gradient_sum
from tests.benchmarks.launches import BILLION, count
from tests.kit import Model, fit, on_ranks, rank

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]


def bits(tensor):
    return None if tensor is None else tensor.contiguous().view(-1).view(torch.uint8).tolist()


def is_the_plain_sum(seed, dtype, group):
    """Draws weights, some unused, and the batches of an accumulation. Terms differ widely in size."""
    draw, source = random.Random(seed), torch.Generator().manual_seed(seed)
    ranks, devices = draw.choice([3, 6, 12]), group.size() if group else 1
    kinds = [dtype, *draw.choices([dtype, torch.float32], k=draw.randint(0, 4))]
    weights = [torch.zeros(draw.randint(1, 60), draw.randint(1, 9), dtype=kind).t() for kind in kinds]
    weights = [weight.requires_grad_() for weight in weights]
    total, expected = gradient_sum.GradientSum(ranks, group), [None] * len(weights)
    shares = [draw.choice([0.1, 0.7, 1]) for _ in weights]
    for _ in range(draw.randint(1, 2)):
        total.begin(weights)
        for logical in range(ranks):
            for n, weight in enumerate(weights):
                if draw.random() < shares[n]:
                    size = 2.0 ** draw.randint(-8, 8)
                    gradient = torch.randn(weight.shape, dtype=weight.dtype, generator=source) * size
                    expected[n] = (0 if expected[n] is None else expected[n]) + gradient / ranks
                    weight.grad = gradient if logical % devices == rank() else weight.grad
            if logical % devices == devices - 1:
                total.add()
        total.finish()
    return [bits(weight.grad) for weight in weights] == [bits(tensor) for tensor in expected]


@pytest.mark.parametrize("devices", [1, 3])
def test_any_gradients_give_the_bits_of_a_plain_sum_from_left_to_right(devices, monkeypatch):
    def job():
        group, wrong = None, []
        if devices > 1:
            torch.distributed.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=3)
            group = torch.distributed.group.WORLD
        for seed in range(24):
            # Pieces have the usual size, or grow to the efficient row or to their share of the gradients.
            monkeypatch.setattr(gradient_sum, "_USUAL_PIECE", (200, 20)[seed // 12])
            monkeypatch.setattr(gradient_sum, "_EFFICIENT_ROW", (23, 1000)[seed // 6 % 2])
            if not is_the_plain_sum(seed, dtype := DTYPES[seed % 6], group):
                wrong.append((seed, str(dtype)))
        return wrong

    assert on_ranks(devices, job) == [[]] * devices


def test_a_billion_weights_on_64_ranks_take_few_launches_and_little_memory():
    counts = count(BILLION, 64)
    assert counts.launches <= (239 + 15_296) / 5  # Release 0.2.0 made that many exchanges and additions.
    assert counts.memory < 0.1 * 4e9


class Large(Model):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.zeros(2**22))

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + self.table[0]


def allocated():
    """The bytes that glibc has handed out. Unused buckets are never touched, so they are not resident."""

    class Info(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    counts = mallinfo().counts
    return counts[4] + counts[7]  # These are in mappings of their own, and in the heaps.


class Growth(L.Callback):
    def setup(self, *args, **kwargs):
        self.before = allocated()

    def on_train_batch_start(self, *args):
        self.bytes = allocated() - self.before


def test_ddps_buckets_are_freed():
    def copies_of_the_gradients(plugin):
        fit(model=Large, plugin=plugin, callbacks=[growth := Growth()], max_steps=1)
        return round(growth.bytes / 2**24)

    def job():
        gc.disable()  # Or a collection could free the first run's model during the second.
        return [copies_of_the_gradients(plugin) for plugin in (True, {"exact_weights": True})]

    assert on_ranks(2, job) == [[1, 0]] * 2
