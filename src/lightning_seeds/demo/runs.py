"""Runs the demo's config with some changes, and records what each rank was fed."""

import hashlib
import logging
import sys
import tempfile
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning.pytorch
import torch
from lightning.pytorch.cli import LightningCLI


def fingerprint(chunks: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(chunks)).hexdigest()[:12]


class Recorder(lightning.pytorch.Callback):
    """Records the samples that a rank is fed. It writes them to a file, since each rank is a process of its
    own.
    """

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.samples: list[tuple[int, int, int, str, list[bool]]] = []

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        for index, image, mask in zip(batch["index"], batch["image"], batch["mask"], strict=True):
            content = fingerprint([image.cpu().numpy().tobytes()])
            self.samples.append(
                (trainer.global_step, trainer.global_rank, int(index), content, mask.tolist())
            )

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        torch.save(self.samples, self.folder / f"{trainer.global_rank}.samples")
        trainer.save_checkpoint(self.folder / "end.ckpt")


@dataclass
class Result:
    """What one training run of the demo saw and ended with."""

    samples: list[tuple[int, int, int, str, list[bool]]]  # step, rank, index, content, mask
    weights: str
    metrics: dict[str, float]
    checkpoint: Path

    @property
    def data(self) -> str:
        """A fingerprint of each step's samples and their values, whichever rank had them."""
        steps = sorted((step, index, content) for step, _, index, content, _ in self.samples)
        return fingerprint([repr(steps).encode()])

    def equals(self, other: "Result") -> bool:
        return (self.data, self.weights) == (other.data, other.weights)

    @property
    def repeated_masks(self) -> int:
        return len(self.samples) - len({tuple(sample[4]) for sample in self.samples})


def run(config: Path, scratch: str, *changes: str, resume: Path | None = None) -> Result:
    """Train once. `changes` are arguments for LightningCLI, which override the config."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    logging.disable(logging.INFO)
    arguments = [f"--config={config}", f"--trainer.default_root_dir={folder}", *changes]
    arguments += [f"--trainer.callbacks+={__name__}.Recorder", f"--trainer.callbacks.folder={folder}"]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="(lightning|torch|jsonargparse)([.]|$)")
        warnings.filterwarnings("ignore", message="LightningCLI's args")
        cli = LightningCLI(args=arguments, run=False, save_config_callback=None)
        sys.stdout.flush()  # or each forked rank would print it again
        cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=resume)
    samples = [
        sample for path in sorted(folder.glob("*.samples")) for sample in torch.load(path, weights_only=True)
    ]
    weights = fingerprint(tensor.numpy().tobytes() for tensor in cli.model.state_dict().values())
    metrics = {name: float(value) for name, value in cli.trainer.callback_metrics.items()}
    return Result(samples, weights, metrics, folder / "end.ckpt")
