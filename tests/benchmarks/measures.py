"""Each measure yields figures. Rivals take turns within one run, and each counts with its best time."""

import gc
import itertools
import multiprocessing
import pickle
import random
import resource
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import lightning.pytorch as L
import numpy as np
import torch
import torchvision
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from lightning_seeds import SeedCallback, TraceCallback, isolated, seed_loader, seed_step
from tests.benchmarks import launches
from tests.benchmarks import pipelines as P
from tests.kit import QUIET, on_ranks, trainer


class Figure(NamedTuple):
    work: str
    ours: float
    baseline: float
    unit: str
    against: str
    goal: float | None = None  # the most for ours / baseline; for a rate, the least
    peer: bool = False

    @property
    def ratio(self):
        return self.ours / self.baseline

    @property
    def met(self):
        return self.ratio >= self.goal if self.unit.endswith("/s") else self.ratio <= self.goal


def best(rounds, clock=time.perf_counter, **rivals):
    times = {name: [] for name in rivals}
    for _ in range(rounds):
        for name, run in rivals.items():
            start = clock()
            run()
            times[name].append(clock() - start)
    return {name: min(values) for name, values in times.items()}


def drain(batches, count=None):
    def run():
        for _ in itertools.islice(batches, count):
            pass

    return run


def stock(dataset, batch_size=256, **options):
    return DataLoader(dataset, batch_size, shuffle=True, **options)


def ours(dataset, batch_size=256, scopes=None, **options):
    return seed_loader(stock(dataset, batch_size, **options), 1, scopes=scopes)


def per_sample():
    """The CPU time that seeding adds to a sample, against the floor of three direct reseeds."""
    size, two_off = 20_480, {"global.python": "off", "global.numpy": "off"}
    cases = (
        ("draws from torch alone", False, None, 1.3),
        ("draws from all three globals", True, None, 1.3),
        ("draws from torch alone, with the other two off", False, two_off, 0.5),
    )
    for title, from_all, scopes, goal in cases:
        times = best(
            15,
            time.process_time,
            stock=drain(stock(P.Drawing(size, from_all=from_all))),
            floor=drain(stock(P.DrawingFloor(size, from_all=from_all))),
            ours=drain(ours(P.Drawing(size, from_all=from_all), scopes=scopes)),
        )
        cost, floor = ((times[name] - times["stock"]) / size * 1e6 for name in ("ours", "floor"))
        yield Figure(f"Time added a sample that {title}", cost, floor, "µs", "the floor", goal)


def sample_ids():
    """The CPU time that keys by id add to a sample, over keys by position. The goal is 3 µs."""
    size, dataset = 20_480, P.Drawing(20_480, from_all=False)
    dataset.files = [Path(f"/data/imagenet/train/n{n % 1000:08}/{n}.JPEG") for n in range(size)]
    for title, source in (("", dataset), (" in a Subset", Subset(dataset, list(range(size))))):
        by_id = seed_loader(stock(source), 1, sample_ids="files")
        times = best(15, time.process_time, by_position=drain(ours(source)), by_id=drain(by_id))
        cost = (times["by_id"] - times["by_position"]) / size * 1e6
        yield Figure(
            f"Time that `sample_ids` adds to a sample{title}, with paths for ids",
            cost,
            3,
            "µs",
            "the goal",
            1,
        )


def isolated_calls():
    """The CPU time of `isolated` for a call, and of `seed_step` for a step."""
    size, plain, wrapped = 2048, P.Drawing(2048, from_all=False), Calling(2048)
    times = best(5, time.process_time, plain=drain(ours(plain)), wrapped=drain(ours(wrapped)))
    cost, sample = (times["wrapped"] - times["plain"]) / size * 1e6, times["plain"] / size * 1e6
    yield Figure("Time that `isolated` adds to a call", cost, sample, "µs", "a seeded sample", peer=True)
    model = torchvision.models.resnet50()

    def steps(model):
        for step in range(100):
            with seed_step(1, epoch=0, step=step, model=model):
                pass

    times = best(3, time.process_time, bare=lambda: steps(None), searched=lambda: steps(model))
    ms = {name: value * 10 for name, value in times.items()}
    yield Figure(
        "`seed_step` with a ResNet-50 for `model`", ms["searched"], ms["bare"], "ms", "no model", peer=True
    )


