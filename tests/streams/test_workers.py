"""`logical_workers`: the batches of K workers, from any number of processes."""

import functools
import gc
import importlib
import itertools
import multiprocessing
import random
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_seeds import SeedCallback, SeedError, SeedWarning, current_seeds, seed_loader
from tests.data import row, rows_of
from tests.kit import Model, ddp, fit, seed_warnings
from tests.streams.kit import SHARED, Rows, StatefulRows, noisy_collate, note, noted, place, stream


def epochs(make, logical=None, count=2, limit=None, **options):
    batches = seed_loader(make(), 1, logical_workers=logical, **options)
    return [[batch.tolist() for batch in itertools.islice(batches, limit)] for _ in range(count)]


@pytest.mark.parametrize("workers", [0, 1, 2, 3, 5])
@pytest.mark.parametrize("cls", [Rows, StatefulRows])
def test_the_batches_are_those_of_so_many_real_workers(cls, workers):
    make = functools.partial(stream, cls=cls, lengths=[9, 0, 4], collate_fn=noisy_collate)
    assert epochs(make(workers), 3, **SHARED) == epochs(make(3), **SHARED)


def test_without_the_option_they_are_not():
    assert epochs(stream(0), **SHARED) != epochs(stream(3), **SHARED)


@pytest.mark.parametrize("seed", range(8))
def test_drawn_layouts(seed):
    rng = random.Random(seed)
    lengths = [rng.randrange(12) for _ in range(rng.randint(1, 5))]
    options = {"batch_size": rng.randint(1, 3), "drop_last": rng.random() < 0.5, "lengths": lengths}
    make = functools.partial(stream, cls=rng.choice([Rows, StatefulRows]), **options)
    assert epochs(make(rng.randrange(4)), len(lengths), **SHARED) == epochs(make(len(lengths)), **SHARED)


@pytest.mark.slow
def test_spawned_and_persistent_processes():
    options = {"persistent_workers": True, "multiprocessing_context": "spawn"}
    assert epochs(stream(1, **options), 3, **SHARED) == epochs(stream(3), **SHARED)


def test_a_trainer_gives_the_same_run_on_each_rank():
    real = ddp(2, stream(2, cls=ByRank), stream(2, cls=ByRank), plugin=SHARED)
    assert (
        ddp(2, stream(0, cls=ByRank), stream(1, cls=ByRank), plugin=SHARED | {"logical_workers": 2}) == real
    )


class ByRank(Rows):
    def own(self):
        return super().own()[torch.distributed.get_rank() :: 2]


def test_no_more_processes_start_than_there_are_logical_workers():
    epochs(stream(4, log="rows", worker_init_fn=lambda _: note("inits")), 2, count=1, **SHARED)
    assert len(noted("inits")) == len(set(noted("rows"))) == 2


SHARD = None


def set_module_variable(worker):
    global SHARD
    SHARD = worker


class Habits(IterableDataset):
    """Keeps its place in all the ways that a process of its own allows."""

    shared_rng = random.Random(0)

    def __init__(self):
        self.order, self.first, self.passes = list(range(30)), None, 0
        local = np.arange(30)

        def shuffled():
            np.random.default_rng(self.passes).shuffle(local)
            return local

        self.shuffled = shuffled

    def set_first(self, worker):
        self.first = worker
        torch.manual_seed(get_worker_info().seed)
        set_module_variable(worker)

    def __iter__(self):
        self.passes += 1
        info = get_worker_info()
        assert info.dataset is self
        random.Random(info.seed - info.id).shuffle(self.order)
        first = SHARD if self.first is None else self.first
        for a, b in list(zip(self.order, self.shuffled(), strict=True))[first :: info.num_workers]:
            own = [current_seeds().seed() % 999, np.random.default_rng().random(), self.shared_rng.random()]
            yield row(a, [b, *own, torch.rand(()).item(), np.random.normal()])


