"""The runs that release 0.2.0 saved checkpoints of. Their fixtures are never regenerated, so only add."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import lightning.pytorch as L
import torch
from torch.utils.data import DataLoader

from lightning_seeds import replay, seed_loader
from tests.released.parts import (
    SCALE,
    SEED,
    Alternating,
    Model,
    Samples,
    StatefulStream,
    Stream,
    datamodule,
    digits,
    in_order,
    outcome,
    shuffled,
    start,
    trainer,
    uniform,
)

SAVED = "saved.ckpt"


class Resumed(Model):
    """Each end hook changes saved state, in a way that shows whether it ran twice or not at all."""

    def __init__(self):
        super().__init__()
        self.register_buffer("averages", torch.zeros((), dtype=torch.float64))
        self.validated = 0

    def training_step(self, batch, batch_idx):
        self.log("mean", batch[0, 1] / SCALE, on_step=False, on_epoch=True, sync_dist=True, batch_size=1)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val", batch[0, 1] / SCALE, sync_dist=True, batch_size=1)
        super().validation_step(batch, batch_idx)

    def on_train_epoch_start(self):
        self.note("epoch start", draws=self.draw())

    def on_train_epoch_end(self):
        draws = self.draw()
        self.note("epoch end", draws=draws)
        self.averages.mul_(0.5).add_(self.trainer.callback_metrics["mean"] + draws[0] / SCALE)

    def on_validation_end(self):
        draws = self.draw()
        self.note("validation end", draws=draws)
        self.validated = 2 * self.validated + draws[0]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["validated"] = self.validated

    def on_load_checkpoint(self, checkpoint):
        self.validated = checkpoint["validated"]


class Stopped(Resumed):
    """Its epoch end changes no buffer, since a resume cannot undo what a stop has done to those."""

    def on_train_epoch_end(self):
        self.note("epoch end", draws=self.draw())


class Plateau(Resumed):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.125, momentum=0.9)
        # With this threshold, each step after the first lowers the rate.
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.5, patience=0, threshold=0.99
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val"}}


class Teacher(Resumed):
    def __init__(self):
        super().__init__()
        self.teacher = copy.deepcopy(self.weight).requires_grad_(False)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.teacher.lerp_(self.weight.detach(), 0.25)


class ReadingTeacher(Teacher):
    def on_train_batch_end(self, outputs, batch, batch_idx):
        draw = uniform()
        self.note("batch end", batch=batch_idx, indices=batch[:, 0].tolist(), draws=digits(draw))
        self.teacher.lerp_(self.weight.detach() + outputs["loss"] + batch[0, 1].item() / SCALE, draw / 2)


class Counting(L.Callback):
    """Counts its hooks that run once for a batch, however many logical ranks the device plays."""

    def __init__(self):
        self.counts = {}

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts = dict(state)

    def count(self, name):
        self.counts[name] = self.counts.get(name, 0) + 1

    def on_train_epoch_start(self, trainer, module):
        self.count("epoch start")

    def on_after_backward(self, trainer, module):
        self.count("backward")

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.count("batch end")

    def on_validation_start(self, trainer, module):
        self.count("validation start")

    def on_validation_end(self, trainer, module):
        self.count("validation end")

    def on_train_epoch_end(self, trainer, module):
        self.count("epoch end")


class CountingAll(Counting):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.count("batch start")

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.count("validation batch")


class SaveIn(L.Callback):
    """Saves in one hook of epoch 1. As a plain callback, it gets each hook before the module does."""

    def __init__(self, hook, batch=None):
        self.place = hook, batch

    def reach(self, trainer, hook, batch=None):
        if trainer.current_epoch == 1 and (hook, batch) == self.place:
            self.act(trainer)

    def act(self, trainer):
        trainer.save_checkpoint(SAVED)

    def on_train_epoch_start(self, trainer, module):
        self.reach(trainer, "epoch start")

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.reach(trainer, "batch start", batch_idx)

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.reach(trainer, "batch end", batch_idx)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.reach(trainer, "validation batch", batch_idx)

    def on_train_epoch_end(self, trainer, module):
        self.reach(trainer, "epoch end")


class SaveLast(SaveIn, L.callbacks.Checkpoint):
    """Lightning calls it after the other callbacks, so none of them is left due."""


class StopIn(SaveIn):
    def act(self, trainer):
        trainer.should_stop = True


def model_checkpoint(**options):
    callback = L.callbacks.ModelCheckpoint(
        filename="{step}", save_top_k=-1, enable_version_counter=False, **options
    )
    callback.dirpath = "."  # The constructor would make it absolute, and the checkpoint holds it.
    return callback


def early_stopping():
    """Never stops the run, and counts each check after the first as one without progress."""
    return L.callbacks.EarlyStopping("val", min_delta=10, patience=100)


@dataclass
class Run:
    train: Callable = field(default_factory=lambda: partial(shuffled, 12, 2))
    evaluation: Callable | None = field(default_factory=lambda: partial(in_order, 4, 2))
    model: type = Resumed
    plugin: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    has_early_stopping: bool = False

    def __call__(self, callbacks=(), ckpt=None, saves_at_end=False, reseeds=True, **options):
        if reseeds:
            start()
        model = self.model()
        counting = Counting() if "logical_ranks" in self.plugin else CountingAll()
        stopping = [early_stopping()] if self.has_early_stopping else []
        options = {"max_epochs": 3, **self.options, **options}
        host = trainer(self.plugin, [*callbacks, counting, *stopping], **options)
        host.fit(model, datamodule=datamodule(self.train, self.evaluation), ckpt_path=ckpt)
        if saves_at_end:
            host.save_checkpoint(SAVED)
        result = outcome(model)
        result["weights"] |= {f"logged {name}": [v.item()] for name, v in host.callback_metrics.items()}
        result["counters"] = {
            "global_step": host.global_step,
            "epoch": host.current_epoch,
            "batches": host.fit_loop.total_batch_idx,
            "logged_steps": host.fit_loop.epoch_loop._batches_that_stepped,
            "lr": host.optimizers[0].param_groups[0]["lr"],
            "scheduler": host.lr_scheduler_configs[0].scheduler.last_epoch,
            "validated": model.validated,
            "waited": [callback.wait_count for callback in stopping],
            "hooks": counting.counts,
        }
        return result


def stream(dataset, size=12, num_workers=0, **plugin):
    if dataset is Stream:
        plugin["scopes"] = {"dataset.rng": "shared"}
    return Run(lambda: DataLoader(dataset(size), batch_size=2, num_workers=num_workers), None, plugin=plugin)


def alternating():
    return DataLoader(Samples(24), batch_size=2, sampler=Alternating(24))


LOGICAL = partial(shuffled, 32, 2), partial(in_order, 8, 2)
RUNS = {
    "plain": Run(),
    "two_ranks": Run(partial(shuffled, 16, 2), partial(in_order, 8, 2)),
    "plateau": Run(model=Plateau),
    "interval": Run(options={"val_check_interval": 3}),
    "accumulating": Run(options={"accumulate_grad_batches": 3}),
    "teacher": Run(model=Teacher),
    "reading_teacher": Run(model=ReadingTeacher),
    "early_stopping": Run(model=Stopped, has_early_stopping=True),
    "logical": Run(*LOGICAL, plugin={"logical_ranks": 4}),
    "logical_exact": Run(
        *LOGICAL, plugin={"logical_ranks": 4, "exact_weights": True}, options={"accumulate_grad_batches": 2}
    ),
    "stream": stream(Stream, num_workers=2),
    "stateful": stream(StatefulStream),
    "stateful_workers": stream(StatefulStream, num_workers=2),
    "logical_workers": stream(Stream, logical_workers=3),
    "dealt": stream(Stream, 16, logical_ranks=2, logical_workers=2),
    "dealt_stateful": stream(StatefulStream, 16, logical_ranks=2, logical_workers=2),
    "sampler": Run(alternating, None),
    "sampler_accumulating": Run(alternating, None, options={"accumulate_grad_batches": 2}),
    "second_fit": Run(),
}


@dataclass
class Checkpoint:
    run: str
    first: tuple  # This is the epoch and the batch that a resume begins with.
    saver: Callable | None = None
    file: str = SAVED
    options: dict = field(default_factory=dict)  # Only the run that saves has these.
    devices: tuple = (1,)  # It is saved on the first number, and resumed on each.

    def save(self):
        callbacks = [self.saver()] if self.saver else []
        if self.run == "second_fit":
            RUNS[self.run]()
        stops = "max_steps" in self.options or any(isinstance(c, StopIn) for c in callbacks)
        return RUNS[self.run](callbacks, saves_at_end=stops, reseeds=self.run != "second_fit", **self.options)

    def resume(self, path):
        """A ModelCheckpoint stays among the callbacks, as it would in a user's program."""
        return RUNS[self.run]([self.saver()] if self.file != SAVED else [], ckpt=path)


