"""What a resume cannot make exact, and knows of beforehand."""

from collections.abc import Iterator

import torch

from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.loops.counters import Loops
from lightning_seeds.plugin.position import VALIDATION_HOOKS
from lightning_seeds.plugin.run_state import RunState


def reasons(
    loops: Loops, state: RunState, layout: Layout, restored: set[str], *, is_swapped_back: bool
) -> Iterator[str]:
    """`restored` is `Restored.paths`. `is_swapped_back`: weights that a validation put aside are in place."""
    trainer, position, records = loops.trainer, state.position, state.records
    if position.inside_step:
        yield (
            "The checkpoint was saved inside a step, which runs again. Buffers or weights that the "
            "step had already changed are changed twice. For equal weights, resume from a checkpoint "
            "between steps."
        )
    if position.is_torn:
        yield (
            "The checkpoint was saved after a training step, and before its schedulers and its "
            "on_train_batch_end had finished, as at an interrupt or a requeue signal. So the learning rate "
            "may be a step behind from here on. For an exact resume, use a checkpoint from between steps."
        )
    if records.cut_short:
        yield (
            f"The checkpoint was saved at an interrupt or a signal, in the middle of "
            f"{records.cut_short}. That runs again, so what it had already changed is changed twice. For an "
            "exact resume, use a checkpoint from between steps."
        )
    if position.loses_gradients:
        yield (
            "The checkpoint was saved while training_step was accumulating gradients over batches, and does "
            "not hold them, so the next optimizer step lacks those. Save right after optimizer steps."
        )
    is_rerun = position.hook in VALIDATION_HOOKS
    if position.has_other_weights and not is_swapped_back and (is_rerun or records.due):
        yield (
            "The checkpoint was saved within a validation whose hooks had changed the weights, as by "
            "swapping in their average. Those may now stay in place, or be changed twice. Resume from a "
            "checkpoint that was saved after those hooks, as ModelCheckpoint's are."
        )
    if position.partial_metrics:
        yield (
            f"{', '.join(position.partial_metrics)} is an average over the training epoch, which this "
            "checkpoint does not hold, so what monitors it may decide differently once. Log a tensor in "
            "place of a Metric object, or monitor a validation metric."
        )
    if records.stop_effects and (lasting := records.stop_effects.lasting(restored)) and not loops.is_done:
        yield (
            "The checkpoint was saved after the run had stopped, and the hooks that Lightning calls for a "
            f"stop had changed {', '.join(lasting[:3])}. A run that never stopped lacks that "
            "change. For an exact resume, use an every_n_train_steps checkpoint."
        )
    is_ddp = isinstance(trainer.strategy.model, torch.nn.parallel.DistributedDataParallel)
    has_one_order = layout.is_exact or loops.finds_unused_parameters
    if is_ddp and trainer.world_size > 2 and trainer.global_step and not has_one_order:
        yield (
            "With three or more ranks, DDP sums gradients in another order at the first step of a "
            "process. The data is exact, but weights can differ in their last bits. For equal bits, "
            "run with SeedCallback(exact_weights=True) or strategy='ddp_find_unused_parameters_true' from "
            "the start."
        )


def holds_batches(most_read: list[int], reads: list[int]) -> bool:
    """Whether a step that takes `dataloader_iter` reads ahead: only a process's first step reads so many."""
    return len(reads) > 1 and reads[0] == most_read[0] > max(most_read[1], *reads[1:])


HOLDS_BATCHES = (
    "training_step reads more batches in its first call than in later ones, so it seems to keep one for the "
    "next call. A checkpoint does not hold that batch, and this run has left it out. Train on each batch in "
    "the call that reads it, or resume from an epoch-end checkpoint."
)
