"""An ablation that adds rows and a transform. How much does its measured effect vary from seed to seed?

It compares runs with different seeds, with one seed, and with one seed, `sample_ids` and `isolated`.
"""

import argparse
import statistics

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from lightning_seeds import SeedCallback, isolated

X = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, :1] * X[:, 1:2]).tanh()


def erase(x):
    return x * (torch.rand(4) > 0.05)


def jitter(x):
    return x + 0.1 * torch.randn(4)


class Rows(Dataset):
    def __init__(self, count, transforms):
        self.files, self.transforms = [f"row{index}.pt" for index in range(count)], transforms

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        x = X[index]
        for transform in self.transforms:
            x = transform(x)
        return x, Y[index]


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def run(seed, changed, by_id, new_rows=12):
    """The held-out loss. The change adds rows to the 116, and erases features before the jitter."""
    count, transforms = (116 + new_rows, [erase, jitter]) if changed else (116, [jitter])
    if by_id:
        transforms = [isolated(transform, transform.__name__) for transform in transforms]
    L.seed_everything(seed, verbose=False)
    model, seeds = Model(), SeedCallback(seed, sample_ids="files" if by_id else None, verbose=False)
    trainer = L.Trainer(max_epochs=5, accelerator="cpu", callbacks=[seeds], barebones=True)
    trainer.fit(model, DataLoader(Rows(count, transforms), batch_size=32, shuffle=True))
    return nn.functional.mse_loss(model.net.eval()(X[128:]), Y[128:]).item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=6, help="at least 2; each takes four runs")
    parser.add_argument("--same-rows", action="store_true", help="add only the transform")
    args = parser.parse_args(argv)
    seeds, new_rows = range(args.seeds), 0 if args.same_rows else 12

    def pair(seed, by_id):
        return [run(seed, changed, by_id, new_rows) for changed in (False, True)]

    torch.set_num_threads(1)  # faster for a model this small
    by_position = [pair(seed, by_id=False) for seed in seeds]
    by_id = [pair(seed, by_id=True) for seed in seeds]
    unpaired = [(by_position[seed][0], by_position[seed - 1][1]) for seed in seeds]
    designs = {"unpaired": unpaired, "paired by position": by_position, "paired by id": by_id}
    for name, pairs in designs.items():
        effects = [after - before for before, after in pairs]
        print(f"{name:18}  effect {statistics.mean(effects):+.4f}  sd {statistics.stdev(effects):.4f}")


if __name__ == "__main__":
    main()
