"""Stand-ins for some of Lightning's methods within the user's script. Each gets the original method first."""

import dataclasses
import inspect
import os
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import lightning_fabric.plugins
from lightning.fabric.plugins import ClusterEnvironment
from lightning.pytorch import Trainer

from lightning_seeds.plugin.callback import SeedCallback
from lightning_seeds.plugin.lightning_private.callbacks import is_tuning
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of
from lightning_seeds.plugin.options import options_of
from lightning_seeds.tools.runs.harness import SilentLogger
from lightning_seeds.tools.verify.launch import Plan
from lightning_seeds.tools.verify.short_fit import OurTrace, Protector, ShortFit, protect_users_work

_CLUSTERS = (ClusterEnvironment, lightning_fabric.plugins.ClusterEnvironment)


def create_trainer(original: Callable[..., None], trainer: Trainer, **arguments: Any) -> None:
    """Build the Trainer on this machine alone, with the plan's devices and folder."""
    plan = Plan.current()
    arguments |= {"num_nodes": 1, "default_root_dir": plan.folder, "profiler": None, **plan.trainer}
    # A cluster environment would wait for ranks that nobody starts.
    plugins = arguments.get("plugins") or []
    plugins = plugins if isinstance(plugins, Iterable) else [plugins]
    arguments["plugins"] = [plugin for plugin in plugins if not isinstance(plugin, _CLUSTERS)]
    original(trainer, **arguments)
    protect_users_work(trainer, plan)


def only_in_our_folder(
    original: Callable[..., None], owner: Any, filepath: Any, *args: Any, **kw: Any
) -> None:
    """Save or remove a checkpoint only if it is ours, or the temporary one of Lightning's Tuner."""
    if Path(filepath).is_relative_to(Plan.current().folder):
        original(owner, filepath, *args, **kw)


def experiment(original: Callable[..., None], logger: Any) -> Any:
    return SilentLogger(Plan.current().folder).experiment


def without_ours(original: Callable[..., list[Any]], trainer: Trainer) -> list[Any]:
    """A script that finds a `trainer.checkpoint_callback` expects a `ModelCheckpoint`."""
    return [callback for callback in original(trainer) if not isinstance(callback, ShortFit)]


def _add_callbacks(trainer: Trainer, plan: Plan) -> None:
    callbacks = callbacks_of(trainer)
    if plan.with_plugin and options_of(trainer) is None:
        callbacks.insert(0, SeedCallback(None if "PL_GLOBAL_SEED" in os.environ else 0))
    for callback in callbacks:
        if plan.exact_weights and isinstance(callback, SeedCallback):
            callback.seed_options = dataclasses.replace(callback.seed_options, exact_weights=True)
    callbacks[:] = [Protector(plan), *callbacks, OurTrace(plan.trace), ShortFit(plan)]


def fit(original: Callable[..., None], trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    """Run the script's first `fit` under the plan. The script never gets past it.

    The Tuner calls `fit` too, only to try settings, and those calls run as they are.
    """
    plan = Plan.current()
    protect_users_work(trainer, plan)
    if is_tuning(trainer):
        return original(trainer, *args, **kwargs)
    try:
        plan.channel.say("the set-up of fit")
        _add_callbacks(trainer, plan)
        call = inspect.signature(original).bind(trainer, *args, **kwargs)
        if plan.resumes:
            call.arguments["ckpt_path"] = plan.resumes
            # This script has just written the file, so any class in it is the user's own.
            if "weights_only" in call.signature.parameters:
                call.arguments["weights_only"] = False
        original(*call.args, **call.kwargs)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    # An exception would let the script's `except` and `finally` blocks run, which may save a model.
    os._exit(0)
