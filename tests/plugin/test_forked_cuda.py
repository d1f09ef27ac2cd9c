"""A Trainer on a GPU has started CUDA before it forks workers, and in those any use of CUDA raises."""

import os
import types

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from lightning_seeds import register_adapter
from tests.data import Draws, StatefulStream, Stream
from tests.kit import fit


class Card(torch.Generator):
    """Stands in for a GPU's generator, and is as strict about a fork."""

    device = types.SimpleNamespace(type="cuda")

    def __init__(self):
        self.pid, self.seeded = os.getpid(), 0

    def _driver(self):
        if os.getpid() != self.pid:
            raise RuntimeError("CUDA error: initialization error")
        return super()

    def manual_seed(self, seed):
        self.seeded += 1
        return self._driver().manual_seed(seed)

    def get_state(self):
        return self._driver().get_state()

    def set_state(self, state):
        return self._driver().set_state(state)

    def __reduce__(self):
        self._driver()
        return Card, ()


register_adapter(Card, seed=Card.manual_seed, get_state=Card.get_state, set_state=Card.set_state)


def start_cuda(monkeypatch):
    card = Card()
    monkeypatch.setattr(torch.cuda, "default_generators", (card,))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: os.getpid() == card.pid)
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: os.getpid() != card.pid)
    return card


class Doubling(DataLoader):
    def __iter__(self):
        return (batch * 2 for batch in super().__iter__())


def holding(dataset):
    dataset.on_gpu = Card()  # as through a reference to the model. The workers never draw from it
    return dataset


SHARED = {"scopes": {"dataset.rng": "shared"}}
UNUSED = {"scopes": {"dataset.rng": "shared", "dataset.on_gpu": "worker"}}
LOADERS = {
    "map-style": (Draws, {}, True),
    "concatenated": (lambda: ConcatDataset([Draws(4), Draws(8)]), {}, True),
    "persistent": (Draws, {"persistent_workers": True}, True),
    "collated": (Draws, {"collate_fn": lambda rows: torch.stack(rows)}, True),
    "a worker_init_fn": (Draws, {"worker_init_fn": lambda worker: None}, True),
    "a subclass": (Draws, {"cls": Doubling}, True),
    "logical ranks": (Draws, {}, {"logical_ranks": 2}),
    "holding one": (lambda: holding(Draws()), {}, True),
    "iterable": (Stream, {}, SHARED),
    "with a state": (StatefulStream, {"persistent_workers": True}, SHARED),
    "logical workers": (Stream, {}, {**SHARED, "logical_workers": 4}),
    "dealt": (Stream, {}, {**SHARED, "logical_workers": 2, "logical_ranks": 2}),
    "copies holding one": (lambda: holding(Stream()), {}, {**UNUSED, "logical_workers": 4}),
}


@pytest.mark.parametrize("name", LOADERS)
def test_forked_workers_leave_the_gpus_generators_alone(name, monkeypatch):
    dataset, options, plugin = LOADERS[name]

    def train():
        given = {"num_workers": 2, "multiprocessing_context": "fork", **options}
        return given.pop("cls", DataLoader)(dataset(), 2, **given)

    without_cuda = fit(train, train, plugin=plugin) if "holding" not in name else None
    start_cuda(monkeypatch)
    run = fit(train, train, plugin=plugin)
    assert run.steps() and without_cuda in (None, run)


def test_the_stand_in_raises_in_a_fork_and_is_seeded_without_one(monkeypatch):
    card = start_cuda(monkeypatch)
    with pytest.raises(RuntimeError, match="initialization error"):
        list(DataLoader([0], num_workers=1, collate_fn=lambda _: card.get_state()))
    fit()
    assert card.seeded >= 24
