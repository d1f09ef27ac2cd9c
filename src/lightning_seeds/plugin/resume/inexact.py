"""The texts of the warnings that a resume may differ from the uninterrupted run."""

from lightning_seeds.errors import with_cause
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.strategies import ddp_of
from lightning_seeds.plugin.logical.layout import Layout

CARRIES_GRADIENTS = "with dataloader_iter and accumulation, Lightning keeps gradients past an optimizer step"


def unsafe(reason: str) -> str:
    """The one warning for a checkpoint that was not saved at a safe point."""
    when = "an epoch" if reason == CARRIES_GRADIENTS else "an optimizer step, a validation or an epoch"
    text = (
        f"A resume from this checkpoint may differ from the uninterrupted run: {reason}. For an exact one, "
        f"save at a safe point: at the end of {when}, with ModelCheckpoint or a subclass of Lightning's "
        "Checkpoint callback."
    )
    return with_cause(text, "not at a safe point")


def unfinished(name: str, hook: str, error: Exception) -> str:
    text = (
        f"The checkpoint was saved before {name}.{hook}, so the resumed run called that hook before any "
        f"step, and it raised {error!r}. The run goes on without the rest of that call. Let the hook return "
        "early when it has collected no outputs, or resume from an epoch-end checkpoint."
    )
    return with_cause(text, f"{name}.{hook} was not finished")


def overwritten(names: list[str]) -> str:
    return (
        f"A start hook has changed {', '.join(names[:3])} after the checkpoint was loaded, so this run does "
        "not go on from the saved weights. If on_fit_start or on_train_start initialises them, skip that "
        "when trainer.ckpt_path is set."
    )


def not_put_back(names: list[str]) -> str:
    return (
        f"Hooks that had run before the checkpoint ran again, and changed {names[0]} a second time. That "
        "could not be undone. Let load_state_dict restore the state at once and not in a later hook, or "
        "resume from an epoch-end checkpoint."
    )


def left_by_stop(names: list[str]) -> str:
    return (
        "The checkpoint was saved after the run had stopped, and the hooks that Lightning calls for a stop "
        f"had changed {', '.join(names[:3])}. A run that never stopped lacks that change, and it could not "
        "be undone. For an exact resume, use an every_n_train_steps checkpoint."
    )


def lost(paths: list[str]) -> str:
    return (
        f"Training had changed {', '.join(paths[:3])}, which starts afresh: it is too large for the "
        "checkpoint, does not exist yet at the resume, or cannot be merged for fewer ranks. If it is a "
        "buffer, register it with persistent=True. If it is a metric, build it in __init__, and resume from "
        "a checkpoint that was saved after its reset."
    )


def partial(names: list[str]) -> str:
    return (
        f"{', '.join(names)} is an average over the training epoch, which this checkpoint does not hold, so "
        "what monitors it may decide differently once. Resume from an epoch-end checkpoint, or monitor a "
        "validation metric."
    )


NEW_OPTIMIZERS = (
    "This fit goes on where the last one stopped, but Lightning has built the optimizers and schedulers "
    "anew, without their state. For an exact run, call trainer.save_checkpoint(path) after the stop, and "
    "pass ckpt_path=path."
)
HOLDS_BATCHES = (
    "training_step reads more batches in its first call than in later ones, so it seems to keep one for the "
    "next call. A checkpoint does not hold that batch, and this run has left it out. Train on each batch in "
    "the call that reads it, or resume from an epoch-end checkpoint."
)


def holds_batches(most_read: list[int], reads: list[int]) -> bool:
    """Whether a step that takes `dataloader_iter` seems to keep a batch from one call for the next.

    Such a step reads more batches in the first call of a process than in any later one. `most_read` is as in
    `Position`, and `reads` has the number of batches that each step has read since the resume.
    """
    return len(reads) > 1 and reads[0] == most_read[0] > max(most_read[1], *reads[1:])


def of_reduction_order(loops: Loops, layout: Layout) -> str | None:
    """A warning if DDP's first step after the resume sums the gradients in another order than later steps."""
    trainer, has_one_order = loops.trainer, layout.is_exact or loops.finds_unused_parameters
    if ddp_of(trainer) is not None and trainer.world_size > 2 and trainer.global_step and not has_one_order:
        return (
            "With three or more ranks, DDP sums gradients in another order at the first step of a "
            "process. The data is exact, but weights can differ in their last bits. For equal bits, "
            "run with SeedCallback(exact_weights=True) or strategy='ddp_find_unused_parameters_true' from "
            "the start."
        )
    return None
