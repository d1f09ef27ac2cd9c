"""Each recipe runs and shows its point. A test's name starts with that of its file."""

import ast
import contextlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import lightning_seeds
from lightning_seeds import SeedCallback, SeedWarning
from tests.examples.kit import EXAMPLES, fingerprints, load, run
from tests.kit import ROOT, in_processes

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


def _without_ids(*seed, sample_ids, **options):
    return SeedCallback(*seed, **options)


def _jitters(example, changed):
    """The numbers that `jitter` draws in a run by id, for each of the baseline's rows and each epoch."""
    drawn, by_row = [], {}

    def jitter(x):
        drawn.append(torch.randn(4))
        return x + 0.1 * drawn[-1]

    class Recorded(load("ablation").Rows):
        def __getitem__(self, index):
            sample = super().__getitem__(index)
            by_row.setdefault(index, []).append(drawn.pop().tolist())
            return sample

    example.jitter, example.Rows = jitter, Recorded
    example.run(3, changed, by_id=True)
    assert len(by_row) == (128 if changed else 116)
    return [tuple(numbers) for row in range(116) for numbers in by_row[row]]


def test_ablation_keeps_the_jitter_of_each_old_row():
    before, after = (_jitters(load("ablation"), changed) for changed in (False, True))
    assert before == after and len(set(before)) == 116 * 5


@pytest.mark.parametrize(
    "name, stand_in", [("SeedCallback", _without_ids), ("isolated", lambda transform, name: transform)]
)
def test_ablation_needs_both_sample_ids_and_isolated(name, stand_in):
    example = load("ablation")
    setattr(example, name, stand_in)
    assert set(_jitters(example, changed=False)).isdisjoint(_jitters(example, changed=True))


def test_ablation_prints_a_spread_for_each_pairing():
    found = dict(re.findall(r"(?m)^(.+?) +effect .* sd (.*)$", run("ablation", "--seeds", "2")))
    assert list(found) == ["unpaired", "paired by position", "paired by id"]


def test_diffusion_validation_follows_the_batch_size_only_without_the_seeds():
    by_batch, by_sample = (
        [float(loss) for loss in re.findall(r"([\d.]+) at", line)]
        for line in run("diffusion_validation").splitlines()
    )
    assert len(set(by_batch)) == 3
    assert by_sample == pytest.approx([by_sample[0]] * 3, abs=1.1e-4)  # The last digit may round either way.


def test_diffusion_validation_gives_each_sample_its_own_noise():
    example, drawn = load("diffusion_validation"), []

    class Recorded(example.NoiseBySample):
        def draw(self, points, seeds):
            t, noise = super().draw(points, seeds)
            drawn.extend(map(tuple, torch.cat([t, noise], dim=1).tolist()))
            return t, noise

    for batch_size in (8, 100):
        example.validate(Recorded, batch_size)
    assert drawn[:100] == drawn[100:] and len(set(drawn)) == 100


def test_active_learning_keeps_each_row_s_draws_as_the_set_grows():
    first, second, third = (model.jitter for _, model in load("active_learning").study())
    assert first.items() < second.items() < third.items()
    assert len(set(map(tuple, third.values()))) == 16 * 5


def test_active_learning_needs_sample_ids():
    example = load("active_learning")
    example.SeedCallback = _without_ids
    first, second = (model.jitter for _, model in example.study(rounds=2))
    assert all(first[key] != second[key] for key in first)


def test_active_learning_repeats():
    assert run("active_learning") == run("active_learning")


def _hydra(*overrides):
    """Hydra configures logging and keeps singletons, so it gets a process of its own."""
    return fingerprints(in_processes(1, lambda: run("hydra_project", *overrides))[0])


def test_hydra_project_follows_its_overrides():
    overrides = ["seed=1", "seed_callback.streams.augment=1", "seed_callback.sample_ids=null"]
    overrides += ["+seed_callback.streams.order=1", "+seed_callback.scopes={global: worker}"]
    default, *others = (_hydra(*override)[0] for override in [(), *zip(overrides)])
    assert len({default, *others}) == 1 + len(overrides)
    assert _hydra("data.workers=2") == [default]
    assert [path.name for path in Path().iterdir()] == ["outputs"]


def test_hydra_project_gives_a_job_of_a_sweep_the_weights_of_a_single_run():
    first, second, third = _hydra("--multirun", "seed=1,2,1")
    assert first == third != second
    assert _hydra("seed=2") == [second]


@pytest.mark.slow
def test_hydra_project_passes_verify():
    command = [sys.executable, "-m", "lightning_seeds", "verify", EXAMPLES / "hydra_project.py", "seed=1"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"(?m)^(\w+) +equal", result.stdout) == ["rerun", "workers", "resume"]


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


def test_plain_pytorch_needs_seed_step():
    example, checkpoint = load("plain_pytorch"), Path("run.pt")
    example.seed_step = lambda *args, **options: contextlib.nullcontext()
    whole = example.train(checkpoint)
    example.train(checkpoint, stop_at=11)
    assert fingerprints(example.train(checkpoint)) != fingerprints(whole)


@pytest.mark.parametrize("devices", ["1", pytest.param("2", marks=pytest.mark.slow)])
def test_with_fabric_resumes(devices):
    output = run("with_fabric", "--devices", devices)
    whole, resumed = fingerprints(output)
    assert whole == resumed and "stopped after 19 steps" in output
