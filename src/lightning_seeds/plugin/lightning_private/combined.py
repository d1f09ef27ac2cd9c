"""Takes apart and rebuilds Lightning's `CombinedLoader`, which holds all loaders of a stage.

A "leaf" is one loader in it, however deeply the user's lists and dicts are nested.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pytorch_lightning.utilities
from lightning.pytorch.utilities import CombinedLoader

COMBINED = (CombinedLoader, pytorch_lightning.utilities.CombinedLoader)  # Each package has its own class.


def recombine(combined: CombinedLoader, leaves: list[Any]) -> CombinedLoader:
    """A copy of a CombinedLoader, of its class, with other leaves."""
    result = copy.copy(combined)
    result.flattened, result._iterator = leaves, None
    return result


def combine(loaders: Any, stage: str) -> CombinedLoader:
    """What a dataloader hook has returned, as the CombinedLoader that Lightning would make of it."""
    if isinstance(loaders, COMBINED):
        return loaders  # type: ignore[return-value]
    return CombinedLoader(loaders, "max_size_cycle" if stage == "train" else "sequential")


def mode_of(combined: CombinedLoader) -> str:
    return combined._mode


def leaf_names(combined: CombinedLoader) -> list[str]:
    """The name of each leaf, which is its keys and positions in the collection, joined by slashes."""
    marks = [object() for _ in combined.flattened]
    names: dict[int, str] = {}
    pending: list[tuple[tuple[Any, ...], Any]] = [((), recombine(combined, marks).iterables)]
    while pending:
        path, node = pending.pop()
        if isinstance(node, (Mapping, Sequence)):
            items = node.items() if isinstance(node, Mapping) else enumerate(node)
            pending += [((*path, key), item) for key, item in items]
        else:
            names[id(node)] = "/".join(map(str, path)) or "0"
    return [names[id(mark)] for mark in marks]


def split_batch(combined: CombinedLoader, batch: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the loader and the part of `batch` for each leaf.

    If the batch does not have the collection's shape, it is yielded whole, with no loader.
    """
    if combined.iterables is combined.flattened[0]:
        yield "0", combined.flattened[0], batch
        return
    try:
        parts = combined._spec.flatten_up_to(batch)
    except ValueError:
        yield "0", None, batch
        return
    yield from zip(leaf_names(combined), combined.flattened, parts, strict=True)


def live_iterator(combined: CombinedLoader, leaf: Any) -> Any:
    """The iterator from which Lightning is taking the batches of `leaf`, or None if there is none."""
    iterators = combined._iterator.iterators if combined._iterator is not None else ()
    return next((it for other, it in zip(combined.flattened, iterators, strict=False) if other is leaf), None)
