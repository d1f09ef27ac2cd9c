"""mosaicml-streaming, in its own environment: it needs older NumPy and transformers."""

import random
import shutil
import tempfile
from pathlib import Path

import pytest
import streaming
import torch

from tests.data import all_distinct, row, values_of
from tests.kit import assert_continues, fit
from tests.plugin.test_resume import SaveEverywhere, failures_from_every_checkpoint

SIZE = 16


class Rows(streaming.StreamingDataset):
    loaded, augments = [], False

    def __getitem__(self, index):
        self.loaded.append(index)
        return row(super().__getitem__(index)["id"], [random.random() if self.augments else 0])


def loader(workers=0, augments=False):
    if not Path("shards").exists():
        with streaming.MDSWriter(out="shards", columns={"id": "int"}, size_limit=None) as writer:
            for number in range(SIZE):
                writer.write({"id": number})
    local = shutil.copytree("shards", tempfile.mkdtemp(dir="."), dirs_exist_ok=True)  # one for each dataset
    rows = Rows(local=local, shuffle=True, batch_size=4)
    rows.augments = augments
    return streaming.StreamingDataLoader(rows, batch_size=4, num_workers=workers, collate_fn=torch.stack)


def test_its_order_is_its_own_and_its_augmentations_follow_the_seed():
    run = fit(lambda: loader(2, augments=True))
    assert run.indices() == fit(lambda: loader(2), plugin=False).indices()
    assert run == fit(lambda: loader(2, augments=True)) and all_distinct(values_of(run.rows()))


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("augments", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_from_every_step(workers, augments, limit):
    options = {"train": lambda: loader(workers, augments), "limit_train_batches": limit, "max_epochs": 3}
    assert failures_from_every_checkpoint(pattern="*_end.ckpt", **options) == [[]]


def test_it_goes_on_from_its_own_position_without_reading_the_epoch_again():
    whole = fit(loader, callbacks=[SaveEverywhere()])
    Rows.loaded.clear()
    assert_continues(whole, fit(loader, ckpt="all/06-batch_end.ckpt"), 6)
    assert len(Rows.loaded) == 12
