"""Wherever seeding or searching is left out, each draw is the one that seeding everything gives."""

import collections
import dataclasses
import functools
import random
import types
import weakref

import dill
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import BatchSampler, ConcatDataset, DataLoader, Dataset, Subset, TensorDataset
from torch.utils.data._utils.collate import default_collate_fn_map

from lightning_seeds import audit, seed_loader
from lightning_seeds.generators import records
from lightning_seeds.generators.search import Search
from lightning_seeds.keys.counter import narrow_spreads, spread, wide_spreads
from lightning_seeds.loading.mapped import members, plain_data
from tests.data import Noise, all_distinct
from tests.kit import Model, fit, seed_warnings


def ids(options):
    return ",".join(options)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value), list(map(plain, value))
    return (value.dtype, value.stride(), value.tolist()) if torch.is_tensor(value) else value


def read(make, scopes=None, **options):
    """Two epochs, with what the main process draws between the batches."""
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    loader = DataLoader(make(), **{"batch_size": 32, "shuffle": True, **options})
    batches = seed_loader(loader, 1, scopes=scopes)
    return [(plain(batch), random.gauss(0, 1), np.random.normal()) for _ in range(2) for batch in batches]


@pytest.fixture
def in_full(monkeypatch):
    def run(make, **options):
        with monkeypatch.context() as patches:
            patches.setattr(plain_data, "is_plain", lambda dataset: False)
            patches.setattr(members, "_reads_like_concat", lambda dataset: False)
            return read(make, **options)

    return run


class Seldom(Dataset):
    """Calls `draw` for the samples in `drawing`, and counts its reads."""

    def __init__(self, draw, drawing=(33, 35)):
        self.draw, self.drawing, self.reads = draw, drawing, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([self.reads, self.draw() if index in self.drawing else 0], dtype=torch.float64)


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


@pytest.mark.parametrize("name", DRAWS)
def test_a_sample_s_draw_from_a_global_generator_does_not_depend_on_other_samples(name):
    def rows(dataset, *options):
        return torch.cat(list(seed_loader(DataLoader(dataset, *options), 1)))

    seldom, always = rows(Seldom(DRAWS[name]), 32), rows(Seldom(DRAWS[name], range(40)), 3)
    assert seldom[[33, 35]].equal(always[[33, 35]]) and seldom[:, 0].tolist() == list(range(1, 41))


