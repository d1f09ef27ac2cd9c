"""Predict a number for each molecule with chemprop's message-passing network."""

import itertools

import lightning as L
import numpy as np
from chemprop import data, models, nn

from lightning_seeds import SeedCallback

CORES = ["C", "CC", "CCC", "CC(C)", "c1ccccc1", "C1CCCCC1", "c1ccncc1", "C1CCOC1"]
GROUPS = ["F", "Br", "O", "OC", "S", "N", "C#N", "C=O", "C(=O)N", "N(C)C"]


def main():
    L.seed_everything(42)
    smiles = [core + group for core, group in itertools.product(CORES, GROUPS)]
    molecules = [data.MoleculeDatapoint.from_smi(text, np.array([len(text) / 3])) for text in smiles]
    train, val = data.MoleculeDataset(molecules[:64]), data.MoleculeDataset(molecules[64:])
    scaler = train.normalize_targets()
    val.normalize_targets(scaler)

    unscale = nn.UnscaleTransform.from_standard_scaler(scaler)
    model = models.MPNN(
        nn.BondMessagePassing(d_h=16, dropout=0.1),
        nn.NormAggregation(),
        nn.RegressionFFN(input_dim=16, hidden_dim=16, output_transform=unscale),
        batch_norm=True,
    )
    trainer = L.Trainer(max_epochs=10, callbacks=[SeedCallback(logical_ranks=2, exact_weights=True)])
    trainer.fit(model, data.build_dataloader(train, 8), data.build_dataloader(val, 8, shuffle=False))


if __name__ == "__main__":
    main()
