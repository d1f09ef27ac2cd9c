import os

import pytest

from lightning_seeds import SeedError, suggest_num_workers
from lightning_seeds.loading import cpus


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine of 32 CPUs, whose control group files are under the returned folder."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)))
    monkeypatch.setattr(cpus, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cpus, "_MEMBERSHIP", tmp_path / "membership")
    return tmp_path


@pytest.mark.parametrize(
    ("environment", "arguments", "expected"),
    [
        ({}, {}, 31),
        ({}, {"ranks_per_node": 4}, 7),
        ({}, {"ranks_per_node": 4, "loaders": 3}, 2),
        ({}, {"ranks_per_node": 4, "loaders": 30}, 1),
        ({}, {"ranks_per_node": 32}, 0),
        ({}, {"batch_size": 10}, 3),
        ({"LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "64"}, {}, 3),
        ({"SLURM_CPUS_PER_TASK": "6", "SLURM_NTASKS_PER_NODE": "4(x2)"}, {}, 5),
        ({"SLURM_CPUS_PER_TASK": "24", "LOCAL_WORLD_SIZE": "4"}, {}, 5),
    ],
)
def test_suggestions(machine, environment, arguments, expected):
    os.environ.update(environment)
    assert suggest_num_workers(**arguments) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "450000 100000\n"},
        {"membership": "0::/a/b\n", "a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"},
        {"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"},
    ],
)
def test_a_container_quota(machine, files):
    for name, text in files.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(text)
    assert suggest_num_workers() == 3


def test_bad_input():
    with pytest.raises(SeedError, match="loaders is 0"):
        suggest_num_workers(loaders=0)
