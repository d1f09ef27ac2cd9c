"""Iterable datasets under `logical_ranks`."""

import random
import time

import lightning.pytorch as L
import pytest
import torch
from torch.distributed import all_reduce
from torch.utils.data import ChainDataset, DataLoader

from lightning_seeds import SeedError, TraceCallback, diff
from tests.data import row
from tests.kit import Model, Run, data, ddp, fit, loader, on_ranks, rank, seed_warnings, trainer, warned
from tests.streams.kit import (
    SHARED,
    Rows,
    SizedRows,
    StatefulRows,
    everything,
    indices,
    noisy_collate,
    place,
    saving,
    stream,
)

FOUR = SHARED | {"logical_ranks": 4, "logical_workers": 2, "exact_weights": True}
UNEVEN = [30, 1, 0, 0, 7, 12, 4, 4]  # 30 batches of 2


class ByRank(Rows):
    def own(self):
        worker, workers = place()
        ranks = torch.distributed.get_world_size()
        mine = torch.distributed.get_rank() * workers + worker
        return self.rng.permutation(self.size)[mine :: ranks * workers]


def test_the_run_is_that_of_real_ranks_that_shard_by_hand():
    def run(devices, workers, plugin, cls=Rows):
        train = stream(workers, cls=cls, collate_fn=noisy_collate)
        return ddp(devices, train, stream(workers, cls=cls, size=16), plugin=plugin)

    real = run(4, 2, SHARED | {"exact_weights": True}, ByRank)
    for devices, workers in [(1, 0), (1, 3), (2, 1), (4, 0)]:
        runs = run(devices, workers, FOUR)
        assert all(everything(runs, stage) == everything(real, stage) for stage in ("train", "val"))
        assert runs[0].weights == real[0].weights
    assert indices(real) == list(range(48))


def test_without_logical_ranks_each_device_reads_all_rows():
    assert indices(ddp(2, stream(), plugin=SHARED)) == sorted(2 * list(range(48)))


@pytest.mark.parametrize("cls", [Rows, SizedRows])
def test_unequal_shards_leave_less_than_a_step_and_say_so(cls):
    val = stream(cls=cls, lengths=UNEVEN)
    outcomes = [warned(devices, val, val, plugin=FOUR, max_epochs=1) for devices in (1, 2, 4)]
    for runs, said in outcomes:
        assert len(said) == 1 and "rows were left" in said[0]
        assert everything(runs) == everything(outcomes[0][0]) and len(everything(runs)) == 28
        assert len(set(indices(runs))) == len(indices(runs)) == 58 - int(said[0].split(": ")[1].split()[0])
        assert indices(runs, "val") == list(range(58))
        assert everything(runs, "val") == everything(outcomes[0][0], "val")


def test_a_length_that_is_too_short_is_reported():
    class Short(Rows):
        def __len__(self):
            return 32

    _, said = warned(1, stream(cls=Short), plugin=FOUR)
    assert len(said) == 1 and "more than the 4 steps" in said[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_resume_may_change_both_counts(seed):
    rng = random.Random(seed)
    lengths = rng.choice([UNEVEN, [8] * 8, [rng.randrange(4, 14) for _ in range(8)]])
    cls, done = rng.choice([Rows, SizedRows, StatefulRows]), rng.randint(1, 6)
    plugin = FOUR if seed % 2 else SHARED | {"logical_ranks": 4, "exact_weights": True}

    def run(devices, workers, **options):
        train = stream(workers, cls=cls, lengths=lengths)
        runs, said = warned(devices, train, stream(workers, size=9), plugin=plugin, **options)
        assert all("rows were left" in text for text in said)
        return runs

    whole = run(rng.choice([1, 2, 4]), 2, callbacks=saving(done))
    resumed = run(rng.choice([1, 2, 4]), rng.choice([0, 1, 3]), ckpt=f"{done}.ckpt")
    assert everything(resumed) == everything(whole)[4 * done :]
    assert resumed[0].weights == whole[0].weights
    assert everything(resumed, "val", 1) == everything(whole, "val", 1)


def test_a_checkpoint_of_real_ranks_goes_on_once_their_code_is_deleted():
    exact = SHARED | {"exact_weights": True}
    real = ddp(2, stream(2, cls=ByRank), plugin=exact, callbacks=saving(5))
    assert fit(stream(), plugin=exact | {"logical_ranks": 2}, ckpt="5.ckpt").weights == real[0].weights


def test_the_other_way_is_refused_within_an_epoch():
    fit(stream(2), plugin=SHARED | {"logical_ranks": 2}, callbacks=saving(5))
    errors = on_ranks(2, lambda: fit(stream(2), plugin=SHARED, ckpt="5.ckpt"), errors=True)
    assert all("logical_ranks=2" in str(error) for error in errors)


class RankAtStart(Rows):
    def __init__(self, *args):
        super().__init__(*args)
        self.part = rank()

    def row(self, index):
        return row(index + 100 * self.part, [time.time()])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("cls", [ByRank, RankAtStart])
def test_sharding_by_rank_too_is_refused_before_the_first_step(cls, workers):
    def job():
        with pytest.raises(SeedError, match="sharded twice") as error:
            trainer(FOUR).fit(model := Model(), data(train=stream(workers, cls=cls)))
        return str(error.value), model.seen

    L.seed_everything(1, verbose=False)
    for text, seen in on_ranks(2, job):
        assert f"world size in {cls.__name__}" in text and not seen


def test_a_field_that_holds_the_time_is_no_sharding():
    class Stamped(Rows):
        def row(self, index):
            return row(index, [time.time()])

    runs, said = warned(2, stream(cls=Stamped), plugin=FOUR)
    assert indices(runs) == list(range(48)) and len(said) == 1 and "each time that it is read" in said[0]


def test_an_error_on_one_device_is_raised_on_all():
    class Broken(Rows):
        def row(self, index):
            if place()[0] == 3:
                raise OSError("no such shard")
            return super().row(index)

    errors = on_ranks(2, lambda: fit(stream(cls=Broken), plugin=FOUR), errors=True)
    assert all("no such shard" in str(error) for error in errors)


class Normalising(Model):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4, affine=False)


