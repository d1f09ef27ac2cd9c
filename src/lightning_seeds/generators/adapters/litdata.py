"""litdata derives its order from an integer `seed`, on which all ranks and workers must agree."""

from typing import Any

from lightning_seeds.generators.registry import register_adapter


def _seed(dataset: Any, value: int) -> None:
    dataset.seed = value >> 2  # litdata adds to it, and the sum must fit 32 bits


register_adapter("litdata.StreamingDataset", seed=_seed, scope="shared", replay=True, versions=("0.2", "0.3"))
register_adapter(
    "litdata._BaseStreamingDatasetWrapper",
    seed=lambda dataset, value: setattr(dataset, "_seed", value),
    scope="shared",
    replay=True,
)
