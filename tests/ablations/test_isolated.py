"""An isolated transform draws from a stream of its own, and changes no other draw."""

import copy
import pickle
import random

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedError, SeedWarning, current_seeds, isolated, seed_loader, seed_step
from tests.data import Draws, Noise, StatefulStream, all_distinct, rows_of, values_of
from tests.kit import Model, assert_continues, ddp, fit, seed_warnings, trainer
from tests.plugin.test_forked_cuda import start_cuda

OF_THIS_MODULE = {"rng": np.random.default_rng()}


class Step(Noise):
    """Adds its draws to a sample under its name. It draws in every way that the plugin seeds."""

    def __init__(self, name, seed=None):
        super().__init__(seed)
        self.name = name

    def __call__(self, sample):
        others = [np.random.default_rng().random(), globals()["OF_THIS_MODULE"]["rng"].random()]
        return {**sample, self.name: (*super().__call__(), *others, current_seeds().child(self.name).seed())}


class Pipeline(Dataset):
    def __init__(self, steps):
        self.steps = steps

    def __len__(self):
        return 6

    def __getitem__(self, index):
        sample = {"index": index}
        for step in self.steps:
            sample = step(sample)
        return sample


def draws(*steps, batch_size=3, **options):
    batches = seed_loader(DataLoader(Pipeline(list(steps)), batch_size, collate_fn=list, **options), 1)
    samples = [sample for batch in batches for sample in batch]
    return {name: [sample[name] for sample in samples] for name in samples[0]}


def alone(name, seed=None):
    return isolated(Step(name, seed), name)


@pytest.mark.parametrize("seed", range(12))
def test_adding_removing_and_moving_changes_no_other_draw(seed):
    rng, given = random.Random(seed), (None, 0)[seed % 2]
    whole = draws(Step("a", given), Step("b", given), *(alone(name, given) for name in "wxyz"))
    steps = [Step("a", given), Step("b", given)]
    for name in rng.sample("wxyz", rng.randint(0, 4)):
        steps.insert(rng.randint(0, len(steps)), alone(name, given))
    found = draws(*steps, batch_size=rng.choice([1, 4]), num_workers=2 * (seed % 4 == 0))
    assert found == {name: whole[name] for name in found}


def test_without_it_an_added_transform_changes_the_others():
    assert draws(Step("x"), Step("a"))["a"] != draws(Step("a"))["a"]


def test_draws_differ_by_name_sample_and_generator():
    found = draws(Step("a"), alone("x"), alone("y"))
    assert all_distinct(value for name in "axy" for drawn in found[name] for value in drawn)


def test_a_generator_that_others_share_goes_on_as_before():
    plain, wrapped = Step("a"), Step("x")
    wrapped.rng = plain.rng
    assert draws(isolated(wrapped, "x"), plain) == draws(Step("a"), alone("x"))


def test_two_with_one_name_draw_alike_wherever_they_hold_their_generators():
    rng = np.random.default_rng()
    image, inner = Step("image"), isolated(Step("inner"), "crop")
    label = isolated(lambda sample: {**sample, "label": (rng.random(), random.gauss(0, 1))}, "crop")
    found = draws(isolated(image, "crop"), Step("a"), label, isolated(inner, "outer"))
    assert found["label"] == [(drawn[4], drawn[0]) for drawn in found["image"]]
    assert [drawn[:-1] for drawn in found["inner"]] == [drawn[:-1] for drawn in found["image"]]


def test_wrappers_that_are_made_for_each_sample_draw_alike_too():
    def both(sample):
        return {**sample, "pair": [isolated(random.random, "flip")() for _ in range(2)]}

    pairs = draws(both)["pair"]
    assert all(a == b for a, b in pairs) and all_distinct(a for a, _ in pairs)


def test_one_that_is_called_twice_gives_two_views():
    view = alone("x")
    found = draws(lambda sample: {"first": view(sample)["x"], "second": view(sample)["x"]})
    assert found["first"] == draws(alone("x"))["x"]
    assert all_distinct(value for drawn in found["first"] + found["second"] for value in drawn)


