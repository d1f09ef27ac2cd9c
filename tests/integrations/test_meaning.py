"""What each library's pipeline means without the plugin, it means with it."""

import functools
import importlib.metadata
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_seeds import SeededDataModule, SeedWarning, seed_loader
from lightning_seeds.generators.registry import adapter_version_warning
from tests.data import Draws, all_distinct, row, rows_of
from tests.integrations import pipelines as P
from tests.kit import Model, assert_continues, fit, loader, warned
from tests.plugin.test_holdout import said_in
from tests.plugin.test_resume import SaveEverywhere, failures_from_every_checkpoint

pytestmark = pytest.mark.slow

both = pytest.mark.parametrize("plugin", [True, False], ids=["holds", "holds-without"])


def table(first=0, size=96):
    import datasets

    return datasets.Dataset.from_dict({"id": range(first, first + size)})


def stream(first=0, shards=4):
    return table(first).to_iterable_dataset(num_shards=shards)


def ids(samples):
    return torch.stack([row(sample["id"], [0]) for sample in samples])


def batches(dataset, **options):
    return lambda: DataLoader(dataset, 8, collate_fn=ids, **options)


def take_and_skip(source):
    return source.skip(24), source.take(24)


def by_position(source):
    return [source.filter(lambda _, i, held=held: (i % 4 == 0) == held, with_indices=True) for held in (0, 1)]


def by_node(source):
    from datasets.distributed import split_dataset_by_node

    return [split_dataset_by_node(source, part, 2) for part in (0, 1)]


def mixed(**options):
    import datasets

    return datasets.interleave_datasets([stream().shuffle(seed=1), stream(100)], **options)


class Forwarding(IterableDataset):
    def __init__(self, inner):
        self.inner = inner

    def set_epoch(self, epoch):
        self.inner.set_epoch(epoch)

    def __iter__(self):
        return iter(self.inner)


def shuffled():
    return stream().shuffle(seed=42, buffer_size=32)


def web(*stages):
    import webdataset as wds

    samples = wds.tarfile_to_samples(), wds.map(lambda sample: {"id": int(sample["cls"])})
    return wds.DataPipeline(wds.SimpleShardList(P.write_shards(), seed=3), *samples, *stages)


def sliced(nested=False):
    import webdataset as wds

    source = web(wds.shuffle(16, seed=1))
    parts = wds.slice(12, None), wds.slice(12)
    return [wds.DataPipeline(source, part) if nested else source.compose(part) for part in parts]


SPLITS = {
    "take and skip": lambda: take_and_skip(shuffled()),
    "shuffled again": lambda: [part.shuffle(seed=1, buffer_size=8) for part in take_and_skip(shuffled())],
    "an interleave": lambda: take_and_skip(mixed(probabilities=[0.6, 0.4], seed=2)),
    "a filter by position": lambda: by_position(shuffled()),
    "split by node": lambda: by_node(stream().shuffle(seed=42, max_buffer_input_shards=1)),
    "a wrapper that passes the epoch on": lambda: map(Forwarding, take_and_skip(shuffled())),
    "webdataset": sliced,
    "nested webdataset": functools.partial(sliced, True),
}


@pytest.mark.parametrize(("way", "workers"), [*((way, 0) for way in SPLITS), ("take and skip", 2)])
def test_a_streams_split_is_the_users_in_every_stage_and_epoch(way, workers):
    def members(plugin):
        train, val = (batches(part, num_workers=workers) for part in SPLITS[way]())
        run = fit(train, val, plugin=plugin, max_epochs=3)
        return [[set(run.indices(stage, epoch)) for stage in ("train", "val")] for epoch in range(3)]

    ours = members({"vary_eval": True})
    assert ours == members(False) and all(train and val and not train & val for train, val in ours)


class Cut(IterableDataset):
    def __init__(self, inner, *bounds):
        self.inner, self.bounds = inner, bounds

    def __iter__(self):
        return itertools.islice(self.inner, *self.bounds)


