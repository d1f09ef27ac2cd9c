"""Runs one training step as a micro-batch for each logical rank of this device.

Lightning sees only the first micro-batch, so all that it counts is as on a real rank. The others run inside
the closure that Lightning hands to the optimizer:

    device_step     takes all of the device's micro-batches from the loader
      optimizer.step(closure)
        closure     for each micro-batch: its seeds, transfer hooks, start hooks, forward and backward
                    after the last: the gradients are averaged, and the first one's buffers are put back
      on_train_batch_end, once (see `batch_hooks`)
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_seeds.loading import torch_private
from lightning_seeds.patching import Call
from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.lightning_private import steps, strategies
from lightning_seeds.plugin.logical import batch_hooks
from lightning_seeds.plugin.logical.batch_hooks import END, START, ZERO_GRAD, StepResult
from lightning_seeds.plugin.logical.buffers import Buffers
from lightning_seeds.plugin.logical.gradient_mean import GradientMean
from lightning_seeds.plugin.logical.gradient_sum import GradientSum
from lightning_seeds.plugin.logical.layout import REAL_RANKS, refuse_exact_weights
from lightning_seeds.plugin.logical.watch import StepWatch
from lightning_seeds.plugin.seeding.model import ModelStep

# The steps of this process that `StepWatch` looks at. An average of the weights does not move in the first.
_WATCHED = (1, 2, 3, 8, 64, 512)


@dataclass
class _DeviceStep:
    """The step under way. Its lists and dicts have an entry for each micro-batch."""

    logs: steps.StepLogs
    watch: StepWatch | None
    checks_end_hooks: bool
    loaded: list[Any] = field(default_factory=list)
    moved: dict[int, Any] = field(default_factory=dict)  # These are on the device, while they are needed.
    seeds: dict[int, ModelStep] = field(default_factory=dict)
    results: list[StepResult] = field(default_factory=list)
    is_finished: bool = False  # The gradients of all micro-batches have been put together.


class MicroBatches:
    """Serves one `fit`. `LoopPatches` calls the public methods, and each `run` is Lightning's own method."""

    def __init__(self, session: SessionCore) -> None:
        self._trainer, self._layout, self._warn = session.trainer, session.layout, session.warn
        self._model = session.model_stream
        self._count = self._layout.ranks_per_device  # It is 1 where only `exact_weights` needs this class.
        self.micro_batch = 0  # This is the number of the one that is running.
        self._steps = 0
        # LBFGS and SAM call the closure more than once. This is None until the first optimizer step shows it.
        self._repeats_closure: bool | None = None
        # One of these two collects the gradients. With neither, the strategy does, as FSDP must.
        self._sum: GradientSum | None = None
        self._mean: GradientMean | None = None

    def _weights(self) -> Iterator[torch.Tensor]:
        return itertools.chain(self._trainer.lightning_module.parameters(), self._optimized())

    def _optimized(self) -> Iterator[torch.Tensor]:
        return (w for o in self._trainer.optimizers for group in o.param_groups for w in group["params"])

    def open_epoch(self) -> None:
        """Look at the model and the callbacks again, since an epoch's start hooks may have changed them."""
        trainer, has_several = self._trainer, self._count > 1
        self._ddp, self._buffers = strategies.ddp_of(trainer), Buffers(trainer.lightning_module)
        self._end_hook_owners = batch_hooks.end_hook_owners(trainer) if has_several else {}
        self._started_once = batch_hooks.lightnings_start_hooks(trainer)
        self._has_zero_grad_hooks = has_several and bool(hook_owners.acting(trainer, ZERO_GRAD))
        self._is_first_of_epoch = True
        if self._layout.is_exact:
            self._sum = self._sum or self._replace_ddps_reduction()
            self._sum.register(self._weights())
        elif strategies.keeps_whole_replicas(trainer):
            self._mean = GradientMean(self._count, self._weights)

    def _replace_ddps_reduction(self) -> GradientSum:
        if self._ddp:
            self._check_comm_hook()  # The record of a hook goes with the buckets.
            torch_private.free_buckets(self._ddp)
        return GradientSum(self._layout.size, self._ddp.process_group if self._ddp else None)

    def _check_comm_hook(self) -> None:
        """Users can register such a hook on DDP's wrapper at any time, so each step looks for one."""
        if not (self._ddp and (name := torch_private.comm_hook_of(self._ddp))):
            return
        if self._layout.is_exact:
            refuse_exact_weights(f"DDP has a communication hook, {name}, which changes the sum. Remove that.")
        self._warn(
            f"DDP's communication hook {name} gets the sum of a device's {self._count} logical ranks, and "
            "not the gradients of each. If it compresses or changes them, the weights depend on the number "
            f"of devices. Remove the hook. {REAL_RANKS}"
        )

    def device_step(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        """`advance` is Lightning's whole step, from taking a batch to `on_train_batch_end`."""
        self._steps += 1
        is_watched = self._count > 1 and self._steps in _WATCHED
        watch = StepWatch(self._trainer, self._count, self._warn) if is_watched else None
        self._step = _DeviceStep(steps.StepLogs(self._trainer), watch, is_watched or self._is_first_of_epoch)
        self._is_first_of_epoch = False
        if self._count > 1:
            self._buffers.before("hooks", 0)
            fetcher = steps.DeviceStepFetcher(fetcher, self._count, self._step.loaded)
        owners = self._end_hook_owners.items()
        try:
            with hook_owners.wrapped(END, [(it, functools.partial(self._end, name)) for name, it in owners]):
                advance(fetcher)
        finally:
            self.micro_batch = 0
            self._buffers.end()
            del self._step

    @property
    def _is_last(self) -> bool:
        return self.micro_batch == self._count - 1

    def closure(self, first: Any, run_one: Callable[[Any], Any]) -> Any:
        """`run_one` is Lightning's closure for one batch, and `first` is the batch that Lightning has."""
        step, module = self._step, self._trainer.lightning_module
        if step.is_finished:
            self._repeats_closure, step.is_finished, step.watch = True, False, None
        step.moved[0], step.results, results = first, [], []
        self._check_comm_hook()
        self._broadcast_buffers()
        for number in range(self._count):
            self.micro_batch, before = number, dict(vars(module))
            results.append(result := self._run_micro_batch(run_one))
            step.logs.collect()
            if self._end_hook_owners:
                changed = {key: value for key, value in vars(module).items() if value is not before.get(key)}
                outputs = {} if result.loss is None else result.asdict()
                step.results.append(StepResult(outputs, step.moved.get(number), changed))
        self._finish()
        step.logs.merge()
        return _with_mean_loss(results)

    def _run_micro_batch(self, run_one: Callable[[Any], Any]) -> Any:
        """Run one micro-batch with the seeds and the buffers that its logical rank would have."""
        step, number, model = self._step, self.micro_batch, self._model()
        with contextlib.ExitStack() as stack:
            if step.watch and self._is_last:
                stack.enter_context(step.watch.last_micro_batch())
            if number:
                self._buffers.before("hooks", number)
            if number in step.seeds:  # The closure is running a second time.
                stack.enter_context(model.go_on(step.seeds[number]))
            elif number:
                stack.enter_context(model.again_as(self._layout.rank_of(number)))
            step.seeds[number] = model.step
            batch = self._batch_on_device()
            if self._count > 1:
                self._buffers.before("step", number)
            if self._mean and number:
                self._mean.set_aside()
            if self._sum:
                stack.enter_context(strategies.without_ddp(self._trainer))
            elif not self._is_last:
                stack.enter_context(strategies.without_sync(self._trainer))
            return run_one(batch)

    def _batch_on_device(self) -> Any:
        """Lightning runs the transfer and start hooks of the first micro-batch, and we run the others'."""
        step, number, trainer = self._step, self.micro_batch, self._trainer
        if number in step.moved:
            if self._repeats_closure:
                steps.log_for(trainer, step.moved[number])
            return step.moved[number]
        with hook_owners.wrapped(START, [(owner, hook_owners.mute) for owner in self._started_once]):
            batch = steps.start_micro_batch(trainer, step.loaded[number])
        self._model().draw_alike(even_by_rank=True)  # `Update` does so at this point of the first one.
        # The batch is kept on the device if a second call of the closure, or an end hook, may need it.
        is_wanted = any(map(batch_hooks.wants_each, self._end_hook_owners.values()))
        if is_wanted or self._repeats_closure is not False:
            step.moved[number] = batch
        return batch

    def optimizer_step(self, run: Callable[[], None], *_: object) -> None:
        run()
        self._repeats_closure = bool(self._repeats_closure)

    def zero_grad(self, run: Callable[[], None], *_: object) -> None:
        """Lightning clears the gradients in each closure. That must spare those of earlier micro-batches."""
        if self._sum or self._mean or not self.micro_batch:  # These two have put them out of its reach.
            run()

    def before_zero_grad(self, run: Callable[[], None], *_: object) -> None:
        """On real ranks this hook follows all forward passes, which matters if it moves a teacher."""
        if not self._is_last:
            return
        if watch := self._step.watch:
            watch.check_weights(then_only=(weight for weight in self._optimized() if weight.requires_grad))
        with self._buffers.of_first_micro_batch() if self._has_zero_grad_hooks else contextlib.nullcontext():
            run()

    def backward(self, run: Call, loss: torch.Tensor, *args: Any) -> None:
        """Run one micro-batch's backward, so that the gradients end as the mean over all logical ranks."""
        if self._step.watch:
            self._step.watch.check_weights()
        if self._sum:
            if not self._sum.is_open:
                self._sum.begin(self._weights())
            run()
            self._sum.add()
        elif self._mean:
            self._mean.backward(run)
        else:
            run.func(loss / self._count, *args, **run.keywords)
        if self._is_last:
            self._finish()

    def after_backward(self, run: Callable[[], Any], loss: torch.Tensor, *_: object) -> Any:
        """`on_after_backward` runs once, and sees the gradients of all ranks as it does under DDP."""
        return run() if self._is_last else loss.detach()

    def _finish(self) -> None:
        """Put the micro-batches' gradients and buffers together, once.

        This follows the last backward, or the closure's end if the last micro-batch returned no loss.
        """
        if self._step.is_finished:
            return
        self._step.is_finished = True
        self._buffers.end()
        if gradients := self._sum or self._mean:
            gradients.finish()
        self._broadcast_buffers()

    def _broadcast_buffers(self) -> None:
        """Give all devices logical rank 0's buffers, as DDP's own broadcast does for real ranks."""
        if self._ddp and (self._sum or self._ddp.broadcast_buffers):
            self._buffers.broadcast(self._ddp.process_group, caches_too=self._ddp.broadcast_buffers)

    def _end(self, name: str, run: Call, *args: Any) -> None:
        """Takes the place of the `on_train_batch_end` of one callback, or of the module."""
        trainer, step, owner = self._trainer, self._step, self._end_hook_owners[name]
        if not step.results:  # The optimizer has not called its closure.
            run()
            return

        def call(outputs: Any, batch: Any) -> None:
            # If the hook is itself a `functools.partial`, its own arguments have been merged into `run`.
            run.func(*run.args[:-3], outputs, batch, args[-1], **run.keywords)

        first, last = step.results[0], step.results[-1]
        logs = steps.StepLogs(trainer)
        with batch_hooks.showing(trainer, first, last):
            if not step.checks_end_hooks:
                call(first.outputs, first.batch)
            elif warning := batch_hooks.call_and_check(name, owner, call, first, self._count):
                self._warn(warning)
        for result in step.results[1:] if batch_hooks.wants_each(owner) else ():
            logs.collect()
            # Each real rank's call would start from the same state of the generators.
            with batch_hooks.showing(trainer, result, last), self._model().saved():
                call(result.outputs, result.batch)
        logs.collect()
        logs.merge()


def _with_mean_loss(results: list[Any]) -> Any:
    """The first micro-batch's result, with the loss that the gradients belong to, as a line search needs."""
    results = [result for result in results if result.loss is not None] or results[:1]
    if len(results) == 1:
        return results[0]
    first = copy.copy(results[0])
    first.loss = torch.stack([result.loss for result in results]).mean(0)
    return first
