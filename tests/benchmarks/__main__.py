"""`make bench`: prints the table of docs/speed.md, and draws its plot."""

import argparse
import logging
import os
import warnings

import torch
from matplotlib.figure import Figure

from tests.benchmarks.measures import MEASURES


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.2g}" if abs(value) < 1 else f"{value:.1f}"


def line(figure):
    bound = "≥" if figure.unit.endswith("/s") else "≤"
    verdict = "" if figure.peer else f"{bound} {figure.goal:g}: {'met' if figure.met else '**missed**'}"
    measured = f"{number(figure.ours)} {figure.unit} | {number(figure.baseline)} ({figure.against})"
    return f"| {figure.work} | {measured} | {figure.ratio:.3f} | {verdict} |"


def draw(figures, path):
    figures = [figure for figure in figures if not figure.peer]
    costs = [
        figure.goal / figure.ratio if figure.unit.endswith("/s") else figure.ratio / figure.goal
        for figure in figures
    ]
    picture = Figure(figsize=(8, 0.26 * len(figures) + 0.9), layout="constrained")
    axes = picture.subplots()
    axes.barh([f.work for f in figures], costs, color=["#27406b" if f.met else "#cc3326" for f in figures])
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xlabel="Cost as a share of what the goal allows (red: missed)", ylim=(len(figures) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(path, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"of {', '.join(measure.__name__ for measure in MEASURES)}")
    parser.add_argument("--plot", metavar="FILE")
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Work | Measured | Baseline | Ratio | Goal |\n|---|---|---|---|---|")
    figures = []
    for measure in MEASURES:
        for figure in measure() if measure.__name__ in arguments.only or not arguments.only else ():
            figures.append(figure)
            print(line(figure), flush=True)
    if arguments.plot:
        draw(figures, arguments.plot)
