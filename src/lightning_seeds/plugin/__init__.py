"""The Lightning side: the callback, the DataModule mixin, and the checkpoint's state."""

from lightning_seeds.plugin import namespaces as namespaces
