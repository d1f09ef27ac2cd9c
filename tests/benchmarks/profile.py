"""Where the added time goes: `python -m tests.benchmarks.profile`.

It times a few functions in place. A profiler would slow all calls, and hide the cost of cold caches.
"""

import collections
import logging
import time
import warnings

import torch

from lightning_seeds import SeedCallback
from lightning_seeds.generators.generator_set import GeneratorSet
from lightning_seeds.generators.reseeding import Reseeder, Saved
from lightning_seeds.keys.shuffle import Shuffle
from lightning_seeds.loading.state.fingerprints import LazyFingerprint
from tests.benchmarks.measures import drain, ours, step_time
from tests.benchmarks.pipelines import Cifar

PARTS = {
    "Reseeding": [(Reseeder, "apply_spread")],
    "Saving and restoring": [(Saved, "__init__"), (Saved, "restore")],
    "Watching for new generators": [(GeneratorSet, "changes")],
    "The batch fingerprint": [(LazyFingerprint, "__init__")],
    "Shuffling": [(Shuffle, "at")],
}
spent = collections.Counter()


def timed(part, function):
    def wrapper(*args):
        start = time.perf_counter()
        result = function(*args)
        spent[part] += time.perf_counter() - start
        return result

    return wrapper


def report(work, count, run):
    run()
    spent.clear()
    run()
    print(f"| {work} | " + " | ".join(f"{spent[part] / count * 1e6:.1f}" for part in PARTS) + " |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    for part, methods in PARTS.items():
        for cls, name in methods:
            setattr(cls, name, timed(part, getattr(cls, name)))
    print(f"| µs | {' | '.join(PARTS)} |\n|---{'|---' * len(PARTS)}|")
    report("A CIFAR-style sample", 2048, drain(ours(Cifar(2048), 128)))
    report("A batch of 256 from a list", 200, drain(ours(list(range(51_200)))))
    for size in (1, 32):
        report(
            f"A Trainer step, batch {size}",
            150,
            lambda n=size: step_time([SeedCallback(1, verbose=False)], n, 0),
        )
