"""Which rows a map-style dataset holds: by its indices, by its lists, and by a few samples."""

import contextlib
import dataclasses
from typing import Any

from torch.utils.data import Subset

from lightning_seeds.generators.generator_set import SearchContext
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading import contents, copies
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.map_fetcher import MapFetcher, MapRequest
from lightning_seeds.loading.order import Step
from lightning_seeds.loading.rows import Rows
from lightning_seeds.loading.sequences import length_of, plain_index, unchanged
from lightning_seeds.tools.audit.probe import leaves_of
from lightning_seeds.tools.audit.records import Members, Row

_MOST_LISTED = 200_000
_FETCHED = 12


def _listed(dataset: Any) -> frozenset[bytes]:
    """A digest of each row of the lists and arrays that it holds, if those tell the rows apart."""
    positions = None
    while isinstance(dataset, Subset):
        indices = list(map(plain_index, dataset.indices))
        positions = indices if positions is None else [indices[position] for position in positions]
        dataset = dataset.dataset
    size = length_of(dataset) or 0
    held = (value for _, value in contents.held(dataset))
    columns = [value for value in held if contents.is_column(value) and len(value) == size <= _MOST_LISTED]
    numbers = [digest([number]) for number in range(size)] if columns else []
    read = [rows for column in columns if (rows := contents.row_digests(column, size)) != numbers]
    telling = [rows for rows in read if 2 * len(set(rows)) > size]
    chosen = (range(size) if positions is None else positions) if telling else ()
    return frozenset(b"".join(rows[position] for rows in telling) for position in chosen)


def look_at(loader: Any) -> Members:
    """Before any sample is read. It runs none of the dataset's fetching code."""
    rows = Rows.of(loader.dataset, loader.batch_sampler or loader.sampler)
    return Members(
        rows.parts,
        Rows.of(loader.dataset, None).order,
        copies.columns_of(loader.dataset),
        _listed(loader.dataset),
    )


def _fetched(dataset: Any, seed: int) -> list[Row]:
    """With every generator seeded alike on all ranks."""
    fetcher = MapFetcher(
        dataset, unchanged, SearchContext(Settings(seed)), LoaderId(), batched=False, per_rank=False
    )
    requests = (
        MapRequest(0, 0, 0, Step([index], [0]))
        for index in contents.spaced(length_of(dataset) or 0, _FETCHED)
    )
    return [dict(leaves_of(fetcher.fetch(request).batch)) for request in requests]


def _differing(first: list[Row], second: list[Row]) -> frozenset[str]:
    return frozenset(leaf for a, b in zip(first, second, strict=True) for leaf in a if a[leaf] != b.get(leaf))


def with_samples(members: Members, dataset: Any) -> Members:
    """Call it last, as it may change the dataset. One that takes other keys or needs a worker gives none."""
    with contextlib.suppress(Exception):
        first, again, other = (_fetched(dataset, seed) for seed in (0, 0, 1))
        return dataclasses.replace(
            members, samples=first, unsteady=_differing(first, again), drawn=_differing(first, other)
        )
    return members
