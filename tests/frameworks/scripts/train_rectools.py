"""Recommend the next item with RecTools' SASRec. The library builds the loaders and copies the Trainer."""

import numpy as np
import pandas as pd
import pytorch_lightning as pl
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel

from lightning_seeds import SeedCallback


def get_trainer():
    return pl.Trainer(max_epochs=10, callbacks=[SeedCallback(logical_ranks=2, exact_weights=True)])


def main():
    pl.seed_everything(42)
    views = pd.DataFrame(
        {
            Columns.User: np.repeat(np.arange(64), 8),
            Columns.Item: np.random.randint(40, size=512),
            Columns.Weight: 1.0,
            Columns.Datetime: pd.date_range("2024-03-01", periods=512, freq="h"),
        }
    )
    model = SASRecModel(
        n_factors=16,
        n_blocks=1,
        n_heads=2,
        session_max_len=6,
        loss="sampled_softmax",
        n_negatives=4,
        batch_size=8,
        get_trainer_func=get_trainer,
    )
    model.fit(Dataset.construct(views))


if __name__ == "__main__":
    main()
