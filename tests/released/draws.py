"""The programs whose rows and draws are pinned. Their fixtures are never regenerated, so only add to them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
    random_split,
)

from lightning_seeds import SeededDataModule, current_seeds
from tests.released import found
from tests.released.parts import (
    SCALE,
    Alternating,
    Hooked,
    Model,
    Pairs,
    Samples,
    StatefulStream,
    Stream,
    datamodule,
    fit,
    from_globals,
    from_unseeded,
    in_order,
    outcome,
    share,
    shuffled,
    start,
    trainer,
)


class NoisySGD(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        self.draws = from_globals()
        with torch.no_grad():
            self.param_groups[0]["params"][0].add_(self.draws[0] / SCALE / 100)
        return loss


class Updating(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.note("transfer", draws=self.draw())
        return batch

    def on_train_batch_start(self, batch, batch_idx):
        self.note("batch start", draws=self.draw())

    def on_after_backward(self):
        self.note("after backward", draws=self.draw())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        optimizers = [getattr(optimizer, "draws", None) for optimizer in self.trainer.optimizers]
        self.note("batch end", draws=self.draw(), optimizers=optimizers)

    def configure_optimizers(self):
        return NoisySGD(self.parameters(), 0.125, momentum=0.9)


class Manual(Updating):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for number, optimizer in enumerate(self.optimizers()):
            optimizer.zero_grad()
            self.manual_backward(self.step("train", batch, batch_idx, optimizer=number))
            optimizer.step()
            self.note("after step", draws=self.draw())

    def configure_optimizers(self):
        return [NoisySGD([self.weight], 0.125), NoisySGD(self.norm.parameters(), 0.125)]


class UnseededSamples(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.tensor([index, *from_unseeded()])


class UnseededStream(IterableDataset):
    def __iter__(self):
        for index in share(range(8)):
            yield torch.tensor([index, *from_unseeded(), current_seeds("shared").seed() % SCALE])


class UnseededOrder(Sampler):
    """Has one index for each kind of draw, and sorts the indices by those draws."""

    def __len__(self):
        return 16

    def __iter__(self):
        keys = from_unseeded() + from_unseeded()
        return iter(sorted(range(16), key=keys.__getitem__))


def unseeded_collate(rows):
    return torch.cat([torch.stack(rows), torch.tensor([from_unseeded()] * len(rows))], dim=1)


class UnseededModel(Model):
    def draw(self):
        return [*from_unseeded(), *(current_seeds(scope).seed() % SCALE for scope in ("shared", "rank"))]


class UnseededData(SeededDataModule):
    def setup(self, stage):
        self.draws = {"setup": [*from_unseeded(), *from_globals(), self.seeds.child("a").seed()]}

    def train_dataloader(self):
        self.draws["loader hook"] = [*from_unseeded(), *from_globals()]
        return DataLoader(UnseededSamples(), batch_size=2, shuffle=True, collate_fn=unseeded_collate)


def unseeded():
    start()
    model, data = UnseededModel(), UnseededData()
    trainer().fit(model, datamodule=data)
    return {**outcome(model), "data": data.draws}


class SplitData(SeededDataModule):
    def setup(self, stage):
        self.parts = random_split(Samples(16), [8, 4, 4])

    def train_dataloader(self):
        return DataLoader(self.parts[0], batch_size=2, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], batch_size=2)

    def test_dataloader(self):
        return DataLoader(self.parts[2], batch_size=2)


def split(plugin=None):
    start()
    model, data, host = Model(), SplitData(), trainer(plugin, max_epochs=1)
    host.fit(model, datamodule=data)
    host.test(model, datamodule=data, verbose=False)
    return {**outcome(model), "split": [list(part.indices) for part in data.parts]}


def evaluations(plugin=None, predictions=1):
    start()
    model, data = Model(), datamodule(partial(shuffled, 8, 2), partial(in_order, 5, 2))
    host = trainer(plugin, num_sanity_val_steps=1)
    host.fit(model, datamodule=data)
    host.validate(model, datamodule=data, verbose=False)
    host.test(model, datamodule=data, verbose=False)
    passes = [host.predict(model, datamodule=data) for _ in range(predictions)]
    return {**outcome(model), "predicted": [torch.cat(batches)[:, 0].tolist() for batches in passes]}


def sampled(sampler, size=12):
    return partial(fit, lambda: DataLoader(Samples(size), batch_size=2, sampler=sampler()))


def batched(sampler, size):
    return partial(fit, lambda: DataLoader(Samples(size), batch_sampler=Pairs(sampler())))


def logical(**plugin):
    loaders = partial(shuffled, 16, 2), partial(in_order, 8, 2)
    return partial(fit, *loaders, plugin={"logical_ranks": 4, **plugin})


def streamed(dataset, num_workers, **plugin):
    if dataset is Stream:
        plugin["scopes"] = {"dataset.rng": "shared"}
    return partial(fit, lambda: DataLoader(dataset(16), batch_size=2, num_workers=num_workers), plugin=plugin)


class Program(NamedTuple):
    run: Callable
    devices: tuple = (1, 2)
    warns: str | None = None  # This is a part of the one warning that it gives.


SMALL = partial(shuffled, 8, 2)
PROGRAMS = {
    "update": Program(partial(fit, SMALL, model=Updating)),
    "update_accumulated": Program(partial(fit, SMALL, model=Updating, accumulate_grad_batches=2), (2,)),
    "update_manual": Program(partial(fit, SMALL, model=Manual), (2,)),
    "unseeded": Program(unseeded),
    "unseeded_sampler": Program(sampled(UnseededOrder, 16), (1,)),
    "unseeded_batch_sampler": Program(batched(UnseededOrder, 16), (2,)),
    "unseeded_stream": Program(partial(fit, lambda: DataLoader(UnseededStream(), batch_size=2)), (1,)),
    "unseeded_stream_workers": Program(
        partial(fit, lambda: DataLoader(UnseededStream(), batch_size=2, num_workers=2)), (1,)
    ),
    "evaluation": Program(evaluations),
    "vary_eval": Program(partial(evaluations, {"vary_eval": True})),
    "vary_predict": Program(partial(evaluations, {"vary_predict": True}, 2)),
    "no_padding": Program(partial(evaluations, {"pad_eval": False}), (2,)),
    "hooks": Program(partial(fit, SMALL, partial(in_order, 2, 2), model=Hooked, num_sanity_val_steps=1)),
    "hooks_vary_eval": Program(
        partial(fit, SMALL, partial(in_order, 2, 2), model=Hooked, plugin={"vary_eval": True}), (2,)
    ),
    "logical_ranks": Program(logical()),
    "logical_ranks_exact": Program(logical(exact_weights=True)),
    "logical_workers": Program(streamed(Stream, 0, logical_workers=4), (1,)),
    "logical_workers_on_two": Program(streamed(Stream, 2, logical_workers=4), (1,)),
    "logical_workers_stateful": Program(streamed(StatefulStream, 0, logical_workers=2), (1,)),
    "logical_workers_dealt": Program(streamed(Stream, 0, logical_ranks=2, logical_workers=2)),
    "split": Program(split),
    "split_stream": Program(partial(split, {"streams": {"split": 3}}), (1,)),
    "shuffle": Program(partial(fit, partial(shuffled, 11, 2)), (2,)),
    "no_shuffle": Program(partial(fit, partial(in_order, 11, 2)), (2,), "shuffle"),
    "weighted_sampler": Program(sampled(lambda: WeightedRandomSampler(range(1, 13), 12)), (2,)),
    "subset_sampler": Program(sampled(lambda: SubsetRandomSampler([0, 2, 3, 5, 7, 8, 10, 11])), (2,)),
    "replacement_sampler": Program(sampled(lambda: RandomSampler(range(12), replacement=True)), (2,)),
    "batch_sampler": Program(batched(partial(Alternating, 12), 12), (2,)),
    "found": Program(found.run),
    "found_in_workers": Program(partial(found.run, 2), (1,)),
}

COMMON = {
    "seed": 7,
    "streams": {"augment": 3},
    "scopes": {"dataset.rng": "worker"},
    "vary_eval": True,
    "strict_resume": False,
    "verbose": False,
}
PICKLED = {
    "callback_0_1_0": COMMON,
    "callback_0_2_0": {
        **COMMON,
        "logical_ranks": 2,
        "logical_workers": 2,
        "exact_weights": True,
        "pad_eval": False,
    },
    "callback_0_2_0_vary_predict": {**COMMON, "vary_predict": True},
}
