"""The tools that work outside a training run's seeding: audit, trace and diff, replay, and their command.

cli                     the `lightning-seeds` command; it calls the public function of each tool
targets, config         build the user's DataModule, from a TARGET or from a LightningCLI file
audit, replay, trace    one package for each tool, whose docstring is its map
plots                   draws their results
"""

# The plugin must be imported first, since it chooses the order in which Lightning's two packages load.
from lightning_seeds import plugin as plugin
