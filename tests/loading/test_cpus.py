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
        ({"SLURM_CPUS_PER_TASK": "32", "SLURM_NTASKS": "1"}, {"ranks_per_node": 4}, 7),
        ({"SLURM_CPUS_PER_TASK": "8", "SLURM_NTASKS": "8", "SLURM_NNODES": "2"}, {"ranks_per_node": 4}, 7),
        ({"SLURM_CPUS_PER_GPU": "6", "SLURM_NTASKS": "1"}, {"ranks_per_node": 4}, 5),
        ({"SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "32"}, {}, 7),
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
        {
            "membership": "5:cpuset:/x\n4:cpu,cpuacct:/a/b\n",
            "cpu/a/cpu.cfs_quota_us": "400000",
            "cpu/a/cpu.cfs_period_us": "100000",
            "cpu/a/b/cpu.cfs_quota_us": "-1",
            "cpu/a/b/cpu.cfs_period_us": "100000",
        },
    ],
)
def test_a_container_quota(machine, files):
    for name, text in files.items():
        (machine / name).parent.mkdir(parents=True, exist_ok=True)
        (machine / name).write_text(text)
    assert suggest_num_workers() == 3
    os.environ["SLURM_CPUS_PER_TASK"] = "16"
    assert suggest_num_workers() == 3


@pytest.mark.parametrize(
    "environment",
    [
        {"SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "32"},
        {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"},
        {"LOCAL_WORLD_SIZE": "4"},
    ],
)
def test_a_rank_that_is_bound_to_its_own_cpus_does_not_share_them(machine, monkeypatch, environment):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32 if pid else 8)))
    os.environ.update(environment)
    assert suggest_num_workers() == 7


def test_bad_input():
    with pytest.raises(SeedError, match="loaders is 0"):
        suggest_num_workers(loaders=0)
