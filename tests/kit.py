"""A model that records what it is fed and what it draws, and a way to run it on real DDP ranks."""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as L
import torch
from torch.utils.data import DataLoader

from lightning_seeds import SeedCallback, SeededDataMixin, SeedWarning
from tests.data import Draws

ROOT = Path(__file__).parents[1]
QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
}


def leaves(batch):
    if isinstance(batch, torch.Tensor):
        return [batch.reshape(-1, batch.shape[-1])]
    members = batch.values() if isinstance(batch, dict) else batch or ()
    return [leaf for member in members for leaf in leaves(member)]


class Seen(NamedTuple):
    stage: str
    epoch: int
    batch: int
    rows: list
    draws: tuple  # in the step from the global and the module's generator, and in the two transfer hooks


class Recording:
    def __init__(self, schedule=None):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.generator = torch.Generator()
        self.schedule, self.seen, self.hooks = schedule, [], []

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.transfer = [torch.rand((), dtype=torch.float64).item()]
        return batch

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfer.append(torch.rand((), dtype=torch.float64).item())
        return batch

    def step(self, stage, batch, number):
        tensors = leaves(batch)
        own = torch.rand((), dtype=torch.float64, generator=self.generator).item()
        noise = torch.rand((), dtype=torch.float64, device=self.device).item()
        rows = [tuple(row) for tensor in tensors for row in tensor.tolist()]
        stage = "sanity" if self.trainer.sanity_checking else stage
        self.seen.append(Seen(stage, self.current_epoch, number, rows, (noise, own, *self.transfer)))
        inputs = torch.cat([t.float().repeat(1, 4)[:, 1:5] for t in tensors]).tanh()
        return (torch.nn.functional.dropout(self.layer(inputs), 0.3, self.training) - noise).square().mean()

    def training_step(self, batch, batch_idx):
        return self.step("train", batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val", self.step("val", batch, batch_idx), sync_dist=True, batch_size=1)

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.step("test", batch, batch_idx)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.step("predict", batch, batch_idx)
        return batch

    def on_train_epoch_start(self):
        self.hooks.append(("start", self.current_epoch, torch.rand(()).item()))

    def on_train_epoch_end(self):
        self.hooks.append(("end", self.current_epoch, torch.rand(()).item()))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        if self.schedule is None:
            return optimizer
        if self.schedule == "plateau":  # with this threshold, each step of it lowers the rate
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
                optimizer, factor=0.5, patience=0, threshold=0.99
            )
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val"}}
        assert self.trainer.estimated_stepping_batches  # builds the loaders before the loops are restored
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": self.schedule}}


class Model(Recording, L.LightningModule):
    pass


class Counting(L.Callback):
    """Counts its hooks' calls, in a state that checkpoints hold."""

    def __init__(self):
        self.counts = {}

    def state_dict(self):
        return dict(sorted(self.counts.items()))

    def load_state_dict(self, state):
        self.counts = dict(state)

    def count(self, hook, host, *args):
        if not host.sanity_checking:
            self.counts[hook] = self.counts.get(hook, 0) + 1

    on_train_epoch_start = functools.partialmethod(count, "epoch_start")
    on_train_batch_start = functools.partialmethod(count, "batch_start")
    on_after_backward = functools.partialmethod(count, "backward")
    on_train_batch_end = functools.partialmethod(count, "batch_end")
    on_validation_start = functools.partialmethod(count, "validation_start")
    on_validation_batch_end = functools.partialmethod(count, "validation_batch")
    on_validation_end = functools.partialmethod(count, "validation_end")
    on_train_epoch_end = functools.partialmethod(count, "epoch_end")


def data(mixin=False, pl=L, **hooks):
    """A DataModule from functions: `data(train=lambda: ..., val=lambda: ...)`."""
    members = {f"{stage}_dataloader": lambda self, make=make: make() for stage, make in hooks.items() if make}
    return type("Data", (*((SeededDataMixin,) if mixin else ()), pl.LightningDataModule), members)()


def loader(size=12, batch_size=4, seed=None, shuffle=True, **options):
    return lambda: DataLoader(Draws(size, seed), batch_size=batch_size, shuffle=shuffle, **options)


@dataclass
class Run:
    seen: list
    weights: list
    hooks: list
    counters: Any = None

    @classmethod
    def of(cls, model):
        trainer = model.trainer
        steps = trainer.fit_loop.epoch_loop._batches_that_stepped
        counters = trainer.global_step, steps, trainer.current_epoch, trainer.fit_loop.total_batch_idx
        return cls(model.seen, [p.tolist() for p in model.parameters()], model.hooks, counters)

    def steps(self, stage="train", epoch=None):
        return [s for s in self.seen if s.stage == stage and epoch in (None, s.epoch)]

    def rows(self, stage="train", epoch=None):
        return [row for step in self.steps(stage, epoch) for row in step.rows]

    def indices(self, stage="train", epoch=None):
        return [int(row[0]) for row in self.rows(stage, epoch)]

    def draws(self, stage="train", epoch=None):
        return [draw for step in self.steps(stage, epoch) for draw in step.draws]


