"""Checks on a run's outcome: how the ranks share the data, leakage into evaluation, and DDP's replicas."""
