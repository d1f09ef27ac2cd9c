"""The adapter for webdataset.

It builds its generators inside each pass, from the clock or from an integer, so the adapter sets those
integers. A shuffle may come before the split by worker or node, so all workers and ranks get the same ones.
"""

import copy
import itertools
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from lightning_seeds.generators.registry import Adapter, Structure, register_adapter


def _function_name(stage: Any) -> str:
    """The name of the function that a filter stage runs, or "" for any other stage."""
    return getattr(stage.f, "__name__", "") if type(stage).__name__ == "FilterFunction" else ""


def _fixed_stages(pipeline: Any) -> int:
    """How many stages come before the last `slice`, and so decide which rows it keeps."""
    names = list(map(_function_name, pipeline.pipeline))
    return max((number for number, name in enumerate(names) if name == itertools.islice.__name__), default=0)


def _structure(pipeline: Any, ranks: int) -> Structure:
    fixed = tuple(f"pipeline[{number}]" for number in range(_fixed_stages(pipeline)))
    return Structure(fixed, is_cut=pipeline.nsamples > 0)


def _given_seeds(pipeline: Any) -> list[Any] | None:
    """The integer seed of each stage that shuffles, if all of them have one."""
    seeds = []
    for stage in pipeline.pipeline:
        if _function_name(stage) == "_shuffle":
            # `shardshuffle=False` adds a shuffle with no buffer, and a seed that differs by object.
            seeds += [stage.kw.get("seed")] if stage.args[:1] != (0,) else []
        elif type(stage).__name__ in ("detshuffle", "SimpleShardList") and stage.seed is not None:
            seeds.append(stage.seed)
    return seeds if seeds and None not in seeds else None


def _seed_pipeline(pipeline: Any, value: int) -> None:
    """Give each stage that shuffles a seed of its own, unless a later slice depends on its order."""
    seeds, fixed = random.Random(value), _fixed_stages(pipeline)
    changes: dict[str, Any]
    for number, stage in enumerate(pipeline.pipeline):
        kind, seed = type(stage).__name__, seeds.getrandbits(62)
        if number < fixed:
            continue
        if _function_name(stage) == "_shuffle":
            changes = {"kw": {**stage.kw, "seed": None, "rng": random.Random(seed)}}
        elif kind == "detshuffle":
            changes = {"seed": seed, "epoch": -1}
        elif kind == "SimpleShardList" and stage.seed is not None:
            changes = {"seed": seed}
        else:
            continue
        # Pipelines that were composed from one another share their stages.
        pipeline.pipeline[number] = copy.copy(stage)
        vars(pipeline.pipeline[number]).update(changes)


def _resampled(source: Iterable[Any], n: int = sys.maxsize) -> Iterator[Any]:
    """The `resampled` filter, with a generator that follows the seed. The original reads /dev/random."""
    rng, shards = random.Random(), list(source)
    return (rng.choice(shards) for _ in range(n))


def _prepare(pipeline: Any) -> str | None:
    for stage in pipeline.pipeline:
        if _function_name(stage) == "resampled_":
            stage.f = _resampled
    for stage in pipeline.pipeline[: _fixed_stages(pipeline)]:
        if _function_name(stage) == "_shuffle" and stage.kw.get("seed") is stage.kw.get("rng") is None:
            return (
                "it shuffles with no seed before a slice, so the slice holds other rows in each pass. Pass "
                "any fixed seed, as in shuffle(1000, seed=0), or slice first."
            )
    return None


def _seed_resampled(shards: Any, value: int) -> None:
    vars(shards).update(seed=value, epoch=-1, deterministic=True)


def _unchanged(source: Iterable[Any]) -> Iterable[Any]:
    return source


def _ignore_rank(pipeline: Any) -> None:
    """Make the pipeline shard by its worker info alone.

    The default `nodesplitter` raises on several devices, and resampling takes the rank into its seed.
    """
    library = sys.modules["webdataset.shardlists"]
    for number, stage in enumerate(pipeline.pipeline):
        if stage is library.single_node_only:
            pipeline.pipeline[number] = _unchanged
        elif isinstance(stage, library.ResampledShards):
            stage.worker_seed = int


def _rank_code(pipeline: Any) -> str | None:
    names = [getattr(stage, "__name__", "") for stage in pipeline.pipeline]
    return "split_by_node" if "split_by_node" in names else None


Adapter(
    "webdataset.DataPipeline",
    seed=_seed_pipeline,
    bits=128,
    prepare=_prepare,
    scopes={"": "shared", "pipeline[*].kw['rng']": "off"},
    versions=("1.0", "1.1"),
    given_seed=_given_seeds,
    structure=_structure,
    ignore_rank=_ignore_rank,
    rank_code=_rank_code,
).install()
register_adapter("webdataset.ResampledShards", seed=_seed_resampled, scope={"": "worker", "rng": "off"})