def trainer(plugin=True, callbacks=(), pl=L, **options):
    """`plugin` is False, True or the arguments of SeedCallback."""
    ranks = int(os.environ.get("TEST_RANKS", 1))  # Lightning removes WORLD_SIZE after a run
    ours = (
        [SeedCallback(**{"verbose": False, **(plugin if isinstance(plugin, dict) else {})})] if plugin else []
    )
    defaults = {**QUIET, "max_epochs": 2, "num_sanity_val_steps": 0, "devices": ranks}
    defaults["strategy"] = "ddp" if ranks > 1 else "auto"
    defaults["enable_checkpointing"] = any(isinstance(c, L.callbacks.Checkpoint) for c in callbacks)
    return pl.Trainer(callbacks=[*ours, *callbacks], **{**defaults, **options})


def fit(train=None, val=None, *, seed=1, mixin=False, model=Model, ckpt=None, datamodule=None, **options):
    L.seed_everything(seed, workers=True, verbose=False)
    module = model()
    source = datamodule() if datamodule else data(mixin, train=train or loader(), val=val)
    trainer(**options).fit(module, datamodule=source, ckpt_path=ckpt)
    return Run.of(module)


@contextlib.contextmanager
def seed_warnings():
    """A list that holds, after the block, the text of each SeedWarning."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", SeedWarning)
        yield said
    said += [str(warning.message) for warning in caught if warning.category is SeedWarning]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(job, rank, ranks, port, folder):
    os.setsid()
    multiprocessing.current_process().name = "MainProcess"  # as under torchrun; transformers asks
    # Forking a worker while gloo's threads finish a collective can deadlock the child on Python 3.10.
    os.register_at_fork(before=lambda: time.sleep(0.02))
    layout = {
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "TEST_RANKS": ranks,
        "MASTER_PORT": port,
        "MASTER_ADDR": "127.0.0.1",
    }
    os.environ.update({name: str(value) for name, value in layout.items()})
    faulthandler.dump_traceback_later(200, file=sys.__stderr__)  # shows where it hangs
    try:
        outcome = job()
    except Exception as error:
        outcome = error
        (folder / f"{rank}.trace").write_text(traceback.format_exc())
    (folder / f"{rank}.draft").write_bytes(pickle.dumps(outcome))
    (folder / f"{rank}.draft").rename(folder / f"{rank}.done")
    signal.pause()


def on_ranks(ranks, job, errors=False, timeout=240):
    """Each rank's result of `job()`. With `errors`, an exception is a result."""
    return [job()] if ranks == 1 else in_processes(ranks, job, errors, timeout)


def in_processes(ranks, job, errors=False, timeout=240):
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=_rank, args=(job, r, ranks, port, folder)) for r in range(ranks)]
        for process in processes:
            process.start()
        try:
            deadline = time.monotonic() + timeout
            while len(list(folder.glob("*.done"))) < ranks:
                assert time.monotonic() < deadline, "a rank hangs"
                assert all(process.is_alive() for process in processes), "a rank died"
                if not errors and list(folder.glob("*.trace")):
                    break
                time.sleep(0.02)
            time.sleep(0.02)
            traces = sorted(folder.glob("*.trace"))
            assert errors or not traces, traces[0].read_text()
            return [pickle.loads((folder / f"{rank}.done").read_bytes()) for rank in range(ranks)]
        finally:
            for process in processes:
                os.killpg(process.pid, signal.SIGKILL)
                process.join()


def ddp(ranks, *args, **options):
    return on_ranks(ranks, lambda: fit(*args, **options))


def assert_continues(whole, resumed, done):
    """`resumed` must be the rest of `whole`, after `done` training batches."""
    assert resumed.steps() == whole.steps()[done:]
    assert resumed.weights == whole.weights
    assert resumed.counters == whole.counters
    assert [step for step in resumed.seen if step not in whole.seen] == []
    assert [hook for hook in resumed.hooks if hook not in whole.hooks] == []


def warned(ranks, *args, **options):
    """Each rank's run, and the SeedWarnings of all ranks."""

    def job():
        with seed_warnings() as said:
            run = fit(*args, **options)
        return run, said

    runs, said = zip(*on_ranks(ranks, job), strict=True)
    return list(runs), [text for texts in said for text in texts]


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def global_steps(runs, stage="train"):
    """For each step, the rows of all ranks, sorted."""
    together = zip(*(run.steps(stage) for run in runs), strict=True)
    return [sorted(row for step in steps for row in step.rows) for steps in together]
