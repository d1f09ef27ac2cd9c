"""Each library, with nothing configured, through a real Trainer."""

import functools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_seeds import SeedWarning, seed_loader
from tests.data import Draws, all_distinct, row, rows_of, values_of
from tests.integrations import pipelines as P
from tests.kit import Model, ddp, fit, global_steps
from tests.plugin.test_resume import SaveEverywhere, failures_from_every_checkpoint

pytestmark = pytest.mark.slow


class Library(NamedTuple):
    make: object = lambda: P.mapped(lambda image: image)
    unit: str = "sample"  # what it draws for: each "sample", each "batch", or a "stream" in each worker
    on_device: object = None


LIBRARIES = {
    "albumentations": Library(P.albumentations),
    "albumentations with a seed": Library(functools.partial(P.albumentations, 7)),
    "MONAI bare": Library(P.monai),
    "MONAI bare in its DataLoader": Library(functools.partial(P.monai, own_loader=True)),
    "MONAI Compose": Library(functools.partial(P.monai, compose=True)),
    "MONAI Compose in its DataLoader": Library(functools.partial(P.monai, compose=True, own_loader=True)),
    "torchvision v2": Library(P.torchvision),
    "kornia": Library(unit="batch", on_device=P.kornia),
    "timm Mixup": Library(unit="batch", on_device=P.timm_mixup),
    "OpenCV": Library(P.opencv),
    "SciPy": Library(P.scipy),
    "numba": Library(P.numba),
    "datasets, map-style": Library(P.huggingface_map),
    "datasets, streaming": Library(P.huggingface_streaming, "stream"),
    "MLM collator": Library(P.mlm_collator, "batch"),
    "MLM collator with a seed": Library(functools.partial(P.mlm_collator, 7), "batch"),
    "webdataset": Library(P.webdataset, "stream"),
    "webdataset, shuffled before the split": Library(functools.partial(P.webdataset, True), "stream"),
    "litdata": Library(P.litdata, "stream"),
}


class OnDevice(Model):
    def __init__(self, make):
        super().__init__()
        self.augment = make()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        images = self.augment(torch.from_numpy(P.IMAGE).permute(2, 0, 1).repeat(len(batch), 1, 1, 1))
        batch = torch.stack([row(r[0], P.signature(image)) for r, image in zip(batch, images, strict=True)])
        return super().on_after_batch_transfer(batch, dataloader_idx)


def broken_promises(library, plugin):
    """Yields each promise that does not hold."""

    def run(ranks=2, workers=2, **options):
        build = library.make()
        model = functools.partial(OnDevice, library.on_device) if library.on_device else Model
        return ddp(
            ranks,
            lambda: build(batch_size=8 // ranks, num_workers=workers),
            model=model,
            plugin=plugin,
            **options,
        )

    a, b = runs = run()
    if not all_distinct(values_of(a.rows() + b.rows())):
        yield "distinct across workers, ranks and epochs"
    if any(sorted(a.indices(epoch=e) + b.indices(epoch=e)) != list(range(P.SIZE)) for e in (0, 1)):
        yield "no row lost"
    if a.indices(epoch=0) == a.indices(epoch=1):
        yield "a new order each epoch"
    if runs != run(workers=2 if library.unit == "stream" else 0):
        yield "equal on rerun" if library.unit == "stream" else "equal on rerun, with another worker count"
    if library.unit == "sample" and global_steps(runs) != global_steps(run(1, 1)):
        yield "independent of world size"
    if library.unit == "stream" and a.indices() == run(seed=2)[0].indices():
        yield "another order for another seed"


@pytest.mark.filterwarnings("ignore:.*one index at a time")  # that is how `set_transform` is seeded
@pytest.mark.parametrize("name", LIBRARIES)
def test_library(name):
    assert list(broken_promises(LIBRARIES[name], plugin=True)) == []
    assert next(broken_promises(LIBRARIES[name], plugin=False))


@pytest.mark.parametrize("name", ["datasets, streaming", "webdataset", "litdata"])
def test_a_streaming_library_resumes_exactly(name):
    make = LIBRARIES[name].make
    assert failures_from_every_checkpoint(pattern="*batch_end*", train=lambda: make()(batch_size=16)) == [[]]


def test_albumentations_children_are_uncorrelated_and_twin_pipelines_in_step():
    import albumentations as A

    class Pairs(P.Images):
        def __init__(self):
            flips = (A.HorizontalFlip, A.VerticalFlip)
            self.image = A.Compose([A.NoOp(p=0.5), *(flip() for flip in flips)], seed=3)
            self.label = A.Compose([flip() for flip in flips], seed=3)

        def __getitem__(self, index):
            corners = np.arange(4, dtype=np.float32).reshape(2, 2, 1)
            return row(
                index, [pipeline(image=corners)["image"][0, 0, 0] for pipeline in (self.image, self.label)]
            )

    rows = fit(lambda: DataLoader(Pairs(), 8, num_workers=2)).rows()
    assert all(image == label for _, image, label in rows) and {r[1] for r in rows} == {0, 1, 2, 3}
    assert {r[1] for r in fit(lambda: DataLoader(Pairs(), 8), plugin=False).rows()} == {0, 3}


class Frozen(P.Images):
    def __getitem__(self, index):
        return row(index, [self.transform.rvs(), np.random.random()])


def test_a_scipy_distribution_stays_an_alias_of_the_global_generator_under_spawn():
    from scipy import stats

    def run(**options):
        return rows_of(seed_loader(DataLoader(Frozen(stats.uniform()), 8, **options), 1))

    assert run() == run(num_workers=1, multiprocessing_context="spawn")


def test_resampled_webdataset_shards_differ_by_worker_and_repeat_by_run():
    import webdataset as wds

    urls = P.write_shards()

    def run():
        dataset = wds.WebDataset(urls, resampled=True, shardshuffle=False, nodesplitter=None).map(
            lambda s: row(int(s["cls"]), [0])
        )
        return ddp(2, lambda: DataLoader(dataset, 24, num_workers=2), limit_train_batches=2)

    a, b = runs = run()
    assert runs == run() and all_distinct(tuple(step.rows) for step in a.steps() + b.steps())


def test_a_streaming_shuffle_with_no_seed_is_named():
    import datasets

    dataset = datasets.Dataset.from_dict({"x": range(8)}).to_iterable_dataset(2).shuffle()
    with pytest.warns(SeedWarning, match=r"shuffle\(seed=0\)"):
        assert len(list(seed_loader(DataLoader(dataset), 1))) == 8


def test_a_stateful_dataloader_is_not_advanced_twice():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def train():
        return StatefulDataLoader(Draws(), 4, shuffle=True, num_workers=1)

    assert fit(train) == fit() and failures_from_every_checkpoint(pattern="*batch_end*", train=train) == [[]]
    fit(train, plugin=False, max_steps=2, callbacks=[SaveEverywhere("stock")])
    with pytest.warns(SeedWarning, match="without SeedCallback"):
        assert fit(train, ckpt="stock/02-batch_end.ckpt").steps() == fit().steps()[2:]
