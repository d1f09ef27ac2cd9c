"""The adapter for the `IterableDataset` of Hugging Face's `datasets`.

Such a dataset is a tree of stages, and it shuffles before it shards. Its `set_epoch` shifts each generator in
the tree and shuffles the shards, even if the user asked for no shuffle. So that is called only where the
dataset is shuffled and no hold-out depends on the order. The dataset's state leaves its shuffle buffer out,
so a resume fast-forwards.
"""

from collections.abc import Iterator
from typing import Any

from lightning_seeds.generators.entropy import BITS
from lightning_seeds.generators.registry import Adapter, Structure

_INPUTS = ("ex_iterable", "ex_iterables")


def _is(stage: object, *kinds: str) -> bool:
    """Whether the stage is of one of these kinds, as a `TakeExamplesIterable` is of the kind "Take"."""
    return any(base.__name__ == f"{kind}ExamplesIterable" for base in type(stage).__mro__ for kind in kinds)


def _stages(stage: Any) -> Iterator[Any]:
    """`stage` and all beneath it."""
    yield stage
    held = vars(stage)
    for inner in [held["ex_iterable"]] if "ex_iterable" in held else held.get("ex_iterables", ()):
        yield from _stages(inner)


def _is_unseeded(stage: object) -> bool:
    """Whether the stage's generator was seeded from the system's entropy."""
    generator = vars(stage).get("generator")
    entropy = generator and getattr(generator.bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**BITS


def _picks_by_position(stage: Any) -> bool:
    """Whether the order of the rows beneath `stage` decides which of them come out."""
    if _is(stage, "Filtered"):
        return any(vars(inner).get("with_indices") for inner in _stages(stage))
    return _is(stage, "Take", "Skip", "Step", "CyclingMultiSources")


def _stage_structure(stage: Any, ranks: int) -> Structure:
    if not _picks_by_position(stage):
        return Structure()
    return Structure(fixed=_INPUTS if _is_unseeded(stage) else (*_INPUTS, "generator"))


def _may_set_epoch(top: Any) -> bool:
    """Whether `set_epoch` only reorders rows that the user has shuffled."""
    stages = list(_stages(top))
    for stage in filter(_picks_by_position, stages):
        # `take` and `skip` keep the shards beneath them in order. The others do not.
        if not _is(stage, "Take", "Skip") or any("generator" in vars(inner) for inner in _stages(stage)):
            return False
    # The stages come from the top down, so this is a shuffle that all rows pass through.
    decisive = (s for s in stages if _is(s, "BufferShuffled") or "ex_iterables" in vars(s))
    return _is(next(decisive, None), "BufferShuffled")


def _dataset_structure(dataset: Any, ranks: int) -> Structure:
    split, top = vars(dataset).get("_distributed"), dataset._ex_iterable
    if split and split.world_size > ranks:  # some parts go to no rank, so `split_dataset_by_node` holds out
        return Structure(fixed=("_ex_iterable", "_shuffling"), keeps_epoch=True)
    if _may_set_epoch(top):
        return Structure()
    # Before version 5, the shards' order came from a generator in `_shuffling`.
    return Structure(fixed=("_shuffling",), keeps_epoch=True)


def _check_seeds(dataset: Any) -> str | None:
    if any(map(_is_unseeded, _stages(dataset._ex_iterable))):
        return (
            "shuffled or interleaved with no seed, so datasets has already drawn from the system's entropy. "
            "Runs can differ, and ranks can lose rows. Pass any fixed seed, as in shuffle(seed=0)."
        )
    return None


def _rank_code(dataset: Any) -> str | None:
    return "the call of split_dataset_by_node" if vars(dataset).get("_distributed") else None


Adapter(
    "datasets.IterableDataset",
    prepare=_check_seeds,
    structure=_dataset_structure,
    versions=("5.2", "6"),
    rank_code=_rank_code,
).install()
Adapter(
    "datasets._BaseExamplesIterable", scopes={"generator": "shared"}, replay=True, structure=_stage_structure
).install()
