"""Runs again what a checkpoint cannot hold, and then puts back what it does hold.

A new process lacks what an epoch's start hooks set up, accumulated gradients, and a validation's outputs so
far. So those hooks, batches or validation steps run again, up to the moment of the checkpoint. There, all
that they have changed a second time is set to the checkpoint's values.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_seeds.loading.torch_private import writes_to
from lightning_seeds.plugin import attributes, listeners
from lightning_seeds.plugin.logical.layout import Layout
from lightning_seeds.plugin.loops import moments
from lightning_seeds.plugin.loops.callbacks import is_a
from lightning_seeds.plugin.loops.counters import Loops
from lightning_seeds.plugin.loops.logged import Logged
from lightning_seeds.plugin.loops.trainer import callbacks_of
from lightning_seeds.plugin.model import ModelStream
from lightning_seeds.plugin.position import STEP_HOOKS, VALIDATION_HOOKS
from lightning_seeds.plugin.replicas import checksum, is_plain
from lightning_seeds.plugin.run_state import RunState
from lightning_seeds.plugin.saved_state import Restored, Snapshot
from lightning_seeds.plugin.tracker import gradients_fingerprint

_START = "on_train_epoch_start"


def _weights(trainer: Trainer) -> dict[int, object]:
    parameters = trainer.lightning_module.parameters()
    return {id(p): checksum(p.data) if is_plain(p) else writes_to(p) for p in parameters}


class CatchUp:
    """For the epoch in which a run resumes."""

    def __init__(
        self,
        loops: Loops,
        logged: Logged,
        restored: Restored,
        state: RunState,
        layout: Layout,
        model: ModelStream | None,
        warn: Callable[[str], None],
    ) -> None:
        self._loops, self._trainer, self._logged, self._warn = loops, loops.trainer, logged, warn
        self._restored, self.state, self._layout, self._model = restored, state, layout, model
        self._snapshot: Snapshot | None = None  # while the run is behind the checkpoint
        self.has_same_batches = True  # False if the ranks got other parts of a step, as up to release 0.2.0

    @property
    def is_behind(self) -> bool:
        return self._snapshot is not None

    def put_back(self) -> None:
        """Also before a checkpoint is saved meanwhile, which then equals the one that was resumed from."""
        for name in self._snapshot.put_back()[:1] if self._snapshot else ():
            self._warn(
                f"Hooks that had run before the checkpoint ran again, and changed {name} a second time. Its "
                "load_state_dict did not undo that. For an exact resume, let it restore the state at once."
            )

    @contextlib.contextmanager
    def start_hooks(self) -> Iterator[None]:
        trainer, position, records = self._trainer, self.state.position, self.state.records
        self._snapshot, weights = Snapshot(trainer, self._restored), _weights(trainer)
        numbers = attributes.numbers(trainer)
        # SWA's last epoch begins by loading the average. Who holds that can afford one more copy.
        is_kept = any(is_a(trainer, c, "StochasticWeightAveraging") for c in callbacks_of(trainer))
        kept = [(p, p.data.to("cpu", copy=True)) for p in trainer.lightning_module.parameters() if is_kept]

        def arrive() -> None:
            if self._snapshot is None:
                return
            for weight, was in kept:
                weight.data.copy_(was)
            if any(weights.get(key, now) != now for key, now in _weights(trainer).items()):
                self._warn(
                    "on_train_epoch_start changed weights, and has now run twice for the interrupted epoch. "
                    "For equal weights, resume from an epoch-end checkpoint."
                )
            if self._snapshot.moved():  # what the hooks have derived from a count is one epoch ahead
                changed, first_time = (
                    attributes.changed_numbers(trainer, numbers),
                    records.started_with or {},
                )
                attributes.set_values(trainer, {p: first_time[p] for p in changed if p in first_time})
            self.put_back()
            self._snapshot = None

        moment = position.moment if position.hook == _START else None
        # The checkpoint has a fine-tuner's groups and thawed layers, and it would add them once more.
        tuners = [
            (tuner, listeners.mute)
            for name, tuner in moments.listeners(trainer).items()
            if is_a(trainer, tuner, "BaseFinetuning") and records.switches is not None
            if moment is None or name in moment.heard
        ]
        with (
            listeners.wrapped(_START, list(tuners)),
            listeners.at_moment(trainer, moment, arrive) if moment else contextlib.nullcontext(),
        ):
            yield
        arrive()

    def _restore_logged(self) -> None:
        position = self.state.position
        self._logged.restore(position.metrics, self.state.records.running or [], in_epoch=True)

    def open_epoch(self) -> None:
        position = self.state.position
        if position.batches and not position.rewound:
            self._restore_logged()
        if position.rewound or position.is_in_step or position.hook in VALIDATION_HOOKS:
            self._snapshot = Snapshot(self._trainer, self._restored)

    @property
    def _target(self) -> int:
        return self.state.position.batches + self.state.position.rewound

    def _check_gradients(self, snapshot: Snapshot) -> None:
        """Batches that run again see the state at the checkpoint, and not that of their own time."""
        position, trainer = self.state.position, self._trainer
        is_before_backward = position.is_in_step and position.hook in STEP_HOOKS[:3]
        has_forward = position.is_in_step and position.hook != STEP_HOOKS[0]
        records, layout = self.state.records, self._layout
        was = records.step_map and (records.step_map.world_size, records.summed_by)
        # Within a step, the gradients are those of some of a device's turns.
        is_whole = layout.plays == 1 or not position.is_in_step
        is_comparable = position.gradients and was == (layout.size, layout.summed_by) and is_whole
        is_equal, moved = None, snapshot.moved()  # on each rank, as a `state_dict` may gather
        # Under `dataloader_iter`, Lightning clears the earlier step's gradients a batch late.
        is_comparable = is_comparable and position.fetched is None
        if is_comparable and (position.rewound or not is_before_backward):
            is_equal = position.gradients == gradients_fingerprint(trainer.lightning_module)
        if not (position.rewound or has_forward) or (is_equal and not (has_forward and is_before_backward)):
            return
        # A GPU's kernels may give other bits each time.
        if moved or (is_equal is False and trainer.strategy.root_device.type == "cpu"):
            cause = (
                f"They change {moved[0]}, which they may also read" if moved else "They gave other gradients"
            )
            self._warn(
                "The checkpoint was saved inside a step or while gradients were accumulating, and does not "
                f"hold them, so those batches ran again. {cause}, so the weights may differ from the "
                "uninterrupted run's. Save after optimizer steps, as every_n_train_steps does."
            )

    def _arrive(self, *, is_final: bool = True) -> None:
        if self._snapshot is None:
            return
        if self._trainer.training:
            if self.has_same_batches:
                self._check_gradients(self._snapshot)
            self._restore_logged()
        self.put_back()
        self._snapshot = None if is_final else self._snapshot

    def train_step(self, run: Callable[[], None]) -> None:
        position, number = self.state.position, self._loops.batches_run[0] + 1
        is_here = number == self._target + position.is_in_step
        if not self.is_behind or number < self._target + position.is_in_step:
            run()
        elif is_here and position.moment and (position.is_in_step or position.hook == "on_train_batch_end"):
            with listeners.at_moment(self._trainer, position.moment, self._arrive):
                run()
            self._snapshot = None
        elif is_here:
            run()
            self._arrive(is_final=position.hook not in VALIDATION_HOOKS)
        else:  # under other settings, the validation of the checkpoint has not come
            self._snapshot = None
            run()

    def finish_validation(self) -> None:
        trainer, due, model = self._trainer, self.state.records.due, self._model
        if not (self.state.position.hook == "on_validation_end" and due and model):
            return
        trainer.validating = True
        with (
            model.saved(),
            model.between_steps("val", trainer.current_epoch, "end"),
            listeners.finishing(trainer, "on_validation_end", due, self._warn, onlookers=False),
        ):
            moments.call_hook(trainer, "on_validation_end")
        trainer.training = True

    def validate(self, run: Callable[[], Any]) -> Any:
        """One that was done before the checkpoint is left out."""
        position, count = self.state.position, self._loops.batches_run[0]
        if position.rewound and count <= self._target - (position.pending == "validation"):
            if count == self._target:
                self.finish_validation()
            return []
        moment = position.moment
        if not (self.is_behind and moment and moment.hook in VALIDATION_HOOKS):
            return run()

        def arrive() -> None:
            if moments.val_batches(self._trainer) == moment.val_batches:
                self._arrive()

        with listeners.at_moment(self._trainer, moment, arrive):
            result = run()
        self._snapshot = None
        return result
