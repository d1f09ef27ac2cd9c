"""Draws settings, callbacks and a stopping point, and compares the resume with the run that never stopped.

`python -m tests.plugin.drawn_resumes 0 2000` runs those cases and counts the verdicts.
"""

import collections
import contextlib
import dataclasses
import datetime
import logging
import os
import random
import signal
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import lightning.pytorch as L
import torch
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch.utils.data import DataLoader, WeightedRandomSampler

from lightning_seeds.plugin.lightning_private.counters import saved_counts
from tests.data import Draws, Mosaic, StatefulStream, Stream
from tests.kit import Counting, leaves, on_ranks, rank, seed_warnings, trainer

HOOKS = [
    *(
        f"on_train_{name}"
        for name in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
    ),
    *(
        f"on_validation_{name}"
        for name in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")
    ),
    *("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"),
]
SAFE_HOOKS = ["on_train_batch_end", "on_validation_end", "on_train_epoch_end"]
# The ways to a checkpoint that must resume exactly. With "checkpoint", a subclass of `Checkpoint` saves.
SAFE = ["checkpoint", "every n steps", "by time", "requeue", "sigterm", "max_steps", "should_stop"]
PLATEAUS = {"val": "epoch", "loss_step": "step", "loss_epoch": "epoch"}


class Net(L.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.lr, self.rows, self.temperature = case, 0.05, [], 1.0
        norm = torch.nn.BatchNorm1d(4) if case.has_norm else torch.nn.Identity()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(4, 4), norm)
        self.head = torch.nn.Linear(4, 2)
        if case.has_teacher:
            self.teacher = torch.nn.Parameter(torch.zeros(2, 4), requires_grad=False)
        self.automatic_optimization = case.step != "manual"

    def loss(self, batch):
        rows = torch.cat(leaves(batch))
        inputs = rows[:, 1:5].float().tanh()
        hidden = torch.nn.functional.dropout(self.backbone(torch.cat([inputs, -inputs])), 0.2, self.training)
        target = (hidden @ self.teacher.T) / 2 if self.case.has_teacher else 0.5
        return rows.tolist(), (self.head(hidden) * self.temperature - target).square().mean()

    def training_step(self, batch, batch_idx):
        rows, loss = self.loss(batch)
        self.rows.append(rows)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=len(rows), sync_dist=True)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch)[1], batch_size=1, sync_dist=True)

    def on_train_epoch_start(self):
        self.temperature = 1 + self.current_epoch / 10

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if self.case.has_teacher:
            self.teacher.data.lerp_(self.head.weight.data, 0.1)

    def on_train_epoch_end(self):
        if not self.automatic_optimization and (scheduler := self.lr_schedulers()):
            monitor = self.case.schedule
            scheduler.step(*[self.trainer.callback_metrics[monitor]] if monitor in PLATEAUS else ())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], self.lr, momentum=0.9)
        if (schedule := self.case.schedule) is None:
            return optimizer
        if schedule in PLATEAUS:
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.8, patience=0)
            config = {"monitor": schedule, "interval": PLATEAUS[schedule]}
        else:
            scheduler, config = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), {"interval": schedule}
        return [optimizer], [{"scheduler": scheduler, **config}]


class Reading(Net):
    def training_step(self, dataloader_iter):
        count = 1 + (self.case.step == "reads two" and self.global_step % 3 != 1)
        batches = [next(dataloader_iter) for _ in range(count) if not dataloader_iter.done]
        return super().training_step([batch for batch, _, _ in batches], None)


