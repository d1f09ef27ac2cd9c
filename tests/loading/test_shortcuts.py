"""Whatever seeding is put off or left out, each draw is the one that full seeding gives."""

import collections
import dataclasses
import functools
import inspect
import random
import types

import dill
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torch.utils.data._utils.collate import default_collate_fn_map

from lightning_seeds import audit, seed_loader
from lightning_seeds.generators import tripwires
from lightning_seeds.generators.search import GLOBALS, Search
from lightning_seeds.keys.counter import narrow_spreads, spread, wide_spreads
from lightning_seeds.loading.mapped import deferred, plain_data
from tests.data import Noise, all_distinct
from tests.kit import Model, fit


def ids(options):
    return ",".join(options)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), list(map(plain, value))
    return (value.dtype, value.stride(), value.tolist()) if torch.is_tensor(value) else value


def read(make, **options):
    """Two epochs, with what the main process draws between the batches."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    batches = seed_loader(DataLoader(make(), **{"batch_size": 32, "shuffle": True, **options}), 1)
    return [(plain(batch), random.gauss(0, 1), np.random.normal()) for _ in range(2) for batch in batches]


@pytest.fixture(autouse=True)
def _no_way_round_the_wire(monkeypatch):
    """botocore and Numba, which other tests load, hold `random.random`, and that turns the shortcut off.

    Each lookup on the generator makes a new method object, which nobody holds.
    """
    for name in tripwires._DRAWN_IN_C:
        monkeypatch.setattr(random, name, getattr(GLOBALS["python"], name))


@pytest.fixture
def in_full(monkeypatch):
    def run(make, **options):
        with monkeypatch.context() as patches, deferred._WIRES:
            patches.setattr(plain_data, "is_plain", lambda dataset: False)
            return read(make, **options)

    return run


class Seldom(Dataset):
    """Calls `draw` for two late samples, and caches what it gets."""

    def __init__(self, draw):
        self.draw, self.cache, self.reads = draw, {}, 0

    def __len__(self):
        return 400

    def __getitem__(self, index):
        self.reads += 1
        if index in (333, 335) and index not in self.cache:
            self.cache[index] = float(self.draw())
        return torch.tensor([self.reads, self.cache.get(index, 0), torch.rand(())], dtype=torch.float64)


def restoring(get, put, draw):
    def run():
        state = get()
        value = draw()
        put(state)
        return value

    return run


def imported_late():
    from random import random

    return random()


def reseeding(seed, draw):
    return lambda: (seed(3), draw())[1]


def on_a_copy():
    own = np.random.RandomState()
    own.set_state(np.random.get_state())
    return own.rand()


DRAWS = {
    "random.random": lambda: random.random(),
    "getrandbits": lambda: random.getrandbits(20),
    "a bound method": lambda draw=random.randint: draw(0, 10**9),
    "gauss": lambda: random.gauss(0, 1),
    "imported late": imported_late,
    "saved and restored": restoring(random.getstate, random.setstate, lambda: random.random()),
    "seeded by the sample": reseeding(lambda n: random.seed(n), lambda: random.random()),
    "pickled with its module": lambda: dill.loads(dill.dumps(random)).random(),
    "another bit generator": lambda: type(np.random.get_bit_generator())(3).random_raw(),
    "numpy": np.random.rand,
    "numpy's normal": np.random.normal,
    "numpy, saved and restored": restoring(np.random.get_state, np.random.set_state, np.random.rand),
    "numpy, seeded by the sample": reseeding(np.random.seed, np.random.rand),
    "numpy, on a copy": on_a_copy,
    "numpy's bit generator": lambda: np.random.get_bit_generator().random_raw(),
    "a Generator over it": lambda: np.random.Generator(np.random.get_bit_generator()).random(),
}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"collate_fn": torch.stack}], ids=ids)
@pytest.mark.parametrize("name", DRAWS)
def test_a_late_first_use_of_a_global_generator(name, options, in_full):
    def make():
        return Seldom(DRAWS[name])

    assert read(make, shuffle=False, **options) == in_full(make, shuffle=False, **options)


def test_the_wires_are_in_use_and_are_taken_off():
    def is_armed():
        return (
            type(random) is not types.ModuleType
            and type(np.random.get_bit_generator()) is not np.random.MT19937
        )

    assert next(iter(seed_loader(DataLoader(Seldom(is_armed), 400), 1)))[333, 1] == 1
    with pytest.raises(ZeroDivisionError):
        read(lambda: Seldom(lambda: 1 / 0))
    assert type(random) is types.ModuleType and type(GLOBALS["python"]) is random.Random
    assert type(np.random.get_bit_generator()) is np.random.MT19937


@pytest.mark.parametrize("held", [lambda: random.random, lambda: np.random.get_bit_generator().random_raw])
def test_a_way_round_the_wire_is_known_beforehand(held, in_full):
    draw = held()  # as `from random import random` holds it
    hidden = iter(draw, None)  # from the search too
    assert read(lambda: Seldom(hidden.__next__)) == in_full(lambda: Seldom(hidden.__next__))


def test_one_that_is_not_known_has_its_batch_fetched_again(in_full):
    def values(batches):
        return [row[1:] for (*_, rows), *_ in batches for row in rows]

    hidden = iter(GLOBALS["python"].random, None)

    class Uncached(Seldom):
        def __getitem__(self, index):
            self.cache.clear()
            return super().__getitem__(index)

    assert values(read(lambda: Uncached(hidden.__next__))) == values(
        in_full(lambda: Uncached(hidden.__next__))
    )


def test_each_of_numpy_s_methods_trips_the_wire():
    special = {
        **dict.fromkeys(("shuffle", "permutation", "dirichlet"), ([1.0, 2.0, 3.0],)),
        **dict.fromkeys(("geometric", "logseries"), (0.5,)),
        **dict.fromkeys(("binomial", "negative_binomial"), (5, 0.5)),
        "multinomial": (5, [0.5, 0.5]),
        "multivariate_normal": ([0], [[1]]),
        "hypergeometric": (4, 4, 2),
        "triangular": (0, 1, 2),
        "set_state": (np.random.get_state(),),
    }
    rng, wire = GLOBALS["numpy"], tripwires.wire_on(GLOBALS["numpy"])
    names = [name for name, method in inspect.getmembers(rng, callable) if not name.startswith("_")]
    assert len(names) > 40
    for name in names:
        trips = []
        wire.arm(trips.append)
        try:
            for arguments in [special[name]] if name in special else ([], [3], [3, 4], [3, 4, 5]):
                try:
                    getattr(rng, name)(*arguments)
                    break
                except TypeError:
                    continue
        finally:
            assert wire.disarm()
        assert trips == [True], name


class Member(Dataset):
    of_all = random.Random()

    def __init__(self, transform=None):
        self.rng, self.own, self.transform = np.random.default_rng(), torch.Generator(), transform

    def __len__(self):
        return 3

    def __getitem__(self, index):
        draws = [self.rng.random(), torch.rand((), generator=self.own), self.of_all.random()]
        return torch.tensor([*draws, self.transform.random() if self.transform else 0], dtype=torch.float64)


class Mixture(Dataset):
    """Reaches its members' generators in several ways."""

    def __init__(self):
        shared = random.Random()
        self.sources = {f"s{n}": Member(shared if n % 7 == 0 else None) for n in range(30)}
        self.borrowed = self.sources["s5"].rng

    def __len__(self):
        return 90

    def __getitem__(self, index):
        source, other = self.sources[f"s{index // 3}"], self.sources[f"s{index % 30}"]
        return source[index % 3] + other[0] + other.rng.random() + self.borrowed.random()