class Calling(P.Trivial):
    draw = isolated(lambda: torch.rand(()), "draw")

    def __getitem__(self, index):
        return self.draw()


def per_sample_peers():
    size = 20_480
    times = best(
        3,
        time.process_time,
        stock=drain(stock(P.Trivial(size))),
        floor=drain(stock(P.Floor(size))),
        torchdata=drain(StatefulDataLoader(P.Trivial(size), 256, shuffle=True)),
        recipe=drain(stock(P.UsualRecipe(size))),
        grain=drain(P.grain(size, True)),
        plain=drain(P.grain(size, False)),
    )
    added = {
        name: (value - times["plain" if name == "grain" else "stock"]) / size * 1e6
        for name, value in times.items()
    }
    for name, title in (
        ("recipe", "the usual three calls"),
        ("grain", "Grain, one generator"),
        ("torchdata", "torchdata, no seeding"),
    ):
        yield Figure(f"Peer: {title}", added[name], added["floor"], "µs", "the floor", peer=True)


def set_pcg(rng, value):
    rng.bit_generator.state = {
        "bit_generator": "PCG64",
        "state": {"state": value, "inc": 1},
        "has_uint32": 0,
        "uinteger": 0,
    }


def further_generators():
    size, count = 5120, 16
    kinds = {
        "RandomState": (np.random.RandomState, np.random.RandomState.seed),
        "NumPy Generator": (np.random.default_rng, set_pcg),
        "random.Random": (random.Random, random.Random.seed),
        "torch.Generator": (torch.Generator, torch.Generator.manual_seed),
    }
    for name, (make, reseed) in kinds.items():
        held = [make() for _ in range(count)]

        def cheapest(held=held, reseed=reseed):
            for value in range(size):
                for rng in held:
                    reseed(rng, value)

        times = best(
            9, none=drain(ours(P.Trivial(size))), many=drain(ours(P.Trivial(size, held))), cheapest=cheapest
        )
        each = [
            seconds / size / count * 1e6 for seconds in (times["many"] - times["none"], times["cheapest"])
        ]
        yield Figure(f"Each further {name}", *each, "µs", "its cheapest reseed", 1.5)


def paired(work, count, mine, theirs, goal, against="stock", rounds=21):
    """For a ratio that is close to 1: the median of many pairs, in alternating order."""
    rivals = {"mine": drain(mine), "theirs": drain(theirs)}
    pairs = [best(1, **dict(sorted(rivals.items(), reverse=n % 2 == 0))) for n in range(rounds)]
    rate = count / statistics.median(pair["theirs"] for pair in pairs)
    ratio = statistics.median(pair["theirs"] / pair["mine"] for pair in pairs)
    return Figure(work, rate * ratio, rate, "samples/s", against, goal, peer=goal is None)


