"""Loops with no Trainer: a sampler's `set_epoch`, Fabric's ways with a loader, and `seed_step`."""

import copy
import itertools
import os
import pickle
import random

import numpy as np
import pytest
import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    WeightedRandomSampler,
)

from lightning_seeds import SeedError, SeedWarning, current_seeds, seed_loader, seed_step
from tests.data import Draws, all_distinct, row, rows_of
from tests.keys.reference import step_seed
from tests.kit import Model, data, ddp, fit, loader, on_ranks, seed_warnings
from tests.plugin.test_forked_cuda import start_cuda


class Rotating:
    """Keeps its epoch under a name of its own."""

    shift = 0

    def set_epoch(self, epoch):
        self.shift = epoch

    def __len__(self):
        return 12

    def __iter__(self):
        return ((i + self.shift) % 12 for i in range(12))


class Batches(BatchSampler):
    def set_epoch(self, epoch):
        self.sampler.set_epoch(epoch)


class Told(IterableDataset):
    def __iter__(self):
        return (row(self.epoch, [random.random()]) for _ in range(12))

    def set_epoch(self, epoch):
        self.epoch = epoch


# Each gives a loader, and the object whose `set_epoch` the loop calls.
KINDS = {
    "torch's": lambda: (DataLoader(Draws(), 4, sampler=(s := DistributedSampler(range(12), 1, 0))), s),
    "own": lambda: (DataLoader(Draws(), 4, sampler=(s := Rotating())), s),
    "batch sampler": lambda: (DataLoader(Draws(), batch_sampler=(s := Batches(Rotating(), 4, False))), s),
    "within one": lambda: (DataLoader(Draws(), batch_sampler=BatchSampler(s := Rotating(), 4, False)), s),
    "iterable dataset": lambda: (DataLoader(s := Told(), 4), s),
}


def epochs_of(kind, count=5):
    batches = seed_loader(KINDS[kind]()[0], 1)
    return [rows_of(batches) for _ in range(count)]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_any_series_of_epochs_is_followed(kind, seed):
    rng, expected, (plain, told) = random.Random(seed), epochs_of(kind), KINDS[kind]()
    assert all_distinct(map(tuple, expected))
    batches = seed_loader(plain, 1)
    for epoch, _ in itertools.groupby(rng.choices(range(4), k=10)):
        if rng.random() < 0.3:
            next(iter(batches))
        told.set_epoch(epoch=epoch)
        assert rows_of(batches) == expected[epoch]
    assert rows_of(batches) == expected[epoch + 1]


@pytest.mark.parametrize("number", [np.int64, torch.tensor])
def test_an_epoch_may_be_any_kind_of_integer(number):
    batches = seed_loader(KINDS["torch's"]()[0], 1)
    batches.sampler.set_epoch(number(3))
    assert rows_of(batches) == epochs_of("torch's")[3]


@pytest.mark.parametrize(("passes", "is_warned"), [(2, False), (3, True)])
def test_a_loop_that_gives_every_pass_one_number_gets_a_warning(passes, is_warned):
    batches, first = seed_loader(KINDS["own"]()[0], 1), epochs_of("own")[0]
    with seed_warnings() as said:
        for _ in range(passes):
            batches.sampler.set_epoch(0)
            assert rows_of(batches) == first
    assert ["Give each pass its own number" in text for text in said] == [True] * is_warned


def test_saving_a_state_does_not_move_a_running_pass():
    batches = seed_loader(KINDS["torch's"]()[0], 1)
    rest = iter(batches)
    first = rows_of([next(rest)])
    batches.sampler.set_epoch(2)
    assert (batches.state_dict()["epoch"], batches.state_dict()["batches"]) == (0, 1)
    assert [first + rows_of(rest), rows_of(batches)] == epochs_of("torch's")[0:3:2]


def test_an_endless_generator_that_is_advanced_within_a_seeded_step():
    def endless(batches):
        for epoch in itertools.count(2):
            batches.sampler.set_epoch(epoch)
            yield from batches

    source, found = endless(seed_loader(KINDS["own"]()[0], 1)), []
    for step in range(6):
        with seed_step(1, epoch=0, step=step):
            found += rows_of([next(source)])
    assert found == epochs_of("own")[2] + epochs_of("own")[3]


def test_a_call_before_seeding_and_a_sampler_that_two_loaders_share():
    (plain, sampler), expected = KINDS["torch's"](), epochs_of("torch's")
    sampler.set_epoch(2)
    first, second = seed_loader(plain, 1), seed_loader(plain, 1)
    assert rows_of(first) == rows_of(second) == expected[2]
    first.sampler.set_epoch(4)
    assert rows_of(first) == rows_of(second) == expected[4]


