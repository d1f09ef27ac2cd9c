"""Checkpoints that are compared with a run of today's code, and have no recorded run of their own.

`python -m tests.released.further NAME...` saves those that are missing with the code on the path.
"""

import os
import shutil
import sys
import tempfile
from functools import partial

import lightning.pytorch as L
import torch
import torchmetrics

from tests.released.golden import FIXTURES, checked, run_all
from tests.released.parts import SCALE
from tests.released.resumes import CHECKPOINTS, RUNS, Checkpoint, Resumed, Run, SaveIn, after_batch


class Averaged(Resumed):
    def configure_callbacks(self):
        return L.callbacks.EMAWeightAveraging(decay=0.7)

    def on_train_epoch_end(self):
        self.note("epoch end", draws=self.draw())


class Measured(Resumed):
    """Lightning saves neither the state of its metric nor its queue."""

    def __init__(self):
        super().__init__()
        self.total = torchmetrics.SumMetric()
        self.register_buffer("queue", torch.zeros((), dtype=torch.float64), persistent=False)

    def training_step(self, batch, batch_idx):
        self.total.update(batch[:, 0])
        self.queue.mul_(0.5).add_(batch[0, 1] / SCALE)
        return super().training_step(batch, batch_idx) * (self.queue + self.total.sum_value / 100)


RUNS |= {"averaged": Run(model=Averaged), "measured": Run(model=Measured)}
# By their paths in tests/fixtures.
FURTHER = {
    "release_0_2_0/further/averaged": Checkpoint("averaged", (2, 0), partial(SaveIn, "validation batch", 0)),
    "state_v2/measured": after_batch("measured", 2),
    "state_v2/stopped": Checkpoint("plain", (1, 3), options={"max_steps": 9}),
    "state_v2/logical_ranks": after_batch("logical", 1, devices=(2, 1)),
    **{
        f"state_v2/{name}": CHECKPOINTS[name]
        for name in (
            "within_epoch_two_ranks",
            "epoch_end_plateau_due",
            "after_validation",
            "before_validation",
            "reading_teacher_due",
            "stream_stateful_workers",
            "stream_dealt",
        )
    },
}


def path_of(name):
    return FIXTURES.parent / f"{name}.ckpt"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in sys.argv[1:]:
            checkpoint, path = FURTHER[name], path_of(name)
            assert not path.exists(), "fixtures are never regenerated"
            checked(run_all(checkpoint.devices[0], {name: checkpoint.save})[name])
            path.parent.mkdir(exist_ok=True)
            shutil.move(checkpoint.file, path)
