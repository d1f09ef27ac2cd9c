"""One seed, the same run, on any number of workers or devices, across any restart."""

import importlib
from typing import TYPE_CHECKING, Any

from lightning_seeds.errors import SeedError, SeedWarning
from lightning_seeds.generators.context import current_seeds
from lightning_seeds.generators.isolation import isolated
from lightning_seeds.generators.registry import register_adapter
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading.cpus import suggest_num_workers
from lightning_seeds.loading.standalone import seed_loader

if TYPE_CHECKING:
    from lightning_seeds.plugin.callback import SeedCallback
    from lightning_seeds.plugin.mixin import SeededDataMixin, SeededDataModule
    from lightning_seeds.plugin.seeding.step import seed_step
    from lightning_seeds.tools.audit.run import audit
    from lightning_seeds.tools.replay.call import replay
    from lightning_seeds.tools.trace.callback import TraceCallback
    from lightning_seeds.tools.trace.diff import diff

__all__ = [
    "SeedCallback",
    "SeedError",
    "SeedTree",
    "SeedWarning",
    "SeededDataMixin",
    "SeededDataModule",
    "TraceCallback",
    "audit",
    "current_seeds",
    "diff",
    "isolated",
    "register_adapter",
    "replay",
    "seed_loader",
    "seed_step",
    "suggest_num_workers",
]

# These import Lightning, which would cost each spawned worker seconds.
_ON_FIRST_USE = {
    "SeedCallback": "plugin.callback",
    "SeededDataMixin": "plugin.mixin",
    "SeededDataModule": "plugin.mixin",
    "TraceCallback": "tools.trace.callback",
    "audit": "tools.audit.run",
    "diff": "tools.trace.diff",
    "replay": "tools.replay.call",
    "seed_step": "plugin.seeding.step",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _ON_FIRST_USE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
