"""Swaps the loaders that a Trainer asks for, from any source, for seeded ones."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils.data import DataLoader

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.settings import Settings
from lightning_seeds.loading.loader import SeededLoader, unwrap, wrap
from lightning_seeds.loading.pairs import Pairs
from lightning_seeds.loading.readers import Reader
from lightning_seeds.loading.site import Site
from lightning_seeds.plugin import ranks
from lightning_seeds.plugin.agreement import check_dealing
from lightning_seeds.plugin.by_rank import seeded_by_rank
from lightning_seeds.plugin.host import Host, combine, leaf_names, mode_of, recombine


def pairs_of(combined: Any) -> Pairs | None:
    """What relates the leaves of a CombinedLoader, if it has several."""
    return Pairs(zipped=mode_of(combined) != "sequential") if len(combined.flattened) > 1 else None


class Loaders:
    """The seeded loaders of one run, by stage. `by_rank` has the global generators seeded by rank."""

    def __init__(
        self, host: Host, settings: Settings, by_rank: Mapping[str, int], warn: Callable[[str], None]
    ) -> None:
        self._by_rank = by_rank
        self._pairs: Pairs | None = None
        self._host, self._trainer, self._settings, self._warn = host, host.trainer, settings, warn
        self._waiting: deque[tuple[str, Settings]] = deque()
        self.by_stage: dict[str, list[SeededLoader]] = {}

    def readers(self, *stages: str) -> list[Reader]:
        return [loader._reader for stage in stages for loader in self.by_stage.get(stage, ())]

    def receive(self, stage: str, loaders: Any) -> Any:
        """Hand Lightning the user's own DataLoaders to inspect. It passes each to `adopt`, in order."""
        self.close(stage)
        self.by_stage[stage] = []
        combined = combine(loaders, stage)
        self._waiting.clear()
        self._pairs = pairs_of(combined)
        leaves = []
        for name, leaf in zip(leaf_names(combined), combined.flattened, strict=True):
            self._waiting.append((name, self._settings_for(leaf)))
            leaf = unwrap(leaf)
            if isinstance(leaf, Iterable) and not isinstance(leaf, DataLoader):
                # Lightning would start a pass over it, only to see whether it can.
                leaf = self._wrap(stage, leaf, *self._waiting[-1])
            leaves.append(leaf)
        return recombine(combined, leaves)

    def _settings_for(self, leaf: Any) -> Settings:
        ours = self._settings
        if not isinstance(leaf, SeededLoader):
            return ours
        theirs = leaf._settings
        if leaf._explicit and (theirs.seed != ours.seed or theirs.streams not in ({}, ours.streams)):
            raise SeedError(
                f"A loader comes from seed_loader with seed {theirs.seed} and streams "
                f"{dict(theirs.streams)}, but the Trainer's are {ours.seed} and {dict(ours.streams)}. Pass "
                "the plain DataLoader."
            )
        return dataclasses.replace(ours, scopes={**theirs.scopes, **ours.scopes})

    def _wrap(self, stage: str, loader: Any, name: str, settings: Settings) -> SeededLoader:
        site = Site(
            stage,
            name,
            *ranks.data_parallel_layout(self._trainer),
            self._host.shards,
            self._trainer.current_epoch,
        )
        seeded = wrap(loader, settings, site, self._warn)
        seeded._clock = lambda: self._trainer.current_epoch
        return seeded

    def adopt(self, stage: str, loader: Any) -> SeededLoader:
        name, settings = self._waiting.popleft()
        seeded = loader if isinstance(loader, SeededLoader) else self._wrap(stage, loader, name, settings)
        seeded._paused = stage == "train"
        self.by_stage[stage].append(seeded)
        reader = seeded._reader
        if stage != "predict":
            reader.rows()  # before any hook or pass changes them, as a resumed run will see them
        if self._pairs:
            self._pairs.add(reader)
        if reader.site.world_size > 1:
            held = (source.found for source in reader.own_sources() if not source.found.is_global)
            reader.relations.by_rank.update({**self._by_rank, **seeded_by_rank(self._trainer, held)})
        self.set_epoch(seeded)
        check_dealing(self._trainer, reader)
        return seeded

    def share_seeds_by_rank(self) -> None:
        for reader in self.readers(*self.by_stage):
            reader.relations.by_rank.update(self._by_rank)

    def set_epoch(self, loader: SeededLoader) -> None:
        """In place of Lightning's call, which comes unseeded, and with the epoch for evaluation too."""
        if (order := loader._reader.order) is not None:
            order.runner.set_epoch(loader._site.varied(self._trainer.current_epoch, self._settings))

    @property
    def is_complete(self) -> bool:
        return not self._waiting

    def unpause(self) -> None:
        for loader in self.by_stage.get("train", ()):
            loader._paused = False

    def close(self, *stages: str) -> None:
        for reader in self.readers(*(stages or self.by_stage)):
            reader.close()
