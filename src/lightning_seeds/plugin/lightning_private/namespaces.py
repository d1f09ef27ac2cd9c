"""Imports both of Lightning's packages, without changing how the program's own one logs.

The callback derives from the classes of both `lightning.pytorch` and `pytorch_lightning`. The two share a
logger and a class of deprecation warnings, and importing either one points those at itself. So they are put
back afterwards.
"""

import importlib
import sys

# If the program has imported neither, the last one keeps the logger.
_PACKAGES = ("pytorch_lightning", "lightning.pytorch")


def _import_both() -> None:
    shared = importlib.import_module("lightning_utilities.core.rank_zero")
    was_imported = any(name in sys.modules for name in (*_PACKAGES, "lightning_fabric"))
    before = {name: getattr(shared, name, None) for name in ("log", "rank_zero_deprecation_category")}
    for name in _PACKAGES:
        importlib.import_module(name)
    if was_imported:
        vars(shared).update(before)


_import_both()