class Gathering(Normalising):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.all_gather(batch.sum())


@pytest.mark.parametrize(
    ("model", "size", "twice"),
    [(Normalising, 5, 0), (Gathering, 5, 1), (Gathering, 3, 1), (Normalising, 1, 1)],
)
def test_evaluation_repeats_a_batch_only_if_a_device_would_wait(model, size, twice):
    runs, said = warned(2, loader(16, 2), stream(0, 1, size=size), model=model, plugin=FOUR, max_epochs=1)
    assert sorted(set(seen := indices(runs, "val"))) == list(range(size))
    assert len(seen) == size + twice and ["counts twice" in text for text in said] == [True] * twice


def test_test_and_predict_lose_no_row():
    def job():
        L.seed_everything(1, verbose=False)
        source = data(test=stream(lengths=UNEVEN), predict=stream(1, lengths=[1] + [0] * 7))
        (host := trainer(FOUR)).test(model := Model(), source, verbose=False)
        host.predict(model, source)
        return Run.of(model)

    runs = on_ranks(2, job)
    assert indices(runs, "test") == list(range(58)) and indices(runs, "predict") == [0]


def test_a_hook_may_peek_on_one_device():
    class Peeking(Model):
        def on_validation_epoch_end(self):
            if self.global_rank == 0:
                next(iter(self.trainer.val_dataloaders)), next(iter(self.trainer.train_dataloader))

    assert ddp(2, stream(), stream(), model=Peeking, plugin=FOUR) == ddp(2, stream(), stream(), plugin=FOUR)


class Scaling(DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch * 2


@pytest.mark.parametrize(
    "train",
    [
        lambda: Scaling(StatefulRows(), 2),
        lambda: {"stream": stream(size=16)(), "table": loader(40, 2)()},
        stream(size=1000),
    ],
    ids=["subclass", "cycled", "cut"],
)
def test_other_kinds_of_loader_follow_and_resume(train):
    options = {"plugin": FOUR, "limit_train_batches": 5, "accumulate_grad_batches": 2}
    whole = ddp(2, train, callbacks=saving(2), **options)
    assert fit(train, **options).weights == whole[0].weights == fit(train, ckpt="2.ckpt", **options).weights


def test_traces_are_equal():
    for devices in (1, 2):
        ddp(devices, stream(devices), plugin=FOUR, callbacks=[TraceCallback(f"on{devices}")])
    assert diff("on1", "on2").equal


PAIR = SHARED | {"logical_ranks": 2}


def evaluated(model, source, call="validate"):
    def job():
        L.seed_everything(1, verbose=False)
        module, stage = model(), {"validate": "val"}.get(call, call)
        with seed_warnings() as said:
            result = getattr(trainer(PAIR), call)(module, data(**{stage: source}))
        return Run.of(module), result, said

    runs, results, said = zip(*on_ranks(2, job), strict=True)
    return runs, results[0], said[0]


def test_a_mean_over_uneven_devices_is_right():
    class Perfect(Model):
        def validation_step(self, batch):
            self.log("accuracy", 1.0, sync_dist=True, batch_size=len(batch))

    assert evaluated(Perfect, stream(size=9))[1] == [{"accuracy": 1.0}]


@pytest.mark.parametrize("call", ["test", "predict"])
def test_evaluation_reads_beyond_a_length_that_is_too_short(call):
    class Short(Rows):
        def __len__(self):
            return 10

    assert indices(evaluated(Model, stream(cls=Short), call)[0], call) == list(range(48))


class SometimesGathering(Model):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        if batch_idx % 2:
            self.all_gather(batch.sum())


class Importing(Model):
    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        all_reduce(batch.sum())


class GatheringPredictions(Model):
    def predict_step(self, batch, batch_idx):
        return self.all_gather(super().predict_step(batch, batch_idx))


class Reading(Model):
    def validation_step(self, dataloader_iter):
        super().validation_step(*next(dataloader_iter)[:2])

    on_before_batch_transfer = on_after_batch_transfer = lambda self, batch, _: batch
    transfer = ()


@pytest.mark.parametrize(
    ("model", "call", "count"),
    [
        (SometimesGathering, "validate", 8),
        (Importing, "validate", 8),
        (GatheringPredictions, "predict", 8),
        (Reading, "validate", 7),
    ],
)
def test_each_way_of_exchanging_is_seen(model, call, count):
    runs, _, said = evaluated(model, stream(0, 1, size=7), call)
    seen = indices(runs, {"validate": "val"}.get(call, call))
    assert (len(seen), len(set(seen)), len(said)) == (count, 7, count - 7)


def test_sharding_by_rank_is_seen_in_a_later_member_and_after_a_reload():
    def chained():
        return DataLoader(ChainDataset([Rows(), ByRank()]), 2)

    def reloaded():
        kinds = iter([Rows, ByRank])
        return fit(lambda: stream(cls=next(kinds))(), plugin=PAIR, reload_dataloaders_every_n_epochs=1)

    plugin = {"logical_ranks": 2, "scopes": {"dataset.datasets[*].rng": "shared"}}
    for job in (lambda: fit(chained, plugin=plugin), reloaded):
        assert all("sharded twice" in str(error) for error in on_ranks(2, job, errors=True))
