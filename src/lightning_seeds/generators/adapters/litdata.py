"""The adapter for litdata. It orders by the epoch and an integer `seed`, which all ranks must share."""

from typing import Any

from lightning_seeds.generators.registry import Adapter, Structure

_SHARED = {"": "shared"}


def _seed(dataset: Any, value: int) -> None:
    dataset.seed = value >> 2  # litdata adds to it, and the sum must fit 32 bits


def _seed_wrapper(dataset: Any, value: int) -> None:
    dataset._seed = value


def _given_seed(dataset: Any) -> Any:
    """Two datasets are read in one order if their seeds and their chunks' sizes are equal."""
    return (dataset.seed, dataset.region_of_interest) if dataset.shuffle else None


def _structure(dataset: Any, ranks: int) -> Structure:
    """A node keeps its chunks, and so its cache, only while the seed stays."""
    return Structure(steady=dataset.distributed_env.num_nodes > 1, loader_resumes=True)


def _parallel_structure(dataset: Any, ranks: int) -> Structure:
    """With a `length`, an epoch goes on where the last one stopped, in the same order."""
    return Structure(steady=dataset.is_cycling(), loader_resumes=True)


def _combined_structure(dataset: Any, ranks: int) -> Structure:
    return Structure(members="_datasets")


Adapter(
    "litdata.StreamingDataset",
    seed=_seed,
    scopes=_SHARED,
    replay=True,
    versions=("0.2.76", "0.3"),
    given_seed=_given_seed,
    structure=_structure,
    is_elastic=True,
).install()
for _name, _wrapper_structure in (("Parallel", _parallel_structure), ("Combined", _combined_structure)):
    Adapter(
        f"litdata.{_name}StreamingDataset",
        seed=_seed_wrapper,
        scopes={**_SHARED, "_iterator._rng*": "off"},  # made from the seed in each pass
        replay=True,
        structure=_wrapper_structure,
    ).install()
