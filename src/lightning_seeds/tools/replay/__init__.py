"""Rebuilds the batches that a past run was fed.

`call` reads the arguments into a `RunSpec`, which has the run's seed and layout. A `StandIn` builds the
user's loaders as one rank of that run did, and `PastRun` finds a step's batches in them.
"""
