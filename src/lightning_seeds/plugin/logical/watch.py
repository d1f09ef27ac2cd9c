"""Warns of a training step that gives another result when one device runs several logical ranks.

On real ranks each process runs a step once. Here it runs once for each micro-batch, so a step that advances a
schedule or moves a teacher does that too often, and a gather reaches the devices and not the logical ranks.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from lightning_seeds.errors import with_cause
from lightning_seeds.loading.torch_private import collectives_so_far
from lightning_seeds.patching import Patch
from lightning_seeds.plugin import hook_owners
from lightning_seeds.plugin.checks.replicas import checksum, is_plain
from lightning_seeds.plugin.core import SessionCore
from lightning_seeds.plugin.lightning_private import steps, strategies
from lightning_seeds.plugin.logical.exchanges import Exchanges
from lightning_seeds.plugin.logical.layout import CONTRACT, REAL_RANKS, obstacles_to_micro_batches
from lightning_seeds.plugin.resume import attributes

_EXCHANGES = (
    "training_step exchanges tensors with the other ranks, or a hook for its batch does, by self.all_gather, "
    "all_reduce or the like. That reaches the devices and not the logical ranks, so whatever is computed "
    f"from them, such as a contrastive loss, depends on the number of devices. {CONTRACT} If the result is "
    "only logged, use self.log(..., sync_dist=True) or exchange it in on_train_batch_end. Otherwise compute "
    f"it from one rank's batch. {REAL_RANKS}"
)
_CHANGES = (
    "A training step changes {}, and a device now runs {} micro-batches for each step. So the run depends on "
    f"the number of devices. {CONTRACT} {{}} {REAL_RANKS}"
)
_FROM_GLOBAL_STEP = (
    "Derive a count or a schedule from self.global_step, or let Lightning step the scheduler. If the value "
    "is only logged, all is well."
)
_ONCE = "If that is an update for each step, make it in on_train_batch_end."


def _is_number(value: object) -> bool:
    if type(value) is torch.Tensor:
        return value.numel() == 1 and not (value.requires_grad or value.is_complex() or value.is_meta)
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _numbers(trainer: Trainer) -> dict[str, float]:
    """The plain numbers that the module and its parts hold. Those of a metric are meant to add up."""
    return {
        f"{path}.{name}": float(value)
        for path, part in trainer.lightning_module.named_modules(prefix="self")
        if not isinstance(part, Metric)
        for name, value in vars(part).items()
        if _is_number(value)
    }


def _schedule(trainer: Trainer) -> dict[str, float]:
    """The first optimizer's learning rate and the first scheduler's count, by the words for a warning."""
    held = {}
    for optimizer in trainer.optimizers[:1]:
        held["the learning rate"] = optimizer.param_groups[0].get("lr")
    for config in trainer.lr_scheduler_configs[:1]:
        held["the scheduler's count"] = getattr(config.scheduler, "last_epoch", None)
    return {name: float(value) for name, value in held.items() if value is not None and _is_number(value)}


def _counts_steps(first: float, before_last: float, last: float, count: int) -> bool:
    """Whether a number has moved alike in `count` micro-batches, by one factor or by one amount of at most 1.

    That is how a step counter or an annealed weight moves. A sum of losses moves unevenly and a count of
    samples moves by more, and both are right to move in each micro-batch.
    """
    amount = last - before_last
    if 0 < abs(amount) <= 1 and math.isclose(before_last - first, amount * (count - 1), rel_tol=1e-4):
        return True
    if not (amount and min(first, before_last, last) > 0):
        return False
    return math.isclose(
        math.log(before_last / first), math.log(last / before_last) * (count - 1), rel_tol=1e-6
    )


def _copies_of_weights(trainer: Trainer) -> dict[str, tuple[torch.Size, bytes]]:
    """The shape and a checksum of each tensor that a callback or a helper holds in a weight's shape."""
    module = trainer.lightning_module
    shapes = {weight.shape for weight in module.parameters() if is_plain(weight) and weight.numel() > 1}
    buffers = set(map(id, module.buffers()))
    held = (
        (path, slot.get())
        for name, owner in attributes.owners(trainer).items()
        for path, slot in attributes.slots_in(vars(owner), name, 4)
    )
    return {
        path: (value.shape, checksum(value.data))
        for path, value in held
        if isinstance(value, torch.Tensor) and is_plain(value) and value.shape in shapes
        if id(value) not in buffers
    }