def test_generators_that_were_seeded_alike_within_it_stay_in_step():
    image, label = random.Random(3), random.Random(3)
    pairs = draws(isolated(lambda sample: {"pair": (image.random(), label.random())}, "x"))["pair"]
    assert all(a == b for a, b in pairs) and all_distinct(pairs)


def test_a_spawned_worker_and_a_copy():
    dataset = Draws(4)
    dataset.transform = isolated(dataset.transform, "noise")
    expected = rows_of(seed_loader(DataLoader(dataset, 2), 1))
    spawned = DataLoader(dataset, 2, num_workers=1, multiprocessing_context="spawn")
    for each in (
        spawned,
        DataLoader(copy.deepcopy(dataset)),
        DataLoader(pickle.loads(pickle.dumps(dataset))),
    ):
        assert rows_of(seed_loader(each, 1)) == expected


def test_outside_a_seeded_place_it_is_a_plain_call():
    results = []
    for noise in (Noise(5), isolated(Noise(5), "noise")):
        L.seed_everything(1)
        results.append([noise(), noise()])
    assert results[0] == results[1]


def test_an_exception_leaves_the_generators_as_they_were():
    def fail():
        raise KeyError(torch.rand(()))

    with seed_step(1, epoch=0, step=0):
        before = torch.get_rng_state()
        with pytest.raises(KeyError):
            isolated(fail, "x")()
        assert torch.equal(torch.get_rng_state(), before)


def test_attributes_pass_through():
    for transform in (Step("x"), nn.Dropout()):
        wrapped = isolated(transform, "other")
        wrapped.p = 0.25
        assert transform.p == wrapped.p == copy.deepcopy(wrapped).p == 0.25
        assert type(pickle.loads(pickle.dumps(wrapped))) is type(wrapped) and "'other'" in repr(wrapped)
        assert isinstance(wrapped, type(transform)) and not hasattr(wrapped, "missing")
    assert isolated(Step("x"), "other").name == "x"


def test_a_module_stays_a_module():
    layer = nn.Linear(2, 2)
    model = nn.Sequential(isolated(layer, "x")).double().eval()
    assert list(model.parameters()) == list(layer.parameters()) and model[0].weight is layer.weight
    assert layer.weight.dtype == torch.float64 and not layer.training and not model[0].training


@pytest.mark.parametrize(("transform", "name"), [(None, "x"), (Noise, "x"), (abs, ""), (abs, 3)])
def test_bad_arguments(transform, name):
    with pytest.raises(SeedError, match="Pass a"):
        isolated(transform, name)


def test_a_generator_that_is_made_during_a_call_gets_a_warning():
    class Lazy:
        rng = None

        def __call__(self, sample):
            self.rng = self.rng or np.random.default_rng(0)
            return {"x": self.rng.random()}

    with pytest.warns(SeedWarning, match=r"isolated\(..., 'x'\): transform.rng was created during a call"):
        draws(isolated(Lazy(), "x"))


def test_a_generator_that_is_replaced_in_each_call_gets_none():
    class Reseeding:
        rng = np.random.default_rng(0)

        def __call__(self, sample):
            self.rng = np.random.default_rng(sample["index"])
            return {"x": self.rng.random()}

    with seed_warnings() as said:
        found = draws(isolated(Reseeding(), "x"))
    assert not said and found["x"] == [np.random.default_rng(index).random() for index in range(6)]


class Layer(nn.Module):
    def __init__(self, seen):
        super().__init__()
        self.generator, self.seen = torch.Generator(), seen

    def forward(self, inputs):
        self.seen.append((torch.rand(()).item(), torch.rand((), generator=self.generator).item()))
        return inputs


