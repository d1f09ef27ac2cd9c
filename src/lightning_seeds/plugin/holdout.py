"""Keeps the rows that a model was trained on, and sees whether an evaluation reads any of them."""

import base64
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_seeds.errors import SeedError
from lightning_seeds.loading.rows import Part, Positions, Rows, distinct
from lightning_seeds.loading.state import check_fields
from lightning_seeds.memo import ObjectMemo

_ALL = "all"


def _packed(positions: Positions) -> str:
    """The gaps between the positions, compressed: about two bits a row for a random split."""
    gaps = np.diff(positions, prepend=0).astype("<u8").view(np.uint8).reshape(-1, 8)
    return base64.b64encode(zlib.compress(gaps.T.tobytes())).decode()


def _unpacked(text: str) -> Positions:
    gaps = np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype=np.uint8).reshape(8, -1)
    return np.cumsum(gaps.T.copy().view("<u8")).astype(np.int64)


class Trained:
    """For each base dataset, the positions that training has read from. None stands for all of them."""

    _OF_MODULES: ObjectMemo["Trained"] = ObjectMemo()

    def __init__(self) -> None:
        self._rows: dict[str, Positions | None] = {}
        self._texts: dict[str, str] = {}  # packing a million positions takes too long for each checkpoint

    @classmethod
    def of(cls, module: object) -> "Trained":
        """The record of this module's weights. It outlives the Trainer, as they do."""
        return cls._OF_MODULES.get(module, cls)

    def __bool__(self) -> bool:
        return bool(self._rows)

    def clear(self) -> None:
        self._rows, self._texts = {}, {}

    def add(self, rows: Rows | None) -> None:
        for part in rows.parts if rows else ():
            assert part.base
            before = self._rows.get(part.base, np.empty(0, np.int64))
            if before is None:
                continue
            after = None if part.positions is None else distinct(np.concatenate([before, part.positions]))
            if after is None or len(after) > len(before):
                self._rows[part.base] = after
                self._texts.pop(part.base, None)

    def state(self) -> dict[str, str]:
        for base, positions in self._rows.items():
            if base not in self._texts:
                self._texts[base] = _ALL if positions is None else _packed(positions)
        return dict(self._texts)

    def load(self, state: Mapping[str, Any]) -> None:
        """Take the record from a checkpoint's state. The first release saved none."""
        check_fields({"trained": {}, **state}, {"trained": dict})
        texts = dict(state.get("trained", {}))
        try:
            self._rows = {base: None if text == _ALL else _unpacked(text) for base, text in texts.items()}
        except (TypeError, ValueError, zlib.error):
            raise SeedError(
                "The saved lightning-seeds state is damaged: 'trained' cannot be read. "
                "Use another checkpoint."
            ) from None
        self._texts = texts

    def _among(self, part: Part) -> int:
        if part.base not in self._rows:
            return 0
        trained = self._rows[part.base]
        if part.positions is None:
            # With no index on either side there is no split: the user has passed one dataset twice.
            return 0 if trained is None else len(trained)
        return len(part.positions) if trained is None else int(np.isin(part.positions, trained).sum())

    def leak(self, rows: Rows | None) -> tuple[int, int]:
        """How many of `rows` were trained on, and how many there are."""
        parts = rows.parts if rows else ()
        return sum(map(self._among, parts)), sum(
            p.size if p.positions is None else len(p.positions) for p in parts
        )
