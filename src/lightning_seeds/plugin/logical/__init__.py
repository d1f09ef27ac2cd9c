"""Logical ranks: a device plays several ranks in turn, and Lightning counts their batches as one."""
