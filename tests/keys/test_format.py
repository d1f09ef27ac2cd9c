"""Stream version 1 is frozen. If one of these fails, users' seeds now give other data."""

import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from lightning_seeds import SeedError, SeedTree, isolated, seed_loader, seed_step
from lightning_seeds.keys.counter import spread
from tests.data import Draws, Named, Noise, all_distinct, rows_of
from tests.keys import reference
from tests.kit import fit

GOLDEN = json.loads((Path(__file__).parents[1] / "fixtures" / "stream_v1.json").read_text())


@pytest.mark.parametrize(("path", "expected"), GOLDEN["keys"])
def test_golden_keys(path, expected):
    assert SeedTree(path[0]).child(*path[1:]).seed(64) == reference.key(*path) % 2**64 == expected


@pytest.mark.parametrize(("counter", "repeat", "narrow", "wide"), GOLDEN["spread"])
def test_golden_counters(counter, repeat, narrow, wide):
    assert (
        spread(counter, repeat)
        == (reference.narrow(counter, repeat), reference.wide(counter, repeat))
        == (narrow, wide)
    )


@pytest.mark.parametrize(("seed", "epoch", "size", "expected"), GOLDEN["order"])
def test_golden_orders(seed, epoch, size, expected):
    batches = seed_loader(DataLoader(range(size), 8, shuffle=True), seed)
    batches.set_epoch(epoch)
    assert (
        next(iter(batches)).tolist() == reference.order(seed, epoch, size, range(len(expected))) == expected
    )


def noise_from(seed, held="dataset.transform.{}".format):
    """What `Noise` draws if each generator is seeded with `seed(path, bits)`."""

    def from_torch(value):
        return torch.rand((), dtype=torch.float64, generator=torch.Generator().manual_seed(value)).item()

    pcg = np.random.PCG64()
    state = {"state": seed(held("rng"), 128), "inc": 0x5851F42D4C957F2D14057B7EF767814F}
    pcg.state = {**pcg.state, "state": state}
    return (
        random.Random(seed("global.python", 128)).gauss(0, 1),
        np.random.RandomState(seed("global.numpy", 32)).standard_normal(),
        from_torch(seed("global.torch", 32)),
        np.random.RandomState(seed(held("legacy"), 32)).standard_normal(),
        np.random.Generator(pcg).random(),
        random.Random(seed(held("python"), 128)).random(),
        from_torch(seed(held("torch"), 32)),
    )


def test_each_generator_of_a_sample_gets_the_specified_seed():
    batches = seed_loader(DataLoader(Draws(12), sampler=[5, 5]), 42)
    batches.set_epoch(3)
    assert [drawn[1:] for drawn in rows_of(batches)] == [
        noise_from(lambda path, bits, n=n: reference.sample_seed(42, path, bits, 3, 12, 5, n)) for n in (0, 1)
    ]


@pytest.mark.parametrize(("sample_ids", "expected"), [("files", "images/7.png"), ("numbers", 7)])
def test_a_sample_with_an_id_gets_the_specified_seed(sample_ids, expected):
    batches = seed_loader(DataLoader(Subset(Named(), [2, 7]), sampler=[1, 1]), 42, sample_ids=sample_ids)
    batches.set_epoch(3)
    assert [drawn[1:] for drawn in rows_of(batches)] == [
        noise_from(lambda path, bits, n=n: reference.id_seed(42, path, bits, 3, expected, n)) for n in (0, 1)
    ]


def test_an_isolated_transform_gets_the_specified_seed():
    noise, place = isolated(Noise(), "noise"), (42, "model", "current", "rank", "train", 3, "step", 0, 5)
    with seed_step(42, epoch=3, step=5):
        drawn = [tuple(noise()), tuple(noise())]
    assert drawn == [
        noise_from(lambda *ref, n=n: reference.isolated_seed(place, "noise", n, *ref), lambda _: "held[0]")
        for n in (0, 1)
    ]


def test_golden_seeds_of_ids_and_isolated_transforms():
    assert reference.id_seed(42, "global.torch", 32, 3, "images/7.png") == 896036886
    assert reference.id_seed(42, "global.torch", 32, 3, 7) == 3069414166
    assert reference.isolated_seed((42,), "noise", 0, "held[0]", 32) == 3205593167


def test_each_step_gets_the_specified_seed():
    for step in fit(seed=42).steps():
        generator = torch.Generator().manual_seed(
            reference.step_seed(42, "model.generator", 32, step.epoch, 0, step.batch)
        )
        assert step.draws[1] == torch.rand((), dtype=torch.float64, generator=generator).item()


def test_paths_that_look_alike_differ():
    paths = [
        (),
        (0,),
        (5,),
        (5, 0),
        ("5",),
        ("",),
        ("", ""),
        ("a", "b"),
        ("ab",),
        ("a", "", "b"),
        (-5,),
        (2**70,),
    ]
    assert all_distinct(SeedTree(seed).child(*path).seed(64) for seed in (0, 5) for path in paths)


def test_a_tree_is_an_immutable_value():
    tree = SeedTree("42").child("a", np.int64(1))
    assert tree == SeedTree(42).child("a").child(1) == pickle.loads(pickle.dumps(tree))
    assert repr(SeedTree(42).child("a", 1)) == "SeedTree(42).child('a', 1)" and len({tree, tree.child()}) == 1
    with pytest.raises(AttributeError):
        tree._path = ()
    for draw in (
        lambda t: t.numpy().random(),
        lambda t: t.python().random(),
        lambda t: torch.rand((), generator=t.torch()),
    ):
        assert draw(tree) == draw(tree) != draw(tree.child(0))


@pytest.mark.parametrize("name", [1.0, True, None, b"a", ("a",)])
def test_other_names_are_refused(name):
    with pytest.raises(SeedError, match="strings and integers"):
        SeedTree(0).child(name)
