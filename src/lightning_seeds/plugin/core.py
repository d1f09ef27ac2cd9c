"""Holds what all parts of the plugin need to know about one call of a Trainer.

A `Session` adds those parts to it, and hands itself to each of them. They import only this base class, which
keeps the imports from going round in a circle.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, cast

from lightning.pytorch import Trainer

from lightning_seeds.errors import Warner
from lightning_seeds.generators.modules import MODULES
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.trainer import datamodule_of
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.options import agreed_settings, options_of
from lightning_seeds.plugin.seeding.model import ModelStream


class SessionCore:
    """The settings, the layout and the model's generators. All ranks must create it together.

    With the mixin alone there is no SeedCallback. `options` and `model` are then None, and only the data is
    seeded.
    """

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.settings = trainer, agreed_settings(trainer)
        self.options = options_of(trainer)
        MODULES.refresh()
        self.warn = Warner(trainer.global_rank)
        self.layout = Layout.agreed(trainer, self.options)
        self.loops = Loops(trainer, self.layout.ranks_per_device)
        # These are the global generators and the model's that the user has seeded by rank, in the form of
        # `Relations.by_rank`. The loaders and the model's stream share this dict, and see it grow.
        self.by_rank: dict[str, int] = {}

    @functools.cached_property
    def model(self) -> ModelStream | None:
        """The seeding of the model's draws. It is made at first use, when the model is complete."""
        if self.options is None:
            return None
        parts = self.trainer.lightning_module, datamodule_of(self.trainer), self.trainer.strategy.root_device
        return ModelStream(*parts, self.settings, self.layout.rank, self.by_rank, self.warn)

    def model_stream(self) -> ModelStream:
        """`model`, for the parts that exist only with a SeedCallback and must not create it early."""
        return cast(ModelStream, self.model)

    def run_hooks(self, run: Callable[[], Any], *where: str | int) -> Any:
        """Run hooks that lie between steps, seeded alike on all ranks. `where` goes into the seeds."""
        if self.model is None:
            return run()
        with self.model.between_steps(*where):
            return run()

    def generators_restored(self) -> contextlib.AbstractContextManager[object]:
        """A block after which the model's generators, and the global ones, are as they were before it."""
        return self.model.saved() if self.model else contextlib.nullcontext()