@pytest.mark.parametrize("workers", [0, 1])
def test_global_generators_that_are_declared_off_are_left_alone(workers):
    class Looking(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return hash(random.getstate()), hash(np.random.get_state()[1].tobytes()), torch.initial_seed()

    def distinct_states(scopes):
        batches = seed_loader(DataLoader(Looking(), 4, num_workers=workers), 1, scopes=scopes)
        return [len(set(torch.cat(column).tolist())) for column in zip(*batches, strict=True)]

    assert distinct_states(None) == [8, 8, 8]
    assert distinct_states({"global.python": "off", "global.numpy": "off"}) == [1, 1, 8]


def test_and_their_draws_go_on_as_in_stock():
    def draws(wrap):
        random.seed(0), np.random.seed(0)
        dataset = Seldom(lambda: random.random() + np.random.rand(), range(40))
        return torch.cat(list(wrap(DataLoader(dataset, 8)))).tolist(), random.random(), np.random.rand()

    off = {"global.python": "off", "global.numpy": "off"}
    assert draws(lambda loader: seed_loader(loader, 1, scopes=off)) == draws(lambda loader: loader)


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


class Backwards(ConcatDataset):
    def __getitem__(self, index):
        return super().__getitem__(len(self) - 1 - index)


class Borrowing(Member):
    """Also draws from another member, which it finds through the whole dataset."""

    def __getitem__(self, index):
        return super().__getitem__(index) + self.whole.datasets[0].rng.random()


class Opening(Member):
    """Loads its data on first use. If it is given `shared`, it then makes a generator in that too."""

    def __init__(self, shared=None):
        super().__init__()
        self.data, self.shared = None, shared

    def __getitem__(self, index):
        if self.data is None:
            self.data = np.arange(3.0)
        if self.shared is not None and self.shared["rng"] is None:
            self.shared["rng"] = random.Random(0)
        return super().__getitem__(index) + (self.shared["rng"].random() if self.shared else 0)


def sharing():
    """The shortest path to the shared transform is the subclass's own, and that keys its draws."""
    shared = Noise()
    joined = Joined([Member(shared.python if n % 7 == 3 else None) for n in range(30)])
    joined.transform = shared
    return joined


def borrowing():
    joined = Joined([*(Member() for _ in range(29)), Borrowing()])
    joined.datasets[-1].whole = joined
    return joined


def making_one_for_all():
    shared = {"rng": None}
    return Joined([Opening(shared) for _ in range(30)])


class Shards:
    """Opens a member each time that it is asked for one."""

    def __len__(self):
        return 30

    def __getitem__(self, number):
        noise = random.Random(range(30)[number] + np.random.randint(1000))
        return [torch.tensor([noise.random()])] * 3


def opening_on_demand():
    joined = Joined([Member() for _ in range(30)])
    joined.datasets = Shards()
    return joined


class Following(Member):
    """Draws from the whole dataset's generator, by a way that no search follows."""

    def __getitem__(self, index):
        return super().__getitem__(index) + self.whole().rng.random()


def following():
    joined = Joined([Following() for _ in range(30)])
    joined.rng = random.Random()
    for member in joined.datasets:
        member.whole = weakref.ref(joined)
    return joined


def nested():
    def members():
        return [Member() for _ in range(15)]

    return Joined([ConcatDataset(members()), Subset(Joined(members()), range(40, 0, -1))])


JOINED = {
    "nested": nested,
    "opening members on demand": opening_on_demand,
    "with a generator of its own": following,
    "alone": lambda: Joined([Member() for _ in range(30)]),
    "within others": lambda: Subset(ConcatDataset([Member(), JOINED["alone"]()]), range(2, 80)),
    "sharing a transform": sharing,
    "reaching another member": borrowing,
    "making one for all": making_one_for_all,
    "making one each": lambda: Joined([Opening({"rng": None}) for _ in range(30)]),
    "reading backwards": lambda: Backwards([Member() for _ in range(30)]),
}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "batch_size": 5}], ids=ids)
@pytest.mark.parametrize("name", JOINED)
def test_a_subclass_of_concat_dataset_draws_as_if_all_its_members_were_seeded(name, options, in_full):
    assert read(JOINED[name], **options) == in_full(JOINED[name], **options)


def by_index(dataset, **options):
    return torch.cat(list(seed_loader(DataLoader(dataset, **options), 1))).tolist()


@pytest.mark.parametrize("make", [Mixture, JOINED["reading backwards"]])
def test_a_wrapper_of_the_user_s_may_draw_from_any_member(make):
    rows = by_index(make(), batch_size=32)
    assert rows == by_index(make(), batch_size=5, num_workers=2) and all_distinct(row[0] for row in rows)


@pytest.mark.parametrize("kind", [ConcatDataset, Joined])
def test_only_the_sample_s_own_member_is_seeded_and_it_is_put_back(kind):
    dataset, seeds = kind([Member() for _ in range(30)]), []
    states = [member.rng.bit_generator.state for member in dataset.datasets]
    look = iter(lambda: [member.own.initial_seed() for member in dataset.datasets], None)  # not searched
    list(seed_loader(DataLoader(dataset, 3, collate_fn=lambda rows: seeds.append(next(look))), 1))
    seeded = [
        [n for n, seed in enumerate(each) if seed != torch.Generator().initial_seed()] for each in seeds
    ]
    assert seeded == [[n] for n in range(30)]
    assert states == [member.rng.bit_generator.state for member in dataset.datasets]


def test_a_collate_function_may_draw_from_any_member():
    class Collating(ConcatDataset):
        def collate(self, rows):
            return torch.stack(rows) + self.datasets[0].rng.random()

    def rows(workers):
        dataset = Collating([Member() for _ in range(30)])
        return by_index(dataset, batch_size=4, num_workers=workers, collate_fn=dataset.collate)

    assert rows(0) == rows(2)


