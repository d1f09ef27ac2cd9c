"""Forecast a monthly series with darts' TiDE. The library builds the Trainer."""

import lightning as L
import numpy as np
from darts.models import TiDEModel
from darts.utils.timeseries_generation import linear_timeseries, sine_timeseries

from lightning_seeds import SeedCallback


def main():
    L.seed_everything(42)
    sales = linear_timeseries(length=110, freq="MS") + sine_timeseries(1 / 12, length=110, freq="MS")
    train, val = sales.astype(np.float32).split_before(79)

    model = TiDEModel(
        input_chunk_length=12,
        output_chunk_length=4,
        hidden_size=16,
        dropout=0.1,
        batch_size=8,
        n_epochs=10,
        random_state=42,
        pl_trainer_kwargs={"callbacks": [SeedCallback(logical_ranks=2, exact_weights=True)]},
    )
    model.fit(train, val_series=val)


if __name__ == "__main__":
    main()
