"""Runs one `Job` of the audit: a process for each rank, joined in a gloo group on this machine."""

import contextlib
import functools
import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lightning_seeds.tools.audit.rank import Rank
from lightning_seeds.tools.audit.records import Fetch, Job, RankLog, Run
from lightning_seeds.tools.audit.training import train
from lightning_seeds.tools.runs.processes import Channel, supervise

_FETCHES = "*.fetches"  # The probe of each rank and worker writes its records into such a file.


def _rank_main(job: Job, channel: Channel) -> RankLog:
    rank, folder = channel.number, channel.folder
    # On Python 3.10, a worker that is forked while gloo's threads finish a collective can deadlock.
    os.register_at_fork(before=lambda: time.sleep(0.02))
    layout = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": job.ranks, "LOCAL_WORLD_SIZE": job.ranks}
    os.environ.update({name: str(value) for name, value in layout.items()}, NODE_RANK="0", GROUP_RANK="0")
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{folder / 'store'}", rank=rank, world_size=job.ranks
    )
    return train(job, folder, channel.say) if job.work else Rank(job, rank, folder, channel.say).run()


def _records(folder: Path) -> Iterator[Any]:
    """What the probes have written. A worker may have been killed in the middle of its last record."""
    for path in sorted(folder.glob(_FETCHES)):
        with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                yield pickle.load(file)


def launch(job: Job, timeout: float, show: Callable[[str], None], *, fresh: bool = False) -> Run:
    """Run `job`. If `fresh`, in new interpreters, whose string hashes differ from this one's."""
    with tempfile.TemporaryDirectory(prefix="lightning-seeds-") as name:
        channels = [Channel(Path(name), rank, f"Rank {rank}") for rank in range(job.ranks)]
        work = functools.partial(_rank_main, job)
        logs = supervise(work, channels, timeout, show, fresh=fresh, growing=_FETCHES)
        records = list(_records(Path(name)))
    # The other records are warnings of the probe's search, about generators that it may have missed.
    logs[0].unchecked += [text for record in records if not isinstance(record, Fetch) for text in record]
    return Run(logs, [record for record in records if isinstance(record, Fetch)])
