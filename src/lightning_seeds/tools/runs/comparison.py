"""Words the difference between the traces of two short runs, and chooses the likely fix.

`diff` must guess what the user has changed between two runs. Here that is known, so the advice is narrower.
"""

from typing import Literal

from lightning_seeds.tools.trace.diff import Difference

Change = Literal["rerun", "workers", "resume", "devices"]

ADD_PLUGIN = "Add SeedCallback() to the Trainer's callbacks."
NO_MEMORY = "Let a sample depend on its index alone: cache nothing that was drawn, and keep no buffer."
_SAVE_STATE = (
    "Save the state that the step depends on in the checkpoint: in a buffer, in on_save_checkpoint, or in "
    "the state_dict of a callback or the DataModule."
)
_SAME_BATCHES = (
    "Under logical_ranks, batch_size is that of one logical rank. Let neither it nor the data depend on "
    "trainer.world_size or on the rank."
)
_SAME_STEP = (
    "A step may depend on its own batch, the weights and its draws. Look for code that reads the rank or the "
    "world size, also for a learning rate, or that gathers from other ranks. If the step needs that, keep "
    "the number of ranks and let several share a GPU: see docs/recipes.md."
)
_SAME_LENGTH = "Look for a limit or a stop that depends on the clock, or on something else that differs."


def evidence_of(result: Difference) -> str:
    """The cause in words, with the generators and the fields of the batch that differ."""
    sentences = [result.summary.partition(". ")[2] if result.cause else result.summary]
    if result.generators:
        sentences.append(f"It drew from {', '.join(result.generators)}.")
    if result.fields:
        sentences.append(f"They differ in {', '.join(result.fields)}.")
    return " ".join(sentences)


def fix_for(change: Change, result: Difference, *, has_plugin: bool) -> str:
    """The likely fix for two runs that differ, although they were set up alike but for `change`."""
    is_in_data = result.cause in ("order", "data")
    if change == "rerun":
        return result.fix or _SAME_LENGTH
    if not has_plugin:
        return ADD_PLUGIN
    if change == "workers":
        return NO_MEMORY
    if change == "resume":
        return f"{NO_MEMORY} {_SAVE_STATE}" if is_in_data else _SAVE_STATE
    return _SAME_BATCHES if is_in_data or not result.cause else _SAME_STEP
