"""Which rows a map-style dataset holds: by its indices, by its lists, and by a few samples."""

import contextlib
import dataclasses
import os
from typing import Any

from torch.utils.data import SequentialSampler, Subset

from lightning_seeds.generators.generator_set import SearchContext
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection import contents, copies
from lightning_seeds.loading.inspection.rows import Part, Rows
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.mapped.fetcher import MapFetcher
from lightning_seeds.loading.mapped.sample_seeds import MapRequest
from lightning_seeds.loading.order.sharding import Step
from lightning_seeds.loading.sequences import length_of, position_of, unchanged
from lightning_seeds.tools.audit.identity import is_unique
from lightning_seeds.tools.audit.probe import leaves_of
from lightning_seeds.tools.audit.records import Members, Row

_MOST_LISTED = 200_000
_MOST_FILES = 20_000
_READ = 16_384  # bytes of each
_FETCHED = 12


def _file_in(row: Any, folders: list[str]) -> str | None:
    names = (str(leaf) for _, leaf in contents.leaves(row) if isinstance(leaf, (str, os.PathLike)))
    paths = (os.path.join(folder, name) for name in names for folder in folders)
    return next(filter(os.path.isfile, paths), None)


def _file_digest(path: str | None) -> bytes:
    """From what it holds, since one file has many names, and two folders may use one name."""
    if path is None:
        return b""
    with open(path, "rb") as file:
        return digest([os.path.getsize(path), file.read(_READ)])


def _listed(dataset: Any, parts: tuple[Part, ...]) -> frozenset[bytes]:
    """A digest of each row's file, or of its entries in lists and arrays, if those tell the rows apart."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    size = length_of(dataset) or 0
    if [part.size for part in parts] != [size] or size > _MOST_LISTED:
        return frozenset()
    chosen = range(size) if parts[0].positions is None else parts[0].positions.tolist()
    columns = [
        value for _, value in contents.held(dataset) if contents.is_column(value) and len(value) == size
    ]
    settings = (
        value for value in getattr(dataset, "__dict__", {}).values() if isinstance(value, (str, os.PathLike))
    )
    folders = [*map(str, filter(os.path.isdir, settings)), ""]
    for column in columns:
        if _file_in(contents.rows_at(column, contents.spaced(size, 1)), folders):
            rows = contents.rows_at(column, range(size))
            return frozenset(
                _file_digest(_file_in(rows[n], folders)) for n in (chosen if size <= _MOST_FILES else ())
            ) - {b""}
    numbers = [digest([number]) for number in range(size)] if columns else []
    read = [rows for column in columns if (rows := contents.row_digests(column, size)) != numbers]
    telling = [rows for rows in read if 2 * len(set(rows)) > size]
    identities = [b"".join(rows[position] for rows in telling) for position in (chosen if telling else ())]
    return frozenset(identities if is_unique(identities) else ())


def look_at(dataset: Any) -> Members:
    """Before any sample is read. It runs none of the dataset's fetching code."""
    return Members(Rows.of(dataset, None).order, copies.columns_of(dataset))


def with_parts(members: Members, loader: Any, batches: list[list[Any]] | None) -> Members:
    """`batches` are one process's whole epoch. They show what a sampler chooses, whatever has wrapped it."""
    dataset = loader.dataset
    parts, size = Rows.of(dataset, loader.batch_sampler or loader.sampler).parts, length_of(dataset) or 0
    chosen = {position_of(index, size) for batch in batches or () for index in batch}
    if not parts and chosen and None not in chosen:
        parts = Rows.of(dataset, SequentialSampler(dataset) if len(chosen) == size else list(chosen)).parts
    return dataclasses.replace(members, parts=parts, listed=_listed(dataset, parts))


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
