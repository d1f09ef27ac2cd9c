"""Records the rows that a model was trained on, and sees whether an evaluation reads any of them.

A "base dataset" is the one beneath any `Subset` or `ConcatDataset`, and rows are positions in it. The record
goes into checkpoints, so that a later `test` with another split is noticed.
"""

import base64
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.naming import users_state
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.loading.inspection.rows import Part, Positions, distinct
from lightning_seeds.loading.reader import Reader
from lightning_seeds.memo import ObjectMemo

# If training reads a whole base dataset, the record has one of these words in place of positions. The dataset
# was either read by itself, or as a member of a concatenation.
_ALL, _MEMBER = "all", "member"
# An iterable dataset has no positions. Its key in the record is this prefix and the digest of its shuffle's
# seed.
_ORDER = "order "


def _packed(positions: Positions) -> str:
    """Positions as text. The gaps between them are compressed, to about two bits a row for a random split."""
    gaps = np.diff(positions, prepend=0).astype("<u8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(zlib.compress(gaps.T.tobytes())).decode()


def _unpacked(text: str) -> Positions:
    gaps = np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype=np.uint8).reshape(8, -1)
    return np.cumsum(gaps.T.copy().view("<u8")).astype(np.int64)


def _library_orders(reader: Reader) -> Iterator[tuple[str, GeneratorRef]]:
    """The generators with which a library shuffles an iterable dataset, each with its key in the record."""
    for ref in reader.fetching_refs() if reader.order is None else ():
        if ref.declared in ("shared", "off") and (state := users_state(ref)):
            yield _ORDER + state.hex(), ref


class Trained:
    """What training has read: the positions in each base dataset, and the seeds of iterable datasets."""

    def __init__(self) -> None:
        self._rows: dict[str, Positions | str] = {}
        # This caches the packed form, since packing a million positions takes too long to repeat for each
        # checkpoint.
        self._texts: dict[str, str] = {}
        self.only_for: weakref.ref[Any] | None = None

    @staticmethod
    def of(trainer: Trainer) -> "Trained":
        """The record for the Trainer's module. It outlives the Trainer, as the module's weights do.

        A module may be trained afresh, as for the next fold of a cross-validation. The user may then load any
        fold's weights into it by hand, without our knowing. From then on, a record therefore holds only for
        the Trainer that made it.
        """
        module = trainer.lightning_module
        records = _RECORDS.get(module, lambda: [Trained()])
        if trainer.state.fn == "fit" and not trainer.global_step and records[0]:
            records[0] = Trained()
            records[0].only_for = weakref.ref(trainer)
        owner = records[0].only_for
        return records[0] if owner is None or owner() is trainer else Trained()

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, reader: Reader) -> None:
        """Record the rows of a training loader."""
        rows = reader.rows()
        for part in rows.parts if rows else ():
            assert part.base
            before = self._rows.get(part.base, np.empty(0, np.int64))
            if isinstance(before, str):
                continue
            if part.positions is None:
                self._set(part.base, _MEMBER if part.is_member else _ALL)
            elif len(after := distinct(np.concatenate([before, part.positions]))) > len(before):
                self._set(part.base, after)

    def add_orders(self, reader: Reader) -> None:
        """Record the seeds with which a library shuffles a training loader's iterable dataset."""
        for name, _ in _library_orders(reader):
            self._set(name, _ALL)

    def _set(self, base: str, rows: Positions | str) -> None:
        self._rows[base] = rows
        self._texts.pop(base, None)

    def state(self) -> dict[str, str]:
        """The record, as a checkpoint holds it."""
        for base, rows in self._rows.items():
            if base not in self._texts:
                self._texts[base] = rows if isinstance(rows, str) else _packed(rows)
        return dict(self._texts)

    def load(self, texts: Mapping[str, str]) -> None:
        try:
            self._rows = {base: t if t in (_ALL, _MEMBER) else _unpacked(t) for base, t in texts.items()}
        except (AttributeError, TypeError, ValueError, zlib.error):
            raise SeedError(
                "The saved lightning-seeds state is damaged: 'trained' cannot be read. "
                "Use another checkpoint."
            ) from None
        self._texts = dict(texts)

    def _among(self, part: Part) -> int:
        """How many rows of `part` were trained on."""
        if (trained := self._rows.get(part.base or "")) is None:
            return 0
        if isinstance(trained, str):
            # With no index on either side there is no split: the user has passed one dataset twice.
            is_chosen = part.positions is not None or part.is_member or trained == _MEMBER
            return part.count if is_chosen else 0
        return len(trained) if part.positions is None else int(np.isin(part.positions, trained).sum())

    def leak(self, reader: Reader) -> tuple[int, int]:
        """How many of the reader's rows were trained on, and how many there are."""
        parts = rows.parts if (rows := reader.rows()) else ()
        return sum(map(self._among, parts)), sum(part.count for part in parts)

    def shared_order(self, reader: Reader) -> str | None:
        """The path of a shuffle that had the same seed as one in training, and that we reseed. None if none.

        The user's code may cut a hold-out from two equally shuffled datasets by taking and skipping rows.
        Once each gets an order of its own, the two parts overlap.
        """
        for name, ref in _library_orders(reader) if any(n.startswith(_ORDER) for n in self._rows) else ():
            if name in self._rows and ref.may_be_cut and ref.scope != "off" and not ref.pattern:
                return ref.library or ref.path
        return None


# Each module's record is in a list of one, so that it can be replaced.
_RECORDS: ObjectMemo[list[Trained]] = ObjectMemo()
