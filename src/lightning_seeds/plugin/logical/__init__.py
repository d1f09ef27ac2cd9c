"""Logical ranks: one device does the work of several data-parallel ranks, with the same result.

In training, the batch of each logical rank is a micro-batch, and all those of a device make one step. Start
at `micro_batches`.
"""
