"""The tools that work outside a training run's seeding: verify, audit, trace and diff, and replay.

cli                     the `lightning-seeds` command; it calls the public function of each tool
targets, config         build the user's DataModule, from a TARGET or from a LightningCLI file
verify, audit,
replay, trace           one package for each tool, whose docstring is its map
runs                    makes and compares the short runs of verify and audit
plots                   draws their results
"""

# The plugin must be imported first, since it chooses the order in which Lightning's two packages load.
from lightning_seeds import plugin as plugin
