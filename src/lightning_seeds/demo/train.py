"""A plain LightningCLI for configs/: `python -m lightning_seeds.demo.train fit --config FILE`."""

from lightning.pytorch.cli import LightningCLI

if __name__ == "__main__":
    LightningCLI()
