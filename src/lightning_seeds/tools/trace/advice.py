"""Chooses the likely fix for a difference between two runs, from its cause and the runs' settings."""

from collections.abc import Mapping
from typing import Any

from lightning_seeds.tools.trace.compare import OTHER_START, Mismatch

_LAYOUT = ("world_size", "accumulate_grad_batches", "loader.batch_size")
_MACHINE = ("device", "cpu", "threads", "precision", "torch", "strategy")
_ANY_COUNT = (
    "For one run on any number of devices, give both one batch_size, and SeedCallback one logical_ranks and "
    "exact_weights=True."
)
_UNSEEDED = {
    "order": "Sort file lists, and let a sampler's order depend only on set_epoch and on generators.",
    "data": (
        "Look in the dataset, its transforms and the collate function for the clock, hash(), a cache, a "
        "generator with the scope 'off', or changed files. `lightning-seeds audit --with-plugin` finds most."
    ),
    "draws": "Create that generator in __init__ or setup, and remove any code that seeds it from the clock.",
}


def fix_for(found: Mismatch, a: Mapping[str, Any], b: Mapping[str, Any]) -> str:
    """`a` and `b` are the settings of the two runs. The first explanation that fits is given."""

    def differing(*names: str) -> str:
        return " and ".join(name for name in names if a.get(name) != b.get(name))

    has_plugin = a.get("SeedCallback") and b.get("SeedCallback")
    if a.get("SeedCallback") != b.get("SeedCallback") and found.cause != "weights":
        return "Add SeedCallback() to both runs."
    if found.what == OTHER_START:
        return "Call seed_everything with one seed before you build the model, or start from one checkpoint."
    if found.cause != "weights" and (
        seeds := differing(*(("seed", "streams", "scopes") if has_plugin else ("seed_everything",)))
    ):
        return f"Use the same {seeds}."
    layout = differing(*_LAYOUT)
    if found.cause == "weights":
        if changed := differing(
            *(name for name in {**a, **b} if name.startswith(("optimizer", "model.", "gradient")))
        ):
            return f"Use the same {changed}."
        if layout or differing("devices", "exact_weights"):
            return f"The gradients are summed in another order. {_ANY_COUNT}"
        if differing(*_MACHINE):
            return f"Sums are rounded differently under another {differing(*_MACHINE)}. Keep that the same."
        if not (a.get("deterministic") and b.get("deterministic")) and a.get("device") != "cpu":
            return "Pass Trainer(deterministic=True). If they still differ, the model's code has changed."
        return (
            "The model's code has changed, or it uses something that differs between runs, such as the clock."
        )
    if not has_plugin:
        return "Add SeedCallback() to the Trainer's callbacks, and call seed_everything."
    if layout and found.cause == "draws":
        return f"The model draws for each rank and batch, so keep {layout} the same. {_ANY_COUNT}"
    if layout:
        return (
            "Keep batch_size times ranks times accumulate_grad_batches the same. An epoch's last step is "
            "padded to the ranks, and an iterable dataset or a collate function that draws or pads needs "
            "the same layout."
        )
    if differing("loader.num_workers", "logical_workers") and not found.indices:
        return "An iterable dataset's batches depend on the worker count. Give both one logical_workers."
    return _UNSEEDED[found.cause]
