"""The models, datasets and callbacks that release 0.2.0 was recorded with.

The fixtures are never regenerated, and a generator's path is part of its key. So do not rename an attribute
here or change what a part draws: add a new part. No generator may be held by this module or by a class of it.
"""

import os
import random

import lightning.pytorch as L
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, get_worker_info

from lightning_seeds import SeedCallback, current_seeds
from tests.kit import QUIET

SEED = 20
SCALE = 100_000


def digits(*values):
    """The first digits of numbers from 0 to 1, which keep the fixtures small and compare exactly."""
    return [int(float(value) * SCALE) for value in values]


def uniform(generator=None):
    return torch.rand((), dtype=torch.float64, generator=generator).item()


def from_globals():
    return digits(uniform(), np.random.random(), random.random())


def from_unseeded():
    fresh = np.random.default_rng(), random.Random(), np.random.RandomState()
    children = np.random.default_rng().spawn(2)
    seeds = current_seeds()
    keyed = seeds.child("a").numpy(), seeds.child("b", 1).python()
    values = [generator.random() for generator in (*fresh, *children, *keyed)]
    return [*digits(*values, uniform(seeds.child("c").torch())), seeds.seed() % SCALE]


class Samples(Dataset):
    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng(1)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, *from_globals(), *digits(self.rng.random())])


class Jitter:
    def __init__(self):
        self.rng = np.random.default_rng(2)

    def __call__(self, index):
        return torch.tensor([index, *from_globals(), *digits(self.rng.random())])


def share(indices):
    info = get_worker_info()
    return indices if info is None else indices[info.id :: info.num_workers]


class Stream(IterableDataset):
    """Shuffles with its own generator, and then shards by worker."""

    def __init__(self, size):
        self.size, self.rng, self.transform = size, random.Random(3), Jitter()

    def __iter__(self):
        keys = [self.rng.random() for _ in range(self.size)]
        for index in share(sorted(range(self.size), key=keys.__getitem__)):
            yield self.transform(index)


class StatefulStream(IterableDataset):
    def __init__(self, size):
        self.size, self.position, self.transform = size, 0, Jitter()

    def __iter__(self):
        own = share(range(self.size))
        while self.position < len(own):
            self.position += 1
            yield self.transform(own[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Alternating(Sampler):
    """Gives an even index and an odd one in turn, each class in a random order."""

    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng(4)

    def __len__(self):
        return self.size

    def __iter__(self):
        keys = self.rng.random(self.size)
        classes = [sorted(range(first, self.size, 2), key=keys.__getitem__) for first in (0, 1)]
        return iter([index for pair in zip(*classes, strict=True) for index in pair])


class Pairs(Sampler):
    """Makes a batch of each two neighbours that a sampler gives."""

    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source) // 2

    def __iter__(self):
        order = list(self.source)
        return iter([order[start : start + 2] for start in range(0, len(order), 2)])


def shuffled(size, batch_size, **options):
    return DataLoader(Samples(size), batch_size=batch_size, shuffle=True, **options)


def in_order(size, batch_size):
    return DataLoader(Samples(size), batch_size=batch_size)


class TrainingData(L.LightningDataModule):
    def __init__(self, train):
        super().__init__()
        self.make_train = train

    def train_dataloader(self):
        return self.make_train()


class FullData(TrainingData):
    def __init__(self, train, evaluation):
        super().__init__(train)
        self.make_evaluation = evaluation

    def val_dataloader(self):
        return self.make_evaluation()

    def test_dataloader(self):
        return self.make_evaluation()

    def predict_dataloader(self):
        return self.make_evaluation()


def datamodule(train, evaluation=None):
    """Takes functions that make the loaders. Validation, test and predict use the same one."""
    return TrainingData(train) if evaluation is None else FullData(train, evaluation)


class Model(L.LightningModule):
    """Notes its rows and draws, by the kind of event. Its first weights depend on no generator."""

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(2, dtype=torch.float64)
        self.weight = torch.nn.Parameter(torch.tensor([0.5, -0.25], dtype=torch.float64))
        self.generator = torch.Generator().manual_seed(5)
        # A closure holds the notes, as the plugin would take a dict for state that it must save and put back.
        events = {}
        self.events = lambda: events

    def draw(self):
        return [*from_globals(), *digits(uniform(self.generator))]

    def note(self, kind, **facts):
        kind = f"sanity {kind}" if self.trainer.sanity_checking else kind
        self.events().setdefault(kind, []).append({"epoch": self.current_epoch, **facts})

    def step(self, kind, batch, batch_idx, **facts):
        draws = self.draw()
        self.note(kind, batch=batch_idx, rows=batch.tolist(), draws=draws, **facts)
        inputs = batch[:, 1:3].double() / SCALE
        return ((self.norm(inputs) @ self.weight).tanh() - draws[0] / SCALE).square().mean()

    def training_step(self, batch, batch_idx):
        rate = self.trainer.optimizers[0].param_groups[0]["lr"]
        return self.step("train", batch, batch_idx, step=self.global_step, lr=rate)

    def validation_step(self, batch, batch_idx):
        self.step("val", batch, batch_idx)

    def test_step(self, batch, batch_idx):
        self.step("test", batch, batch_idx)

    def predict_step(self, batch, batch_idx):
        self.step("predict", batch, batch_idx)
        return batch

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.125, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.75)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Hooked(Model):
    def on_train_epoch_start(self):
        self.note("epoch start", draws=self.draw())

    def on_train_epoch_end(self):
        self.note("epoch end", draws=self.draw())

    def on_validation_start(self):
        self.note("validation start", draws=self.draw())

    def on_validation_epoch_start(self):
        self.note("validation epoch start", draws=self.draw())

    def on_validation_epoch_end(self):
        self.note("validation epoch end", draws=self.draw())

    def on_validation_end(self):
        self.note("validation end", draws=self.draw())


def start():
    L.seed_everything(SEED, workers=True, verbose=False)


def trainer(plugin=None, callbacks=(), **options):
    """`plugin` is a SeedCallback or its arguments."""
    devices = int(os.environ.get("TEST_RANKS", 1))
    if not isinstance(plugin, SeedCallback):
        plugin = SeedCallback(verbose=False, **(plugin or {}))
    defaults = {
        **QUIET,
        "max_epochs": 2,
        "num_sanity_val_steps": 0,
        "devices": devices,
        "strategy": "ddp" if devices > 1 else "auto",
        "enable_checkpointing": any(isinstance(c, L.callbacks.Checkpoint) for c in callbacks),
    }
    return L.Trainer(callbacks=[plugin, *callbacks], **{**defaults, **options})


def outcome(model):
    return {
        "events": model.events(),
        "weights": {name: value.double().flatten().tolist() for name, value in model.state_dict().items()},
    }


def fit(train, evaluation=None, *, model=Model, **options):
    start()
    module = model()
    trainer(**options).fit(module, datamodule=datamodule(train, evaluation))
    return outcome(module)
