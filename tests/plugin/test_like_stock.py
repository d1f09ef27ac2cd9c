"""At any settings, a run's hooks, counters and logged steps are those of stock Lightning."""

import random

import lightning.pytorch as L
import pytest
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

from tests.data import Draws
from tests.kit import Model, data, on_ranks, trainer

HOOKS = [name for name in dir(L.Callback) if name.startswith("on_") and "checkpoint" not in name]


class Unsized(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return map(Draws(self.size).__getitem__, range(self.size))


class Passing(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Logged(Logger):
    name, version = "logged", 0

    def __init__(self, events):
        super().__init__()
        self.events = events

    def log_metrics(self, metrics, step=None):
        self.events.append(("logged", sorted(metrics), step))

    def log_hyperparams(self, params):
        pass


class Logging(Model):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx), on_epoch=True, batch_size=1)
        self.hooks.append(len(self.seen[-1].rows))
        return loss

    on_train_epoch_start = on_train_epoch_end = L.LightningModule.on_train_epoch_start


def draw_loader(rng):
    size, batch_size = rng.randint(8, 16), rng.randint(1, 2)
    options = {"drop_last": rng.random() < 0.3, "num_workers": int(rng.random() < 0.15)}
    cls, kind = rng.choice([DataLoader, Passing]), rng.choice(["shuffled", "weighted", "unsized"])
    if kind == "unsized":
        return lambda: cls(Unsized(size), batch_size, **options)
    if kind == "weighted":
        return lambda: cls(Draws(size), batch_size, sampler=WeightedRandomSampler([1] * size, 8), **options)
    return lambda: cls(Draws(2 * batch_size * (size // 4)), batch_size, shuffle=True, **options)


def draw_settings(rng):
    stop = rng.choice(
        [{"max_epochs": rng.randint(1, 3)}, {"max_epochs": -1, "max_steps": rng.randint(1, 14)}]
    )
    options = {
        "accumulate_grad_batches": [2, 3],
        "limit_train_batches": [2, 3],
        "limit_val_batches": [0, 1],
        "val_check_interval": [1, 2],
        "check_val_every_n_epoch": [2],
        "num_sanity_val_steps": [1, 2],
        "reload_dataloaders_every_n_epochs": [1, 2],
    }
    chosen = {name: rng.choice(values) for name, values in options.items() if rng.random() < 0.35}
    return {**stop, **chosen, "log_every_n_steps": rng.randint(1, 3)}


def events_of(case, plugin):
    rng, events = random.Random(case), []
    parts = [draw_loader(rng) for _ in range(rng.choice([1, 1, 2]))]
    mode = rng.choice(["min_size", "max_size", "max_size_cycle"])
    source = data(
        case % 2 and plugin,
        train=lambda: parts[0]() if len(parts) == 1 else CombinedLoader([part() for part in parts], mode),
        val=draw_loader(rng),
    )

    def note(name):
        def hook(host, *args):
            progress = host.fit_loop.epoch_loop.batch_progress.state_dict()
            counts = host.global_step, host.current_epoch, host.num_training_batches, host.is_last_batch
            events.append((name, *counts, progress, [a for a in args if type(a) is int]))

        return hook

    noting = L.Callback()
    vars(noting).update({name: note(name) for name in HOOKS})
    L.seed_everything(case)
    trainer(plugin, [noting], logger=Logged(events), **draw_settings(rng)).fit(model := Logging(), source)
    return [*events, ("batch sizes", model.hooks)]


@pytest.mark.slow
@pytest.mark.parametrize("case", range(60))
def test_property_one_process(case):
    assert events_of(case, plugin=True) == events_of(case, plugin=False)


@pytest.mark.slow
@pytest.mark.parametrize("case", range(100, 106))
def test_property_two_ranks(case):
    ours, stock = (on_ranks(2, lambda p=plugin: events_of(case, p)) for plugin in (True, False))
    assert ours == stock