class Data(L.LightningDataModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.batch_size = case, case.batch_size

    def loader(self, kind):
        size, workers = self.case.size, self.case.workers
        options = {
            "batch_size": self.batch_size,
            "num_workers": workers,
            "persistent_workers": workers > 0 and size % 2,
        }
        if kind in ("stream", "stateful"):
            return DataLoader((Stream if kind == "stream" else StatefulStream)(size), **options)
        if kind == "weighted":
            return DataLoader(Draws(size), sampler=WeightedRandomSampler(range(1, size + 1), size), **options)
        dataset = {"shuffled": Draws(size), "short": Draws(5), "mosaic": Mosaic(size)}[kind]
        return DataLoader(dataset, shuffle=True, **options)

    def train_dataloader(self):
        return [self.loader(kind) for kind in self.case.loaders]

    def val_dataloader(self):
        return DataLoader(Draws(4), 2)


@dataclass
class Case:
    seed: int
    loaders: list
    size: int
    batch_size: int
    workers: int
    step: str
    schedule: str | None
    has_norm: bool
    has_teacher: bool
    callbacks: list
    stop: str  # a hook, or another way to come by a checkpoint
    raises: bool
    options: dict = field(default_factory=dict)
    ranks: int = 1


CALLBACKS = {
    "stop on val": lambda: stock.EarlyStopping("val", patience=2, min_delta=0.01, strict=False),
    "stop on loss": lambda: stock.EarlyStopping(
        "loss_epoch", patience=1, min_delta=0.02, check_on_train_epoch_end=True
    ),
    "finetuning": lambda: stock.BackboneFinetuning(1, backbone_initial_lr=1e-3, train_bn=False),
    "swa": lambda: stock.StochasticWeightAveraging(0.02, 2, annealing_epochs=2),
    "pruning": lambda: stock.ModelPruning("l1_unstructured", amount=0.1, parameter_names=["weight"]),
    "accumulation": lambda: stock.GradientAccumulationScheduler({0: 2, 1: 3, 2: 1}),
    "lr finder": lambda: stock.LearningRateFinder(1e-3, 0.1, num_training_steps=14),
    "size finder": lambda: stock.BatchSizeFinder(max_trials=1, steps_per_trial=1),
    "counting": Counting,
    "timer": lambda: stock.Timer("01:00:00:00"),
    "best": lambda: stock.ModelCheckpoint("best", monitor="loss_step"),
}
if hasattr(stock, "EMAWeightAveraging"):
    CALLBACKS["ema"] = lambda: stock.EMAWeightAveraging(decay=0.7)


def _fits_together(case):
    """Leaves out what stock Lightning refuses, crashes on or never ends."""
    names, options = set(case.callbacks), case.options
    is_sized = not {"stream", "stateful"} & set(case.loaders)
    validates_each_epoch = "check_val_every_n_epoch" not in options and "max_steps" not in options
    accumulates = "accumulate_grad_batches" in options
    return not (
        (case.step == "manual" and (accumulates or names & {"accumulation", "swa", "lr finder"}))
        or (accumulates and "accumulation" in names)
        or (not validates_each_epoch and (case.schedule == "val" or "stop on val" in names))
        or (
            "swa" in names
            and not (is_sized and "max_steps" not in options and "limit_train_batches" not in options)
        )
        or (
            "swa" in names
            and (names & {"finetuning", "pruning", "ema", "accumulation"} or case.step != "plain")
        )
        or ("pruning" in names and names & {"ema", "finetuning"})
        or ("finetuning" in names and case.schedule in PLATEAUS)
        or (
            names & {"lr finder", "size finder"}
            and (case.schedule in PLATEAUS or "val_check_interval" in options)
        )
        or ({"lr finder", "size finder"} <= names)
        or (case.ranks > 1 and (case.stop not in SAFE or names & {"lr finder", "size finder", "finetuning"}))
        or (case.ranks > 1 and not is_sized)
        or (case.ranks > 1 and case.size <= 2 * case.batch_size * (options.get("val_check_interval", 1) - 1))
        or (case.step.startswith("reads") and not is_sized)
        or (case.step == "reads two" and "max_steps" in options and (accumulates or "accumulation" in names))
    )


def draw(seed):
    rng = random.Random(seed)
    while True:
        choices = {
            "accumulate_grad_batches": [2, 3],
            "val_check_interval": [1, 2, 3],
            "check_val_every_n_epoch": [2],
            "limit_train_batches": [3, 4],
            "num_sanity_val_steps": [1],
            "reload_dataloaders_every_n_epochs": [1, 2],
            "gradient_clip_val": [0.3],
        }
        options = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.25}
        options |= rng.choice(
            [{"max_epochs": 3}, {"max_epochs": 4}, {"max_epochs": -1, "max_steps": rng.randint(4, 12)}]
        )
        kinds = ["shuffled"] * 4 + ["weighted", "stream", "stateful", "mosaic"]
        case = Case(
            seed,
            [rng.choice(kinds)] + ["short"] * (rng.random() < 0.15),
            rng.randint(10, 15),
            rng.randint(2, 3),
            rng.choice([0] * 24 + [1, 2]),
            rng.choice(["plain"] * 7 + ["manual", "reads one", "reads two"]),
            rng.choice([None, "step", "epoch", *PLATEAUS]),
            rng.random() < 0.5,
            rng.random() < 0.3,
            rng.sample(sorted(CALLBACKS), rng.randint(0, 3)),
            rng.choice([*HOOKS, "any call", *SAFE * 4]),
            rng.random() < 0.2,
            options,
            rng.choice([1] * 9 + [2]),
        )
        if case.step == "manual":
            options.pop("gradient_clip_val", None)
        if _fits_together(case):
            return case


