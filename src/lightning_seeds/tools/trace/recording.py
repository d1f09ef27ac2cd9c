"""Follows the steps of one `fit` on one device, and writes them into a trace.

Under `logical_ranks` a device runs one micro-batch for each of its logical ranks, and keeps a file for each.
Without them, there is only micro-batch 0.

A loader that SeedCallback runs knows the dataset indices of its batch. For a stock loader, they are recorded
as torch's iterator takes them from the sampler, and queued until the batch arrives.
"""

import collections
import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader, IterableDataset

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.generator_set import SearchContext
from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading import torch_private
from lightning_seeds.loading.loader import driver_of
from lightning_seeds.loading.sequences import unchanged
from lightning_seeds.loading.views import View
from lightning_seeds.patching import Patch
from lightning_seeds.plugin import distributed
from lightning_seeds.plugin.lightning_private.combined import live_iterator, split_batch
from lightning_seeds.plugin.lightning_private.counters import Loops
from lightning_seeds.plugin.lightning_private.trainer import callbacks_of, datamodule_of
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.options import options_of
from lightning_seeds.plugin.seeding.model import model_generators
from lightning_seeds.plugin.session import session_of
from lightning_seeds.tools.trace import digests
from lightning_seeds.tools.trace.format import (
    IN_TRANSFER,
    IN_UPDATE,
    TRACE_VERSION,
    Batch,
    End,
    Part,
    Start,
    Step,
)
from lightning_seeds.tools.trace.settings import run_name, seed_in, settings_of
from lightning_seeds.tools.trace.writing import Writer


class _RecordingSampler(View):
    """Passes for a sampler, and queues the indices that are taken from it."""

    def __iter__(self) -> Iterator[Any]:
        taken, units = vars(self)["_taken"], iter(self._target)

        def recording() -> Iterator[Any]:
            taken.clear()
            for unit in units:
                taken.append(indices := list(unit) if vars(self)["_is_batched"] else [unit])
                yield iter(indices) if isinstance(unit, Iterator) else unit

        return recording()


class Indices:
    """Follows the indices of the training loaders of one `fit`, until `undo` is closed."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        # For each iterator, the indices of the batches that it has asked for and not yet given.
        self._taken = weakref.WeakKeyDictionary[Any, collections.deque[list[Any]]]()
        self._watched = weakref.WeakSet[Any]()
        self._undo = undo

    def watch(self, loader: Any) -> None:
        """Start to record a stock loader's indices.

        A loader with an iterator of its own may rely on its sampler's type, so it is left alone and shows
        none.
        """
        is_stock = isinstance(loader, DataLoader) and torch_private.has_stock_iterator(loader)
        if not is_stock or isinstance(loader.dataset, IterableDataset) or loader in self._watched:
            return
        self._watched.add(loader)

        def start(run: Callable[[], Any]) -> Any:
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            own, taken = vars(loader)[name], collections.deque[list[Any]]()
            vars(loader)[name] = _RecordingSampler(own, _taken=taken, _is_batched=name != "sampler")
            try:
                self._taken[iterator := run()] = taken
                return iterator
            finally:
                vars(loader)[name] = own

        if getattr(loader, "in_order", True):
            self._undo.enter_context(Patch(loader, torch_private.MAKES_ITERATOR, start))

    def take(self, loader: Any, iterator: Any, micro_batch: int) -> list[Any] | None:
        """The indices of the batch that `iterator` has just given. Call it once for each batch.

        The iterator must be named, since a hook may be reading the same loader through another.
        """
        if driver := driver_of(loader):
            step = None if driver.reader.order is None else driver.reader.order.last_step
            return None if step is None else step.each()[micro_batch].indices
        taken = next((queue for known, queue in self._taken.items() if known is iterator), None)
        return taken.popleft() if taken else None


def part_of(loader: Any, batch: Any, indices: list[Any] | None, *, with_data: bool = True) -> Part:
    """The record of one loader's batch."""
    indices = None if indices is None else digests.plain_indices(indices)
    is_batched = getattr(loader, "batch_sampler", True) is not None
    return Part(indices, digests.data_of(batch, indices, is_batched=is_batched) if with_data else None)


