import pytest

from lightning_seeds import SeedError, TraceCallback, replay
from tests.kit import data, ddp, fit, warned
from tests.streams.kit import SHARED, Rows, noisy_collate, noted, saving, stream

PAIR = SHARED | {"logical_ranks": 2, "logical_workers": 2}


def rows(batches):
    return [list(map(tuple, batch.data.tolist())) for batch in batches]


def test_one_logical_worker_is_read():
    run = fit(stream(3), plugin=SHARED, callbacks=[*saving(40), TraceCallback("trace")])
    source = data(train=stream(0, log="rows"))
    assert rows(replay(source, checkpoint="40.ckpt", step=37)) == [run.steps()[37].rows]
    assert len(noted("rows")) == 10
    assert rows(replay(data(train=stream(3, log="rows")), trace="trace", step=37)) == [run.steps()[37].rows]
    assert len(noted("rows")) <= 12


@pytest.mark.parametrize("source", [{"checkpoint": "3.ckpt"}, {"checkpoint": "12.ckpt"}, {"trace": "trace"}])
def test_each_step_of_unequal_shards_on_logical_ranks(source):
    train = stream(lengths=[14, 3, 0, 9], collate_fn=noisy_collate)
    options = {"accumulate_grad_batches": 2, "max_epochs": 3}
    runs, _ = warned(2, train, plugin=PAIR, callbacks=[*saving(3), TraceCallback("trace")], **options)
    for rank, run in enumerate(runs):
        again = [rows(replay(data(train=train), step=step, rank=rank, **source)) for step in range(12)]
        assert [batch for step in again for batch in step] == [step.rows for step in run.steps()]
    with pytest.raises(SeedError, match=r"out of range|not in the trace"):
        replay(data(train=train), step=12, **source)


@pytest.mark.parametrize("limit", [None, 5])
def test_from_the_seed_alone(limit):
    train = stream(2, lengths=[11, 4])
    run = fit(train, plugin=SHARED, limit_train_batches=limit)
    for step in (0, 4, 7, 9):
        [batch] = replay(data(train=train), seed=1, step=step, limit_train_batches=limit, **SHARED)
        assert (batch.epoch, *rows([batch])) == (run.steps()[step].epoch, run.steps()[step].rows)


def test_real_ranks_are_refused():
    ddp(2, stream(), plugin=SHARED, callbacks=saving(3), max_steps=3)
    with pytest.raises(SeedError, match="its own sharding"):
        replay(data(train=stream()), checkpoint="3.ckpt", step=1)


def test_a_dataset_that_remembers_its_passes_is_refused_after_the_first():
    class Remembering(Rows):
        def own(self):
            self.size -= 2
            return super().own()

    run = fit(train := stream(cls=Remembering), plugin=SHARED, callbacks=saving(30))
    assert rows(replay(data(train=train), checkpoint="30.ckpt", step=3)) == [run.steps()[3].rows]
    with pytest.raises(SeedError, match="after its first epoch"):
        replay(data(train=train), checkpoint="30.ckpt", step=28)
