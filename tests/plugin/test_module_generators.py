"""Generators that the user's own modules and classes hold, by whatever way code gets to them."""

import importlib
import sys
import textwrap
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, IterableDataset, Sampler

from lightning_seeds import seed_loader
from tests.data import all_distinct, row, rows_of, shard
from tests.kit import Model, assert_continues, data, ddp, fit, seed_warnings, trainer

HEAD = "import functools, random, threading, types\nimport numpy as np\nimport torch\n"
PLAIN = "rng = np.random.default_rng(0)\ndef draw(): return rng.random()"
SEEDED = {
    "a variable": PLAIN,
    "Python's": "rng = random.Random(0)\ndraw = rng.random",
    "torch's": "g = torch.Generator()\ndef draw(): return torch.rand((), dtype=float, generator=g).item()",
    "a default": "def draw(rng=np.random.RandomState(0)): return rng.rand()",
    "a closure": "def make(rng): return lambda: rng.random()\ndraw = make(np.random.default_rng(0))",
    "a partial": "draw = functools.partial(lambda rng: rng.random(), np.random.default_rng(0))",
    "a decorated function": PLAIN + "\ndraw = torch.no_grad()(draw)",
    "a registry": "TABLE = {'a': [np.random.default_rng(0)]}\ndef draw(): return TABLE['a'][0].random()",
    "a class": """
        class Noise:
            rng = np.random.default_rng(0)
            @classmethod
            def draw(cls): return cls.rng.random()
        def draw(): return Noise.draw()""",
    "an instance": """
        class Noise:
            def __init__(self): self.rng = np.random.default_rng(0)
        NOISE = Noise()
        def draw(): return NOISE.rng.random()""",
    "made on first use": """
        rng = None
        def draw():
            global rng
            rng = rng or np.random.default_rng(0)
            return rng.random()""",
    "a new entry": "S = {}\ndef draw(): return S.setdefault('a', random.Random(0)).random()",
}
OUT_OF_REACH = {
    "a cache": "get = functools.cache(lambda: np.random.default_rng(0))\ndef draw(): return get().random()",
    "a bounded cache": "get = functools.lru_cache(4)(random.Random)\ndef draw(): return get(0).random()",
    "by number": "BY = {}\ndef draw(): return BY.setdefault(7, random.Random(0)).random()",
    "thread-local": """
        local = threading.local()
        def draw():
            if not hasattr(local, 'rng'): local.rng = np.random.default_rng(0)
            return local.rng.random()""",
}


@pytest.fixture
def helper(monkeypatch):
    """Writes `helper.py`. Calling the result imports it afresh, as a new process would."""

    def write(source, folder="."):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "helper.py").write_text(HEAD + textwrap.dedent(source))
        monkeypatch.syspath_prepend(Path(folder).resolve())

        def load(now=True):
            sys.modules.pop("helper", None)
            return importlib.import_module("helper") if now else None

        return load

    yield write
    sys.modules.pop("helper", None)


def draw():
    import helper

    return helper.draw()


