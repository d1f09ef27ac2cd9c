"""What a checkpoint holds, and which are refused."""

import lightning.pytorch as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Sampler, Subset

from lightning_seeds import SeedError, SeedWarning
from tests.data import Draws, StatefulStream, Stream, row
from tests.kit import Model, assert_continues, data, ddp, fit, loader, on_ranks, seed_warnings, trainer
from tests.plugin.test_resume import SHARED, SaveEverywhere, stream

KEY = "lightning_seeds.SeedCallback"
MIDDLE, END = "all/02-batch_end.ckpt", "all/03-epoch_end.ckpt"


@pytest.fixture
def whole():
    return fit(callbacks=[SaveEverywhere()])


def test_the_state_is_plain_and_equal_on_all_ranks():
    class Look(SaveEverywhere):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            module.hooks.append(checkpoint["callbacks"][KEY])

    a, b = ddp(2, lambda: [loader()(), stream(StatefulStream, 24)()], plugin=SHARED, callbacks=[Look()])
    ours = [[hook for hook in run.hooks if isinstance(hook, dict)] for run in (a, b)]
    assert ours[0] == ours[1] and torch.load(MIDDLE, weights_only=True)["callbacks"][KEY] == ours[0][2]


def test_our_checkpoint_opens_without_the_plugin(whole):
    assert len(fit(plugin=False, ckpt=MIDDLE).steps(epoch=1)) == 3


def test_a_checkpoint_made_without_the_plugin_resumes_with_a_warning():
    fit(plugin=False, callbacks=[SaveEverywhere()])
    for path in (MIDDLE, END):
        with pytest.warns(SeedWarning, match="without SeedCallback"):
            run = fit(ckpt=path)
        assert run.steps() == fit().steps()[-len(run.steps()) :] and len(run.steps(epoch=1)) == 3


def test_the_mixin_alone_follows_the_epoch_and_warns_within_one():
    options = {"train": loader(num_workers=2), "plugin": False, "mixin": True}
    whole = fit(callbacks=[SaveEverywhere()], **options)
    assert fit(ckpt=END, **options).rows() == whole.rows(epoch=1)
    with pytest.warns(SeedWarning, match="Add SeedCallback"):
        fit(ckpt=MIDDLE, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(version=3), "newer lightning-seeds"),
        (lambda s: s.update(stream_version=2), "newer lightning-seeds"),
        (lambda s: s.pop("epoch"), "damaged: 'epoch' is missing"),
        (lambda s: s.update(batches=-1), "damaged: 'batches' is -1"),
        (lambda s: s.update(pending="x"), "damaged: 'pending'"),
        (lambda s: s.update(loaders={"0": None}), "damaged: 'length'"),
        (lambda s: s["schedule"].pop("accumulate"), "damaged: 'accumulate'"),
    ],
)
def test_a_newer_or_damaged_state_is_refused(whole, change, message):
    checkpoint = torch.load(MIDDLE, weights_only=True)
    change(checkpoint["callbacks"][KEY])
    torch.save(checkpoint, "changed.ckpt")
    with pytest.raises(SeedError, match=message):
        fit(ckpt="changed.ckpt")


CHANGES = [
    ({"seed": 2}, r"seed_everything\(1\)"),
    ({"plugin": {"streams": {"order": 3}}}, r"streams=\{\}"),
    ({"train": loader(16)}, "had length 12 and now has 16"),
    ({"train": lambda: DataLoader(Subset(Draws(20), range(12)), 4)}, "another split"),
    ({"train": loader(12, 2)}, "global batch size.*was 4.*epoch-end checkpoint"),
    ({"train": loader(shuffle=False)}, "shuffle setting"),
    ({"train": lambda: {"a": loader()()}}, "same loaders"),
]