class Joined(ConcatDataset):
    pass


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"batch_size": 1}], ids=ids)
@pytest.mark.parametrize("make", [Mixture, lambda: Joined([Member() for _ in range(30)])])
def test_a_wrapper_s_members_are_seeded_when_they_are_reached(make, options, in_full):
    assert read(make, **options) == in_full(make, **options)
    assert "__getattribute__" not in vars(Member)


def test_and_the_others_are_not():
    class Looking(Joined):
        def __getitem__(self, index):
            return object.__getattribute__(self.datasets[-1], "own").initial_seed()

    dataset = Looking([Member() for _ in range(30)])
    states = [member.rng.bit_generator.state for member in dataset.datasets]
    assert set(next(iter(seed_loader(DataLoader(dataset, 8), 1))).tolist()) == {
        torch.Generator().initial_seed()
    }
    list(seed_loader(DataLoader(joined := Joined(dataset.datasets), 8), 1))
    assert states == [member.rng.bit_generator.state for member in joined.datasets]


class Lazy(collections.abc.Mapping):
    def __len__(self):
        return 1

    def __iter__(self):
        return iter("x")

    def __getitem__(self, key):
        return random.random()


TABLE = TensorDataset(torch.rand(70, 3, 2), torch.arange(70), torch.rand(70) > 0.5)
PLAIN = {
    "TensorDataset": TABLE,
    "tensor": TABLE.tensors[0],
    "transposed": torch.rand(4, 70).T,
    "channels last": torch.rand(70, 1, 3, 4, 4).to(memory_format=torch.channels_last_3d),
    "array": np.random.rand(70, 2),
    "list": [{"x": n, "y": (n / 2, str(n))} for n in range(70)],
    "Subset": Subset(Subset(TABLE, np.arange(60)[::-1]), [-1, *range(40)]),
    "by a tensor": Subset(TABLE, torch.arange(50)),
    "ConcatDataset": ConcatDataset(
        [Subset(TABLE, []), TABLE, Subset(ConcatDataset([TABLE] * 2), range(60, 90))]
    ),
    "rows that draw": [Lazy() for _ in range(70)],
}