class Recording:
    """The trace of one `fit`. All ranks must create it together, as they agree on whether to use `folder`."""

    def __init__(self, trainer: Trainer, owner: object, folder: Path, every: Mapping[str, int]) -> None:
        self._trainer, self._loops, self._owner, self._every = trainer, Loops(trainer), owner, every
        self._folder, self._layout = folder, Layout.of(trainer, options_of(trainer))
        size = trainer.world_size
        # Each of the next four has an entry for each micro-batch.
        self._ranks = range(trainer.global_rank, size * self._layout.ranks_per_device, size)
        self._steps: list[Step] = []  # the records of the optimizer step that is under way
        self._batches: dict[int, Batch] = {}
        self._losses: dict[int, list[torch.Tensor]] = {}
        self._activity: Activity | None = None
        self._is_in_step = False
        self._run: str | None = None
        self._next_step: int | None = None  # None until this fit has written its first line
        self._refs: list[GeneratorRef] = []
        self._last_weights: str | None = None
        with contextlib.ExitStack() as undo:
            self._writer = Writer(trainer, folder, self._ranks, undo)
            self.undo = undo.pop_all()  # closing it removes the patches, and closes the files
        self._indices = Indices(self.undo)
        # No public hook has a batch as its loader gave it, or a loader before it is started.
        self.undo.enter_context(Patch(trainer.strategy, "process_dataloader", self._see_loader))
        self.undo.enter_context(Patch(trainer.precision_plugin, "convert_input", self._see_batch))

    @property
    def _micro_batch(self) -> int:
        session = session_of(self._trainer)
        return session.micro_batches.micro_batch if session and session.micro_batches else 0

    def __reduce__(self) -> Any:
        """A pickled or copied callback gets no recording, as open files cannot be copied."""
        return type(None), ()

    def _see_loader(self, run: Callable[[], Any], loader: Any) -> Any:
        result = run()
        if not self._trainer.evaluating and not self._trainer.sanity_checking:
            self._indices.watch(result)
        return result

    def _see_batch(self, run: Callable[[], Any], batch: Any) -> Any:
        trainer, is_new = self._trainer, not (self._is_in_step and self._micro_batch in self._batches)
        # The Tuner's finders take the callbacks away while they try steps, which are no part of the run.
        if trainer.training and is_new and self._owner in callbacks_of(trainer):
            self._begin_batch()
            self._record_parts(batch, self._micro_batch, has_indices=True)
        return run()

    def begin_training(self, run: str | None) -> str | None:
        """Settle the run's name, which is `run` if a checkpoint or an earlier `fit` has given it one.

        A run from step 0 drops the earlier steps now. If it failed before its first, they would pass for its
        own.
        """
        trainer, earlier = self._trainer, self._writer.earlier
        if not trainer.global_step:
            self._writer.begin(afresh=True)
            run = None
        elif run is None and earlier and seed_in(earlier[-1].settings) == seed_in(self._settings()):
            run = earlier[-1].run
        self._run = distributed.gather(trainer, run or run_name(self._weights(), self._settings()))[0]
        return self._run

    def _settings(self) -> dict[str, Any]:
        return settings_of(self._trainer, self._layout)

    def _start(self, step: int) -> None:
        """Write this fit's first line, unless that would join its steps to those of another run.

        Only a fit that takes a step is refused. All ranks know the same earlier runs, and so decide alike.
        """
        weights, settings = self._weights(), self._settings()
        if (earlier := self._writer.earlier) and earlier[0].step < step:
            last = earlier[-1]
            seeds = {seed_in(last.settings), seed_in(settings)} - {None}
            if self._run != last.run if last.run else len(seeds) > 1:
                raise SeedError(
                    f"The trace in {self._folder} is of another run, so step {step} does not continue it. "
                    "Give TraceCallback the folder of this run, or a new one."
                )
        count, ranks = self._ranks.stop, map(self._layout.rank_of, range(len(self._ranks)))
        self._writer.write(
            Start(TRACE_VERSION, step, count, rank, weights, settings, self._run) for rank in ranks
        )
        self._next_step = step

    def begin_epoch(self) -> None:
        trainer = self._trainer
        parts = trainer.lightning_module, datamodule_of(trainer), trainer.strategy.root_device
        self._refs = model_generators(*parts, SearchContext(Settings(0), prepare=False), unchanged).refs

    def _begin_batch(self) -> None:
        trainer, number = self._trainer, self._loops.logged_steps
        # A loop of the user's may turn the count back.
        if self._next_step is None or number < self._next_step:
            self.begin_epoch()  # stock Lightning skips that hook after a resume
            self._start(number)
        if not self._steps or (self._steps[0].step, self._steps[0].epoch) != (number, trainer.current_epoch):
            self._steps = [Step(number, trainer.current_epoch, []) for _ in self._ranks]
        if not (micro_batch := self._micro_batch):
            self._batches = {}
        # Lightning counts a batch after the transfer of its first micro-batch. If the step reads its own
        # batches, it has been counted already.
        is_counted = micro_batch > 0 or self._loops.fetched is not None
        self._batches[micro_batch] = Batch(self._loops.batches_taken - is_counted, {}, {}, [])
        self._losses[micro_batch] = []
        self._activity = Activity(self._refs)

    def _weights(self) -> str:
        return digests.weights_of(self._trainer.lightning_module)

    def _takes_digest_of(self, what: str) -> bool:
        return bool(self._steps) and self._steps[0].step % self._every[what] == 0

    def _record_parts(self, batch: Any, micro_batch: int, *, has_indices: bool) -> None:
        combined, with_data = self._loops.training_data, self._takes_digest_of("data")
        for name, loader, part in split_batch(combined, batch):
            indices = None
            if has_indices and part is not None:
                indices = self._indices.take(loader, live_iterator(combined, loader), micro_batch)
            self._batches[micro_batch].parts[name] = part_of(loader, part, indices, with_data=with_data)

    def begin_step(self) -> None:
        if self._loops.fetched is not None:  # the step reads its own batches
            self._begin_batch()
        self._record_draws(IN_TRANSFER)
        self._is_in_step = True

    def _record_draws(self, where: str = "") -> None:
        """Record the generators that have moved since the last call. The update's draws count for every
        micro-batch.
        """
        batches = [b for n, b in self._batches.items() if n == self._micro_batch or where == IN_UPDATE]
        for ref, states in self._activity.moved().items() if self._activity and batches else ():
            for batch in batches:
                earlier = batch.draws.get(ref.path + where, "")
                batch.draws[ref.path + where] = f"{zlib.crc32(digest((earlier, states))):08x}"

    def before_backward(self, loss: torch.Tensor) -> None:
        self._losses.setdefault(self._micro_batch, []).append(loss.detach())
        self._record_draws()

    def after_backward(self) -> None:
        # On several ranks, SeedCallback has just reseeded for the update, which must not count as a draw.
        if self._activity and self._trainer.world_size * self._layout.ranks_per_device > 1:
            self._activity = Activity(self._refs)

    def _loss_values(self, micro_batch: int) -> Iterator[str]:
        """The losses as the step returned them. Lightning has divided each by the number of batches that it
        accumulates.
        """
        scale = self._trainer.accumulate_grad_batches
        return (repr(loss.double().sum().item() * scale) for loss in self._losses[micro_batch])

    def end_step(self, last_batch: Any) -> None:
        self._is_in_step = False
        if not (self._batches and self._steps):
            return
        self._record_draws(IN_UPDATE if any(self._losses.values()) else "")
        if self._loops.fetched is not None:  # the step has read its own batches
            self._record_parts(last_batch, 0, has_indices=False)
        for micro_batch, batch in self._batches.items():
            batch.losses.extend(self._loss_values(micro_batch))
            self._steps[micro_batch].batches.append(batch)
        self._batches, self._activity = {}, None
        if not self._loops.is_accumulating:
            weights = self._weights() if self._takes_digest_of("weights") else None
            self._writer.write(Step(step.step, step.epoch, step.batches, weights) for step in self._steps)
            self._next_step, self._steps = self._steps[0].step + 1, []

    def leave_step(self) -> None:
        """A hook may end an epoch before on_train_batch_end."""
        self._is_in_step = False

    def end_training(self) -> None:
        self._last_weights = self._weights()

    @property
    def _is_new_run(self) -> bool:
        return not (self._trainer.ckpt_path or self._trainer.global_step)

    def end(self) -> None:
        """A resume that had no step left leaves the folder as it is, since that may be another run's."""
        if self._next_step is not None or self._is_new_run:
            self._writer.write(End(weights=self._last_weights) for _ in self._ranks)

    def fail(self) -> None:
        """If a new run fails before it trains, the earlier trace in its folder must not look complete."""
        if self._is_new_run:
            self._writer.begin(afresh=False)
