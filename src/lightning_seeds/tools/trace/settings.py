"""Collects the settings and versions that a trace records, so that `diff` can show how two runs were set up
differently.
"""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.loader import unwrap
from lightning_seeds.plugin.hook_owners import has_code
from lightning_seeds.plugin.lightning_private.combined import leaf_names, mode_of
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of, reload_interval
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.session import session_of

_LIBRARIES = (
    "torch",
    "lightning",
    "pytorch_lightning",
    "numpy",
    "torchvision",
    "datasets",
    "transformers",
    "albumentations",
    "kornia",
    "monai",
    "timm",
    "PIL",
    "cv2",
    "scipy",
)


def _target(datamodule: Any) -> str | None:
    """The TARGET by which the replay command would find this DataModule's class."""
    cls = type(datamodule)
    if datamodule is None or not cls.__qualname__.isidentifier():
        return None
    script = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return (
        f"{Path(script).name if script and cls.__module__ == '__main__' else cls.__module__}:{cls.__name__}"
    )


def _numbers(prefix: str, values: Any) -> dict[str, Any]:
    """The numbers among `values`. Texts may be paths or secrets, which do not belong in a committed file."""
    return {
        f"{prefix}.{name}": value for name, value in dict(values).items() if type(value) in (int, float, bool)
    }


def _seeds(trainer: Trainer) -> dict[str, Any]:
    session, text = session_of(trainer), os.environ.get("PL_GLOBAL_SEED", "")
    found = {"seed_everything": int(text) if text.isdigit() else None, "SeedCallback": False}
    if session is None or not session.is_open:
        return found
    settings = session.settings
    ours = {"seed": settings.seed, "streams": dict(settings.streams), "scopes": dict(settings.scopes)}
    ours |= {"sample_ids": settings.stored_ids} if settings.stored_ids else {}
    return {**found, **ours, "SeedCallback": session.options is not None}


def seed_in(settings: dict[str, Any]) -> Any:
    return settings.get("seed", settings.get("seed_everything"))


def run_name(weights: str, settings: dict[str, Any]) -> str:
    """A digest of what a run begins with. It leaves out the layout, so equal runs get one name."""
    chosen = [pair for pair in settings.items() if pair[0].startswith(("seed", "streams", "model.", "optim"))]
    return digest((weights, repr(chosen))).hex()[:16]


def settings_of(trainer: Trainer, layout: Layout) -> dict[str, Any]:
    device, combined = trainer.strategy.root_device, Loops(trainer).training_data
    module, datamodule = trainer.lightning_module, datamodule_of(trainer)
    source = datamodule or (module if has_code(trainer, module, "train_dataloader") else None)
    settings = {
        **_seeds(trainer),
        "world_size": layout.size,
        **({"devices": layout.devices} if layout.is_logical else {}),
        **({"logical_workers": layout.workers} if layout.workers else {}),
        **({"exact_weights": True} if layout.is_exact else {}),
        "num_nodes": trainer.num_nodes,
        "accumulate_grad_batches": trainer.accumulate_grad_batches,
        "reload_dataloaders_every_n_epochs": reload_interval(trainer),
        "strategy": type(trainer.strategy).__name__,
        "precision": trainer.precision,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn.benchmark": torch.backends.cudnn.benchmark,
        "gradient_clip_val": vars(trainer)["gradient_clip_val"],
        "max_epochs": trainer.max_epochs,
        "max_steps": trainer.max_steps,
        "datamodule": _target(source),
        "combined_mode": mode_of(combined),
        **_numbers("model", module.hparams),
        **_numbers("data", datamodule.hparams if datamodule else {}),
        "python": platform.python_version(),
        "lightning_seeds": importlib.metadata.version("lightning-seeds"),
    }
    for name in filter(sys.modules.__contains__, _LIBRARIES):
        settings[name] = str(getattr(sys.modules[name], "__version__", ""))
    for number, optimizer in enumerate(trainer.optimizers):
        settings[f"optimizer{number}"] = type(optimizer).__name__
        settings |= _numbers(f"optimizer{number}", optimizer.defaults)
    for name, leaf in zip(leaf_names(combined), combined.flattened, strict=True):
        own = getattr(unwrap(leaf), "__dict__", {})
        shown = ("batch_size", "num_workers", "persistent_workers", "drop_last")
        settings |= _numbers(
            "loader" if name == "0" else f"loader {name}", {key: own.get(key) for key in shown}
        )
    return settings
