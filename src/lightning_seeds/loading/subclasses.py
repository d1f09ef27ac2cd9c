"""Runs a DataLoader subclass's own `__iter__` on top of seeded batches."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.bank import Bank, Rule, Survey
from lightning_seeds.generators.origins import seed_of
from lightning_seeds.generators.place import Place
from lightning_seeds.generators.relations import rank_key
from lightning_seeds.generators.sources import Reseeder, Saved, Source
from lightning_seeds.keys.tree import SeedTree
from lightning_seeds.loading.fetcher import Fetcher
from lightning_seeds.loading.readers import Batches, Mark, Reader

_STOCK_ATTRIBUTES = frozenset(vars(DataLoader([0])))  # type: ignore[arg-type]
_END = object()
_RULE = Rule("augment", "rank", ("rank", "shared", "off"))
_WATCHED_BATCHES = 32


class SubclassReader(Reader):
    def __init__(self, inner: Reader) -> None:
        super().__init__(inner.loader, inner.settings, inner.site, inner.warn)
        self.inner, self.order, self.openings = inner, inner.order, inner.openings
        self.relations, self.observed = inner.relations, inner.observed

    def _view(self, batches: Callable[[], Iterator[Any]]) -> Any:
        """The user's loader, with the same attributes, whose `super().__iter__()` calls `batches`."""
        members: dict[str, Any] = {"__iter__": lambda _: batches(), "_get_iterator": lambda _: batches()}
        if self.order is not None:
            members["_index_sampler"] = property(lambda _: self.order)
        members["persistent_workers"] = property(lambda _: False)
        cls = type(self.loader)
        view: Any = object.__new__(type(cls.__name__, (cls, type("Seeded", (DataLoader,), members)), {}))
        view.__dict__ = vars(self.loader)
        return view

    def __len__(self) -> int:
        return len(self._view(lambda: iter(())))

    @property
    def remembers(self) -> bool:  # type: ignore[override]
        return self.inner.remembers

    def fetcher(self) -> Fetcher:
        return self.inner.fetcher()

    def can_skip(self, mark: Mark | None) -> bool:
        return mark is not None and "inner" in mark and self.inner.can_skip(mark["inner"])

    def read(self, epoch: int, cycle: int, skip: int = 0, mark: Mark | None = None) -> Batches:
        laps, pulled, inner_mark = 0, skip, mark["inner"] if mark else None
        thread = threading.current_thread()

        def batches() -> Iterator[Any]:
            nonlocal laps
            lap, laps = laps, laps + 1
            if threading.current_thread() is not thread and not self.num_workers:
                self.warn(
                    f"{type(self.loader).__name__} fetches in a thread, where the model's draws from the "
                    "global generators get in the way. Set num_workers to 1 or more."
                )
            start = (0, None) if lap else (skip, inner_mark)
            return counted(self.inner.read(epoch, cycle + (lap << 32), *start))

        def counted(inner: Batches) -> Iterator[Any]:
            nonlocal pulled, inner_mark
            for batch, latest in inner:
                pulled, inner_mark = pulled + 1, latest
                yield batch

        sources = self._own_bank().sources
        seeds = Reseeder(sources, lambda source: self.site.key(source.scope, epoch, cycle))
        doubtful = list(filter(self._ranks_may_have_to_agree, sources))
        root = self.settings.root("augment")

        @contextlib.contextmanager
        def seeded(counter: int, repeat: int) -> Iterator[None]:
            def tree(scope: str) -> SeedTree:
                return root.child(
                    "current", "loader", scope, *self.site.key(scope, epoch, cycle), counter, repeat
                )

            with Saved(sources), Place("a DataLoader subclass", ("rank", "shared"), tree):
                seeds.apply(counter, repeat)
                activity = Activity(doubtful if counter < skip + _WATCHED_BATCHES else ())
                yield
                for source in activity.drawn() if laps else ():  # or they are the dataset's own draws
                    self._warn_of_draws(source.path)

        with seeded(0, 1):
            outer = iter(self._view(batches))
        for number in itertools.count(skip):
            with seeded(number, 0):
                batch = next(outer, _END)
            if batch is _END:
                return
            if not laps:
                self._bypassed()
            # Skipping is right only while the subclass yields one batch for each that it takes.
            yield batch, {"inner": inner_mark} if laps == 1 and pulled == number + 1 else None

    def _own_bank(self) -> Bank:
        """What the subclass's own code can draw from."""
        own = {
            f"loader.{name}": value
            for name, value in vars(self.loader).items()
            if name not in _STOCK_ATTRIBUTES and "__" not in name
        }
        return Bank(Survey(self.settings), own, lambda _: _RULE, globals_as="loader.global", skip_data=True)

    def own_sources(self) -> list[Source]:
        return [*super().own_sources(), *self._own_bank().listed]

    def inventory(self) -> tuple[list[Source], list[str]]:
        sources, paths = super().inventory()
        return sources, paths + self._own_bank().paths()

    def _ranks_may_have_to_agree(self, source: Source) -> bool:
        """Without us, ranks draw alike from the global generators and from one with a fixed seed."""
        if self.site.world_size == 1 or source.pattern or rank_key(source.found) in self.relations.by_rank:
            return False
        return source.found.is_global or seed_of(source.found) is not None

    def _warn_of_draws(self, path: str) -> None:
        text = (
            f"{type(self.loader).__name__}.__iter__ draws from {path}, which differs by rank. If the ranks "
            f"must agree, as on a resolution or a task, declare scopes={{{path!r}: 'shared'}}. If it "
            f"augments, scopes={{{path!r}: 'rank'}}."
        )
        self.warn(text)

    def _bypassed(self) -> None:
        message = f"{type(self.loader).__name__}.__iter__ never calls DataLoader.__iter__, so its samples "
        if self.order is not None and self.order.is_dealt:
            raise SeedError(
                message + "cannot be dealt out to the ranks. Use a plain DataLoader, with "
                "persistent_workers=True if you need it, or give this one a DistributedSampler."
            )
        self.warn(message + "are not seeded one by one, and its order and workers are not seeded at all.")

    def close(self) -> None:
        self.inner.close()
