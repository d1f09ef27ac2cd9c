"""`suggest_num_workers`, which works out how many CPUs this rank may really use."""

import math
import os
import re
from pathlib import Path

import torch

from lightning_seeds.errors import check_count

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_SAMPLES_A_WORKER = 4


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _quota() -> float:
    """The tightest CPU quota of this process's control group and its parents, in CPUs."""
    membership = _read(_MEMBERSHIP)

    def folders(controllers: str) -> list[Path]:
        own = re.search(rf"^\d+:{controllers}:/(.*)$", membership, re.MULTILINE)
        group = Path(own[1] if own else "")
        return [group, *group.parents]

    limits = [_read(_CGROUPS / folder / "cpu.max").split() for folder in folders("")]
    # Version 1 of control groups has a tree for each controller.
    for folder in folders(r"(?:\w+,)*cpu(?:,\w+)*"):
        limits.append(
            [_read(_CGROUPS / "cpu" / folder / f"cpu.cfs_{part}_us").strip() for part in ("quota", "period")]
        )
    valid = (limit for limit in limits if len(limit) == 2 and all(map(str.isdigit, limit)))
    return min((int(quota) / int(period) for quota, period in valid), default=math.inf)


def _from_environment(*names: str) -> int | None:
    """The positive number at the start of the first of these variables that has one."""
    found = (re.match(r"[1-9]\d*", os.environ.get(name, "")) for name in names)
    return next((int(match[0]) for match in found if match), None)


def _tasks_on_node() -> int:
    """The number of processes that SLURM or MPI has started on this node."""
    names = (
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "SLURM_STEP_TASKS_PER_NODE",
        "SLURM_NTASKS_PER_NODE",
        "SLURM_TASKS_PER_NODE",
    )
    nodes = _from_environment("SLURM_NNODES", "SLURM_JOB_NUM_NODES") or 1
    return _from_environment(*names) or math.ceil((_from_environment("SLURM_NTASKS") or 1) / nodes)


def _affinity(pid: int) -> int:
    try:
        return len(os.sched_getaffinity(pid))
    # This is not Linux, or the parent has ended.
    except (AttributeError, OSError):
        return os.cpu_count() or 1


def _share(ranks: int) -> float:
    """The CPUs that fall to one of the node's `ranks`."""
    usable, ranks_a_task = _affinity(0), max(1, ranks / _tasks_on_node())
    granted = _from_environment("SLURM_CPUS_PER_TASK")
    if per_gpu := _from_environment("SLURM_CPUS_PER_GPU"):
        granted = granted or int(per_gpu * ranks_a_task)
    # Where each rank is bound to CPUs of its own, its affinity is already its share of the launcher's.
    is_launched = _from_environment("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    on_node = _from_environment("SLURM_CPUS_ON_NODE") or (_affinity(os.getppid()) if is_launched else usable)
    if granted:
        return min(usable, granted, _quota()) / ranks_a_task
    return min(usable, on_node / ranks, _quota() / ranks)


def _ranks_on_node() -> int:
    if ranks := _from_environment("LOCAL_WORLD_SIZE"):
        return ranks
    if (tasks := _tasks_on_node()) > 1:
        return tasks
    # Lightning's own launcher gives only the total, and no node has more ranks than GPUs.
    total = _from_environment("WORLD_SIZE") or 1
    return min(total, torch.cuda.device_count() or total)


def suggest_num_workers(
    *, ranks_per_node: int | None = None, loaders: int = 1, batch_size: int | None = None
) -> int:
    """A `num_workers` for each loader, from the CPUs that affinity, container quota and SLURM allow.

    One CPU of each rank's share is left for training, so the result may be 0. Call it in a dataloader hook:
    before the launch, the environment does not yet say how many ranks there are.

        DataLoader(dataset, num_workers=suggest_num_workers(loaders=len(tasks)))

    Args:
        ranks_per_node: By default, what the launcher says. `trainer.num_devices` is exact.
        loaders: How many loaders of one rank run at the same time.
        batch_size: Caps the count at one worker for every four samples. Leave it out for costly samples.
    """
    counts = {"ranks_per_node": ranks_per_node, "loaders": loaders, "batch_size": batch_size}
    for name, value in counts.items():
        if value is not None:
            check_count(name, value, 1)
    spare = int(_share(ranks_per_node or _ranks_on_node())) - 1
    workers = max(spare // loaders, 1 if spare > 0 else 0)
    return workers if batch_size is None else min(workers, math.ceil(batch_size / _SAMPLES_A_WORKER))
