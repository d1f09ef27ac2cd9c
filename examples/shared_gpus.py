"""A contrastive loss over four real ranks, which share whatever GPUs there are.

Try `--gpus 1` and `--gpus 2`, and compare the last line. With no flag, the four ranks run on the CPU.
"""

import argparse
import hashlib

import lightning as L
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

from lightning_seeds import SeedCallback

RANKS = 4


class Contrastive(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 8))

    def training_step(self, points, batch_idx):
        views = torch.cat([points + 0.1 * torch.randn_like(points) for _ in range(2)])
        queries, keys = nn.functional.normalize(self.net(views)).chunk(2)
        keys = self.all_gather(keys, sync_grads=True).flatten(0, 1)  # The other ranks give the negatives.
        own = torch.arange(len(points), device=self.device) + self.global_rank * len(points)
        return nn.functional.cross_entropy(queries @ keys.T / 0.2, own)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=0, choices=range(RANKS + 1))
    parser.add_argument("--resume", help="a checkpoint, which may come from another number of GPUs")
    args = parser.parse_args(argv)

    # NCCL refuses two ranks on one GPU. Use gloo on any number, so that the sums keep their order.
    devices = [torch.device(f"cuda:{rank % args.gpus}" if args.gpus else "cpu") for rank in range(RANKS)]
    strategy = DDPStrategy(process_group_backend="gloo", parallel_devices=devices)

    L.seed_everything(42)
    model, loader = Contrastive(), DataLoader(torch.randn(128, 16), batch_size=8, shuffle=True)
    saver = L.pytorch.callbacks.ModelCheckpoint("shared_gpus", "{step}", every_n_train_steps=5)
    trainer = L.Trainer(
        max_epochs=2,
        accelerator="cuda" if args.gpus else "cpu",
        strategy=strategy,
        sync_batchnorm=args.gpus > 0,  # torch has it only for GPUs.
        deterministic=True,
        callbacks=[SeedCallback(exact_weights=True), saver],  # There is no logical_ranks.
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, loader, ckpt_path=args.resume)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    trainer.print(f"weights {hashlib.sha256(weights).hexdigest()[:12]} after {trainer.global_step} steps")


if __name__ == "__main__":
    main()