def web_shuffled():
    import webdataset as wds

    source = wds.WebDataset(P.write_shards(), shardshuffle=False).shuffle(16, seed=1)
    return source.map(lambda sample: {"id": int(sample["cls"])})


@pytest.mark.parametrize("source", [shuffled, web_shuffled])
def test_a_split_that_the_users_own_code_cuts_gets_a_warning_whose_line_keeps_it(source):
    def parts():
        return batches(Cut(source(), 24, None)), batches(Cut(source(), 24))

    _, [text] = warned(1, *parts())
    run = fit(*parts(), plugin={"scopes": {"dataset.inner": "off"}})
    assert "scopes={'dataset.inner': 'off'}" in text and set(run.indices()).isdisjoint(run.indices("val"))


def test_a_pipeline_that_shares_its_stages_with_a_split_does_not_move_it():
    whole = web_shuffled()
    train, val = batches(whole.slice(12, None)), batches(whole.slice(12))
    run = fit(train, lambda: [val(), batches(whole)()])
    held_out = {int(r[0]) for step in run.steps("val")[:2] for r in step.rows}
    assert len(held_out) == 12 and held_out.isdisjoint(run.indices())


def test_a_shuffle_above_a_split_still_follows_the_seed_and_the_epoch():
    def order(seed):
        run = fit(batches(shuffled().skip(24).shuffle(seed=1, buffer_size=16)), seed=seed)
        return [tuple(run.indices(epoch=epoch)) for epoch in (0, 1)]

    assert all_distinct(order(1) + order(2)) and order(1) == order(1)


def test_an_augmentation_beneath_a_split_is_still_seeded():
    def run():
        noise = P.AddNoise()
        dataset = stream().map(lambda sample: {"row": noise(sample["id"])}).take(16)
        return fit(lambda: DataLoader(dataset, 8, collate_fn=P.stack)).rows()

    assert run() == run() and all_distinct(r[1] for r in run())


@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Forwarding])
def test_a_stream_that_is_not_shuffled_stays_in_order(wrap):
    assert fit(batches(wrap(stream()))).indices() == list(range(96)) * 2


def test_an_unseeded_mixture_gets_one_warning_and_one_line_of_the_summary(capsys):
    dataset = mixed(probabilities=[0.7, 0.3]).shuffle(buffer_size=8)
    _, [text] = warned(1, batches(dataset), max_steps=1, plugin={"verbose": True})
    lines = [line for line in capsys.readouterr().out.splitlines() if "dataset" in line]
    assert "shuffle(seed=0)" in text and len(lines) == 1 and "generators inside" in lines[0]


def test_a_map_style_split_is_known_by_its_indices():
    def parts(seed):
        return table(7, 100).train_test_split(0.2, seed=seed)

    fit(batches(parts(0)["train"]), callbacks=[SaveEverywhere()], max_steps=1)
    for seed in (0, 1):
        leaked = len(set(parts(0)["train"]["id"]) & set(parts(seed)["test"]["id"]))
        said = said_in("test", Model(), batches(parts(seed)["test"])(), ckpt_path="all/01-batch_end.ckpt")
        assert [f"{leaked} of its 20" in text for text in said] == [True] * seed


def test_webdatasets_resampled_filter_follows_the_seed():
    import webdataset as wds

    def rows(seed):
        pipeline = web()
        pipeline.pipeline.insert(1, wds.resampled(6))
        return rows_of(seed_loader(batches(pipeline, num_workers=2)(), seed))

    assert rows(1) == rows(1) != rows(2)


def test_a_webdataset_slice_of_an_unseeded_shuffle_is_named():
    import webdataset as wds

    with pytest.warns(SeedWarning, match="no seed before a slice"):
        assert len(rows_of(seed_loader(batches(web(wds.shuffle(16), wds.slice(12)))(), 1))) == 12


def lit(name, size=24):
    import litdata
    from litdata.streaming.cache import Cache

    Path(name).mkdir(exist_ok=True)
    folder = str(Path(name).resolve())
    cache = Cache(folder, chunk_size=4)
    for index in range(size) if not cache.filled else ():
        cache[index] = index
    if not cache.filled:
        cache.done()
        cache.merge()
    return litdata.StreamingDataset(folder, shuffle=True, drop_last=True)


