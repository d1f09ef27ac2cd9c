"""The tables of Lightning's and torch's private names are complete, and each entry is checked."""

import ast
import re

import lightning.pytorch as L
import pytest

from lightning_seeds import SeedError
from lightning_seeds.loading import torch_private
from lightning_seeds.plugin.lightning_private import names
from tests.kit import ROOT, Model, loader, trainer

SOURCE = ROOT / "src" / "lightning_seeds"
PRIVATE = re.compile(r"(?<![\w}])_[a-zA-Z]\w*")
OF_PYTHON = {"_replace", "_asdict", "_make", "_fields"}
SUFFIXES = {"_batches", "_dataloader", "_mask", "_orig", "_step"}  # These end a name that an f-string builds.


def names_in(paths):
    """The private names that these files define, and those that they use on other objects or in strings."""
    defined, used = set(), set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            defined.add(node.name)
        elif isinstance(node, ast.keyword):
            defined.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute) and PRIVATE.fullmatch(node.attr):
            (defined if ast.unparse(node.value) in ("self", "cls") else used).add(node.attr)
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            used.update(PRIVATE.findall(str(node.value)))
    return defined, used - OF_PYTHON - SUFFIXES


def listed(*texts):
    return set(PRIVATE.findall(" ".join(texts)))


TORCH = listed(*torch_private.NAMES.values(), torch_private.IGNORED_BY_DDP, torch_private.UNCOMPILED)


def test_lightnings_table_has_all_that_is_used_and_no_more():
    files = [path for path in (SOURCE / "plugin/lightning_private").glob("*.py") if path.name != "names.py"]
    table = listed(*names.NAMES, *names.NAMES.values(), names.ONLY_SET)
    defined, used = names_in(files)
    assert used - defined - TORCH <= table | {"_ProcessedTracker"}  # That is only a type's name.
    assert table - used - defined == {"_DataLoaderIterDataFetcher"}  # The check itself needs that.


def test_torchs_table_has_all_that_is_used():
    defined, used = names_in([SOURCE / "loading/torch_private.py"])
    assert {name for name in used - defined if not name.startswith("_seeds_")} <= TORCH | {"_count_is_unread"}


def test_no_other_part_of_the_plugin_or_the_tools_has_a_private_name_of_theirs():
    files = [p for top in ("plugin", "tools") for p in (SOURCE / top).rglob("*.py")]
    defined, _ = names_in(SOURCE.rglob("*.py"))
    _, used = names_in(path for path in files if path.parent.name != "lightning_private")
    assert used - defined <= {"_exit", "_lightning_seeds", "_target_"}  # The first is `os._exit`.


@pytest.mark.parametrize(
    ("callback", "name"),
    [
        (lambda: L.callbacks.StochasticWeightAveraging(0.1), "_latest_update_epoch"),
        (lambda: L.callbacks.ModelPruning("l1_unstructured"), "_original_layers"),
    ],
)
def test_a_callback_that_lacks_a_name_is_refused(callback, name):
    L.seed_everything(1)
    delattr(callback := callback(), name)
    with pytest.raises(SeedError, match=f"has no {type(callback).__name__}.{name}"):
        trainer(True, [callback]).fit(Model(), loader()())


def test_a_torch_that_lacks_a_name_is_refused(monkeypatch):
    L.seed_everything(1)
    monkeypatch.delattr("torch._foreach_copy_")
    with pytest.raises(SeedError, match=r"torch \S+ has no torch._foreach_copy_"):
        trainer().fit(Model(), loader()())