def test_our_own_calls_are_not_taken_for_the_users():
    plain, _ = KINDS["own"]()
    first = seed_loader(plain, 1)
    epochs = [rows_of(first) for _ in range(3)]
    assert rows_of(seed_loader(plain, 1)) == epochs[0]


def test_a_datamodules_loader_follows_too():
    os.environ["PL_GLOBAL_SEED"] = "1"
    batches = data(True, train=lambda: KINDS["own"]()[0]).train_dataloader()
    batches.sampler.set_epoch(3)
    assert rows_of(batches) == epochs_of("own")[3]


def test_copies_have_their_own_sampler_and_go_on():
    (plain, sampler), expected = KINDS["torch's"](), epochs_of("torch's", 7)
    batches = seed_loader(plain, 1)
    sampler.set_epoch(2)
    rows_of(batches)
    assert b"lightning_seeds" not in pickle.dumps(sampler)
    for again in (pickle.loads(pickle.dumps(batches)), copy.deepcopy(batches)):
        assert rows_of(again) == expected[3]
        again.sampler.set_epoch(6)
        assert rows_of(again) == expected[6] and sampler.epoch == 2


@pytest.mark.parametrize(("done", "start"), [(1, 1), (3, 1), (3, 2)])
def test_a_loaded_position_is_kept(done, start):
    expected, (plain, sampler) = epochs_of("own"), KINDS["own"]()
    batches = seed_loader(plain, 1)
    sampler.set_epoch(1)
    list(zip(range(done), batches, strict=False))
    plain, sampler = KINDS["own"]()
    (resumed := seed_loader(plain, 1)).load_state_dict(batches.state_dict())
    found = [found for epoch in range(start, 4) for found in sampler.set_epoch(epoch) or rows_of(resumed)]
    assert found == expected[1][4 * done :] + expected[2] + expected[3]


def test_an_epoch_that_would_lose_the_rest_of_a_loaded_one_gets_a_warning():
    next(iter(batches := seed_loader(KINDS["own"]()[0], 1)))
    (resumed := seed_loader(KINDS["own"]()[0], 1)).load_state_dict(batches.state_dict())
    resumed.sampler.set_epoch(1)
    with pytest.warns(
        SeedWarning, match=r"set_epoch\(1\) was called, but the loaded state is from within epoch 0"
    ):
        assert rows_of(resumed) == epochs_of("own")[0][4:]


def launched():
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return fabric


def weighted():
    return DataLoader(Draws(), 2, sampler=WeightedRandomSampler(range(1, 13), 12))


