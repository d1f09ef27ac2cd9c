"""Imports both of Lightning's packages, and leaves its logging as the program had it.

Importing either one points the logger and the deprecation class that they share at itself.
"""

import importlib
import sys

_PACKAGES = ("pytorch_lightning", "lightning.pytorch")  # if the program has imported neither, the last wins


def _import_both() -> None:
    shared = importlib.import_module("lightning_utilities.core.rank_zero")
    was_imported = any(name in sys.modules for name in (*_PACKAGES, "lightning_fabric"))
    before = {name: getattr(shared, name, None) for name in ("log", "rank_zero_deprecation_category")}
    for name in _PACKAGES:
        importlib.import_module(name)
    if was_imported:
        vars(shared).update(before)


_import_both()