@both
@pytest.mark.parametrize(("length", "workers"), [(8, 0), (8, 1), (None, 0)])
def test_litdatas_parallel_dataset_keeps_its_pairs_and_goes_on_in_the_next_epoch(length, workers, plugin):
    import litdata

    pairs = litdata.ParallelStreamingDataset(
        [lit("a"), lit("b")], length, transform=lambda pair: row(0, pair)
    )
    train = litdata.StreamingDataLoader(pairs, batch_size=4, num_workers=workers)
    rows = fit(lambda: train, plugin=plugin, max_epochs=3).rows()
    assert all(x == y for _, x, y in rows) and sorted(x for _, x, _ in rows[:24]) == list(range(24))


def test_a_litdata_node_keeps_its_chunks_in_a_new_order_each_epoch():
    import litdata
    from litdata.utilities.env import _DistributedEnv

    dataset = lit("rows", 96)
    dataset.distributed_env, dataset.posix_fast = _DistributedEnv(2, 0, num_nodes=2), None
    seeded = seed_loader(litdata.StreamingDataLoader(dataset, batch_size=4), 1, rank=0, world_size=2)
    epochs = [tuple(torch.cat(list(seeded)).tolist()) for _ in range(4)]
    assert all_distinct(epochs) and len({index // 4 for epoch in epochs for index in epoch}) == 12


@pytest.mark.filterwarnings("ignore:.*is not a DataLoader")
@pytest.mark.parametrize("threads", [0, 8])
def test_grains_pool_is_left_alone(threads):
    import grain

    def train():
        rows = grain.MapDataset.range(16).shuffle(seed=3).random_map(lambda i, rng: [i, rng.random()], seed=1)
        rows = rows.map(np.array).batch(4).map(torch.from_numpy)
        return rows.to_iter_dataset(grain.ReadOptions(num_threads=threads))

    whole = fit(train, max_epochs=3, callbacks=[SaveEverywhere()])
    assert whole.rows() == fit(train, plugin=False, max_epochs=3).rows()
    assert_continues(whole, fit(train, max_epochs=3, ckpt="all/06-batch_end.ckpt"), 6)


def test_monais_thread_workers_are_warned_about():
    from monai.data import ThreadDataLoader

    def train():
        return ThreadDataLoader(Draws(), batch_size=4, num_workers=2, use_thread_workers=True)

    _, [text] = warned(1, train)
    assert "workers are threads" in text


def test_numbas_spare_gaussian_outlasts_a_batch():
    import numba

    @numba.njit
    def normals():
        return np.random.randn(), random.gauss(0, 1)

    class Normals(IterableDataset):
        def __iter__(self):
            return (row(index, normals()) for index in range(9))

    normals()
    alone, in_worker = (rows_of(seed_loader(DataLoader(Normals(), 3, num_workers=n), 1)) for n in (0, 1))
    assert alone == in_worker


def test_a_bit_generator_that_setup_gives_numpy_stays_and_is_seeded():
    class Source(SeededDataModule):
        def setup(self, stage):
            np.random.set_bit_generator(np.random.PCG64(0))

        def train_dataloader(self):
            return loader()()

    default = np.random.get_bit_generator()
    try:
        assert failures_from_every_checkpoint(pattern="*batch_end*", datamodule=Source) == [[]]
        assert type(np.random.get_bit_generator()) is np.random.PCG64
    finally:
        np.random.set_bit_generator(default)


@pytest.mark.parametrize(("package", "version"), [("albumentations", "2.0.13"), ("webdataset", "0.2.86")])
def test_a_version_that_an_adapter_cannot_handle_is_not_claimed(package, version, monkeypatch):
    def under_another_name(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(__import__(package), "__version__", version, raising=False)
    monkeypatch.setattr(importlib.metadata, "version", under_another_name)
    assert f"{version} is outside" in adapter_version_warning.__wrapped__(package)
