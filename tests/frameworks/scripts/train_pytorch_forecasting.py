"""Forecast several series with pytorch-forecasting's Temporal Fusion Transformer."""

import lightning as L
from pytorch_forecasting import GroupNormalizer, TemporalFusionTransformer, TimeSeriesDataSet
from pytorch_forecasting.data.examples import generate_ar_data

from lightning_seeds import SeedCallback


def main():
    L.seed_everything(42)
    table = generate_ar_data(n_series=4, timesteps=30).astype({"series": str})
    train = TimeSeriesDataSet(
        table[table.time_idx < 26],
        time_idx="time_idx",
        target="value",
        group_ids=["series"],
        max_encoder_length=8,
        max_prediction_length=3,
        static_categoricals=["series"],
        time_varying_unknown_reals=["value"],
        target_normalizer=GroupNormalizer(groups=["series"]),
        add_relative_time_idx=True,
    )
    val = TimeSeriesDataSet.from_dataset(train, table, predict=True)

    model = TemporalFusionTransformer.from_dataset(train, hidden_size=8, dropout=0.1)
    seeds = SeedCallback(logical_ranks=2, exact_weights=True)
    trainer = L.Trainer(max_epochs=10, gradient_clip_val=0.1, callbacks=[seeds])
    trainer.fit(model, train.to_dataloader(batch_size=8), val.to_dataloader(train=False, batch_size=2))


if __name__ == "__main__":
    main()
