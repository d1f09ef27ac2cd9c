"""A small residual network that removes the undersampling artefacts."""

from typing import Any

import lightning.pytorch
import torch
from torch import nn


class Reconstructor(lightning.pytorch.LightningModule):
    """A small network that restores a digit from its undersampled version."""

    def __init__(self, channels: int = 8, learning_rate: float = 0.003) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.net = nn.Sequential(
            nn.Conv2d(1, channels, 5, padding=2),
            nn.ReLU(),
            nn.Dropout2d(0.05),
            nn.Conv2d(channels, channels, 3, padding=2, dilation=2),
            nn.ReLU(),
            nn.Conv2d(channels, 1, 3, padding=1),
        )

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = image + self.net(image)
        return result

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        loss = nn.functional.l1_loss(self(batch["image"]), batch["target"])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch: dict[str, Any]) -> None:
        for name, image in (("val_error", self(batch["image"])), ("val_input_error", batch["image"])):
            self.log(
                name, nn.functional.l1_loss(image, batch["target"]), batch_size=len(image), sync_dist=True
            )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)