class Interruption(Exception):
    pass


class Saver(L.Callback):
    """Saves at one of the calls of the case's hook. Which, it draws as they come."""

    def __init__(self, case):
        self.case, self.rng, self.calls = case, random.Random(case.seed), 0
        self.raise_at = self.done = None
        if case.stop in HOOKS:
            setattr(self, case.stop, self.hear)

    def hear(self, host, module, *args):
        if host.sanity_checking:
            return
        self.calls += 1
        if self.calls == self.raise_at:
            raise Interruption
        if self.raise_at is None and self.rng.randrange(self.calls) == 0:
            self.save(host, module)

    def save(self, host, module):
        self.done = len(module.rows)
        host.save_checkpoint("stop.ckpt")


class SafeSaver(Saver, stock.Checkpoint):
    def __init__(self, case):
        super().__init__(dataclasses.replace(case, stop=random.Random(case.seed).choice(SAFE_HOOKS)))

    def hear(self, host, module, *args):
        if not host.fit_loop._should_accumulate():
            super().hear(host, module)


class AnyCall(Saver):
    """Saves between any two of the calls that Lightning's loops make, as a handler of the user's may."""

    CALLERS = ("_loop.py", "automatic.py", "manual.py", f"trainer{os.sep}call.py", "drawn_resumes.py")

    def on_train_start(self, host, module):
        def profile(frame, event, argument):
            caller = frame.f_back.f_code.co_filename if frame.f_back else ""
            if event == "call" and caller.endswith(self.CALLERS):
                self.hear(host, module)

        sys.setprofile(profile)

    def on_train_end(self, host, module):
        sys.setprofile(None)


class Signaller(AnyCall):
    """On the last rank, raises a real signal at call number `raise_at`."""

    def hear(self, host, module, *args):
        self.calls += 1
        if self.calls == self.raise_at and rank() == self.case.ranks - 1:
            signal.raise_signal(signal.SIGUSR1 if self.case.stop == "requeue" else signal.SIGTERM)
            time.sleep(0.3 * (self.case.ranks > 1))  # these steps are quicker than the other rank can hear


class Requeueing(SLURMEnvironment):
    """Only SLURM's signal handler. The ranks are those of `on_ranks`."""

    main_address = "127.0.0.1"

    def world_size(self):
        return int(os.environ.get("TEST_RANKS", 1))

    def global_rank(self):
        return int(os.environ.get("LOCAL_RANK", 0))

    local_rank = global_rank

    def node_rank(self):
        return 0


def under_slurm():
    """Trainer options. A script that counts its calls in the file `requeued` stands in for `scontrol`."""
    Path(f"bin{rank()}").mkdir(exist_ok=True)
    (script := Path(f"bin{rank()}/scontrol").absolute()).write_text("#!/bin/sh\necho $@ >> requeued\n")
    script.chmod(0o755)
    os.environ.update(PATH=f"{script.parent}:{os.environ['PATH']}", SLURM_JOB_ID="1")
    return {"plugins": [Requeueing()], "default_root_dir": "job"}


class Stopper(L.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, host, *args):
        host.should_stop |= host.global_step >= self.step


def fit(case, saver=None, last=(), ckpt=None, **changes):
    L.seed_everything(case.seed, verbose=False)
    model, callbacks = (
        (Reading if case.step.startswith("reads") else Net)(case),
        [CALLBACKS[n]() for n in case.callbacks],
    )
    callbacks.insert(case.seed % (len(callbacks) + 1), saver or L.Callback())
    scopes = {"dataset.rng": "shared"} if {"stream", "stateful"} & set(case.loaders) else None
    begin = L.Callback()
    begin.on_fit_start = lambda *_: model.rows.clear()  # a finder's trials are not the run's
    trainer({"scopes": scopes}, [begin, *callbacks, *last], **{**case.options, **changes}).fit(
        model, Data(case), ckpt_path=ckpt
    )
    return model


def _ending(model):
    host = model.trainer
    kept = [c for c in host.callbacks if isinstance(c, (Counting, stock.EarlyStopping))]
    states = [{key: value for key, value in c.state_dict().items() if "reason" not in key} for c in kept]
    # DDP overwrites the buffers of the other ranks with the first one's, before they are used.
    tensors = dict(model.named_parameters()) if rank() else model.state_dict()
    return {
        "weights": {
            name: (value.detach() + 0).numpy().tobytes() for name, value in tensors.items()
        },  # no -0.0
        "steps": (host.global_step, host.fit_loop.epoch_loop._batches_that_stepped, host.current_epoch),
        "rates": [group["lr"] for group in host.optimizers[0].param_groups],
        "callbacks": repr(states),
    }