def plain_data():
    size = 51_200
    table = TensorDataset(torch.rand(size, 32), torch.arange(size))
    cases = {
        "A TensorDataset": (table, 3),
        "A tensor": (table.tensors[0], 2),
        "A list": (list(range(size)), None),
        "A Subset of a list of pairs": (Subset([(n, n / 2) for n in range(size)], list(range(size))), None),
        "A ConcatDataset of TensorDatasets": (ConcatDataset([Subset(table, range(size // 4))] * 4), 0.92),
    }
    for name, (dataset, goal) in cases.items():
        yield paired(name, size, ours(dataset), stock(dataset), goal, rounds=11)


def throughput():
    cases = [("CIFAR-style", P.Cifar(2048), 128), ("JPEG to 224", P.Jpegs(192), 16)]
    for (name, dataset, batch_size), workers in itertools.product(cases, (0, 2)):
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        rivals = (make(dataset, batch_size, **options) for make in (ours, stock))
        yield paired(f"{name}, {workers} workers", len(dataset), *rivals, 0.92)


class Tiny(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1))
        self.times = []

    def training_step(self, batch):
        self.times.append(time.perf_counter())
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def step_time(callbacks, batch_size, workers):
    model = Tiny()
    batches = stock(TensorDataset(torch.rand(150 * batch_size, 32)), batch_size, num_workers=workers)
    L.Trainer(callbacks=callbacks, max_epochs=1, **QUIET).fit(model, batches)
    return np.median(np.diff(model.times)) * 1e6


def trainer_step():
    pairs = [[step_time(callbacks, 1, 0) for callbacks in ([L.Callback()], [])] for _ in range(21)]
    yield Figure("Peer: a callback that does nothing", *np.min(pairs, axis=0), "µs", "stock", peer=True)
    for batch_size, workers, goal in ((32, 0, 1.08), (32, 1, None), (1, 0, None)):
        callback = SeedCallback(1, verbose=False)
        pairs = [
            [step_time(callbacks, batch_size, workers) for callbacks in ([callback], [])] for _ in range(21)
        ]
        name = f"Trainer step, batch {batch_size}, {workers} worker{'s' * (workers != 1)}"
        yield Figure(name, *np.min(pairs, axis=0), "µs", "stock", goal, peer=goal is None)


def first_batch(make):
    """Seconds and MiB for one batch, in a fork, whose peak memory is its own."""

    def child():
        next(iter(ours(P.Trivial(8))))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        seconds = best(1, run=lambda: next(iter(make())))["run"]
        queue.put((seconds * 1e3, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024))

    context = multiprocessing.get_context("fork")
    queue = context.Queue()
    process = context.Process(target=child)
    process.start()
    result = queue.get()
    process.join()
    return result


def billion():
    def resumed():
        batches = ours(P.Trivial(10**9))
        batches.load_state_dict({**batches.state_dict(), "batches": int(0.9 * len(batches))})
        return batches

    def fresh():
        return ours(P.Trivial(10**9))

    (mine, memory), (theirs, their_memory) = first_batch(fresh), first_batch(lambda: stock(P.Trivial(10**7)))
    yield Figure("First batch of 10⁹", mine, theirs, "ms", "stock at 10⁷", 0.1)
    yield Figure("Memory for it", memory, 50, "MiB", "the limit", 1)
    yield Figure("Peer: stock's memory at 10⁷", their_memory, 50, "MiB", "the limit", peer=True)
    torchdata = first_batch(lambda: StatefulDataLoader(P.Trivial(10**7), 256, shuffle=True))[0]
    yield Figure("Peer: torchdata's first batch at 10⁷", torchdata, theirs, "ms", "stock at 10⁷", peer=True)
    grain = best(2, run=lambda: next(iter(P.grain(10**9, True))))["run"] * 1e3
    yield Figure("Peer: Grain's first batch at 10⁹", grain, theirs, "ms", "stock at 10⁷", peer=True)
    times = best(15, resumed=lambda: next(iter(resumed())), fresh=lambda: next(iter(fresh())))
    yield Figure(
        "Resume at 90% of 10⁹", times["resumed"] * 1e3, times["fresh"] * 1e3, "ms", "the first batch", 2
    )


class Joined(ConcatDataset):
    pass


def many_members():
    size = 100_000
    for kind in (ConcatDataset, Joined):
        many, one = kind([P.Masked(size // 1000) for _ in range(1000)]), kind([P.Masked(size)])
        times = best(3, many=drain(ours(many)), one=drain(ours(one)))
        each = (times[name] / size * 1e6 for name in ("many", "one"))
        title = "a subclass" if kind is Joined else "a ConcatDataset"
        yield Figure(f"A sample of 1,000 members in {title}", *each, "µs", "one member", peer=True)


def search():
    dataset = P.Masked(1)
    dataset.records = [{"path": f"images/{n}.jpg", "label": n % 1000} for n in range(10**6)]
    gc.collect()
    times = best(3, search=lambda: next(iter(ours(dataset))), pickle=lambda: pickle.dumps(dataset))
    yield Figure(
        "Search among 10⁶ records", times["search"] * 1e3, times["pickle"] * 1e3, "ms", "pickling them", 0.1
    )


def many_ranks():
    def rank_of(world_size):
        return drain(seed_loader(stock(P.Trivial(10**8)), 1, rank=world_size // 2, world_size=world_size), 64)

    times = {
        name: seconds / 64 / 256 * 1e6
        for name, seconds in best(7, many=rank_of(1024), one=rank_of(1)).items()
    }
    yield Figure("A sample at 1,024 ranks", times["many"], times["one"], "µs", "1 rank", 2)


class ResNet(L.LightningModule):
    """Keeps the time between the starts of its steps."""

    def __init__(self, times):
        super().__init__()
        self.net, self.times, self.last = torchvision.models.resnet18(num_classes=10), times, None

    def training_step(self, batch, batch_idx):
        self.times += [time.perf_counter() - self.last] if self.last else []
        self.last = time.perf_counter()
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def trace():
    dataset, times = (
        TensorDataset(torch.rand(256, 3, 32, 32), torch.randint(10, (256,))),
        {False: [], True: []},
    )
    for is_traced in [False, True] * 6:
        with tempfile.TemporaryDirectory() as folder:
            callbacks = [SeedCallback(1, verbose=False), *[TraceCallback(folder)] * is_traced]
            L.Trainer(**QUIET, max_epochs=1, callbacks=callbacks).fit(
                ResNet(times[is_traced]), stock(dataset, 32)
            )
    traced, plain = (statistics.median(times[key]) * 1e3 for key in (True, False))
    yield Figure("A traced step of ResNet-18, batch 32", traced, plain, "ms", "no trace", 1.03)


def exact_launches():
    now, before = (
        count(launches.BILLION, 64) for count in (launches.count, launches.count_with_fixed_pieces)
    )
    for field, title, goal in (
        ("exchanges", "Exchanges of a micro-batch", 0.2),
        ("additions", "Its additions", 0.2),
        ("launches", "All its launches", 0.2),
        ("launches_of_step", "All launches of a step", 0.2),
    ):
        work = f"{title} with exact_weights, 10⁹ weights on 64 ranks"
        yield Figure(work, getattr(now, field), getattr(before, field), "calls", "fixed pieces", goal)
    yield Figure("Memory that the sum holds on a device", now.memory / 1e6, 4000, "MB", "the gradients", 0.1)


def exact_weights():
    def job():
        dataset = TensorDataset(torch.rand(64 * 8, 3, 32, 32), torch.randint(10, (64 * 8,)))
        rivals = {"stock": False, "exact": {"seed": 1, "exact_weights": True}}
        times = {name: [] for name in rivals}
        for name in [*rivals] * 5:
            trainer(rivals[name], max_epochs=1).fit(ResNet(times[name]), stock(dataset, 32))
        return {name: statistics.median(values) * 1e3 for name, values in times.items()}

    times = on_ranks(2, job)[0]
    work = "A step of ResNet-18 with exact_weights, 2 ranks, batch 32"
    yield Figure(work, times["exact"], times["stock"], "ms", "stock DDP", 1.15)


def iterable_datasets():
    def plain(size):
        return DataLoader(P.Tokens(size), 16, num_workers=2, collate_fn=P.pad)

    def batches(size, logical=None):
        return seed_loader(plain(size), 1, logical_workers=logical)

    def resume(state):
        (again := batches(40_000)).load_state_dict(state)
        next(iter(again))

    for count, goal in ((2, 0.97), (8, None)):
        work = f"An iterable dataset, {count} logical workers in 2 processes"
        yield paired(work, 8000, batches(8000, count), batches(8000), goal, "2 workers")
    whole = batches(40_000)
    drain(whole, 2400)()
    times = best(3, plain=drain(plain(40_000), 2400), resume=lambda: resume(whole.state_dict()))
    yield Figure("Its fast-forward", times["resume"] * 1e3, times["plain"] * 1e3, "ms", "stock's read", 1)


MEASURES = [
    per_sample,
    sample_ids,
    isolated_calls,
    per_sample_peers,
    plain_data,
    further_generators,
    throughput,
    trainer_step,
    billion,
    many_members,
    search,
    many_ranks,
    trace,
    exact_launches,
    exact_weights,
    iterable_datasets,
]