def after_batch(run, batch, first=None, saver=SaveLast, **options):
    return Checkpoint(run, first or (1, batch + 1), partial(saver, "batch end", batch), **options)


def by_lightning(run, first, step, devices=(1,), **options):
    return Checkpoint(run, first, partial(model_checkpoint, **options), f"step={step}.ckpt", devices=devices)


CHECKPOINTS = {
    "within_epoch": after_batch("plain", 2, saver=SaveIn),
    "within_epoch_two_ranks": by_lightning("two_ranks", (1, 2), 6, (2,), every_n_train_steps=6),
    "last_batch": by_lightning("plain", (2, 0), 12, every_n_train_steps=12),
    "epoch_end": by_lightning("plain", (2, 0), 12, save_on_train_epoch_end=True),
    "epoch_end_plateau_due": by_lightning("plateau", (2, 0), 12, save_on_train_epoch_end=True),
    "epoch_end_hook_due": Checkpoint("plain", (2, 0), partial(SaveIn, "epoch end")),
    "before_validation": after_batch("interval", 2),
    "after_validation": by_lightning("interval", (1, 3), 9, save_on_train_epoch_end=False),
    "after_last_validation": by_lightning("interval", (2, 0), 12, save_on_train_epoch_end=False),
    "within_validation": Checkpoint("plain", (2, 0), partial(SaveIn, "validation batch", 0)),
    "within_accumulation": after_batch("accumulating", 4, (1, 3), saver=SaveIn),
    "teacher_due": by_lightning("teacher", (1, 3), 9, every_n_train_steps=9),
    "reading_teacher_due": by_lightning("reading_teacher", (1, 3), 9, every_n_train_steps=9),
    "epoch_start": Checkpoint("plain", (1, 0), partial(SaveIn, "epoch start")),
    "batch_start": Checkpoint("plain", (1, 2), partial(SaveIn, "batch start", 2)),
    "max_steps": Checkpoint("early_stopping", (1, 3), options={"max_steps": 9}),
    "should_stop": Checkpoint("early_stopping", (1, 3), partial(StopIn, "batch end", 2)),
    "logical_ranks": after_batch("logical", 1, saver=SaveIn, devices=(2, 1)),
    "logical_ranks_exact_accumulation": after_batch("logical_exact", 2, (1, 2), devices=(2, 1)),
    "stream": after_batch("stream", 2),
    "stream_stateful": after_batch("stateful", 2),
    "stream_stateful_workers": after_batch("stateful_workers", 2),
    "stream_logical_workers": after_batch("logical_workers", 3),
    "stream_dealt": after_batch("dealt", 2, devices=(2, 1)),
    "stream_dealt_stateful": after_batch("dealt_stateful", 2, devices=(2, 1)),
    "sampler": after_batch("sampler", 2, devices=(2,)),
    "sampler_accumulation": after_batch("sampler_accumulating", 2, (1, 2), devices=(2,)),
    "second_fit": after_batch("second_fit", 2),
}

# These have a user's index sampler on two ranks. Each has the last step that was done before it was saved.
REPLAYED = {"sampler": 8, "sampler_accumulation": 3}


def replayed(path, step, rank):
    batches = replay(datamodule(alternating), checkpoint=path, step=step, rank=rank)
    return [
        {"epoch": b.epoch, "batch": b.batch_idx, "indices": list(b.indices), "rows": b.data.tolist()}
        for b in batches
    ]


LOADERS = {
    "loader": partial(shuffled, 12, 2),
    "loader_stream": lambda: DataLoader(StatefulStream(12), batch_size=2),
}
LOADER_SAVED_AFTER = 8


def read_loader(name, state=None):
    """The batches up to the end of epoch 2, and the state after each of them."""
    start()
    loader = seed_loader(LOADERS[name](), SEED)
    if state is not None:
        loader.load_state_dict(state)
    batches, states = [], []
    for _ in range(3 if state is None else 2):
        for batch in loader:
            batches.append(batch.tolist())
            states.append(copy.deepcopy(loader.state_dict()))
    return batches, states
