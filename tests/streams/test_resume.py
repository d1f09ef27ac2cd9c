"""A resume within an epoch with another `num_workers`, and what it costs."""

import functools
import itertools
import pickle
import shutil

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_seeds import SeedError, SeedWarning, seed_loader
from tests.data import StatefulStream
from tests.kit import ROOT, assert_continues, ddp, fit
from tests.streams.kit import SHARED, Rows, StatefulRows, noisy_collate, noted, saving, stream


@pytest.mark.parametrize(("before", "after"), [(3, 0), (3, 2), (2, 5), (0, 2), (1, 0)])
@pytest.mark.parametrize("cls", [Rows, StatefulRows])
def test_the_saved_count_holds_for_the_rest_of_the_run(cls, before, after):
    def run(workers, **options):
        return fit(
            stream(workers, 4, cls), stream(workers, 4, cls, 12), plugin=SHARED, max_epochs=3, **options
        )

    whole = run(before, callbacks=saving(5))
    assert_continues(whole, run(after, ckpt="5.ckpt", callbacks=saving(12)), 5)
    assert_continues(whole, run(after, ckpt="24.ckpt"), 24)  # which that resume saved at an epoch's end


def test_between_epochs_the_new_count_holds():
    fit(stream(3, 4), plugin=SHARED, callbacks=saving(12))
    resumed = fit(stream(2, 4), plugin=SHARED, ckpt="12.ckpt")
    assert resumed.rows() == fit(stream(2, 4), plugin=SHARED).rows(epoch=1)


def test_loaders_that_are_reloaded_inherit_it():
    options = {"plugin": SHARED, "reload_dataloaders_every_n_epochs": 1}
    whole = fit(stream(3), callbacks=saving(5), **options)
    assert_continues(whole, fit(stream(0), ckpt="5.ckpt", **options), 5)


def test_another_logical_count_is_refused_within_an_epoch():
    fit(stream(2), plugin=SHARED, callbacks=saving(5))
    with pytest.raises(SeedError, match="worker count of the train loader was 2"):
        fit(stream(2), plugin=SHARED | {"logical_workers": 3}, ckpt="5.ckpt")


def test_real_ranks_that_read_other_rows_as_logical_ones_get_a_warning():
    ddp(
        2, stream(), plugin={"scopes": {"dataset.rng": "worker"}}, callbacks=saving(6), limit_train_batches=12
    )
    moved = {"scopes": {"dataset.rng": "worker"}, "logical_ranks": 2}
    with pytest.warns(SeedWarning, match="began this epoch in another order"):
        fit(stream(), plugin=moved, ckpt="6.ckpt", limit_train_batches=12)
    assert fit(stream(), plugin=moved, ckpt="12.ckpt", limit_train_batches=12).steps(epoch=1)


class Remembering(Rows):
    passes = 0

    def own(self):
        self.passes += 1
        return super().own() + 100 * self.passes


def test_persistent_workers_stay_so_without_processes():
    whole = fit(stream(2, cls=Remembering, persistent_workers=True), plugin=SHARED, callbacks=saving(5))
    assert_continues(whole, fit(stream(0, cls=Remembering), plugin=SHARED, ckpt="5.ckpt"), 5)


def resumed(make, done, other=None):
    """The rest of the epoch with and without a resume after `done` batches."""
    whole = seed_loader(make(), 1, **SHARED)
    batches = iter(whole)
    assert len(list(itertools.islice(batches, done))) == done
    state, rest = whole.state_dict(), [batch.tolist() for batch in batches]
    noted("rows")
    again = seed_loader((other or make)(), 1, **SHARED)
    again.load_state_dict(state)
    return rest, again


@pytest.mark.parametrize("workers", [0, 2, 3])
@pytest.mark.parametrize("lengths", [[100, 100, 100], [5, 280, 15]])
def test_a_long_fast_forward_ends_at_the_same_batch(lengths, workers):
    make = functools.partial(stream, batch_size=1, lengths=lengths)
    rest, again = resumed(make(3), 290, make(workers))
    assert [batch.tolist() for batch in again] == rest


class Packing:
    """Keeps a row over for the next batch."""

    def __init__(self):
        self.left = []

    def __call__(self, rows):
        self.left += rows
        *batch, last = self.left
        self.left = [last]
        return torch.stack(batch)


def seldom_drawing(rows):
    return noisy_collate(rows) if int(rows[0][0]) % 13 == 0 else torch.stack(rows)


class Numbering:
    def __init__(self):
        self.numbers = itertools.count()

    def __call__(self, rows):
        return torch.stack(rows) + next(self.numbers)


class SeldomCounting(Rows):
    count = 0

    def collate(self, rows):
        self.count += int(rows[0][0]) % 13 == 0
        return torch.stack(rows) + self.count


@pytest.mark.parametrize(
    "collate",
    [lambda: noisy_collate, lambda: seldom_drawing, Packing, Numbering, lambda: SeldomCounting().collate],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_fast_forward_repeats_what_the_collate_function_draws_or_remembers(collate, workers):
    rest, again = resumed(lambda: DataLoader(Rows(400), 2, num_workers=workers, collate_fn=collate()), 150)
    assert [batch.tolist() for batch in again] == rest


def test_a_dataset_with_a_state_reads_little_again():
    make = functools.partial(stream, cls=StatefulRows, size=600, log="rows")
    rest, again = resumed(make(3), 290, make(0))
    assert [batch.tolist() for batch in again] == rest
    assert len(noted("rows")) == 2 * (len(rest) + 3)


def test_an_inherited_count_survives_a_pickle():
    rest, again = resumed(stream(3), 5, stream(0))
    assert [batch.tolist() for batch in pickle.loads(pickle.dumps(again))] == rest


def test_a_checkpoint_of_the_first_release_goes_on_with_more_workers():
    def run(workers, **options):
        return fit(lambda: DataLoader(StatefulStream(14), 3, num_workers=workers), plugin=SHARED, **options)

    shutil.copy(ROOT / "tests" / "fixtures" / "v1_stream.ckpt", "old.ckpt")
    assert run(3, ckpt="old.ckpt").steps() == run(0).steps()[3:]