@pytest.mark.parametrize(("change", "message"), CHANGES)
def test_a_change_is_refused_unless_it_is_allowed(whole, change, message):
    with pytest.raises(SeedError, match=f"{message}.*strict_resume=False"):
        fit(ckpt=MIDDLE, **change)
    with pytest.warns(SeedWarning, match="a new run"):
        run = fit(ckpt=MIDDLE, **{**change, "plugin": {**change.get("plugin", {}), "strict_resume": False}})
    assert run.rows() == fit(**change).rows()


def test_a_refusal_reaches_all_ranks():
    ddp(2, loader(12, 2), callbacks=[SaveEverywhere()], use_distributed_sampler=False)
    errors = on_ranks(2, lambda: fit(loader(14, 2), ckpt=MIDDLE, use_distributed_sampler=False), errors=True)
    assert all(isinstance(error, SeedError) and "length 12" in str(error) for error in errors)


def test_another_scope_is_warned_about(whole):
    with pytest.warns(SeedWarning, match=r"scopes=\{\}"):
        fit(ckpt=MIDDLE, plugin={"scopes": {"*": "worker"}})


@pytest.mark.parametrize("stage", ["validate", "test"])
def test_evaluating_under_another_seed_warns(whole, stage):
    with pytest.warns(SeedWarning, match=r"seed_everything\(1\)"):
        getattr(trainer({"seed": 2}), stage)(Model(), loader(shuffle=False)(), ckpt_path=END, verbose=False)


def test_a_stream_is_refused_at_another_world_size_within_an_epoch_only():
    fit(stream(Stream, 12, num_workers=2), plugin=SHARED, callbacks=[SaveEverywhere()])
    errors = on_ranks(
        2, lambda: fit(stream(Stream, 12, num_workers=2), plugin=SHARED, ckpt=MIDDLE), errors=True
    )
    assert all("world size" in str(error) for error in errors)
    assert sorted(fit(stream(Stream, 12), plugin=SHARED, ckpt="all/04-epoch_end.ckpt").indices()) == list(
        range(12)
    )


class ArrayState(StatefulStream):
    def state_dict(self):
        return {"position": np.int64(self.position)}


class ForgetfulState(StatefulStream):
    """Its state leaves out a generator that it draws from for each row."""

    def __iter__(self):
        for sample in super().__iter__():
            sample[1] = self.rng.random()
            yield sample


@pytest.mark.parametrize(("cls", "message"), [(ArrayState, "weights_only"), (ForgetfulState, "same place")])
def test_a_state_that_will_not_do_gives_way_to_replay(cls, message):
    with seed_warnings() as said:
        whole = fit(stream(cls), plugin=SHARED, callbacks=[SaveEverywhere()])
        assert_continues(whole, fit(stream(cls), plugin=SHARED, ckpt="all/03-batch_end.ckpt"), 3)
    assert len(said) == 1 and message in said[0]


class Outside(Sampler):
    """Its order depends on something that no checkpoint holds."""

    turn = 0

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(np.roll(np.arange(12), Outside.turn).tolist())


class OutsideStream(IterableDataset):
    def __iter__(self):
        return (row(index, [0] * 7) for index in Outside())


@pytest.mark.parametrize(
    "train", [lambda: DataLoader(Draws(), 4, sampler=Outside()), lambda: DataLoader(OutsideStream(), 4)]
)
def test_an_order_that_is_not_the_same_after_the_resume_is_caught(train):
    fit(train, callbacks=[SaveEverywhere()])
    Outside.turn += 1
    with pytest.warns(SeedWarning, match="another order"):
        fit(train, ckpt="all/04-batch_end.ckpt")


def test_a_checkpoint_after_test_still_holds_the_position_of_fit(whole):
    L.seed_everything(1)
    model, host = Model(), trainer(max_steps=2)
    source = data(train=loader(), test=loader(shuffle=False))
    host.fit(model, datamodule=source)
    host.test(model, datamodule=source, verbose=False)
    host.save_checkpoint("late.ckpt")
    assert_continues(whole, fit(ckpt="late.ckpt"), 2)
