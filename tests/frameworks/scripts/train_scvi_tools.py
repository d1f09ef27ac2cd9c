"""Embed cells with scvi-tools' SCVI. The library splits the data and builds the loaders and the Trainer."""

import anndata
import numpy as np
import scvi

from lightning_seeds import SeedCallback


def main():
    scvi.settings.seed = 42
    cells = anndata.AnnData(np.random.poisson(3, (80, 20)).astype("float32"))
    cells.obs["donor"] = ["a", "b"] * 40
    scvi.model.SCVI.setup_anndata(cells, batch_key="donor")

    model = scvi.model.SCVI(cells, n_hidden=16, n_latent=4)
    seeds = SeedCallback(logical_ranks=2, exact_weights=True)
    model.train(max_epochs=10, batch_size=8, train_size=0.8, callbacks=[seeds])


if __name__ == "__main__":
    main()
