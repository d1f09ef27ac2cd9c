"""Iterable datasets of real libraries, with no code for ranks."""

import os
import signal
import time
from pathlib import Path

import lightning.pytorch as L
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_seeds import SeedError, seed_loader
from tests.data import rows_of
from tests.integrations import pipelines as P
from tests.kit import ddp, fit, in_processes, on_ranks, seed_warnings, trainer, warned
from tests.streams.kit import everything, indices, saving

pytestmark = pytest.mark.slow
PAIR = {"logical_ranks": 2, "logical_workers": 2, "exact_weights": True}


def shards(**options):
    import webdataset as wds

    noise = P.AddNoise()
    urls = [f"shard-{shard}.tar" for shard in range(8)]
    return wds.WebDataset(urls, **options).shuffle(6).map(lambda sample: noise(sample["cls"]))


def table(parts=8):
    import datasets

    noise, rows = P.AddNoise(), datasets.Dataset.from_dict({"id": range(P.SIZE)})
    stream = rows.to_iterable_dataset(parts).shuffle(seed=0, buffer_size=5)
    return stream.map(lambda sample: {"row": noise(sample["id"]).tolist()})


def stack(samples):
    return torch.tensor([s["row"] for s in samples]) if type(samples[0]) is dict else torch.stack(samples)


STREAMS = {
    "webdataset": lambda: shards(shardshuffle=4),
    "resampled webdataset": lambda: shards(resampled=True, shardshuffle=False).with_epoch(12),
    "datasets": table,
    "datasets in one shard": lambda: table(1),
}


@pytest.fixture(autouse=True)
def _shards(_isolated):
    P.write_shards()


@pytest.mark.parametrize("name", STREAMS)
def test_logical_workers_give_the_batches_of_real_ones(name):
    def epochs(workers, logical=None):
        plain = DataLoader(STREAMS[name](), 3, num_workers=workers, collate_fn=stack)
        batches = seed_loader(plain, 1, logical_workers=logical)
        return rows_of(batches), rows_of(batches)

    assert epochs(0, 4) == epochs(4) == epochs(3, 4)


@pytest.mark.parametrize("name", STREAMS)
def test_any_layout_and_a_resume_give_one_run(name):
    def run(devices, workers, **options):
        def train():
            return DataLoader(STREAMS[name](), 3, num_workers=workers, collate_fn=stack)

        return ddp(devices, train, plugin=PAIR, **options)

    two, one = run(2, 2, callbacks=saving(5)), run(1, 0)
    assert everything(two) == everything(one)
    assert two[0].weights == one[0].weights == run(1, 1, ckpt="5.ckpt")[0].weights
    assert "resampled" in name or indices(two) == list(range(P.SIZE))


def by_node(name):
    import webdataset as wds
    from datasets.distributed import split_dataset_by_node

    if name == "split_by_node":
        return shards(shardshuffle=4, nodesplitter=wds.split_by_node)
    return split_dataset_by_node(table(), torch.distributed.get_rank(), 2)


@pytest.mark.parametrize("name", ["split_by_node", "split_dataset_by_node"])
def test_a_library_s_split_by_rank_is_named(name):
    def job():
        return fit(lambda: DataLoader(by_node(name), 3, collate_fn=stack), plugin=PAIR)

    assert all(isinstance(error, SeedError) and name in str(error) for error in on_ranks(2, job, errors=True))


def test_litdata_shares_itself_out():
    build = P.litdata()

    def train():
        return build(batch_size=4)

    plain = ddp(2, train, plugin={"exact_weights": True})
    assert ddp(2, train, plugin=PAIR) == plain
    (run,), said = warned(1, train, plugin=PAIR, callbacks=saving(4))
    assert indices([run]) == list(range(P.SIZE)) and len(said) == 1 and "Its library shards" in said[0]
    assert warned(1, train, plugin=PAIR, ckpt="4.ckpt")[0][0].weights == run.weights


class Packed(IterableDataset):
    def __init__(self, documents):
        self.documents = documents

    def set_epoch(self, epoch):
        self.documents.set_epoch(epoch)

    def __iter__(self):
        tokens = []
        for document in self.documents:
            tokens += [*document["text"].encode(), 0]
            while len(tokens) >= 16:
                yield torch.tensor(tokens[:16])
                tokens = tokens[16:]


class LanguageModel(L.LightningModule):
    def __init__(self, workers):
        import transformers

        super().__init__()
        sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16, "vocab_size": 128}
        self.net, self.workers = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)), workers

    def train_dataloader(self):
        import datasets

        def source(word, count):
            texts = [f"{word} {number} " * (1 + number % 5) for number in range(count)]
            return datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset(4)

        mixture = datasets.interleave_datasets([source("web", 60), source("code", 30)], [0.7, 0.3], seed=0)
        return DataLoader(Packed(mixture.shuffle(seed=0, buffer_size=8)), 2, num_workers=self.workers)

    def training_step(self, batch, batch_idx):
        return self.net(batch, labels=batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class Kill(L.Callback):
    def on_train_batch_start(self, host, *args):
        if host.global_step == 8:
            Path("killed").touch()
            os.killpg(0, signal.SIGKILL) if host.is_global_zero else time.sleep(60)


def test_a_language_model_is_killed_on_two_ranks_and_resumed_on_one():
    def train(workers, plugin=PAIR, ckpt=None, **options):
        L.seed_everything(1, verbose=False)
        with seed_warnings() as said:
            trainer(plugin, **options).fit(model := LanguageModel(workers), ckpt_path=ckpt)
        assert all("rows were left" in text for text in said) and model.global_step > 16
        return [weight.tolist() for weight in model.parameters()]

    whole = on_ranks(2, lambda: train(2))[0]
    with pytest.raises(AssertionError, match="a rank died"):
        in_processes(2, lambda: train(2, callbacks=[*saving(7), Kill()]))
    assert Path("killed").exists() and train(0, ckpt="7.ckpt") == whole
    assert train(0, {"exact_weights": True}) != whole
