"""A resume tests that its data continues the checkpoint's."""

import copy
import dataclasses
import functools
import os
import random
from pathlib import Path

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from lightning_seeds import SeedError, SeedWarning, seed_loader
from tests.data import Draws, Mosaic, StatefulStream, row, rows_of
from tests.kit import Model, assert_continues, ddp, fit, loader, rank, seed_warnings, warned
from tests.plugin.test_resume import SHARED, SaveEverywhere, failures_from_every_checkpoint, stream

KEY = "lightning_seeds.SeedCallback"
DIFFERS = "came out differently"


class Blending:
    """A collate function that adds the sum of all earlier batches."""

    total = 0

    def __call__(self, rows):
        batch = default_collate(rows)
        batch[:, 1] += self.total
        self.total += batch[0, 0].item() + 1
        return batch


class Numbering(DataLoader):
    """Counts its batches on itself."""

    count = 0

    def __iter__(self):
        for batch in super().__iter__():
            self.count += 1
            batch[:, 1] += self.count
            yield batch


REMEMBERING = {
    "dataset": lambda **options: DataLoader(Mosaic(), 3, shuffle=True, **options),
    "collate function": lambda **options: DataLoader(Draws(), 3, collate_fn=Blending(), **options),
    "loader": lambda **options: Numbering(Draws(), 3, **options),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@pytest.mark.parametrize("kind", REMEMBERING)
def test_data_that_remembers_is_exact_or_says_so_once(kind, options):
    train, warnings = functools.partial(REMEMBERING[kind], **options), 0
    whole = fit(train, callbacks=[SaveEverywhere()])
    for name in (
        "01-batch_end",
        "02-batch_end",
        "03-batch_end",
        "04-batch_end",
        "04-epoch_end",
        "06-batch_end",
    ):
        with seed_warnings() as said:
            resumed = fit(train, ckpt=f"all/{name}.ckpt")
        assert len(said) == 1 or (not said and resumed.steps() == whole.steps()[int(name[:2]) :]), name
        warnings += sum(DIFFERS in text and "remembers" in text for text in said)
    assert warnings


def test_the_warning_comes_under_another_layout_too():
    ddp(2, lambda: DataLoader(Mosaic(), 2, True), callbacks=[SaveEverywhere()])
    with pytest.warns(SeedWarning, match=DIFFERS):
        fit(lambda: DataLoader(Mosaic(), 4, True), ckpt="all/02-batch_end.ckpt")


def test_a_difference_on_another_rank_is_heard():
    def train():
        return DataLoader((Mosaic if rank() else Draws)(offset=100 * rank()), 3)

    ddp(2, train, callbacks=[SaveEverywhere()], use_distributed_sampler=False)
    _, said = warned(2, train, ckpt="all/02-batch_end.ckpt", use_distributed_sampler=False)
    assert len(said) == 1 and DIFFERS in said[0]


@pytest.mark.parametrize("done", [2, 4])
def test_seed_loader_verifies_too(done):
    first, second = (seed_loader(REMEMBERING["dataset"](), 1) for _ in "ab")
    for number, _ in enumerate(first, 1):
        if number == done < 4:
            break
    with pytest.warns(SeedWarning, match=DIFFERS):
        second.load_state_dict(first.state_dict())
        rows_of(second)


def test_other_data_is_noticed():
    fit(callbacks=[SaveEverywhere()])
    with pytest.warns(SeedWarning, match=DIFFERS):
        fit(lambda: DataLoader(Draws(offset=1), 4, shuffle=True), ckpt="all/02-batch_end.ckpt")


def test_a_batch_that_a_step_changes_in_place_is_no_cause():
    class Overwriting(Model):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return super().on_after_batch_transfer(batch.mul_(2), dataloader_idx)

    assert failures_from_every_checkpoint(pattern="*_end.ckpt", model=Overwriting) == [[]]


@dataclasses.dataclass
class Late:
    field: int = dataclasses.field(init=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(50, 50, dtype=torch.uint16),
        lambda: torch.zeros(50, 50, dtype=torch.uint16).T,
        lambda: np.array([(1, f"{random.random()}")], dtype=[("a", int), ("b", object)]),
        lambda: dict(sorted({"a": 1, "b": 2}.items(), reverse=os.path.exists("state"))),
        Late,
    ],
    ids=["uint16", "transposed", "records", "keys in another order", "an unset field"],
)
def test_an_unusual_batch_is_no_cause(make):
    first, second = (seed_loader(DataLoader(range(4), collate_fn=lambda rows: make()), 1) for _ in "ab")
    next(iter(first))
    Path("state").touch()
    second.load_state_dict(first.state_dict())
    assert len(list(second)) == 3


