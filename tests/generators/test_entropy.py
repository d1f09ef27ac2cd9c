"""Generators that are made with no seed, and `current_seeds` outside a seeded place."""

import importlib
import os
import pickle
import random
import secrets
import sys
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_seeds import SeededDataModule, SeedError, SeedWarning, current_seeds, seed_loader
from lightning_seeds.generators.origins import seed_of, words_drawn
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.registry import adapter_for
from tests.data import Draws, all_distinct, row, rows_of, values_of
from tests.generators.test_search import Holder, draws
from tests.kit import Model, ddp, fit, loader, seed_warnings, warned
from tests.plugin.test_resume import failures_from_every_checkpoint

HELD = np.random.default_rng(0)
MAKERS = {
    "default_rng": lambda: np.random.default_rng().random(),
    "RandomState": lambda: np.random.RandomState().rand(),
    "SeedSequence": lambda: np.random.SeedSequence().entropy % 2**50,
    "Philox": lambda: np.random.Generator(np.random.Philox()).random(),
    "Random": lambda: random.Random().random(),
    "np.random.seed": lambda: np.random.seed() or np.random.rand(),
    "random.seed": lambda: random.seed() or random.random(),
    "spawn": lambda: HELD.spawn(1)[0].random(),
}


class TwoCalls(Holder):
    def __getitem__(self, index):
        return row(index, [self.transform(), self.transform()])


@pytest.mark.parametrize("kind", MAKERS)
def test_in_a_sample_each_call_is_distinct_and_follows_the_seed(kind):
    dataset = TwoCalls(MAKERS[kind])
    rows = draws(dataset)
    assert rows == draws(dataset, workers=2) == rows_of(seed_loader(DataLoader(dataset, 5), 1))
    assert all_distinct(values_of(rows + draws(dataset, seed=2)))
    assert rows_of(DataLoader(dataset)) != rows_of(DataLoader(dataset))


def fresh():
    return np.random.default_rng().random()


class FreshSampler:
    def __len__(self):
        return 12

    def __iter__(self):
        return iter(np.random.default_rng().permutation(12).tolist())


