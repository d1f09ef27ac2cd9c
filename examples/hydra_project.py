"""A Hydra project with one seed in its config, hydra_project.yaml.

Needs `hydra-core`. Try `data.workers=2`, `seed=1` or `seed_callback.streams.augment=1`, and compare the last
line. Hydra writes its logs to the folder `outputs`.
"""

import hashlib

import hydra
import lightning as L
import torch
from hydra.utils import instantiate
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __init__(self, rows):
        self.files = [f"row{index}.pt" for index in range(rows)]

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        clean = torch.full((4,), index / 32)
        return clean + 0.1 * torch.randn(4), clean


class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 4))

    def training_step(self, batch, batch_idx):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@hydra.main(config_path=".", config_name="hydra_project", version_base="1.3")
def main(cfg):
    L.seed_everything(cfg.seed)  # for the initial weights
    trainer = instantiate(cfg.trainer, callbacks=[instantiate(cfg.seed_callback)], _convert_="all")
    model, data = Model(), cfg.data
    trainer.fit(model, DataLoader(Noisy(data.rows), data.batch_size, shuffle=True, num_workers=data.workers))
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    trainer.print(f"weights {hashlib.sha256(weights).hexdigest()[:12]} after {trainer.global_step} steps")


if __name__ == "__main__":
    main()
