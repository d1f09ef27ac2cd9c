"""Tells the modules that the user wrote from those of Python and of installed libraries."""

import functools
import glob
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any

from lightning_seeds.generators.edges import instance_dict, is_framework

_MAIN = ("__main__", "__mp_main__")  # a spawned process has the script under the second name


@functools.lru_cache(maxsize=8)
def _library_folders(import_path: tuple[str, ...]) -> tuple[str, ...]:
    """Python's own folder, and each one on the import path into which pip has installed something."""
    installed = (
        folder
        for folder in import_path
        if folder.endswith(("site-packages", "dist-packages")) or glob.glob("*.dist-info", root_dir=folder)
    )
    return tuple(os.path.join(folder, "") for folder in (sysconfig.get_path("stdlib"), *installed))


def own_modules() -> dict[str, Any]:
    """The user's imported modules, by their keys in `sys.modules`.

    They come in the order in which their imports ended, with the script last. So a module that defines a
    variable comes before those that import it.
    """
    libraries = _library_folders(tuple(os.path.abspath(folder) for folder in sys.path))
    found = {}
    for key, module in sys.modules.copy().items():
        file = (instance_dict(module) or {}).get("__file__")
        is_own = not file.startswith(libraries) if isinstance(file, str) else key in _MAIN  # a notebook
        if is_own and not (is_framework(key) or key.partition(".")[0] == "lightning_seeds"):
            found[key] = module
    return dict(sorted(found.items(), key=lambda item: item[0] in _MAIN))


def stable_name(key: str, module: Any) -> str:
    """The module's name in a generator's path. A script has the same one when it is run and when imported."""
    variables = vars(module)
    name = str(getattr(variables.get("__spec__"), "name", key))
    file = Path(variables.get("__file__") or "")
    return name if "." in name or file.stem in ("", "__init__") else file.stem