class FreshStream(IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < 12:
            self.position += 1
            yield row(self.position, [fresh(), *getattr(self, "extra", [])])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class FreshLoader(DataLoader):
    def __iter__(self):
        return (batch + fresh() for batch in super().__iter__())


def note_a_draw(worker):
    get_worker_info().dataset.extra = [fresh()]


PLACES = {
    "collate": lambda: DataLoader(Draws(), 4, collate_fn=lambda rows: torch.stack(rows) + fresh()),
    "sampler": lambda: DataLoader(Draws(), 4, sampler=FreshSampler()),
    "iterable": lambda: DataLoader(FreshStream(), 4),
    "worker_init_fn": lambda: DataLoader(FreshStream(), 6, num_workers=1, worker_init_fn=note_a_draw),
    "loader subclass": lambda: FreshLoader(Draws(), 4),
}


@pytest.mark.parametrize("place", PLACES)
def test_each_place_of_a_loader_follows_the_seed_across_a_resume(place):
    run = fit(PLACES[place])
    assert run == fit(PLACES[place]) and run.rows(epoch=0) != run.rows(epoch=1)
    assert fit(PLACES[place], plugin=False).rows() != fit(PLACES[place], plugin=False).rows()
    assert failures_from_every_checkpoint(pattern="*batch_end*", train=PLACES[place]) == [[]]


def test_ranks_share_those_of_setup_and_have_their_own_in_steps_and_hooks():
    class Source(SeededDataModule):
        def setup(self, stage):
            self.trainer.lightning_module.hooks.append(fresh())

        def train_dataloader(self):
            return loader()()

    class Drawing(Model):
        def on_train_batch_start(self, *args):
            self.hooks.append(fresh())

        on_train_epoch_start = on_train_epoch_end = on_train_batch_start

    a, b = runs = ddp(2, datamodule=Source, model=Drawing)
    assert runs == ddp(2, datamodule=Source, model=Drawing)
    assert a.hooks[0] == b.hooks[0] and all_distinct(a.hooks + b.hooks[1:])


def test_a_sampler_that_is_not_sharded_has_its_own_on_each_rank():
    a, b = ddp(2, PLACES["sampler"], use_distributed_sampler=False)
    assert a.indices() != b.indices()


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def temporary_name():
    tempfile._name_sequence = None  # as in a new worker
    with tempfile.NamedTemporaryFile() as file:
        return hash(file.name) % 2**50


def from_an_import():
    Path("makes_ids.py").write_text("import random\nID = random.Random().random()\n")
    sys.modules.pop("makes_ids", None)
    importlib.invalidate_caches()
    return importlib.import_module("makes_ids").ID


REAL = {
    "urandom": lambda: int.from_bytes(os.urandom(6), "little"),
    "secrets": lambda: secrets.randbits(50),
    "uuid": lambda: uuid.uuid4().int % 2**50,
    "tempfile": temporary_name,
    "thread": lambda: in_a_thread(fresh),
    "import": from_an_import,
    "unseeded worker": lambda: float(next(iter(DataLoader(Holder(fresh), num_workers=1)))[0, 1]),
}


@pytest.mark.parametrize("kind", REAL)
def test_what_must_stay_unpredictable_keeps_real_entropy(kind, monkeypatch):
    monkeypatch.syspath_prepend(".")
    assert all_distinct(values_of(draws(Holder(REAL[kind])) + draws(Holder(REAL[kind]))))


def test_nothing_is_left_behind():
    def hooks():
        return np.random.bit_generator.randbits, random.Random.seed, random.seed, set(os.environ)

    fit(max_steps=1)  # Lightning sets variables of its own
    before, dataset = hooks(), Draws(seed=3)
    fit(lambda: DataLoader(dataset, 4))
    assert hooks() == before and fresh() != fresh()
    assert dataset.transform.rng.spawn(1)[0].random() == np.random.default_rng(3).spawn(1)[0].random()
    assert b"lightning_seeds" not in pickle.dumps(dataset.transform.rng)


class Batched(Holder):
    def __getitems__(self, indices):
        self.sizes.append(len(indices))
        return [row(index, [self.transform(index)]) for index in indices]


def test_getitems_is_split_only_if_the_entropy_matters():
    fixed = Batched(lambda index: np.random.RandomState(index).rand(), sizes=[])
    assert len(draws(fixed)) == 6 and set(fixed.sizes) == {2}
    free = Batched(lambda _: fresh(), sizes=[])
    with pytest.warns(SeedWarning, match="one index at a time"):
        assert draws(free) == rows_of(seed_loader(DataLoader(free, 3), 1))


def explicit():
    return current_seeds().numpy().random()


def test_current_seeds_outside_a_job_gives_a_new_tree_at_each_call():
    dataset = Holder(explicit)
    assert all_distinct([dataset[0][1].item(), dataset[0][1].item(), in_a_thread(explicit)])
    assert current_seeds("shared") != current_seeds("shared")
    with pytest.raises(SeedError, match="Unknown scope"):
        current_seeds("wrker")


def test_current_seeds_in_another_thread_of_a_job_warns_once_and_in_its_own_does_not():
    class Peeking(Model):
        def on_fit_start(self):
            explicit()

    assert warned(1, model=Peeking)[1] == []
    [run], [text] = warned(1, lambda: DataLoader(Holder(lambda: in_a_thread(explicit)), 2))
    assert "thread or a worker" in text and all_distinct(values_of(run.rows()))


class Telling(Holder):
    def __getitem__(self, index):
        with seed_warnings() as said:
            value = explicit()
        return row(len(said), [value])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_current_seeds_in_unseeded_workers_of_a_job_warns_once(method):
    class Side(Model):
        def on_train_epoch_end(self):
            side = DataLoader(Telling(), num_workers=2, multiprocessing_context=method)
            self.hooks = rows_of(side)

    rows = fit(model=Side, max_epochs=1).hooks
    assert sum(r[0] for r in rows) == 1 and all_distinct(values_of(rows))


@pytest.mark.parametrize("make", [random.Random, np.random.RandomState, np.random.default_rng])
@pytest.mark.parametrize("case", range(8))
def test_property_a_seed_and_a_count_can_be_read_back_from_a_state(make, case):
    def found(rng):
        return GeneratorRef([""], rng, adapter_for(type(rng)))

    dice = random.Random(case)
    seed, count = (
        dice.getrandbits(dice.choice([4, 32])),
        dice.choice([1, 311, 312, 313, dice.randrange(9000)]),
    )
    rng, unseeded = make(seed), make()
    before = found(rng).adapter.get_state(rng)
    for _ in range(count):
        rng.random(), unseeded.random()
    assert seed_of(found(rng)) == seed_of(found(make(seed))) != seed_of(found(make(seed ^ 1)))
    assert seed_of(found(rng)) is not None and seed_of(found(unseeded)) is None
    after, other = (found(rng).adapter.get_state(each) for each in (rng, unseeded))
    assert words_drawn(found(rng), before, after) == count * (1 if make is np.random.default_rng else 2)
    assert words_drawn(found(rng), before, other, most=2**16) is None