def model(*names):
    class Layered(Model):
        def __init__(self):
            super().__init__()
            layers = (isolated(Layer([]), name) if name else Layer([]) for name in names)
            self.layers = nn.Sequential(*layers)

        def training_step(self, batch, batch_idx):
            self.layers(batch)
            self.hooks.append({name: layer.seen[-1] for name, layer in zip(names, self.layers, strict=True)})
            return super().training_step(batch, batch_idx)

    return Layered


def of_layer(run, name):
    return [entry[name] for entry in run.hooks if isinstance(entry, dict)]


def test_as_a_submodule_it_changes_nothing_else_and_resumes():
    saver = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=1)
    without, whole = fit(model=model("")), fit(model=model("x", ""), callbacks=[saver])
    assert (whole.seen, whole.weights, of_layer(whole, "")) == (
        without.seen,
        without.weights,
        of_layer(without, ""),
    )
    assert all_distinct(value for pair in of_layer(whole, "x") for value in pair)
    assert_continues(whole, fit(model=model("x", ""), ckpt="step=4.ckpt"), 4)


def test_as_a_submodule_it_differs_by_rank_on_any_layout():
    first, second = (of_layer(run, "x") for run in ddp(2, model=model("x")))
    assert all_distinct(first + second)
    together = of_layer(fit(model=model("x"), plugin={"logical_ranks": 2}), "x")
    assert (together[::2], together[1::2]) == (first, second)


def test_in_an_iterable_dataset_it_resumes_from_the_datasets_state():
    def batches():
        dataset = StatefulStream(seed=0)
        dataset.transform = isolated(dataset.transform, "noise")
        return seed_loader(DataLoader(dataset, 4), 1, scopes={"dataset.rng": "shared"})

    rest = iter(whole := batches())
    first = rows_of([next(rest), next(rest), next(rest)])
    (resumed := batches()).load_state_dict(whole.state_dict())
    assert rows_of(resumed) == (remaining := rows_of(rest))
    assert all_distinct(values_of(first + remaining))


def test_under_activation_checkpointing_it_is_refused_and_around_it_it_is_right():
    block, inputs = nn.Sequential(nn.Dropout(), nn.Tanh()), torch.ones(64, requires_grad=True)

    def gradient(run):
        with seed_step(1, epoch=0, step=0):
            return torch.autograd.grad(run(inputs).sum(), inputs)[0]

    with pytest.raises(SeedError, match="again during backward"):
        gradient(lambda x: checkpoint(isolated(block, "x"), x, use_reentrant=False))
    around = isolated(lambda x: checkpoint(block, x, use_reentrant=False), "x")
    assert torch.equal(gradient(around), gradient(isolated(block, "x")))


@pytest.mark.slow
def test_in_a_compiled_model():
    net = nn.Sequential(nn.Dropout(), isolated(nn.Dropout(), "x"), nn.Dropout())
    results = []
    for run in (net, torch.compile(net, backend="eager")):
        for step in range(3):
            with seed_step(1, epoch=0, step=step):
                results.append(run(torch.ones(256)).tolist())
    assert results[:3] == results[3:] and results[0] != results[1]


def test_it_seeds_and_restores_a_gpus_generator(monkeypatch):
    card = start_cuda(monkeypatch)

    def draw():
        return torch.rand((), generator=torch.cuda.default_generators[0]).item()

    with seed_step(1, epoch=0, step=0):
        before = card.get_state()
        assert isolated(draw, "x")() == isolated(draw, "x")() != isolated(draw, "y")()
        assert torch.equal(card.get_state(), before)


@pytest.mark.parametrize("draws_in_predict", [False, True])
def test_a_repeated_predict_warns_only_if_it_draws(draws_in_predict):
    class Predicting(L.LightningModule):
        noise = isolated(lambda x: x + torch.rand(()) if draws_in_predict else x, "x")

        def forward(self, batch):
            return self.noise(batch)

    L.seed_everything(1)
    module = Predicting()
    with seed_warnings() as said:
        for _ in range(2):
            trainer().predict(module, DataLoader(torch.ones(4)))
    assert len(said) == draws_in_predict