def test_persistent_workers_that_never_saw_a_hooks_change_are_noticed():
    class Shifting(Model):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.offset = self.current_epoch

    options = {"train": loader(num_workers=1, persistent_workers=True), "model": Shifting}
    fit(callbacks=[SaveEverywhere()], **options)
    with pytest.warns(SeedWarning, match=DIFFERS):
        fit(ckpt="all/03-epoch_end.ckpt", **options)


def test_rounding_is_no_cause():
    def train(last_bit):
        def collate(rows):
            batch = default_collate(rows).float()
            return batch.nextafter(batch + 1) if last_bit else batch

        return loader(collate_fn=collate)

    fit(train(False), callbacks=[SaveEverywhere()])
    assert len(fit(train(True), ckpt="all/02-batch_end.ckpt").steps()) == 4


def test_a_dataset_that_a_hook_sets_up_for_each_epoch_is_no_cause():
    class Shifting(Model):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.offset = 10 * (self.current_epoch + 1)

    assert failures_from_every_checkpoint(model=Shifting, max_epochs=3) == [[]]


def test_memory_that_the_datamodule_saves_is_left_as_it_was():
    class Saving(L.LightningDataModule):
        def __init__(self):
            super().__init__()
            self.dataset = Mosaic()

        def train_dataloader(self):
            return DataLoader(self.dataset, 4, shuffle=True)

        def state_dict(self):
            return {"loaded": list(self.dataset.loaded)}

        def load_state_dict(self, state):
            self.dataset.loaded = list(state["loaded"])

    assert failures_from_every_checkpoint(datamodule=Saving) == [[]]


class ReadsAhead(IterableDataset):
    """Its state counts the rows read, and leaves out the one that it holds back."""

    position = start = 0

    def __iter__(self):
        self.position, self.start, held = self.start, 0, -1
        while self.position < 12:
            self.position += 1
            sample, held = row(held, [0] * 7), self.position
            yield sample

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = self.start = state["position"]


def test_an_iterable_whose_state_leaves_out_a_buffer_is_read_again():
    whole = fit(lambda: DataLoader(ReadsAhead(), 1), callbacks=[SaveEverywhere()], max_epochs=1)
    with pytest.warns(SeedWarning, match="buffered"):
        assert_continues(
            whole, fit(lambda: DataLoader(ReadsAhead(), 1), ckpt="all/05-batch_end.ckpt", max_epochs=1), 5
        )


class Megatron:
    """Takes its epoch and its place from a count of consumed samples, which it moves on."""

    def __init__(self, consumed):
        self.consumed = consumed

    def __len__(self):
        return 6

    def __iter__(self):
        epoch, place = divmod(self.consumed, 12)
        order = torch.randperm(12, generator=torch.Generator().manual_seed(epoch)).tolist()
        for first in range(place, 12, 2):
            self.consumed += 2
            yield order[first : first + 2]


class FromTrainer:
    """Holds no count of its own."""

    def __init__(self, host):
        self.done = lambda: host.global_step % 6

    def __len__(self):
        return 6

    def __iter__(self):
        return ([2 * step, 2 * step + 1] for step in range(self.done(), 6))


