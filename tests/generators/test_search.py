"""Where generators hide. Each is built from OS entropy, so only one that is found repeats."""

import collections
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedWarning, seed_loader
from tests.data import all_distinct, row, rows_of, values_of
from tests.kit import seed_warnings

RNG = None


class Holder(Dataset):
    def __init__(self, transform=None, **attributes):
        vars(self).update(attributes, transform=transform)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return row(index, [self.transform()])


def closure(rng):
    return lambda: rng.random()


def default(rng):
    return lambda rng=rng: rng.random()


def keyword_default(rng):
    return lambda *, rng=rng: rng.random()


def slots(rng):
    class Slotted:
        __slots__ = ("__rng", "unset")

        def __init__(self, rng):
            self.__rng = rng

        def __call__(self):
            return self.__rng.random()

    return Slotted(rng)


def class_attribute(generator):
    class Base:
        rng = generator

    class Derived(Base):
        def __call__(self):
            return self.rng.random()

    return Derived()


def helper():
    return RNG.random()


def module_global(rng):
    class Reaches:
        def __call__(self):
            return self.draw()

        def draw(self):
            return helper()

    global RNG
    RNG = rng
    return Reaches()


def submodule(rng):
    class Layer(torch.nn.Module):
        def forward(self):
            return self.child[0].rng.random()

    layer = Layer()
    layer.child = torch.nn.ModuleList([torch.nn.Identity()])
    layer.child[0].rng = rng
    return layer


@dataclasses.dataclass(frozen=True)
class Frozen:
    rng: object


def inside(container, get):
    return lambda rng: functools.partial(lambda held: get(held).random(), container(rng))


HIDING_PLACES = {
    **{
        f.__name__: f
        for f in (closure, default, keyword_default, slots, class_attribute, module_global, submodule)
    },
    "bound method": lambda rng: rng.random,
    "partial keyword": lambda rng: functools.partial(lambda rng: rng.random(), rng=rng),
    "dataclass": inside(Frozen, lambda held: held.rng),
    "namespace": inside(lambda rng: types.SimpleNamespace(rng=rng), lambda held: held.rng),
    "nested": inside(lambda rng: {"a": [(rng,)]}, lambda held: held["a"][0][0]),
    "named tuple": inside(collections.namedtuple("T", "rng"), lambda held: held.rng),
    "deque": inside(lambda rng: collections.deque([rng]), lambda held: held[0]),
    "object array": inside(lambda rng: np.array([None, rng]), lambda held: held[1]),
    "one of many records": inside(
        lambda rng: [*({"x": i} for i in range(5000)), {"x": rng}, {}], lambda held: held[-2]["x"]
    ),
    "each of very many records": inside(
        lambda rng: [{"x": rng} for _ in range(30_000)], lambda held: held[7]["x"]
    ),
}


def draws(dataset, seed=1, **options):
    return rows_of(
        seed_loader(DataLoader(dataset, 2, num_workers=options.pop("workers", 0)), seed, **options)
    )


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_generator_is_found(place, make):
    def build():
        return Holder(HIDING_PLACES[place](make()))

    assert draws(build()) == draws(build()) != draws(build(), seed=2)
    assert rows_of(DataLoader(build())) != rows_of(DataLoader(build()))


@pytest.mark.parametrize("bits", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
@pytest.mark.parametrize("wrapper", [np.random.Generator, np.random.RandomState])
def test_every_bit_generator(bits, wrapper):
    def build():
        return Holder(wrapper(getattr(np.random, bits)()).standard_normal)

    assert draws(build()) == draws(build(), workers=2) and all_distinct(values_of(draws(build())))


def test_no_property_or_override_runs():
    class Touchy(dict):
        @property
        def image(self):
            raise AssertionError

        __getattr__ = __iter__ = items = values = __len__ = image.fget

    assert len(draws(Holder(random.random, subject=Touchy(a=1)))) == 6


def test_a_seed_passed_at_call_time_wins():
    rng = np.random.RandomState()

    def fixed():
        rng.seed(5)
        return rng.rand()

    assert set(values_of(draws(Holder(fixed)))) == {np.random.RandomState(5).rand()}


def test_cycles_are_harmless():
    dataset = Holder(closure(random.Random()))
    dataset.me = [dataset, {"again": dataset}]
    assert draws(dataset) == draws(Holder(closure(random.Random())))


def test_deep_nesting_is_cut_short_with_a_warning():
    deep = []
    for _ in range(50_000):
        deep = [deep]
    with pytest.warns(SeedWarning, match="cut short"):
        assert draws(Holder(closure(random.Random()), deep=deep)) == draws(Holder(closure(random.Random())))


@pytest.mark.slow
def test_a_huge_container_is_sampled_and_says_so_once():
    def build():
        records = [{"label": i} for i in range(250_000)]
        records[123_457] = random.Random()
        return Holder(records=records, transform=None)

    dataset = build()
    dataset.transform = lambda: dataset.records[123_457].random()
    with seed_warnings() as said:
        batches = seed_loader(DataLoader(dataset, 2, num_workers=2), 1)
        assert rows_of(batches) and rows_of(batches)
    assert len(said) == 1 and "cut short in dataset.records" in said[0] and "'dataset.records[*]'" in said[0]
    assert draws(dataset, scopes={"dataset.records": "off"})
    everything = {"dataset.records[*]": "sample"}
    dataset.records[123_457].seed(0)
    assert values_of(draws(dataset, scopes=everything))[0] != random.Random(0).random()


def test_system_random_is_named():
    with pytest.warns(SeedWarning, match=r"dataset\.transform: a SystemRandom ignores seeds"):
        draws(Holder(random.SystemRandom().random))


class Lazy:
    def __init__(self, declared):
        if declared:
            self.rng = None

    def __call__(self):
        if getattr(self, "rng", None) is None:
            self.rng = np.random.default_rng()
        return self.rng.random()


@pytest.mark.parametrize("declared", [True, False])
def test_a_generator_made_on_first_use_is_caught_in_time(declared):
    def build():
        shared = Lazy(declared)
        return torch.utils.data.ConcatDataset([Holder(shared), Holder(shared), Holder(Lazy(declared))])

    assert draws(build()) == draws(build(), workers=3) and all_distinct(values_of(draws(build())))


def test_a_generator_replaced_between_or_within_epochs_is_caught():
    def run(replace):
        dataset = Holder(closure(random.Random()))
        batches, rows = seed_loader(DataLoader(dataset, 2), 1), []
        for _ in range(2):
            for batch in batches:
                rows += batch.tolist()
                if replace and len(rows) % 4 == 2:
                    dataset.transform = closure(random.Random())
        return rows

    assert run(replace=True) == run(replace=False)


def test_a_generator_rebuilt_for_each_sample_keeps_the_users_seed():
    class Rebuilds(Holder):
        def __getitem__(self, index):
            self.loads += 1
            self.rng = np.random.default_rng(index)
            return row(index, [self.rng.random()])

    dataset = Rebuilds(rng=random.Random(), loads=0)
    assert values_of(draws(dataset)) == [np.random.default_rng(i).random() for i in range(6)]
    assert dataset.loads <= 6 + 2


def test_adding_a_generator_moves_no_other():
    assert draws(Holder(closure(random.Random()), a=random.Random())) == draws(
        Holder(closure(random.Random()))
    )
