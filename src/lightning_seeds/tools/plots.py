"""Draws the pictures that `--plot` asks for. They need the `plot` extra."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_seeds.errors import SeedError, printable
from lightning_seeds.keys.digest import is_tensor
from lightning_seeds.tools.audit.probe import arrays_in
from lightning_seeds.tools.audit.report import Report
from lightning_seeds.tools.replay.past_run import Replayed
from lightning_seeds.tools.trace.diff import Difference

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_PANELS = 12
_MOST_IMAGES = 64


def new_figure(width: float = 1, height: float = 1) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise SeedError("Drawing needs matplotlib. Install the `plot` extra of lightning-seeds.") from None
    return Figure(figsize=(width, height), layout="constrained")


def check_picture(path: Path) -> None:
    """Refuse a file name that cannot be drawn to, before the command does its work."""
    kinds = new_figure().canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds:
        raise SeedError(f"Cannot draw to {path}. End its name with .png, .svg or .pdf.")


def draw_streams(report: Report, path: Path) -> None:
    """A panel for each generator, with a cell for each worker and epoch. Cells that share a stream get the
    same number and colour.
    """
    faulty = {(finding.loader, finding.path) for finding in report.findings}
    panels = [
        (loader, name, cells) for loader, found in report.streams.items() for name, cells in found.items()
    ]
    panels = sorted(panels, key=lambda panel: panel[:2] not in faulty)[:_MOST_PANELS]
    columns = min(3, len(panels)) or 1
    rows = math.ceil(len(panels) / columns) or 1
    figure = new_figure(4 * columns, 2.8 * rows + 0.4)
    figure.suptitle("Cells with one number share a stream" if panels else "No draws were seen")
    for number, (loader, name, cells) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, number)
        places = sorted({(rank, worker) for rank, worker, _, _ in cells})
        epochs = 1 + max(epoch for _, _, epoch, _ in cells)
        streams = [stream for *_, stream in cells]
        for rank, worker, epoch, stream in cells:
            row = places.index((rank, worker))
            colour = f"C{(stream + 1) % 7}" if streams.count(stream) > 1 else "0.92"
            axes.barh(row, 0.96, 0.92, epoch - 0.48, color=colour, alpha=0.75)
            axes.text(epoch, row, str(stream + 1), ha="center", va="center")
        axes.set_xticks(range(epochs), [f"epoch {epoch}" for epoch in range(epochs)])
        axes.set_yticks(range(len(places)), [f"rank {rank}, worker {worker}" for rank, worker in places])
        axes.set_title(printable(f"{loader}\n{name}"), fontsize=9, parse_math=False)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
        axes.tick_params(length=0, labelsize=8)
    figure.savefig(path, dpi=130)


def draw_losses(result: Difference, path: Path) -> None:
    """Both losses by step, and below them how far they are apart."""
    figure, steps = new_figure(7, 4.5), list(result.losses)
    a, b = np.array(list(result.losses.values()), dtype=float).reshape(-1, 2).T
    above, below = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    above.plot(steps, a, label="A", marker="." if len(steps) < 100 else None)
    above.plot(steps, b, "--", label="B")
    gaps = abs(a - b)
    below.plot(steps, np.where(gaps > 0, gaps, np.nan), ".", color="C3")
    below.set_yscale("log" if (gaps > 0).any() else "linear")
    if result.step is None:
        title = "Equal" if result.equal else "No shared step"
    else:
        title = f"First difference at step {result.step}: {result.cause or 'one trace lacks it'}"
        for axes in (above, below):
            axes.axvline(result.step, color="0.5", linewidth=0.8)
    above.set(ylabel="loss", title=title)
    above.legend()
    below.set(xlabel="step", ylabel="|A - B|")
    figure.savefig(path, dpi=130)


def _images(batch: Replayed) -> Any:
    """The first array in the batch that looks like images, as (count, height, width, channels)."""
    for array in arrays_in(batch.data):
        if is_tensor(array):
            array = (array.abs() if array.is_complex() else array).detach().cpu().float().numpy()
        if batch.batch_idx is None:  # one sample
            array = array[None]
        if array.ndim == 3:
            array = array[..., None]
        elif array.ndim == 4 and array.shape[1] in (1, 3):
            array = np.moveaxis(array, 1, -1)
        has_image_shape = array.ndim == 4 and array.shape[-1] in (1, 3) and min(array.shape[1:3]) > 3
        if has_image_shape and array.dtype.kind in "buif":
            return array.astype(np.float32)
    return ()


def draw_batches(batches: list[Replayed], path: Path) -> None:
    """The first images of each batch, titled by dataset index."""
    cells = []
    for batch in batches:
        images = _images(batch)
        named = isinstance(batch.indices, list) and len(batch.indices) == len(images)
        cells += [(batch.indices[i] if named else "", image) for i, image in enumerate(images)]
    if not cells:
        raise SeedError(
            "The batch holds no array shaped like images, so there is nothing to draw. Use --save."
        )
    cells = cells[:_MOST_IMAGES]
    columns = min(8, len(cells))
    rows = math.ceil(len(cells) / columns)
    figure = new_figure(1.3 * columns, 1.5 * rows)
    for number, (index, image) in enumerate(cells, 1):
        axes = figure.add_subplot(rows, columns, number)
        image = np.nan_to_num(image, posinf=0, neginf=0)
        axes.imshow((image - image.min()) / (np.ptp(image) or 1), cmap="gray", vmin=0, vmax=1)
        axes.set_title(printable(index), fontsize=8, parse_math=False)
        axes.axis("off")
    figure.savefig(path, dpi=130)