def differences(whole, resumed):
    expected, rest = _ending(whole), whole.rows[len(whole.rows) - len(resumed.rows) :]
    return [name for name, value in _ending(resumed).items() if value != expected[name]] + ["rows"] * (
        resumed.rows != rest
    )


def _pick(pattern, rng):
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    paths = sorted(Path().glob(pattern))
    return rng.choice(paths) if paths else None


def _by_lightning(case, saver):
    """Has `ModelCheckpoint` or a signal save. Returns a checkpoint, unless the run has ended before any."""
    if case.stop in ("every n steps", "by time"):
        clock = {"train_time_interval": datetime.timedelta(microseconds=1)}
        when = clock if case.stop == "by time" else {"every_n_train_steps": saver.rng.randint(1, 3)}
        fit(case, last=[stock.ModelCheckpoint("job", save_top_k=-1, **when)])
        return _pick("job/*.ckpt", saver.rng)
    signaller = Signaller(case)
    signaller.raise_at = saver.rng.randint(1, saver.calls)
    with contextlib.suppress(SystemExit):
        if case.stop == "requeue":
            fit(case, signaller, **under_slurm())
        else:
            fit(case, signaller, [stock.OnExceptionCheckpoint("job")])
    sys.setprofile(None)
    return _pick("job/*.ckpt", saver.rng)


def _stop(case):
    """The run that never stopped, a checkpoint, and how many steps had run at that, if it is known."""
    kinds = {"checkpoint": SafeSaver, "any call": AnyCall, "requeue": Signaller, "sigterm": Signaller}
    saver = kinds.get(case.stop, Saver)(case)
    try:
        whole = fit(case, saver)
    finally:
        sys.setprofile(None)
    if case.ranks > 1:  # rank 0 makes more calls
        saver.calls = whole.trainer.strategy.broadcast(saver.calls, src=case.ranks - 1)
    if case.stop in SAFE[1:5] and (path := _by_lightning(case, saver)):
        return whole, path, len(whole.rows)
    if saver.done is None:
        case.stop = "max_steps" if case.stop == "max_steps" else "should_stop"
        step = saver.rng.randint(1, max(1, whole.global_step - 1))
        limit = {"max_steps": step} if case.stop == "max_steps" else {}
        stopped = fit(case, None if limit else Stopper(step), **limit)
        saver.save(stopped.trainer, stopped)
    elif case.raises and case.stop in HOOKS:
        raiser = Saver(case)
        raiser.raise_at = saver.rng.randint(1, saver.calls)
        on_error = stock.LambdaCallback(on_exception=lambda host, module, error: saver.save(host, module))
        with contextlib.suppress(Interruption):
            fit(case, raiser, [on_error])
    return whole, "stop.ckpt", saver.done


def _may_warn(case, has_one_batch_left=False):
    """Away from a safe point, or with data that remembers, a resume may warn in place of being exact."""
    accumulates = "accumulate_grad_batches" in case.options or "accumulation" in case.callbacks
    carries_gradients = case.step == "reads two" or (case.step == "reads one" and has_one_batch_left)
    return case.stop not in SAFE or "mosaic" in case.loaders or (accumulates and carries_gradients)


def _verdict(case):
    with seed_warnings() as said:
        whole, path, done = _stop(case)
        resumed = fit(case, ckpt=path)
    wrong = differences(whole, resumed) + ["rows"] * (len(resumed.rows) < len(whole.rows) - done)
    begun = saved_counts(torch.load(path, weights_only=False)).begun
    if said and not _may_warn(case, begun == whole.trainer.num_training_batches - 1):
        return f"warned without cause: {said[0]} {case}"
    if wrong and not said:
        return f"other {' and '.join(wrong)} in silence: {case}"
    return "warned" if wrong else "exact, and warned" if said else "exact"


def verdict(seed):
    """ "exact", "warned", or what is wrong. Only the first rank hears warnings, so the others follow it."""
    case = draw(seed)
    first, *others = on_ranks(case.ranks, lambda: _verdict(case), timeout=60)
    return next((other for other in others if other != first == "exact"), first)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    counts, home = collections.Counter(), Path.cwd()
    for number in range(*map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            try:
                result = verdict(number)
            except Exception as error:
                result = f"raised {error!r}: {draw(number)}"
            os.chdir(home)
        kind = "may warn" if _may_warn(draw(number)) else "safe"
        counts[f"{kind}, {result.partition(':')[0][:40]}"] += 1
        if ":" in result:
            print(result, flush=True)
    print(dict(counts))
