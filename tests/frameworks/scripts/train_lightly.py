"""Pretrain an image encoder with lightly's SimSiam, whose loss needs no other rank's batch."""

import pytorch_lightning as pl
import torch
from lightly.loss import NegativeCosineSimilarity
from lightly.models.modules import SimSiamPredictionHead, SimSiamProjectionHead
from lightly.transforms import SimSiamTransform
from torch import nn
from torchvision.datasets import FakeData

from lightning_seeds import SeedCallback


class SimSiam(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.projector = SimSiamProjectionHead(16, 16, 8)
        self.predictor = SimSiamPredictionHead(8, 4, 8)
        self.criterion = NegativeCosineSimilarity()

    def training_step(self, batch):
        views, _ = batch
        left, right = (self.projector(self.backbone(view)) for view in views)
        loss = self.criterion(self.predictor(left), right.detach())
        return (loss + self.criterion(self.predictor(right), left.detach())) / 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def main():
    pl.seed_everything(42)
    images = FakeData(64, (3, 24, 24), transform=SimSiamTransform(input_size=16))
    loader = torch.utils.data.DataLoader(images, batch_size=8, shuffle=True, drop_last=True, num_workers=2)
    trainer = pl.Trainer(max_epochs=10, callbacks=[SeedCallback(logical_ranks=2, exact_weights=True)])
    trainer.fit(SimSiam(), loader)


if __name__ == "__main__":
    main()
