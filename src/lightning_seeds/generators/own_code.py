"""Tells the modules that the user wrote from those of Python and of installed libraries."""

import functools
import glob
import os
import sys
import sysconfig
from pathlib import Path

from lightning_seeds.generators.edges import instance_dict, is_framework

_MAIN = ("__main__", "__mp_main__")  # a spawned process has the script under the second name
_OF_LIBRARIES: dict[str, object] = {}  # modules known not to be the user's, of which a process has thousands


@functools.lru_cache(maxsize=8)
def _library_folders(import_path: tuple[str, ...]) -> tuple[str, ...]:
    """Python's own folder, and each one on the import path into which pip has installed something."""
    installed = (
        folder
        for folder in map(os.path.abspath, import_path)
        if folder.endswith(("site-packages", "dist-packages")) or glob.glob("*.dist-info", root_dir=folder)
    )
    return tuple(os.path.join(folder, "") for folder in (sysconfig.get_path("stdlib"), *installed))


def _is_own(key: str, module: object) -> bool:
    file = (instance_dict(module) or {}).get("__file__")
    if is_framework(key) or key.partition(".")[0] == "lightning_seeds":
        return False
    if not isinstance(file, str):
        return key in _MAIN  # a notebook has no file
    return not file.startswith(_library_folders(tuple(sys.path)))


def is_own(key: str) -> bool:
    """Whether the module of that key in `sys.modules` is the user's."""
    module = sys.modules.get(key)
    if _OF_LIBRARIES.get(key) is module or not _is_own(key, module):
        _OF_LIBRARIES[key] = module
        return False
    return True


def own_modules() -> dict[str, object]:
    """The user's imported modules, by their keys in `sys.modules`.

    They come in the order in which their imports ended, with the script last. So a module that defines a
    variable comes before those that import it.
    """
    new = ((key, m) for key, m in sys.modules.copy().items() if _OF_LIBRARIES.get(key) is not m)
    return dict(sorted((item for item in new if is_own(item[0])), key=lambda item: item[0] in _MAIN))


def stable_name(key: str, module: object) -> str:
    """The module's name in a generator's path. A script has the same one when it is run and when imported."""
    variables = vars(module)
    name = str(getattr(variables.get("__spec__"), "name", key))
    file = Path(variables.get("__file__") or "")
    return name if "." in name or file.stem in ("", "__init__") else file.stem
