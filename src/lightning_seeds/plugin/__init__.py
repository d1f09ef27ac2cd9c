"""The Lightning side: the callback, the DataModule mixin, and the checkpoint's state."""

from lightning_seeds.plugin.lightning_private import namespaces as namespaces
