"""Reads the seeds from a checkpoint, for a seeded DataModule in a program that has set none.

A test or a look at a batch needs the split that the weights were trained with, which only those seeds give.
"""

import os
from collections.abc import Mapping
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins import TorchCheckpointIO

from lightning_seeds.generators.settings import A_FUNCTION, check_sample_ids, check_streams, without_run
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.plugin.resume.state import STATE_KEY

# A checkpoint that has no entry of the callback's has its seed and streams under this key.
SEEDS_KEY = "lightning_seeds.seeds"


def seeds_in(path: Any, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments of `Settings` that a checkpoint was made with, if it says.

    `options` are the keyword arguments of the user's call, whose `weights_only` applies here too. A sharded
    checkpoint is a folder, which only its strategy can read.
    """
    if not (isinstance(path, (str, os.PathLike)) and get_filesystem(str(path)).isfile(str(path))):
        return None
    trust = {name: value for name, value in options.items() if name == "weights_only"}
    checkpoint = TorchCheckpointIO().load_checkpoint(str(path), **trust)
    if not (saved := checkpoint.get("callbacks", {}).get(STATE_KEY) or checkpoint.get(SEEDS_KEY)):
        return None
    seed = check_seed(saved.get("seed"), "The checkpoint's seed")
    sample_ids = None if saved.get("sample_ids") == A_FUNCTION else check_sample_ids(saved.get("sample_ids"))
    return {
        "seed": seed,
        "streams": without_run(check_streams(saved.get("streams"))),
        "sample_ids": sample_ids,
    }
