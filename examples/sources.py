"""Which source of randomness matters? Vary one at a time, and compare the spread of the held-out loss.

`--plot FILE` draws the runs, and needs matplotlib.
"""

import argparse
import statistics

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_seeds import SeedCallback

X = torch.randn(600, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, :1] * X[:, 1:2]).tanh()
SOURCES = {"initial weights": "init", "order": "order", "augmentation": "augment", "dropout": "model"}


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(4), y


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 1))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def run(init=0, **streams):
    L.seed_everything(init, verbose=False)  # with a seed on the callback, this moves only the initial weights
    model, seeds = Model(), SeedCallback(seed=0, streams=streams, verbose=False)
    trainer = L.Trainer(max_epochs=5, accelerator="cpu", callbacks=[seeds], barebones=True)
    trainer.fit(model, DataLoader(Jittered(X[:128], Y[:128]), batch_size=32, shuffle=True))
    return nn.functional.mse_loss(model.net.eval()(X[128:]), Y[128:]).item()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=6, help="for each source; at least 2")
    parser.add_argument("--plot", metavar="FILE")
    args = parser.parse_args(argv)

    torch.set_num_threads(1)  # faster for a model this small
    values = range(1, args.runs + 1)  # not 0: a stream that gets the run's own seed does not change
    losses = {name: [run(**{key: value}) for value in values] for name, key in SOURCES.items()}
    losses["nothing"] = [run() for _ in values]
    for name, runs in losses.items():
        print(f"{name:16} mean {statistics.mean(runs):.4f}  sd {statistics.stdev(runs):.4f}")
    if args.plot:
        from matplotlib.figure import Figure

        axes = Figure(figsize=(7, 2.6), layout="constrained").subplots()
        for name, runs in losses.items():
            axes.plot(runs, [name] * len(runs), "o", color="tab:blue", alpha=0.6)
        axes.set(xlabel=f"Held-out loss, {args.runs} runs a row", ylabel="What varies", ylim=(4.5, -0.5))
        axes.figure.savefig(args.plot, dpi=120)


if __name__ == "__main__":
    main()
