"""Manual optimisation on an endless iterable dataset, in two spawned ranks."""

import lightning as L
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_seeds import SeedCallback


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(4)


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.automatic_optimization = torch.nn.Linear(4, 4), False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(self.net(batch).square().mean())
        self.optimizers().step()
        self.trainer.save_checkpoint("step.ckpt")
        assert self.trainer.checkpoint_callback is None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    L.seed_everything(1)
    seeds = SeedCallback(logical_ranks=2)
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn"}
    trainer = L.Trainer(max_epochs=-1, enable_checkpointing=False, callbacks=[seeds], **ranks)
    trainer.fit(Model(), DataLoader(Endless(), 4))
