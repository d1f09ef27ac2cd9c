"""Each recipe runs and shows its point. A test's name starts with that of its file."""

import ast
import re
from pathlib import Path

import pytest
import torch

import lightning_seeds
from lightning_seeds import SeedCallback, SeedWarning
from tests.examples.kit import EXAMPLES, fingerprints, load, run
from tests.kit import ROOT

RECIPES = sorted(path.stem for path in EXAMPLES.glob("*.py") if path.stem != "tutorial")


@pytest.mark.parametrize("name", RECIPES)
def test_each_file_has_a_test_and_a_section(name):
    assert any(test.startswith(f"test_{name.removeprefix('test_')}_") for test in globals())
    assert f"`examples/{name}.py`" in (ROOT / "docs/recipes.md").read_text()


@pytest.mark.parametrize("name", [*RECIPES, "tutorial"])
def test_each_file_uses_public_names_only(name):
    for node in ast.walk(ast.parse((EXAMPLES / f"{name}.py").read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("lightning_seeds"):
            assert node.module == "lightning_seeds"
            assert {alias.name for alias in node.names} <= set(lightning_seeds.__all__)


def test_mri_masks_repeat_only_without_the_plugin():
    stock, seeded = ([int(n) for n in re.findall(r"\d+", line)] for line in run("mri_masks").splitlines())
    assert stock == [16, 96, 4]
    assert seeded == [96, 96, 4]


@pytest.mark.slow
def test_language_model_is_the_same_on_another_layout():
    one = fingerprints(run("language_model"))
    assert fingerprints(run("language_model", "--devices", "2", "--workers", "1")) == one


@pytest.mark.slow
def test_diffusion_is_the_same_on_two_devices():
    one = fingerprints(run("diffusion"))  # first, so that the forked ranks find its imports done
    assert fingerprints(run("diffusion", "--devices", "2")) == one


@pytest.mark.slow
def test_shared_gpus_resumes_on_four_real_ranks_with_no_warning():
    whole = fingerprints(run("shared_gpus", ranks=4))
    assert fingerprints(run("shared_gpus", "--resume", "shared_gpus/step=5.ckpt", ranks=4)) == whole


def test_k_fold_holds_each_row_out_once_a_round():
    folds = [ast.literal_eval(rows) for rows in re.findall(r"\[.*\]", run("k_fold"))]
    first, second = folds[:3], folds[3:]
    for parts in (first, second):
        assert sorted(row for part in parts for row in part) == list(range(12))
    assert sorted(first) != sorted(second)


def test_predict_augmented_varies_by_pass_and_not_by_run():
    first, second = (line.split(":")[1].split() for line in run("predict_augmented").splitlines())
    assert first == second
    assert len(set(first[:4])) == 4


def test_predict_augmented_needs_vary_predict():
    example = load("predict_augmented")
    example.SeedCallback = lambda **options: SeedCallback(verbose=False)
    with pytest.warns(SeedWarning, match="vary_predict"):
        assert torch.equal(*example.predict(passes=2))


def test_sources_each_spread_the_loss():
    found = re.findall(r"(?m)^(.+?) +mean .* sd (.*)$", run("sources", "--runs", "2", "--plot", "out.png"))
    spreads = {name: float(spread) for name, spread in found}
    assert spreads.pop("nothing") == 0
    assert len(spreads) == 4 and all(spreads.values())
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_sources_do_not_move_under_the_run_s_own_seed():
    train = load("sources").run
    assert train(order=0) == train() != train(order=1)


def test_reproducible_passes_its_diff_until_a_sample_ignores_the_seed(tmp_path):
    example = load("test_reproducible")
    example.test_the_worker_count_changes_no_step(tmp_path / "sound")
    example.SeedCallback = lambda: SeedCallback(scopes={"dataset.rng": "off"})
    with pytest.raises(AssertionError, match="`data`"):
        example.test_the_worker_count_changes_no_step(tmp_path / "faulty")


@pytest.mark.slow
def test_reproducible_passes_its_audit():
    load("test_reproducible").test_the_data_has_no_seeding_fault()


def test_plain_pytorch_resumes():
    output = run("plain_pytorch")
    whole, resumed = fingerprints(output)
    assert whole == resumed and "stopped after 11 steps" in output


@pytest.mark.parametrize("devices", ["1", pytest.param("2", marks=pytest.mark.slow)])
def test_with_fabric_resumes(devices):
    output = run("with_fabric", "--devices", devices)
    whole, resumed = fingerprints(output)
    assert whole == resumed and "stopped after 19 steps" in output
