"""A language model on a shuffled, packed Hugging Face stream: the same weights on any devices and workers.

Needs `datasets`. Try `--devices 2 --workers 1`, and compare the last line.
"""

import argparse
import hashlib

import datasets
import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_seeds import SeedCallback


class Packed(IterableDataset):
    """Joins documents, and cuts them into rows of 32 bytes. It has no code for ranks or workers."""

    def __init__(self, documents):
        self.documents = documents

    def set_epoch(self, epoch):
        self.documents.set_epoch(epoch)

    def __iter__(self):
        tokens = []
        for document in self.documents:
            tokens += [*document["text"].encode(), 0]
            while len(tokens) >= 32:
                yield torch.tensor(tokens[:32])
                tokens = tokens[32:]


class Bigrams(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(256, 16), nn.Dropout(0.1), nn.Linear(16, 256))

    def training_step(self, tokens, batch_idx):
        return nn.functional.cross_entropy(self.net(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1, choices=(1, 2))
    parser.add_argument("--workers", type=int, default=0)
    args = parser.parse_args(argv)

    texts = [f"{a} times {b} is {a * b}." for a in range(40) for b in range(40)]
    stream = datasets.Dataset.from_dict({"text": texts}).to_iterable_dataset(num_shards=64)
    loader = DataLoader(Packed(stream.shuffle(seed=0, buffer_size=100)), 4, num_workers=args.workers)

    L.seed_everything(42)
    model, seeds = Bigrams(), SeedCallback(logical_ranks=2, logical_workers=2, exact_weights=True)
    trainer = L.Trainer(
        max_steps=30, accelerator="cpu", devices=args.devices, callbacks=[seeds], barebones=True
    )
    trainer.fit(model, loader)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    trainer.print(f"weights {hashlib.sha256(weights).hexdigest()[:12]} after {trainer.global_step} steps")


if __name__ == "__main__":
    main()
