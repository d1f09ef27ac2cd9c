"""Runs a training batch as a turn for each logical rank of this device.

Lightning sees one batch, that of the first turn, so all that it counts is as on a real rank. The further
turns run inside that batch's closure, each with its transfer hooks, start hooks, forward and backward.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.lightning_private import steps, strategies
from lightning_seeds.plugin.logical import batch_hooks
from lightning_seeds.plugin.logical.buffers import Buffers
from lightning_seeds.plugin.logical.gradient_mean import GradientMean
from lightning_seeds.plugin.logical.gradient_sum import GradientSum
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.logical.watch import StepWatch
from lightning_seeds.plugin.resume import snapshot
from lightning_seeds.plugin.seeding.model import ModelStep, ModelStream

_WATCHED = (1, 2, 3, 8, 64, 512)  # batches of this process. An average of the weights starts out still
_FIRST_BATCHES = 8  # in these, and in each power of two, on_train_batch_end is watched


@dataclass
class _DeviceStep:
    """The batch under way. Its lists and dicts are by turn."""

    logs: steps.StepLogs
    watch: StepWatch | None
    loaded: list[Any] = field(default_factory=list)
    moved: dict[int, Any] = field(default_factory=dict)  # on the device, for as long as they are needed
    steps: dict[int, ModelStep] = field(default_factory=dict)
    outputs: list[Any] = field(default_factory=list)
    kept: list[dict[str, Any]] = field(default_factory=list)  # see `hooks.kept_by_step`
    is_finished: bool = False


class MicroBatches:
    """For one `fit`. `LoopPatches` calls the public methods, and each `run` is Lightning's own part."""

    def __init__(
        self,
        trainer: Trainer,
        layout: Layout,
        model: Callable[[], ModelStream],
        warn: Callable[[str], None],
    ) -> None:
        self._trainer, self._layout, self._model = trainer, layout, model
        self._warn = warn
        self._changing: set[str] = set()  # the listeners whose on_train_batch_end has changed saved state
        self.micro_batch = self._batches = 0
        self._repeats_closure: bool | None = None  # the optimizer calls it twice, as LBFGS and SAM do
        self._sum: GradientSum | None = None
        self._mean: GradientMean | None = None  # with neither, the strategy holds the gradients

    def _weights(self) -> Iterator[torch.Tensor]:
        return itertools.chain(self._trainer.lightning_module.parameters(), self._optimized())

    def _optimized(self) -> Iterator[torch.Tensor]:
        return (w for o in self._trainer.optimizers for group in o.param_groups for w in group["params"])

    def open_epoch(self) -> None:
        trainer = self._trainer
        self._ddp, self._buffers = strategies.ddp_of(trainer), Buffers(trainer.lightning_module)
        self._readers = batch_hooks.batch_readers(trainer) if self._layout.ranks_per_device > 1 else {}
        self._further_start = batch_hooks.further_starts(trainer)
        if self._layout.is_exact:
            self._sum = self._sum or GradientSum(self._layout.size, self._ddp and self._ddp.process_group)
            self._sum.note(self._weights())
        elif strategies.keeps_whole_replicas(trainer):
            self._mean = GradientMean(self._layout.ranks_per_device, self._weights)
        self._hears_zero_grad = self._layout.ranks_per_device > 1 and bool(
            hook_owners.acting(trainer, batch_hooks.ZERO_GRAD)
        )

    def batch(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer, ranks_per_device = self._trainer, self._layout.ranks_per_device
        self._batches += 1
        watch = (
            StepWatch(trainer, ranks_per_device, self._warn)
            if ranks_per_device > 1 and self._batches in _WATCHED
            else None
        )
        self._round = _DeviceStep(steps.StepLogs(trainer), watch)
        if ranks_per_device > 1:
            self._buffers.before_hooks(0)
            fetcher = steps.DeviceStepFetcher(fetcher, ranks_per_device, self._round.loaded)
        readers = [(it, functools.partial(self._end_each, name)) for name, it in self._readers.items()]
        try:
            with hook_owners.wrapped(batch_hooks.END, list(readers)):
                advance(fetcher)
        finally:
            self.micro_batch = 0
            self._buffers.end()
            del self._round

    @property
    def _is_last(self) -> bool:
        return self.micro_batch == self._layout.ranks_per_device - 1

    def play(self, first: Any, step: Callable[[Any], Any]) -> Any:
        """The batch's closure. `step` runs Lightning's for one batch, and `first` is the one that it has."""
        now, results = self._round, []
        if now.is_finished:
            self._repeats_closure, now.is_finished, now.watch = True, False, None
        now.moved[0], now.kept, module = first, [], self._trainer.lightning_module
        self._broadcast_buffers()
        for micro_batch in range(self._layout.ranks_per_device):
            self.micro_batch = micro_batch
            with contextlib.ExitStack() as stack:
                if now.watch and self._is_last:
                    stack.enter_context(now.watch.last_micro_batch())
                before = dict(vars(module))
                batch = self._begin_micro_batch(stack)
                if self._layout.ranks_per_device > 1:
                    self._buffers.before_step(micro_batch)
                if self._mean and micro_batch:
                    self._mean.set_aside()
                if self._sum:
                    stack.enter_context(strategies.without_ddp(self._trainer))
                elif not self._is_last:
                    stack.enter_context(strategies.without_sync(self._trainer))
                results.append(step(batch))
                del batch
            now.logs.note()
            now.kept.append(batch_hooks.kept_by_step(module, before) if self._readers else {})
        self._finish()
        now.logs.merge()
        now.outputs = [{} if result.loss is None else result.asdict() for result in results]
        return _together(results)

    def _begin_micro_batch(self, stack: contextlib.ExitStack) -> Any:
        """Enter the turn's seeds, and return its batch."""
        now, micro_batch, model, trainer = self._round, self.micro_batch, self._model(), self._trainer
        if micro_batch:
            self._buffers.before_hooks(micro_batch)
        if micro_batch in now.steps:
            stack.enter_context(model.go_on(now.steps[micro_batch]))
        elif micro_batch:
            stack.enter_context(model.again_as(self._layout.rank_of(micro_batch)))
        now.steps[micro_batch] = model.step
        if micro_batch in now.moved:
            if now.outputs:
                steps.attend_to(trainer, now.moved[micro_batch])
            return now.moved[micro_batch]
        with self._further_start():
            batch = steps.start_micro_batch(
                trainer, now.loaded[micro_batch], trainer.fit_loop.epoch_loop.batch_idx
            )
        model.draw_alike(even_by_rank=True)  # as `Update` does at this point of the first turn
        if self._readers or self._repeats_closure is not False:
            now.moved[micro_batch] = batch
        return batch

    def optimizer_step(self, run: Callable[[], None]) -> None:
        run()
        self._repeats_closure = bool(self._repeats_closure)

    def zero_grad(self, run: Callable[[], None]) -> None:
        """Where earlier turns' gradients are out of its way, it drops what this turn's step has left."""
        if self._sum or self._mean or not self.micro_batch:
            run()

    def before_zero_grad(self, run: Callable[[], None]) -> None:
        """On real ranks it comes after all forward passes, which matters if it moves a teacher's weights."""
        if self._is_last:
            if watch := self._round.watch:
                watch.check_weights(
                    then_only=(weight for weight in self._optimized() if weight.requires_grad)
                )
            with self._buffers.of_first_micro_batch() if self._hears_zero_grad else contextlib.nullcontext():
                run()

    def backward(self, backward: Callable[..., None], loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        if self._round.watch:
            self._round.watch.check_weights()
        if self._sum:
            if not self._sum.is_open:
                self._sum.begin(self._weights())
            backward(loss, *args, **kwargs)
            self._sum.add(is_last=self._is_last)
        elif self._mean:
            self._mean.before_backward()
            backward(loss, *args, **kwargs)
        else:
            backward(loss / self._layout.ranks_per_device, *args, **kwargs)
        if self._is_last:
            self._finish()

    def after_backward(self, run: Callable[[], Any], loss: torch.Tensor) -> Any:
        """`on_after_backward` sees the gradients of all ranks, as it does under DDP."""
        return run() if self._is_last else loss.detach()

    def _finish(self) -> None:
        if self._round.is_finished:
            return
        self._round.is_finished = True
        self._buffers.end()
        if gradients := self._sum or self._mean:
            gradients.finish()
        self._broadcast_buffers()

    def _broadcast_buffers(self) -> None:
        if self._ddp and (self._sum or self._ddp.broadcast_buffers):
            self._buffers.broadcast(self._ddp.process_group, caches_too=self._ddp.broadcast_buffers)

    def _end_each(self, name: str, run: Any, *args: Any) -> None:
        """Around one listener's on_train_batch_end."""
        now, head, number = self._round, args[:-3], args[-1]
        if not now.outputs:
            return run()  # type: ignore[no-any-return]
        now.logs = steps.StepLogs(self._trainer)
        is_watched = self._batches <= _FIRST_BATCHES or self._batches.bit_count() == 1
        before = snapshot.fingerprints(self._trainer) if is_watched and name not in self._changing else None
        for micro_batch, outputs in enumerate(now.outputs):
            if micro_batch == 1 and before is not None and before != snapshot.fingerprints(self._trainer):
                self._changing.add(name)
            if micro_batch and name in self._changing:
                self._warn(batch_hooks.runs_once(name))
                break
            steps.attend_to(self._trainer, now.moved[micro_batch])
            with contextlib.ExitStack() as stack:
                stack.enter_context(
                    batch_hooks.as_kept(self._trainer.lightning_module, now.kept[micro_batch], now.kept[-1])
                )
                if micro_batch:
                    stack.enter_context(self._model().saved())
                if micro_batch == 1 and now.watch:
                    stack.enter_context(now.watch.repeating())
                run.func(*head, outputs, now.moved[micro_batch], number)
            now.logs.note()
        now.logs.merge()
        return None


def _together(results: list[Any]) -> Any:
    """The first turn's result, with the loss that the gradients are of. A line search needs that."""
    results = [result for result in results if result.loss is not None] or results[:1]
    if len(results) == 1:
        return results[0]
    first = copy.copy(results[0])
    first.loss = torch.stack([result.loss for result in results]).mean(0)
    return first