def mixing(rows):
    return torch.utils.data.default_collate(rows), random.random(), np.random.rand(), torch.rand(())


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"collate_fn": mixing}, {"batch_size": None}], ids=ids
)
@pytest.mark.parametrize("name", PLAIN)
def test_plain_data_needs_no_seeds(name, options, in_full):
    options = (
        {**options, "batch_size": 1} if name == "rows that draw" and "batch_size" in options else options
    )
    assert read(lambda: PLAIN[name], **options) == in_full(lambda: PLAIN[name], **options)


def test_the_audit_does_not_take_a_late_seed_for_a_draw():
    report = audit(lambda: DataLoader(Joined([Member()] * 8), 4), with_plugin=True, progress=False)
    assert report.streams["train loader"] and "global.numpy" not in report.streams["train loader"]


def test_spreads_of_many_counters():
    counters = [0, 1, 2**32 - 1, 2**32, 2**64 - 1, *(random.Random(n).getrandbits(n) for n in range(1, 65))]
    assert list(zip(narrow_spreads(counters), wide_spreads(counters), strict=True)) == list(
        map(spread, counters)
    )


@dataclasses.dataclass
class Record:
    label: int
    rng: object = None


class Nested(Dataset):
    helper = None

    def __init__(self):
        self.records = {a: {b: [Record(c) for c in range(20)] for b in range(20)} for a in range(20)}
        self.options = {"transforms": []}

    def __len__(self):
        return 4

    def __getitem__(self, index):
        held = [self.records[3][4][5].rng, *self.options["transforms"], self.helper, LATE]
        return torch.tensor([rng.random() for rng in held if rng] or [0.0])