LOADERS = {
    "shuffled": loader(12, 2),
    "weighted": weighted,
    "batch sampler": lambda: DataLoader(Draws(), batch_sampler=Batches(Rotating(), 2, False)),
    "own DistributedSampler": lambda: DataLoader(
        Draws(), 2, sampler=DistributedSampler(range(12), 2, int(os.environ["LOCAL_RANK"]))
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_fabrics_default_gives_a_trainers_batches_and_resumes(kind):
    def job():
        early, fabric = [seed_loader(LOADERS[kind](), 1) for _ in range(2)], launched()

        def loop(seeded, state=None, calls_set_epoch=True):
            wrapped, found, states = fabric.setup_dataloaders(seeded), [], []
            if state:
                seeded.load_state_dict(state)
            for epoch in range(seeded.state_dict()["epoch"], 4):
                if calls_set_epoch:
                    seeded.set_epoch(epoch)
                for batch in wrapped:
                    found += rows_of([batch])
                    states.append(seeded.state_dict())
            return found, states

        whole, states = loop(seed_loader(LOADERS[kind](), 1))
        assert loop(early[0])[0] == whole
        assert loop(seed_loader(LOADERS[kind](), 1), states[3])[0] == whole[8:]
        assert loop(early[1], states[3], calls_set_epoch=False)[0] == whole[8:]
        return whole

    assert on_ranks(2, job) == [run.rows() for run in ddp(2, LOADERS[kind], max_epochs=4)]


def test_a_look_at_a_batch_before_a_resume_under_fabric():
    def job():
        fabric, first = launched(), seed_loader(loader(12, 2)(), 1)
        first.set_epoch(2)
        next(rest := iter(first))
        state, seeded = first.state_dict(), seed_loader(loader(12, 2)(), 1)
        wrapped = fabric.setup_dataloaders(seeded)
        next(iter(wrapped))
        seeded.load_state_dict(state)
        assert [rows_of(wrapped) for _ in range(3)] == [rows_of(rest), rows_of(first), rows_of(first)]
        wrapped.sampler.set_epoch(0)
        return len(wrapped), len(wrapped.sampler)

    assert on_ranks(2, job) == [(3, 6)] * 2


def test_a_loader_that_was_seeded_before_the_launch():
    def job():
        makers = {"train": loader(12, 2), "iterable": lambda: DataLoader(Told(), 2)}
        early = {name: seed_loader(make(), 1) for name, make in makers.items()}
        val, meant = seed_loader(loader()(), 1, stage="val"), seed_loader(loader()(), 1, rank=0, world_size=1)
        fabric = launched()
        with seed_warnings() as said:
            for name, make in makers.items():
                wrapped = fabric.setup_dataloaders(early[name], use_distributed_sampler=False)
                assert rows_of(wrapped) == rows_of(seed_loader(make(), 1))
            assert len(rows_of(val)) == len(rows_of(meant)) == 12
        return said

    said = on_ranks(2, job)[0]
    assert ["serves one rank of 2" in text for text in said] == [True, True, False]
    assert all("Call it after fabric.launch()" in text for text in said)


def test_seeding_what_fabric_has_wrapped_is_refused_with_the_right_call():
    with pytest.raises(SeedError, match=r"fabric.setup_dataloaders\(seed_loader\(loader, seed\)\)"):
        seed_loader(Fabric(accelerator="cpu").setup_dataloaders(loader()()), 1)


class NoisyOptimizer(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        for weight in self.param_groups[0]["params"]:
            weight.data += torch.randn_like(weight) / 100
        return loss


class Net(Model):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch

    on_after_batch_transfer = on_before_batch_transfer

    def forward(self, batch):
        own = torch.rand((), generator=self.generator).item()
        self.seen.append((own, random.random(), current_seeds().seed(), current_seeds("shared").seed()))
        return nn.functional.dropout(self.layer(batch[:, 1:5].float())).square().mean()

    def training_step(self, batch, batch_idx):
        return self(batch)

    def configure_optimizers(self):
        return NoisyOptimizer(self.parameters(), 0.1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_seed_step_gives_a_fabric_loop_the_draws_and_the_weights_of_a_trainer(ranks):
    def job():
        fabric = launched() if ranks > 1 else Fabric(accelerator="cpu")
        fabric.seed_everything(1)
        net = Net()
        torch.optim.SGD(net.parameters())  # From now on, the base class's `step` calls the hooks too.
        model, optimizer = fabric.setup(net, net.configure_optimizers())
        batches = fabric.setup_dataloaders(seed_loader(loader(12, 2)(), 1))
        for epoch in range(2):
            for step, batch in enumerate(batches):
                with seed_step(1, epoch=epoch, step=step, model=model):
                    optimizer.zero_grad()
                    fabric.backward(model(batch))
                    optimizer.step()
        return net.seen, [weight.tolist() for weight in net.parameters()]

    found = on_ranks(ranks, job)
    assert found == [(run.seen, run.weights) for run in ddp(ranks, loader(12, 2), model=Net)]
    assert found[0][1] == found[-1][1]
    assert all_distinct(value for seen, _ in found for drawn in seen for value in drawn[:3])


@pytest.mark.parametrize("is_keyword", [False, True])
def test_an_optimizers_closure_draws_for_its_rank_and_the_update_for_all(is_keyword):
    def drawn():
        launched()
        weight, seen = nn.Parameter(torch.zeros(4)), []
        optimizer = NoisyOptimizer([weight], 0.1)

        def closure():
            seen.append(torch.rand(()).item())

        with seed_step(1, epoch=np.int64(0), step=0):
            optimizer.step(closure=closure) if is_keyword else optimizer.step(closure)
        return seen, weight.tolist()

    (first, first_weights), (second, second_weights) = on_ranks(2, drawn)
    assert all_distinct(first + second) and first_weights == second_weights != [0] * 4


def test_seed_step_with_no_model_for_a_given_rank_and_around_a_compiled_model():
    def drawn(**options):
        with seed_step("1", epoch=1, step=2, **options):
            return torch.rand((), dtype=torch.float64).item(), torch.rand((), generator=net.generator).item()

    net, before = Model(), torch.get_rng_state()
    first_of_step = fit().steps()[5].draws[2]
    torch.set_rng_state(before)
    assert drawn()[0] == first_of_step != drawn(rank=1)[0]
    assert drawn(model=net) == drawn(model=torch.compile(net, backend="eager"))
    assert torch.equal(torch.get_rng_state(), before)


def test_seed_step_seeds_every_gpu_as_a_trainer_seeds_its_own(monkeypatch):
    card = start_cuda(monkeypatch)
    before = card.get_state()
    with seed_step(7, epoch=1, step=2):
        assert card.initial_seed() == step_seed(7, "model.global.device", 32, 1, 0, 2)
    assert torch.equal(card.get_state(), before)


@pytest.mark.parametrize("bad", [{"seed": -1}, {"epoch": -1}, {"step": 1.5}, {"step": None}, {"rank": -1}])
def test_seed_step_refuses_bad_numbers(bad):
    with (
        pytest.raises(SeedError, match="Pass a whole number"),
        seed_step(**{"seed": 1, "epoch": 0, "step": 0, **bad}),
    ):
        pass
