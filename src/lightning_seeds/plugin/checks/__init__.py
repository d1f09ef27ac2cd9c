"""Checks on the outcome of a run: the ranks' shares, leakage into evaluation, and DDP's replicas."""
