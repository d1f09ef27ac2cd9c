"""The tools that work outside a training run's seeding: audit, trace and diff, replay, and their command."""

# The plugin must be imported first, since it chooses the order in which Lightning's two packages load.
from lightning_seeds import plugin as plugin