def self_resuming(make, **options):
    class Data(L.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(Draws(), batch_sampler=make(self.trainer), **options)

    return Data


@pytest.mark.parametrize(
    "make", [lambda host: Megatron(2 * host.global_step), FromTrainer], ids=["count", "none"]
)
def test_a_sampler_that_resumes_itself_is_not_skipped_twice(make):
    options = {"datamodule": self_resuming(make), "max_epochs": 3}
    assert failures_from_every_checkpoint(pattern="*_end.ckpt", **options) == [[]]
    fit(ckpt="all/08-batch_end.ckpt", callbacks=[SaveEverywhere("again")], **options)
    assert_continues(fit(**options), fit(ckpt="again/10-batch_end.ckpt", **options), 10)


@pytest.mark.parametrize(("period", "message"), [(12, "of this epoch too"), (4, "more than once")])
def test_what_a_self_resumed_sampler_cannot_keep_is_warned_about(period, message):
    class Advanced(Megatron):
        def __iter__(self):
            return ([first % period, first % period + 1] for first in range(self.consumed, 12, 2))

    options = {
        "datamodule": self_resuming(lambda host: Advanced(2 * host.global_step)),
        "max_epochs": period // 4,
    }
    fit(callbacks=[SaveEverywhere()], **options)
    with pytest.warns(SeedWarning, match=message):
        fit(ckpt="all/01-batch_end.ckpt", **options)


def test_a_sampler_whose_length_shrinks_as_well_is_refused():
    class Rest(FromTrainer):
        def __len__(self):
            return 6 - self.done()

    fit(datamodule=self_resuming(Rest), callbacks=[SaveEverywhere()], max_epochs=1)
    with pytest.raises(SeedError, match="count the whole epoch"):
        fit(datamodule=self_resuming(Rest), ckpt="all/02-batch_end.ckpt")


def entries(value):
    """Each dict at any depth, with each of its keys."""
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    yield from ((value, key) for key in (list(value) if isinstance(value, dict) else ()))
    for member in members:
        yield from entries(member)


@pytest.mark.parametrize(
    "damage", [dict.pop, lambda holder, key: holder.update({key: 1})], ids=["missing", "other"]
)
def test_any_damage_to_an_iterables_cursor_is_refused(damage):
    fit(stream(StatefulStream), plugin=SHARED, callbacks=[SaveEverywhere()])
    saved = torch.load("all/03-batch_end.ckpt", weights_only=True)

    def cursor(checkpoint):
        return checkpoint["callbacks"][KEY]["loaders"]["0"]["own_places"]["0"]["mark"]

    count = len(list(entries(cursor(saved))))
    assert count >= 6
    for number in range(count):
        checkpoint = copy.deepcopy(saved)
        damage(*list(entries(cursor(checkpoint)))[number])
        torch.save(checkpoint, "damaged.ckpt")
        with pytest.raises(SeedError, match="damaged"):
            fit(stream(StatefulStream), plugin=SHARED, ckpt="damaged.ckpt")


def test_damage_to_a_released_cursor_is_refused_too():
    fit(stream(StatefulStream), plugin=SHARED, callbacks=[SaveEverywhere()])
    checkpoint = torch.load("all/03-batch_end.ckpt", weights_only=True)
    place = checkpoint["callbacks"][KEY]["loaders"]["0"]["own_places"]["0"]
    del place["seal"], place["mark"]["bookmarks"][0]["state"]["position"]
    torch.save(checkpoint, "damaged.ckpt")
    with pytest.raises(SeedError, match=r"damaged.*KeyError"):
        fit(stream(StatefulStream), plugin=SHARED, ckpt="damaged.ckpt")


class SaveAlone(L.Callback):
    def on_train_batch_end(self, host, *args):
        if host.global_step == 2 and host.is_global_zero:
            host.save_checkpoint("alone.ckpt")
        elif host.global_step == 2:
            host.strategy.barrier()  # the one that save_checkpoint ends with


@pytest.mark.slow
def test_saving_on_one_rank_alone_does_not_hang_and_resumes():
    assert ddp(2, loader(12, 2), plugin=False, callbacks=[SaveAlone()])
    options = {"train": stream(StatefulStream, 24), "plugin": SHARED}
    whole = ddp(2, callbacks=[SaveAlone()], **options)
    for ours, resumed in zip(whole, ddp(2, ckpt="alone.ckpt", **options), strict=True):
        assert_continues(ours, resumed, 2)


def test_a_cursor_above_the_stores_limit_is_gathered():
    class Large(StatefulStream):
        def state_dict(self):
            return {**super().state_dict(), "buffer": torch.zeros(2_500_000)}

    ddp(
        2, stream(Large, 24), plugin=SHARED, max_epochs=1, limit_train_batches=3, callbacks=[SaveEverywhere()]
    )
    places = torch.load("all/03-batch_end.ckpt", weights_only=True)["callbacks"][KEY]["loaders"]["0"][
        "own_places"
    ]
    assert [len(place["tail"]["mark"]["bookmarks"][0]["state"]["buffer"]) for place in places.values()] == [
        2_500_000
    ] * 2