class StepWatch:
    """Watches the last micro-batch of one step for changes.

    Code that acts once a step has done so in the first micro-batch. What still changes in the last one
    therefore changes in each.
    """

    def __init__(self, trainer: Trainer, ranks_per_device: int, warn: Callable[[str], None]) -> None:
        self._trainer, self._ranks_per_device, self._warn = trainer, ranks_per_device, warn
        self._first_numbers, self._first_schedule = _numbers(trainer), _schedule(trainer)
        self._weights: dict[str, tuple[torch.Tensor, bytes]] = {}
        self._copies: dict[str, tuple[torch.Size, bytes]] = {}

    @contextlib.contextmanager
    def last_micro_batch(self) -> Iterator[None]:
        trainer, module = self._trainer, self._trainer.lightning_module
        numbers, schedule = _numbers(trainer), _schedule(trainer)
        named = module.named_parameters() if strategies.keeps_whole_replicas(trainer) else ()
        self._weights = {name: (w, checksum(w.data)) for name, w in named if is_plain(w) and w.numel()}
        self._copies = _copies_of_weights(trainer)
        yield
        for path, last in _numbers(trainer).items():
            first, before_last = self._first_numbers.get(path, last), numbers.get(path, last)
            if _counts_steps(first, before_last, last, self._ranks_per_device):
                self._warn_of_change(path, _FROM_GLOBAL_STEP)
        for name, last in _schedule(trainer).items():
            if self._first_schedule[name] != schedule[name] != last:
                self._warn_of_change(name, _FROM_GLOBAL_STEP)

    def _warn_of_change(self, what: str, fix: str) -> None:
        self._warn(
            with_cause(_CHANGES.format(what, self._ranks_per_device, fix), "a step changes the module")
        )

    def check_weights(self, then_only: Iterable[torch.Tensor] = ()) -> None:
        """Warn if the start hooks or the step have changed a weight, or an average of the weights.

        Call it before any hook that may rightly do so. Only the weights `then_only` are watched afterwards.
        """
        before, self._copies = self._copies, {}
        now = _copies_of_weights(self._trainer) if before else {}
        moved = {now[path][0]: path for path in now if before.get(path, now[path]) != now[path]}
        if len(moved) > 1:  # A single shape may be that of an output too.
            self._warn_of_change(min(moved.values()), _ONCE)
        for name, (weight, was) in self._weights.items():
            if checksum(weight.data) != was:
                self._warn_of_change(f"the weight {name}", _ONCE)
        kept = set(map(id, then_only))
        self._weights = {name: entry for name, entry in self._weights.items() if id(entry[0]) in kept}


class ExchangeWatch:
    """Warns if the code that runs for each micro-batch exchanges anything with other ranks.

    It watches each step, and also where each device runs one logical rank. Most code gathers only behind `if
    world_size > 1`, which a run on one device never shows.
    """

    def __init__(self, session: SessionCore) -> None:
        self._trainer, self._layout, self._warn = session.trainer, session.layout, session.warn
        self._methods: list[tuple[object, str]] = []  # These are pairs of an object and a method's name.
        self._sharded: list[torch.nn.Module] = []
        self._reads_groups = False

    def open_epoch(self) -> None:
        """Look at the model and the callbacks again, since an epoch's start hooks may have changed them."""
        trainer, layout, self._methods = self._trainer, self._layout, []
        # An obstacle has had its warning. It may also bring DDP's exchanges into the step, as a GAN does.
        if not layout.is_logical or layout.size == 1 or any(obstacles_to_micro_batches(trainer)):
            return
        self._methods = [(trainer.lightning_module, "training_step"), *steps.transfer_methods(trainer)]
        for hook in ("on_train_batch_start", "on_before_backward"):
            self._methods += [(owner, hook) for owner in hook_owners.acting(trainer, hook).values()]
        self._sharded = strategies.fsdp_modules(trainer)
        # Under tensor parallelism any operation may make an exchange, so the groups' counts tell nothing.
        is_fsdp_alone = bool(self._sharded) and layout.devices == trainer.world_size
        self._reads_groups = is_fsdp_alone or strategies.keeps_whole_replicas(trainer)

    def step(self, run: Callable[[], None]) -> None:
        """`run` is Lightning's whole step, with all of its micro-batches."""
        if not self._methods:
            return run()
        trainer, gathers = self._trainer, 0

        def all_gather(run: Callable[[], Any], *args: Any) -> Any:
            nonlocal gathers
            gathers += 1  # One device has no process group that would count it.
            return run()

        exchanges = Exchanges(lambda: gathers + (collectives_so_far() if self._reads_groups else 0))
        with contextlib.ExitStack() as stack:
            stack.enter_context(Patch(trainer.strategy, "all_gather", all_gather))
            for owner, name in self._methods:
                stack.enter_context(exchanges.in_method(owner, name))
            for owner, name in ((steps.training_results(trainer), "log"), (trainer, "save_checkpoint")):
                stack.enter_context(exchanges.in_method(owner, name, is_on=False))
            for module in self._sharded:
                stack.enter_context(exchanges.except_in(module))
            run()
        if exchanges.count:
            self._warn(_EXCHANGES)
