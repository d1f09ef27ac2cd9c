"""`diff` of 10⁵ steps. The long traces repeat the steps of short real ones."""

import json
import tempfile
import time
import tracemalloc
from pathlib import Path

from lightning_seeds import TraceCallback, diff
from tests.benchmarks.measures import Figure, best
from tests.kit import ddp
from tests.tools.test_trace import Data, Net, lengthen

STEPS = 10**5


def long_traces():
    runs = {"a": (1, 4, 1), "seed": (1, 4, 2), "ranks": (2, 2, 1)}
    cases = {"equal": "a", "differing from step 0": "seed", "equal on 1 and 2 ranks": "ranks"}
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for run, (ranks, size, seed) in runs.items():
            options = {"model": lambda: Net(lr=0.0), "datamodule": lambda size=size: Data(batch_size=size)}
            ddp(ranks, seed=seed, callbacks=[TraceCallback(root / run)], **options)
            lengthen(root / run, root / f"long {run}", STEPS)
        for case, run in cases.items():
            folders = root / "long a", root / f"long {run}"

            def parse(folders=folders):
                for path in (path for folder in folders for path in folder.iterdir()):
                    with path.open() as lines:
                        for line in lines:
                            json.loads(line)

            def compare(folders=folders, run=run):
                assert diff(*folders).equal == (run != "seed")

            times = best(2, time.process_time, parse=parse, diff=compare)
            yield Figure(f"diff of 10⁵ steps, {case}", times["diff"], times["parse"], "s", "json.loads", 6)
        lengthen(root / "a", root / "short", STEPS // 10)
        peaks = []
        for folder in (root / "long a", root / "short"):
            tracemalloc.start()
            diff(folder, folder)
            peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
            tracemalloc.stop()
        yield Figure("The memory of that diff", *peaks, "MiB", "10⁴ steps", 1.1)
