"""The part that knows Lightning: the callback, the DataModule mixin, and all that they do during a run.

Start at `lightning_private/entry.py`, which leads Lightning's loops into `session`, `training` and
`evaluation`.
"""

from lightning_seeds.plugin.lightning_private import namespaces as namespaces  # It must be imported first.
