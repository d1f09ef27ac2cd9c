"""webdataset builds its generators inside each pass, from the clock or from an integer.

A shuffle may come before the split by worker or node, so all of them are shared.
"""

import random
from typing import Any

from lightning_seeds.generators.registry import register_adapter


def _seed_pipeline(pipeline: Any, value: int) -> None:
    seeds = random.Random(value)
    for stage in pipeline.pipeline:
        kind, seed = type(stage).__name__, seeds.getrandbits(62)
        if kind == "FilterFunction" and getattr(stage.f, "__name__", "") == "_shuffle":
            stage.kw.update(seed=None, rng=random.Random(seed))
        elif kind == "detshuffle":
            stage.seed, stage.epoch = seed, -1
        elif kind == "SimpleShardList" and stage.seed is not None:
            stage.seed = seed


def _seed_resampled(shards: Any, value: int) -> None:
    vars(shards).update(seed=value, epoch=-1, deterministic=True)


register_adapter(
    "webdataset.DataPipeline",
    seed=_seed_pipeline,
    bits=128,
    scope={"": "shared", "pipeline[*].kw['rng']": "off"},
    versions=("0.2", "1.1"),
)
register_adapter("webdataset.ResampledShards", seed=_seed_resampled, scope={"": "worker", "rng": "off"})
