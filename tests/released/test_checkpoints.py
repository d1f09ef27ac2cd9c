"""A stored checkpoint goes on as the run that saved it would have."""

import functools

import lightning.pytorch as L
import pytest
import torch

from tests.released.further import FURTHER, path_of
from tests.released.golden import FIXTURES, assert_same, checked, global_batches, key, load, rest_of, run_all
from tests.released.resumes import (
    CHECKPOINTS,
    LOADER_SAVED_AFTER,
    LOADERS,
    REPLAYED,
    RUNS,
    read_loader,
    replayed,
)

CASES = [(name, devices) for name, checkpoint in CHECKPOINTS.items() for devices in checkpoint.devices]


def job(name):
    return functools.partial(CHECKPOINTS[name].resume, FIXTURES / f"{name}.ckpt")


@functools.cache
def on_two_ranks():
    return run_all(2, {name: job(name) for name, devices in CASES if devices == 2})


def resumed(name, devices):
    return checked((on_two_ranks() if devices == 2 else run_all(1, {name: job(name)}))[name])


def rest(name, devices):
    return rest_of(load("runs")[key(CHECKPOINTS[name].run, devices)], load("skipped")[key(name, devices)])


@pytest.mark.parametrize(("name", "devices"), [case for case in CASES if case[0] not in REPLAYED])
def test_a_checkpoint_gives_the_rest_of_its_run(name, devices):
    assert_same(resumed(name, devices), rest(name, devices))


@pytest.mark.parametrize("name", FURTHER)
def test_a_further_checkpoint_gives_the_rest_of_its_run(name):
    checkpoint = FURTHER[name]
    if checkpoint.run == "averaged" and not hasattr(L.callbacks, "EMAWeightAveraging"):
        pytest.skip("This version of Lightning has no such callback.")
    jobs = {"whole": RUNS[checkpoint.run], "rest": functools.partial(checkpoint.resume, path_of(name))}
    whole, rest = map(checked, run_all(checkpoint.devices[-1], jobs).values())
    events = rest[0]["events"]
    assert (events["train"][0]["epoch"], events["train"][0]["batch"]) == checkpoint.first
    skipped = {kind: len(all_) - len(events.get(kind, ())) for kind, all_ in whole[0]["events"].items()}
    assert_same(rest, rest_of(whole, skipped))


@pytest.mark.parametrize("name", REPLAYED)
def test_a_custom_sampler_goes_on_with_the_same_samples_in_each_batch(name):
    assert global_batches(resumed(name, 2)) == global_batches(rest(name, 2))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("name", REPLAYED)
def test_replay_gives_what_a_custom_sampler_fed_each_rank(name, rank):
    assert replayed(FIXTURES / f"{name}.ckpt", REPLAYED[name], rank) == load("replays")[name][rank]


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_goes_on_from_its_state(name):
    batches, _ = read_loader(name, torch.load(FIXTURES / f"{name}.pt", weights_only=True))
    assert batches == load("loaders")[name][LOADER_SAVED_AFTER:]


def test_each_checkpoint_is_resumed_and_holds_plain_data():
    paths = list(FIXTURES.glob("*.ckpt"))
    assert {path.stem for path in paths} == CHECKPOINTS.keys()
    for path in paths:
        assert "lightning_seeds.SeedCallback" in torch.load(path, weights_only=True)["callbacks"]
