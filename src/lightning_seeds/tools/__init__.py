"""The audit, the replay and the command line."""

from lightning_seeds import plugin as plugin  # first, for the order in which it imports Lightning
