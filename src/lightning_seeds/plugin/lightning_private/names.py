"""Every private name of Lightning's that the plugin uses, and the check that the installed version has it.

The check runs before anything is patched. A release of Lightning that renames one of these then gives an
error at the start of a run, and not a wrong result in its middle. A test compares this table with the source.
"""

import sys
from collections.abc import Iterator

import torchmetrics
from lightning.pytorch import Trainer

from lightning_seeds import versions
from lightning_seeds.loading import torch_private
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, imported, package_of

# The attributes of each owner, with spaces between them. The first word of an owner is a key of `_roots`. The
# table also has the methods that we wrap, since those are not public either, whatever they are called.
NAMES = {
    "trainer": "_run _teardown _results",
    "trainer._accelerator_connector": "use_distributed_sampler is_distributed _layer_sync",
    "trainer._checkpoint_connector": (
        "_ckpt_path _loaded_checkpoint _restore_modules_and_callbacks dump_checkpoint restore restore_model"
    ),
    "trainer._data_connector": "_prepare_dataloader",
    "trainer._logger_connector": "_callback_metrics _first_loop_iter on_batch_start on_epoch_end",
    "trainer._signal_connector": "_slurm_sigusr_handler_fn _sigterm_notifier_fn received_sigterm",
    "trainer.strategy": "_forward_redirection",
    "trainer.lightning_module": "_current_fx_name _on_before_batch_transfer",
    "trainer.fit_loop": (
        "_can_stop_early _combined_loader _data_fetcher _data_source.dataloader _restarting _skip_backward "
        "advance on_advance_end on_advance_start on_run_end on_run_start reset run setup_data"
    ),
    "trainer.fit_loop.epoch_loop": (
        "_batches_that_stepped _num_ready_batches_reached _on_after_fetch _on_before_fetch _restarting "
        "_results _should_accumulate _should_check_val_epoch _should_check_val_fx advance on_advance_end "
        "on_run_start"
    ),
    "trainer.fit_loop.epoch_loop.automatic_optimization": (
        "_make_closure _on_before_zero_grad _optimizer_step _optimizer_zero_grad run"
    ),
    "trainer.fit_loop.epoch_loop.manual_optimization": "run",
    "trainer.fit_loop.epoch_loop.val_loop": (  # The loops of `validate` and `test` are of the same class.
        "_combined_loader _data_fetcher _data_source.dataloader _evaluation_step _max_batches _restarting "
        "_results on_run_end on_run_start reset run setup_data"
    ),
    "trainer.predict_loop": (
        "_combined_loader _data_fetcher _data_source.dataloader _get_batch_indices _predict_step on_run_end "
        "reset run setup_data"
    ),
    "package.loops.evaluation_loop": "_set_sampler_epoch",
    "package.loops.fetchers": "_DataLoaderIterDataFetcher",
    "package.loops.fit_loop": "_select_data_fetcher _set_sampler_epoch",
    "package.strategies.launchers.multiprocessing": "_MultiProcessingLauncher",
    "package.trainer.call": "_call_callback_hooks _call_lightning_module_hook",
    "package.trainer.connectors.data_connector": "_parse_num_batches _set_sampler_epoch",
    "package.trainer.connectors.logger_connector.result": "_Metadata _ResultMetric _Sync",
    "package.utilities.combined_loader": "_SUPPORTED_MODES",
    "combined": "_iterator _load_state_dicts _mode _spec _state_dicts",
    "combined_iterator": "_idx",
    "fetcher": "_batch_idx _start_profiler _stop_profiler",
    "result": "_computed _forward_cache _update_count",
    "metric": "_defaults _reductions _update_count",
    # These are checked only where the Trainer has an object of that class.
    "BatchSizeFinder": "_early_exit",
    "DDPStrategy": "_ddp_comm_hook _ddp_kwargs _model_averaging_period _timeout",
    "FSDPStrategy": "_timeout",
    "LearningRateFinder": "_attr_name _early_exit _update_attr",
    "ModelParallelStrategy": "_timeout",
    "ModelPruning": "_make_pruning_permanent _original_layers _parameters_to_prune",
    "StochasticWeightAveraging": "_initialized _latest_update_epoch _scheduler_state",
    "WeightAveraging": "_swap_models",
}
# We only set these two, which does no harm where Lightning does not read them.
ONLY_SET = "_loaded_from_state_dict _accumulate_grad_batches"


def _roots(trainer: Trainer) -> Iterator[tuple[str, object]]:
    """An object for each owner in the table. Those that a run makes only later are made here for the check.

    Each is made after the earlier ones have been checked, so it may use their names.
    """
    yield "trainer", trainer
    yield "package", sys.modules[package_of(trainer)]
    combined = imported(trainer, "utilities.combined_loader").CombinedLoader([[]])
    yield "combined", combined
    yield "combined_iterator", iter(combined)._iterator
    yield "fetcher", imported(trainer, "loops.fetchers")._DataLoaderIterDataFetcher()
    results = imported(trainer, "trainer.connectors.logger_connector.result")
    yield "result", results._ResultMetric(results._Metadata("training_step", "loss"), True)
    yield "metric", torchmetrics.SumMetric()
    for part in (trainer.strategy, *callbacks_of(trainer)):
        for cls in type(part).__mro__:
            if cls.__module__.startswith(package_of(trainer)):
                yield cls.__name__, part


def check(trainer: Trainer) -> None:
    """Raise a `SeedError` if Lightning or torch lacks a private name that we use."""
    torch_private.check_names()
    version = sys.modules[package_of(trainer)].__version__
    for root_name, root in _roots(trainer):
        versions.require("Lightning", version, root_name, root, NAMES)