@pytest.mark.parametrize("way", ["method", "closure", "module"])
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_has_its_own_copy_and_its_own_call_of_worker_init_fn(way, workers, persistent):
    def make(count):
        dataset = Habits()
        ways = {"method": dataset.set_first, "closure": lambda w: dataset.set_first(w)}
        init = ways.get(way, set_module_variable)
        return DataLoader(dataset, 4, num_workers=count, worker_init_fn=init, persistent_workers=persistent)

    scopes = {"scopes": {"dataset.shared_rng": "worker"}}
    real = epochs(lambda: make(3), **scopes)
    assert epochs(lambda: make(workers), 3, **scopes) == real
    assert sorted(r[0] for batch in real[1] for r in batch) == list(range(30))


def test_the_main_process_is_left_as_it_was():
    def draws(workers):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        plain = DataLoader(Rows(), 4, num_workers=workers, worker_init_fn=lambda _: torch.manual_seed(5))
        batches = seed_loader(plain, 1, logical_workers=2, **SHARED)
        return [
            (torch.rand(()).item(), random.random(), np.random.rand(), get_worker_info()) for _ in batches
        ]

    assert draws(0) == draws(2)


def test_a_dataset_that_goes_on_is_left_where_real_workers_leave_it():
    def make(workers):
        return stream(workers, cls=StatefulRows, size=400, persistent_workers=True)

    real = epochs(make(3), count=3, limit=4, **SHARED)
    assert epochs(make(2), 3, count=3, limit=4, **SHARED) == real == epochs(make(1), 3, 3, 4, **SHARED)


class Holding(Rows):
    def __init__(self, *args):
        super().__init__(*args)
        self.level, self.flag = multiprocessing.Value("i", 0), torch.zeros(()).share_memory_()
        np.save("table.npy", np.zeros(1))
        self.table, self.lock = np.load("table.npy", mmap_mode="r+"), threading.Lock()

    def row(self, index):
        return row(index, [self.level.value, self.flag.item(), self.table[0]])


def test_what_processes_share_stays_shared():
    plain = stream(cls=Holding)()
    batches = iter(seed_loader(plain, 1, logical_workers=2, **SHARED))
    next(batches)
    plain.dataset.level.value, plain.dataset.flag[()], plain.dataset.table[0] = 1, 2, 3
    assert next(batches)[0, 1:].tolist() == [1, 2, 3]


class WithFile(Rows):
    def __init__(self, *args):
        super().__init__(*args)
        self.file = open(__file__)  # noqa: SIM115


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_cannot_be_copied_is_refused(workers):
    with pytest.raises(SeedError, match=r"cannot be copied.*TextIOWrapper.*num_workers"):
        epochs(stream(workers, cls=WithFile), 2, **SHARED)
    assert epochs(stream(2, cls=WithFile), 2, **SHARED) == epochs(stream(2), **SHARED)


class Faulty(Rows):
    def row(self, index):
        if index % 11 == 0:
            raise OSError(index)
        return super().row(index)


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_takes_its_worker_s_turn(workers):
    def outcomes(make, logical=None):
        batches, seen = iter(seed_loader(make(), 1, logical_workers=logical, **SHARED)), []
        while True:
            try:
                seen.append(next(batches).tolist())
            except OSError:
                seen.append("error")
            except StopIteration:
                return seen

    real = outcomes(stream(3, cls=Faulty))
    assert outcomes(stream(workers, cls=Faulty), 3) == real and real.count("error") == 5


def test_a_long_shard_does_not_make_the_others_pile_up():
    batches = iter(seed_loader(stream(2, 1, lengths=[500] * 3, log="rows")(), 1, logical_workers=3, **SHARED))
    assert len(list(itertools.islice(batches, 300))) == 300
    assert len(noted("rows")) <= 300 + 3 * 2


@pytest.mark.parametrize("cls", [Rows, StatefulRows])
def test_the_copies_of_logical_workers_end_with_their_epoch(cls):
    read = weakref.WeakSet()

    class Tracked(cls):
        def own(self):
            read.add(self)
            return super().own()

    loader, alive = seed_loader(stream(cls=Tracked)(), 1, logical_workers=4, **SHARED), []
    gc.disable()
    try:
        for _ in range(3):
            alive += [max(len(read) for _ in loader), len(read)]
    finally:
        gc.enable()
    assert alive == [4, 0] * 3


