"""Draws the first masks that each rank and worker gave, without and with the plugin."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from lightning_seeds.demo.runs import Result

_SHOWN = 12
_KEPT, _REPEATED = (0.15, 0.25, 0.4), (0.8, 0.2, 0.15)


def draw(results: Mapping[str, Result], path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    rows = np.ravel(np.array(figure.subfigures(len(results), 1)))
    for (title, result), row in zip(results.items(), rows, strict=True):
        counts = Counter(tuple(sample[4]) for sample in result.samples)
        row.suptitle(
            f"{title}: {result.repeated_masks:,} of {len(result.samples):,} masks are repeats",
            x=0.01,
            ha="left",
        )
        for axes, (rank, worker) in zip(row.subplots(1, 4), np.ndindex(2, 2), strict=True):
            # Workers take the steps in turn, so step w is the first batch of worker w.
            masks = [sample[4] for sample in result.samples if sample[:2] == (worker, rank)][:_SHOWN]
            colours = np.array([_REPEATED if counts[tuple(mask)] > 1 else _KEPT for mask in masks])
            axes.imshow(np.where(np.array(masks)[..., None], colours[:, None], 0.96), aspect="auto")
            axes.set(xticks=[], yticks=[], xlabel=f"rank {rank}, worker {worker}")
    figure.savefig(path, dpi=110)
