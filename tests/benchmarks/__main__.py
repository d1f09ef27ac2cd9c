"""`make bench`: prints the figures of docs/speed.md, each beside its goal."""

import argparse
import logging
import os
import warnings

import torch

from tests.benchmarks import gpu, long_traces, measures, scale

MEASURES = [*measures.MEASURES, scale.large_objects, scale.worker_memory, gpu.gpu]
MEASURES += [long_traces.long_traces]


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2g}" if abs(value) < 1 else f"{value:.1f}"


def line(figure):
    bound = "≥" if figure.unit.endswith("/s") else "≤"
    verdict = "" if figure.peer else f"{bound} {figure.goal:g}: {'met' if figure.met else '**missed**'}"
    measured = f"{number(figure.ours)} {figure.unit} | {number(figure.baseline)} ({figure.against})"
    return f"| {figure.work} | {measured} | {figure.ratio:.3f} | {verdict} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(measure.__name__ for measure in MEASURES)}")
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Work | Measured | Baseline | Ratio | Goal |\n|---|---|---|---|---|")
    for measure in MEASURES:
        for figure in measure() if measure.__name__ in arguments.only or not arguments.only else ():
            print(line(figure), flush=True)