class Unsharded(Rows):
    def own(self):
        return self.rng.permutation(self.size)


def test_a_dataset_that_does_not_shard_gets_a_warning():
    with pytest.warns(SeedWarning, match="All its logical workers read the same rows"):
        epochs(stream(cls=Unsharded), 2, **SHARED)


class Sampling(IterableDataset):
    def __iter__(self):
        return (torch.rand(3) for _ in range(20))


class Counting(IterableDataset):
    def __iter__(self):
        worker, workers = place()
        return (row(i, [n]) for n, i in enumerate(range(worker, 20, workers)))


@pytest.mark.parametrize("cls", [Sampling, Counting])
def test_one_that_samples_or_counts_gets_none(cls):
    assert len(set(rows_of(seed_loader(DataLoader(cls(), 2), 1, logical_workers=2)))) >= 20


def test_a_map_style_loader_is_not_touched():
    assert fit(plugin={"logical_workers": 3}) == fit()


@pytest.mark.parametrize("count", [0, -1, 1.5, True, "2"])
def test_a_bad_count_is_refused(count):
    for make in (SeedCallback, functools.partial(seed_loader, stream()(), 1)):
        with pytest.raises(SeedError, match="logical_workers is"):
            make(logical_workers=count)


END = object()


class Delegating:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Entangled(IterableDataset):
    """Holds what a fork keeps and a plain copy loses or refuses."""

    closed = 0

    def __init__(self):
        self.limit, self.tensor, self.array = END, torch.zeros(4), np.zeros(4)
        self.views, self.keys = (self.tensor[1:], self.array[1:]), dict.fromkeys(range(12)).keys()
        self.wrapped, self.cached = Delegating([3]), functools.lru_cache(self.worker)
        self.by_default = lambda own=self: own.first

    def worker(self):
        return self.first

    def __iter__(self):
        self.first, workers = place()
        for index in list(self.keys)[self.first :: workers]:
            self.tensor += 1
            self.array += 2
            seen = [self.limit is END, self.views[0][0], self.views[1][0], self.wrapped.count(3)]
            yield row(index, [*map(float, seen), self.cached(), self.by_default()])

    def __del__(self):
        Entangled.closed += 1


def test_a_copy_keeps_what_a_fork_keeps():
    dataset, before = Entangled(), Entangled.closed
    assert epochs(lambda: DataLoader(dataset, 2), 3) == epochs(lambda: DataLoader(dataset, 2, num_workers=3))
    gc.collect()
    assert Entangled.closed == before


def test_a_collate_method_of_the_module_keeps_its_trainer():
    def run(workers):
        class Collating(Model):
            def collate(self, rows):
                return torch.stack(rows) + 100 * self.current_epoch

            def train_dataloader(self):
                return stream(workers, collate_fn=self.collate)()

        return fit(model=Collating, datamodule=lambda: None, plugin=SHARED | {"logical_workers": 2}).rows()

    assert run(0) == run(1) == run(2) and run(0)[-1][0] >= 100


DECORATOR = """
import functools, random
rng = random.Random()
def coin(): return rng.random()
def noisy(function): return functools.wraps(function)(lambda value: function(value) + coin())
"""


def test_a_transform_that_another_module_has_decorated_draws_as_in_real_workers(tmp_path, monkeypatch):
    (tmp_path / "decorators.py").write_text(DECORATOR)
    monkeypatch.syspath_prepend(tmp_path)
    decorators = importlib.import_module("decorators")
    monkeypatch.setitem(sys.modules, "decorators", sys.modules.pop("decorators"))  # Only for this test.

    class Decorated(IterableDataset):
        def __init__(self):
            self.transform = decorators.noisy(lambda value: value)

        def __iter__(self):
            return map(self.transform, range(get_worker_info().id, 4, 2))

    def rows(workers):
        batches = seed_loader(DataLoader(Decorated(), num_workers=workers), 1, logical_workers=2)
        with seed_warnings() as said:
            values = [batch.item() for batch in batches]
        return values, said

    assert rows(0) == rows(2)
