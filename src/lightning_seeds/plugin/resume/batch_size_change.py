"""Resumes within an epoch when gradient accumulation makes up for another global batch size.

A run on 8 devices can go on with 2 devices that accumulate 4 batches, because each optimizer step still gets
the same samples. Lightning counts in batches, though, so the saved position has to be converted.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction

from lightning_seeds.loading.driver import LoaderDriver
from lightning_seeds.loading.sequences import length_of
from lightning_seeds.loading.state.compatibility import global_batch_size
from lightning_seeds.loading.state.format import LoaderState
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.resume.state import Position
from lightning_seeds.plugin.resume.step_map import StepMap


def keeps_steps(
    saved: Mapping[str, LoaderState], drivers: list[LoaderDriver], before: int, now: int, *, cycles: bool
) -> bool:
    """Whether the batch size has changed in such a way that each optimizer step keeps its samples.

    `before` and `now` are the old and the new `accumulate_grad_batches`. `cycles` says that shorter loaders
    start over until the longest has ended.
    """
    lengths = [length_of(driver.reader) or math.inf for driver in drivers]
    for driver, length in zip(drivers, lengths, strict=True):
        entry, order = saved.get(driver.loader_id.name), driver.reader.order
        if entry is None or order is None or not entry.global_batch_size:
            return False
        was, size = entry.global_batch_size, global_batch_size(driver.reader) or 0
        if was * before != size * now:
            return False
        # A loader that starts over may end each pass with an incomplete batch. Under another batch size, that
        # would shift the samples of all later steps.
        if cycles and length < max(lengths) and (order.units() % was or order.units() % size):
            return False
    return before != now and bool(drivers)


def converted(position: Position, was: StepMap, accumulate: int, epoch_batches: float) -> Position:
    """`position` in batches of the new size, as a run that had used that size all along would count them."""
    ratio, earlier = Fraction(accumulate, was.accumulate), position.total_batches - position.batches
    batches = int(position.batches * ratio)
    if was.epoch_batches and earlier % was.epoch_batches == 0 and epoch_batches != math.inf:
        earlier = earlier // was.epoch_batches * int(epoch_batches)
        batches = int(epoch_batches) if position.is_last else batches
    else:
        earlier = int(earlier * ratio)
    position = replace(position, batches=batches, total_batches=earlier + batches)
    if not position.batches_to_rerun:
        return position
    # The checkpoint was saved within an accumulation. No batch of the new size ends at that place, so the
    # whole optimizer step runs again, like any other step.
    return replace(position, batches_to_rerun=0, pending="nothing", cut=None, hook=None, not_yet_called=None)


def side_effect(loops: Loops, was: StepMap, validated_every: int | None) -> str | None:
    """A warning if the new accumulation changes the number of steps in an epoch, or moves the validations."""
    trainer, every = loops.trainer, loops.validates_every
    accumulate, batches = trainer.accumulate_grad_batches, trainer.num_training_batches
    if not was.epoch_batches or batches == math.inf:
        return None
    before, now = math.ceil(was.epoch_batches / was.accumulate), math.ceil(batches / accumulate)
    if before != now:
        return (
            f"With this batch size and accumulation an epoch has {now} steps, where it had {before}. A "
            "schedule of a fixed length no longer fits. Scale limit_train_batches with the accumulation. "
            "Under drop_last=True, use a dataset whose length is a multiple of a step's samples."
        )
    is_even = (
        trainer.check_val_every_n_epoch is not None
        or was.epoch_batches * accumulate == batches * was.accumulate
    )
    if every and validated_every and not (every * was.accumulate == validated_every * accumulate and is_even):
        return (
            "Lightning counts val_check_interval in batches, so with this accumulation the validations "
            "come at other steps. To keep them, pass "
            f"val_check_interval={max(1, validated_every * accumulate // was.accumulate)}"
            + ("." if is_even else ", and let each epoch end on a full step.")
        )
    return None
