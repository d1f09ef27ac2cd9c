"""Gathers, within a rank, the evidence of which rows a map-style dataset holds.

The audit reads only a few batches, so it cannot compare the rows themselves. It uses the dataset's indices,
its lists of files or ids, and a few samples.
"""

import contextlib
import os
from typing import Any

from torch.utils.data import DataLoader, SequentialSampler, Subset

from lightning_seeds.generators.generator_set import SearchContext
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.inspection import contents, copies, fields
from lightning_seeds.loading.inspection.fields import Row
from lightning_seeds.loading.inspection.rows import Part, Rows
from lightning_seeds.loading.loader_id import LoaderId
from lightning_seeds.loading.mapped.fetcher import MapFetcher
from lightning_seeds.loading.mapped.sample_seeds import MapRequest
from lightning_seeds.loading.order.sharding import Step
from lightning_seeds.loading.sequences import length_of, position_of, unchanged
from lightning_seeds.tools.audit.identity import DUPLICATES
from lightning_seeds.tools.audit.records import Contents

_MOST_LISTED = 200_000
_MOST_FILES = 20_000
_FILE_BYTES = 16_384  # read from the start of each file
_FETCHED = 12


def _file_in(row: Any, folders: list[str]) -> str | None:
    """The first text in `row` that names a file in one of `folders`."""
    names = (str(leaf) for _, leaf in contents.leaves(row) if isinstance(leaf, (str, os.PathLike)))
    paths = (os.path.join(folder, name) for name in names for folder in folders)
    return next(filter(os.path.isfile, paths), None)


def _file_digest(path: str) -> bytes:
    """A file is known by its content, since one file can have many names, and two folders may use the same
    name.
    """
    with open(path, "rb") as file:
        return digest([os.path.getsize(path), file.read(_FILE_BYTES)])


def _listed(dataset: Any, parts: tuple[Part, ...]) -> frozenset[bytes]:
    """A name for each row that `parts` select: a digest of its file, or else of its entries in the dataset's
    columns. The set is empty if neither names the rows.
    """
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    size = length_of(dataset) or 0
    if [part.size for part in parts] != [size] or size > _MOST_LISTED:
        return frozenset()
    chosen = range(size) if parts[0].positions is None else parts[0].positions.tolist()
    columns = [held for _, held in contents.held(dataset) if contents.is_column(held) and len(held) == size]
    texts = (own for own in getattr(dataset, "__dict__", {}).values() if isinstance(own, (str, os.PathLike)))
    folders = [*map(str, filter(os.path.isdir, texts)), ""]
    for column in columns:
        if _file_in(contents.rows_at(column, contents.spaced(size, 1)), folders):
            rows = contents.rows_at(column, range(size))
            paths = (_file_in(rows[n], folders) for n in chosen if size <= _MOST_FILES)
            return frozenset(_file_digest(path) for path in paths if path)
    read = (contents.row_digests(column, size) for column in columns)
    naming = [rows for rows in read if fields.column_names_rows(rows, range(size))]
    names = [b"".join(rows[position] for rows in naming) for position in (chosen if naming else ())]
    return frozenset(names if fields.are_unique(names, duplicates=DUPLICATES) else ())


def look_at(dataset: Any) -> Contents:
    """What the dataset's attributes show. Call this before any sample is read, as reading may fill caches."""
    return Contents(Rows.of(dataset, None).order, copies.columns_of(dataset))


def add_parts(found: Contents, loader: DataLoader[Any], batches: list[list[Any]] | None) -> None:
    """Add the rows that the loader's sampler selects.

    `batches` has the indices of a whole epoch in one process. They show the selection even if the sampler is
    of a kind that we cannot read.
    """
    dataset: Any = loader.dataset
    parts, size = Rows.of(dataset, loader.batch_sampler or loader.sampler).parts, length_of(dataset) or 0
    chosen = {position_of(index, size) for batch in batches or () for index in batch}
    if not parts and chosen and None not in chosen:
        parts = Rows.of(dataset, SequentialSampler(dataset) if len(chosen) == size else list(chosen)).parts
    found.parts, found.listed = parts, _listed(dataset, parts)


def _fetched(dataset: Any, seed: int) -> list[Row]:
    """A few evenly spaced samples, with every generator seeded alike on all ranks."""
    context = SearchContext(Settings(seed))
    fetcher = MapFetcher(dataset, unchanged, context, LoaderId(), batched=False, per_rank=False)
    indices = contents.spaced(length_of(dataset) or 0, _FETCHED)
    requests = (MapRequest(0, 0, 0, Step([index], [0])) for index in indices)
    return [fields.fields_of(fetcher.fetch(request).batch, whole=True) for request in requests]


def _differing(first: list[Row], second: list[Row]) -> frozenset[str]:
    return frozenset(name for a, b in zip(first, second, strict=True) for name in a if a[name] != b.get(name))


def add_samples(found: Contents, dataset: Any) -> None:
    """Add a few samples. Call this last, as fetching them may change the dataset.

    A dataset that takes keys other than positions, or works only in a worker, fails here and adds none.
    """
    with contextlib.suppress(Exception):
        first, again, other = (_fetched(dataset, seed) for seed in (0, 0, 1))
        found.samples, found.unsteady, found.drawn = first, _differing(first, again), _differing(first, other)
