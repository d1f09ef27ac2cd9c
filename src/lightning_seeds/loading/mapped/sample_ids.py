"""Looks up the stable id of each sample, for a user who has passed `sample_ids`."""

import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from lightning_seeds.errors import SeedError, nearest, with_cause
from lightning_seeds.generators.settings import SampleIds
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection.contents import spaced
from lightning_seeds.loading.mapped.members import Members
from lightning_seeds.loading.sequences import length_of, plain_index

_PROBES = 8  # A checkpoint has a digest of this many ids, from each of this many base datasets.
_COMPARED = 2048  # Each worker looks for equal ids among about so many, at the start of a pass.
_OR_A_FUNCTION = "or pass a function of (dataset, index) as sample_ids."


def _lookup(dataset: Any, sample_ids: SampleIds) -> Callable[[Any], Any]:
    """The function that gives the id for an index of one base dataset."""
    if callable(sample_ids):
        return functools.partial(sample_ids, dataset)
    name = type(dataset).__name__
    try:
        ids = operator.attrgetter(sample_ids)(dataset)
    except AttributeError as error:
        raise SeedError(
            f"sample_ids is {sample_ids!r}, but {error}.{nearest(sample_ids, dir(dataset))} Give {name} a "
            f"list or a method of that name, with an id for each index, {_OR_A_FUNCTION}"
        ) from error
    if callable(ids):
        return ids  # type: ignore[no-any-return]
    is_column = hasattr(type(ids), "__getitem__") and not isinstance(ids, (str, bytes))
    if not is_column or length_of(ids) != length_of(dataset):
        raise SeedError(
            f"sample_ids is {sample_ids!r}, but that attribute of {name} does not have one id for each of "
            f"its {length_of(dataset)} samples. Name a list that has, or a method, {_OR_A_FUNCTION}"
        )
    # As an array, a table's column is read by position and not by its labels, and a tensor is read faster.
    is_array = hasattr(type(ids), "__array__") and not isinstance(ids, (Sequence, Mapping))
    return (np.asarray(ids) if is_array else ids).__getitem__


def _plain(value: Any, index: Any) -> str | int:
    """An id as text or as an integer. A path counts as its text, with forward slashes."""
    if isinstance(value, PurePath):
        return value.as_posix()
    value = plain_index(value)
    if isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    raise SeedError(
        f"sample_ids gives a {type(value).__name__} for index {index}: {repr(value)[:80]}. An id must be a "
        "string, a path or an integer. Pass a function of (dataset, index) that returns one."
    )


class Ids:
    """The ids of a dataset's samples, from the base datasets beneath its subsets and concatenations."""

    def __init__(self, dataset: Any, sample_ids: SampleIds) -> None:
        self._members = Members(dataset, opens_subclasses=True)
        self._lookups = {id(leaf): _lookup(leaf, sample_ids) for leaf in self._members.leaves.values()}
        self._first: dict[str | int, Any] = {}  # The index at which each of the first ids has come up.

    def of(self, index: Any) -> str | int:
        leaf, within = self._members.locate(index)
        if within is None:
            raise SeedError(
                f"sample_ids cannot follow the index {index!r}. Use indices from 0 to the length."
            )
        value = self._lookups[id(leaf)](within if type(within) is int else plain_index(within))
        return value if type(value) is str or type(value) is int else _plain(value, within)

    def digest(self) -> str:
        """A digest of a few ids, by which a resume can tell one function from another."""
        found = []
        for leaf in list(self._members.leaves.values())[:_PROBES]:
            for index in spaced(length_of(leaf) or 0, _PROBES):
                try:
                    found.append(_plain(self._lookups[id(leaf)](index), index))
                except KeyError:  # The dataset is indexed by other keys than positions.
                    break
        return digest(found).hex()

    def shared(self, indices: list[Any], ids: list[str | int]) -> list[str]:
        """A warning if one of a batch's `ids` has come up for another index, early in this pass."""
        if len(self._first) >= _COMPARED:
            return []
        for index, name in zip(map(plain_index, indices), ids, strict=True):
            if (other := self._first.setdefault(name, index)) != index:
                text = (
                    f"The samples {other!r} and {index!r} have the same id, {name!r}, so they get the same "
                    "random draws. Make the ids unique across all joined datasets, for example by adding the "
                    "folder or the slice's number. To oversample, use a sampler, whose repeats draw anew."
                )
                return [with_cause(text, "samples share an id")]
        return []