LATE = None
CHANGES = {
    "a record": lambda dataset, rng, patch: patch.setattr(dataset.records[3][4][5], "rng", rng),
    "a list": lambda dataset, rng, patch: dataset.options["transforms"].append(rng),
    "the class": lambda dataset, rng, patch: patch.setattr(Nested, "helper", rng),
    "the module": lambda dataset, rng, patch: patch.setitem(globals(), "LATE", rng),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_generator_that_is_added_between_epochs_is_found(name, monkeypatch):
    def second_epoch():
        with monkeypatch.context() as patch:
            batches = seed_loader(DataLoader(dataset := Nested(), 4), 1)
            list(batches)
            CHANGES[name](dataset, random.Random(), patch)
            return next(iter(batches))[:, 0].tolist()

    assert second_epoch() == second_epoch() and all_distinct(second_epoch())


def test_what_has_not_changed_is_not_searched_again(monkeypatch):
    class Still(Model):
        def step(self, stage, batch, number):
            return self.layer(batch[:, :4].float()).sum()

        on_before_batch_transfer = on_after_batch_transfer = lambda self, batch, _: batch
        on_train_epoch_start = on_train_epoch_end = lambda self: None

    def rows():
        return DataLoader(Joined([Member(), Member()]), 2)

    searched, run = [], Search.run
    monkeypatch.setattr(Search, "run", lambda self, roots: searched.extend(roots) or run(self, roots))

    def count(epochs):
        searched.clear()
        fit(rows, rows, model=Still, max_epochs=epochs)
        return searched.count("dataset"), searched.count("model")

    assert count(2) == count(6)


class OnDevice(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        vars(torch.cuda)["started"].append(True)
        return index, torch.rand((), generator=torch.cuda.default_generators[1])


def test_the_generators_of_gpus_are_seeded_for_each_sample(monkeypatch):
    """Generators on the CPU stand in for them. tests/gpu has the real ones."""

    def draws(batch_size):
        cards = torch.Generator(), torch.Generator().manual_seed(batch_size)
        monkeypatch.setitem(vars(torch.cuda), "started", started := [])
        monkeypatch.setattr(torch.cuda, "default_generators", cards)
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: bool(started))
        batches = iter(seed_loader(DataLoader(OnDevice(), batch_size), 1))
        first, state = next(batches), cards[1].get_state()
        values = [value for _, values in (first, *batches) for value in values.tolist()]
        assert cards[1].get_state().equal(state)
        return values

    assert draws(3) == draws(4) and all_distinct(draws(3))


class Lending(Dataset):
    """Keeps its members' transforms where no search looks."""

    def __init__(self, way):
        self.members = [Member(Noise()) for _ in range(20)]
        self.cached = functools.lru_cache(lambda number: self.members[number].transform)
        self.table = pd.Series([member.transform for member in self.members] if way == "table" else [])
        for number in range(20) if way == "filled cache" else ():
            self.cached(number)

    def __len__(self):
        return 60

    def __getitem__(self, index):
        return torch.tensor((self.table[index % 20] if len(self.table) else self.cached(index % 20))())


@pytest.mark.parametrize("way", ["cache", "filled cache", "table"])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}], ids=ids)
def test_a_transform_that_is_used_past_its_member(way, options, in_full):
    assert read(lambda: Lending(way), **options) == in_full(lambda: Lending(way), **options)


def test_a_subset_that_is_asked_for_whole_batches(in_full):
    options = {"batch_size": None, "shuffle": False, "sampler": BatchSampler(range(40), 8, False)}
    assert read(lambda: PLAIN["Subset"], **options) == in_full(lambda: PLAIN["Subset"], **options)


def test_a_registered_way_of_collating_tensors(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda rows, **_: 2 * torch.stack(rows))
    assert next(iter(seed_loader(DataLoader(torch.arange(4), 4), 1))).tolist() == [0, 2, 4, 6]


def make_variable(worker):
    globals()["MADE_LATER"] = np.random.default_rng(worker)


class UsingVariable(Member):
    def __getitem__(self, index):
        return MADE_LATER.random()  # noqa: F821


class BesideRecords(Nested):
    def __init__(self):
        super().__init__()
        self.options = {"records": vars(self).pop("records"), "rng": None}

    def __getitem__(self, index):
        self.options["rng"] = self.options["rng"] or np.random.default_rng(0)
        return self.options["rng"].random()


@pytest.mark.parametrize(("make", "init"), [(UsingVariable, make_variable), (BesideRecords, None)])
def test_a_generator_that_a_worker_makes_is_found(make, init):
    batches = seed_loader(DataLoader(make(), num_workers=2, worker_init_fn=init), 1)
    assert all_distinct(batch.item() for _ in range(2) for batch in batches)


def test_a_member_with_a_transform_of_its_own_is_put_off_too():
    class Looking(Joined):
        def __getitem__(self, index):
            return object.__getattribute__(self.datasets[-1], "transform").torch.initial_seed()

    batches = seed_loader(DataLoader(Looking([Member(Noise(0)) for _ in range(30)]), 8, num_workers=1), 1)
    assert len(set(next(iter(batches)).tolist())) == 1
