"""Follows the steps of one `fit` on one rank, and writes them down."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_seeds.errors import SeedError
from lightning_seeds.generators.activity import Activity
from lightning_seeds.generators.generator_set import SearchContext
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.digest import digest
from lightning_seeds.loading.sequences import unchanged
from lightning_seeds.plugin import ranks
from lightning_seeds.plugin.loops.combined import live_iterator, split_batch
from lightning_seeds.plugin.loops.counters import Loops
from lightning_seeds.plugin.loops.trainer import callbacks_of, datamodule_of
from lightning_seeds.plugin.model import model_generators
from lightning_seeds.plugin.patches import Patch
from lightning_seeds.tools.trace import digests
from lightning_seeds.tools.trace.format import (
    IN_TRANSFER,
    IN_UPDATE,
    TRACE_VERSION,
    Batch,
    Begin,
    End,
    Part,
    Start,
    Step,
    Writer,
)
from lightning_seeds.tools.trace.indices import Indices
from lightning_seeds.tools.trace.settings import settings_of


def part_of(loader: Any, batch: Any, indices: list[Any] | None, *, with_data: bool = True) -> Part:
    indices = None if indices is None else digests.plain_indices(indices)
    is_batched = getattr(loader, "batch_sampler", True) is not None
    return Part(indices, digests.data_of(batch, indices, is_batched=is_batched) if with_data else None)


class Recording:
    """All ranks must make it together."""

    def __init__(self, trainer: Trainer, owner: object, folder: Path, every: Mapping[str, int]) -> None:
        self._trainer, self._loops, self._owner, self._every = trainer, Loops(trainer), owner, every
        writers: list[Writer] = []
        ranks.on_all_ranks(trainer, lambda: writers.append(self._open(folder)))
        self._writer, self._indices = writers[0], Indices()
        self._step: Step | None = None  # the one under way
        self._batch: Batch | None = None
        self._losses: list[torch.Tensor] = []
        self._activity: Activity | None = None
        self._has_started = self._is_in_step = False
        self._refs: list[Any] = []
        self._last_weights: str | None = None
        if self._writer.goes_on:
            self._writer.write(Begin(afresh=False))
        # No public hook has a batch as its loader gave it, or a loader before it is started.
        self._patches = [
            Patch(trainer.strategy, "process_dataloader", self._see_loader),
            Patch(trainer.precision_plugin, "convert_input", self._see_batch),
        ]

    def _open(self, folder: Path) -> Writer:
        try:
            return Writer(folder, self._trainer.global_rank)
        except OSError as error:
            raise SeedError(
                f"TraceCallback cannot write to {folder}: {error}. Give it another folder."
            ) from None

    def __reduce__(self) -> Any:
        return type(None), ()

    def _see_loader(self, run: Callable[[], Any], loader: Any) -> Any:
        result = run()
        if not self._trainer.evaluating and not self._trainer.sanity_checking:
            self._indices.watch(result)
        return result

    def _see_batch(self, run: Callable[[], Any], batch: Any) -> Any:
        trainer = self._trainer
        if (
            trainer.training and not self._is_in_step and self._owner in callbacks_of(trainer)
        ):  # or a finder runs
            self._begin_batch()
            self._note_parts(batch)
        return run()

    def begin_training(self) -> None:
        """Should it fail before its first step, an earlier run's steps must not pass for this one's."""
        if self._writer.goes_on and not self._trainer.global_step:
            self._writer.write(Begin(afresh=True))

    def begin_epoch(self) -> None:
        trainer = self._trainer
        parts = trainer.lightning_module, datamodule_of(trainer), trainer.strategy.root_device
        self._refs = model_generators(*parts, SearchContext(Settings(0), prepare=False), unchanged).refs

    def _begin_batch(self) -> None:
        trainer, number = self._trainer, self._loops.batches_run[1]
        if not self._has_started:
            self._has_started = True
            self.begin_epoch()  # stock Lightning skips that hook after a resume
            data_rank, weights = (
                ranks.data_parallel_layout(trainer)[0],
                digests.weights_of(trainer.lightning_module),
            )
            self._writer.write(
                Start(TRACE_VERSION, number, trainer.world_size, data_rank, weights, settings_of(trainer))
            )
        if self._step is None or (self._step.step, self._step.epoch) != (number, trainer.current_epoch):
            self._step = Step(number, trainer.current_epoch, [])
        self._batch, self._losses = Batch(self._loops.batches_taken, {}, {}, []), []
        self._activity = Activity(self._refs)

    def _is_due(self, what: str) -> bool:
        return self._step is not None and self._step.step % self._every[what] == 0

    def _note_parts(self, batch: Any) -> None:
        assert self._batch
        for name, loader, part in split_batch(self._loops.training_data, batch):
            indices = (
                None
                if part is None
                else self._indices.take(loader, live_iterator(self._loops.training_data, loader))
            )
            self._batch.parts[name] = part_of(loader, part, indices, with_data=self._is_due("data"))

    def begin_step(self) -> None:
        if self._loops.fetched is not None:  # the step reads its own batches
            number = self._loops.batches_taken - 1
            self._begin_batch()
            self._batch = Batch(number, {}, {}, [])
        self._note_draws(IN_TRANSFER)
        self._is_in_step = True

    def _note_draws(self, where: str = "") -> None:
        for ref, states in self._activity.moved().items() if self._activity and self._batch else ():
            assert self._batch
            earlier = self._batch.draws.get(ref.path + where, "")
            self._batch.draws[ref.path + where] = f"{zlib.crc32(digest((earlier, states))):08x}"

    def before_backward(self, loss: torch.Tensor) -> None:
        self._losses.append(loss.detach())
        self._note_draws()

    def after_backward(self) -> None:
        if self._activity and self._trainer.world_size > 1:  # SeedCallback has reseeded for the update
            self._activity = Activity(self._refs)

    def _loss_values(self) -> Iterator[str]:
        """Lightning has divided each by the number of batches that it accumulates."""
        scale = self._trainer.accumulate_grad_batches
        return (repr(loss.double().sum().item() * scale) for loss in self._losses)

    def end_step(self, last_batch: Any) -> None:
        self._is_in_step = False
        if self._batch is None or self._step is None:
            return
        self._note_draws(IN_UPDATE if self._losses else "")
        if self._loops.fetched is not None:
            for name, loader, part in split_batch(self._loops.training_data, last_batch):
                self._batch.parts[name] = part_of(loader, part, None, with_data=self._is_due("data"))
        self._batch.losses.extend(self._loss_values())
        self._step.batches.append(self._batch)
        self._batch = self._activity = None
        if not self._loops.is_accumulating:
            weights = digests.weights_of(self._trainer.lightning_module) if self._is_due("weights") else None
            self._writer.write(Step(self._step.step, self._step.epoch, self._step.batches, weights))
            self._step = None

    def leave_step(self) -> None:
        """A hook may end an epoch before on_train_batch_end."""
        self._is_in_step = False

    def end_training(self) -> None:
        self._last_weights = digests.weights_of(self._trainer.lightning_module)

    def end(self) -> None:
        self._writer.write(End(weights=self._last_weights))

    def close(self) -> None:
        while self._patches:
            self._patches.pop().undo()
        self._indices.undo()
        self._writer.close()