class Rows(Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return row(index, [draw()] * 4)


def two_epochs(dataset, workers=0, seed=1, batch_size=4, scopes=None, **options):
    batches = seed_loader(
        DataLoader(dataset, batch_size, num_workers=workers, **options), seed, scopes=scopes
    )
    return [r[1] for _ in range(2) for r in rows_of(batches)]


@pytest.mark.parametrize("way", SEEDED)
def test_they_are_seeded_for_each_sample(helper, way):
    load = helper(SEEDED[way])
    load()
    assert len({r[1] for r in rows_of(DataLoader(Rows(), 4, num_workers=2))}) == 8
    draws = two_epochs(Rows(), 2)
    assert all_distinct(draws + two_epochs(Rows(), seed=2))
    for workers in (0, 1):
        load(now=bool(workers))  # or the first sample imports it
        assert two_epochs(Rows(), workers, batch_size=8) == draws


@pytest.mark.slow
def test_a_spawned_worker_finds_them_too(helper):
    helper(PLAIN)()
    assert two_epochs(Rows(), 1, multiprocessing_context="spawn", persistent_workers=True) == two_epochs(
        Rows()
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("way", OUT_OF_REACH)
def test_one_that_cannot_be_seeded_is_warned_about_if_it_is_used(helper, way, workers):
    helper(OUT_OF_REACH[way])().draw()
    rows_of(seed_loader(DataLoader(range(16), 4, num_workers=workers, collate_fn=torch.tensor), 1))
    with seed_warnings() as said:
        two_epochs(Rows(), workers)
    assert len(said) == 1 and "helper." in said[0] and "cannot be seeded" in said[0]


@pytest.mark.parametrize("folder", ["site-packages", "target"])
def test_an_installed_librarys_are_left_alone(helper, folder):
    Path(folder, "other-1.0.dist-info").mkdir(parents=True) if folder == "target" else None
    source = """
        class Rows:
            def __len__(self): return 16
            def __getitem__(self, index): return torch.tensor([index, draw()])"""
    module = helper(SEEDED["a class"] + source, folder)()
    assert two_epochs(Rows()) == np.random.default_rng(0).random(32).tolist()
    with seed_warnings() as said:
        two_epochs(module.Rows())
    assert len(said) == 1 and "helper.Noise.rng" in said[0]


def test_equal_seeds_in_one_module_stay_in_step(helper):
    helper("a, b = random.Random(0), random.Random(0)\ndef draw(): return a.random() - b.random()")()
    assert set(two_epochs(Rows(), 2)) == {0}


def test_a_seed_that_the_code_gives_in_each_call_wins(helper):
    helper("rng = None\ndef draw():\n  global rng\n  rng = random.Random(3)\n  return rng.random()")()
    assert len(set(two_epochs(Rows(), 2) + two_epochs(Rows()))) == 1


class Holding(Rows):
    def __init__(self, rng):
        self.rng = rng

    def __getitem__(self, index):
        return row(index, [self.rng.random()] * 4)


def test_one_that_a_dataset_holds_keeps_its_draws_and_serves_other_members_too(helper):
    unrelated = two_epochs(Holding(np.random.default_rng()))
    module = helper(PLAIN)()
    assert two_epochs(Holding(module.rng)) == unrelated
    both = ConcatDataset([Holding(module.rng), Rows()])
    assert two_epochs(both, 2, shuffle=True) == two_epochs(both, shuffle=True)


@pytest.mark.parametrize("pattern", ["dataset.rng", "modules.helper.rng"])
def test_the_scope_off_also_keeps_the_models_seeding_away(helper, pattern):
    module = helper(PLAIN)()
    dataset = Holding(module.rng) if pattern == "dataset.rng" else Rows()
    run = fit(lambda: DataLoader(dataset, 4), plugin={"scopes": {pattern: "off"}})
    assert [r[1] for r in run.rows()] == np.random.default_rng(0).random(32).tolist()


def test_a_hold_out_that_a_dataloader_hook_draws_stays_as_in_stock(helper):
    def chosen():
        return DataLoader([row(n, [draw()] * 4) for n in range(4)], 4)

    def rows(plugin):
        load()
        L.seed_everything(1)
        host, source = trainer(plugin, num_sanity_val_steps=1), data(train=chosen, val=chosen, test=chosen)
        host.fit(model := Model(), datamodule=source)
        host.test(model, datamodule=source, verbose=False)
        return [step.rows for step in model.seen], draw()

    load = helper(PLAIN)
    assert rows(True) == rows(False)


def test_steps_and_samplers_that_use_them_resume_and_work_on_two_ranks(helper):
    class Drawing(Model):
        def step(self, stage, batch, number):
            self.transfer.append(draw())
            return super().step(stage, batch, number)

    class Shuffling(Sampler):
        def __len__(self):
            return 16

        def __iter__(self):
            left = list(range(16))
            return (left.pop(int(draw() * len(left))) for _ in range(16))

    load, train = helper(PLAIN), lambda: DataLoader(Rows(), 2, sampler=Shuffling())
    saver = L.callbacks.ModelCheckpoint(".", "{step}", every_n_train_steps=5, save_top_k=-1)
    load()
    whole = ddp(2, train, model=Drawing, callbacks=[saver])
    assert sorted(whole[0].indices(epoch=1) + whole[1].indices(epoch=1)) == list(range(16))
    assert all_distinct(step.draws[-1] for run in whole for step in run.steps())
    for theirs, resumed in zip(whole, ddp(2, train, model=Drawing, ckpt="step=5.ckpt"), strict=True):
        assert_continues(theirs, resumed, 5)


class Shuffled(IterableDataset):
    def __init__(self, shuffles):
        self.shuffles = shuffles

    def __iter__(self):
        mine, count = shard()
        order = sorted(range(16), key=lambda n: draw() if self.shuffles else n)
        return (row(0, [n]) for n in order[mine::count])


def test_an_iterable_shares_them_and_warns_only_if_it_draws(helper):
    helper(PLAIN)()
    two_epochs(Shuffled(False), 2)
    with seed_warnings() as said:
        rows = two_epochs(Shuffled(True), 2)
    assert sorted(rows[:16]) == sorted(rows[16:]) == list(range(16)) and rows[:16] != rows[16:]
    assert len(said) == 1 and "scopes={'modules.helper.rng': 'worker'}" in said[0]
    assert two_epochs(Shuffled(True), 2, scopes={"modules.helper.rng": "shared"}) == rows