@pytest.mark.parametrize("change", ["a generator", "the order"])
def test_members_that_are_changed_within_an_epoch(change, monkeypatch):
    def run():
        dataset, rows = JOINED["alone"](), []
        for batch in seed_loader(DataLoader(dataset, 4), 1):
            rows += batch.tolist()
            if len(rows) == 8 and change == "the order":
                dataset.datasets.reverse()
            elif len(rows) == 8:
                dataset.datasets[2].rng, dataset.datasets[20].rng = (np.random.default_rng() for _ in "ab")
        return rows

    routed = run()
    monkeypatch.setattr(members, "_reads_like_concat", lambda dataset: False)
    assert routed == run()


@pytest.mark.parametrize("kind", [ConcatDataset, Joined])
def test_a_member_that_draws_from_another_by_a_hidden_way_is_warned_about(kind):
    dataset = kind([Member() for _ in range(30)])
    hidden = iter(dataset.datasets[0].rng.random, None)
    dataset.datasets[2].transform = types.SimpleNamespace(random=lambda: next(hidden))
    with seed_warnings() as said:
        by_index(dataset, batch_size=3)
    assert len(said) == 1 and "It draws from dataset.datasets[0].rng" in said[0]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_wrapper_with_hundreds_of_generators_gets_one_warning(workers):
    def run(kind, **options):
        loader = DataLoader(kind([Member() for _ in range(100)]), 2, sampler=range(8), num_workers=workers)
        batches = seed_loader(loader, 1, **options)
        return [batch.tolist() for _ in range(2) for batch in batches]

    with seed_warnings() as said:
        rows = run(Backwards)
    assert len(said) == 1 and "201 generators" in said[0] and "ConcatDataset" in said[0]
    assert rows == run(Backwards, scopes={"*": "sample"}) and run(Joined) == run(ConcatDataset)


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


def test_the_audit_does_not_take_a_seed_for_a_draw():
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


@pytest.fixture
def visited(monkeypatch):
    """The path of each object that any search looks at."""
    paths, visit = [], Search._visit

    def counting(self, node, queue):
        paths.append(node.path)
        visit(self, node, queue)

    monkeypatch.setattr(Search, "_visit", counting)
    return paths


def test_a_dataset_is_searched_once_for_each_pass(visited):
    class Still(Model):
        def step(self, stage, batch, number):
            return self.layer(batch[:, :4].float()).sum()

    def rows():
        return DataLoader(Joined([Member(), Member()]), 2)

    def count(epochs):
        visited.clear()
        fit(rows, rows, model=Still, max_epochs=epochs)
        return visited.count("dataset")

    assert count(5) - count(2) == 3 * 2  # one for training and one for validation in each further epoch


@pytest.mark.parametrize("kind", [ConcatDataset, Joined, lambda members: Joined([ConcatDataset(members)])])
def test_members_that_load_lazily_cost_a_batch_the_same_however_many_there_are(kind, visited):
    def count(size):
        dataset = kind([Opening() for _ in range(size)])
        batches = iter(seed_loader(DataLoader(dataset, 4, sampler=range(0, 60, 3)), 1))
        next(batches)
        visited.clear()
        assert len(list(batches)) == 4
        return len(visited)

    assert 0 < count(20) == count(200)


def test_records_that_members_share_are_read_once(monkeypatch):
    shared, scans, scan = [{"label": n} for n in range(100)], [], records.is_plain_data
    monkeypatch.setattr(records, "is_plain_data", lambda items: scans.append(len(items)) or scan(items))
    dataset = JOINED["alone"]()
    for member in dataset.datasets:
        member.records = shared
    assert len(by_index(dataset, batch_size=8)) == 90 and scans == [100]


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
def test_a_transform_that_is_used_past_its_member(way, options):
    rows = by_index(Lending(way), batch_size=32, **options)
    assert rows == by_index(Lending(way), batch_size=7) and all_distinct(row[0] for row in rows)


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
