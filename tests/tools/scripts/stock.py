"""A Hydra script on `pytorch_lightning` with no plugin, which tunes its learning rate before it trains."""

import hydra
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return torch.randn(4) + index / 24


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.lr = torch.nn.Linear(4, 4), 0.1

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


@hydra.main(version_base=None)
def main(config):
    pl.seed_everything(config.seed, workers=True)
    model, loader = Model(), DataLoader(Noisy(), 4, shuffle=True)
    trainer = pl.Trainer(max_epochs=2, accelerator="cpu")
    Tuner(trainer).lr_find(model, loader, num_training=3, update_attr=False)
    model.hparams.config = config  # Its checkpoint now does not open with `weights_only`.
    trainer.fit(model, loader)


if __name__ == "__main__":
    main()
