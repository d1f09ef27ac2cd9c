"""Where training stands, in the terms that a resume needs."""

from dataclasses import dataclass, field
from typing import Literal

from lightning_seeds.loading.stored import optional
from lightning_seeds.plugin.loops.moments import Moment

# What an uninterrupted run would do next, before it takes another batch.
Pending = Literal["nothing", "validation", "step_schedulers", "epoch_schedulers"]

# These come once in a step, before the weights change.
STEP_HOOKS = (
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
)
# After one of these, the validation has to run again.
VALIDATION_HOOKS = tuple(
    f"on_validation_{part}" for part in ("start", "epoch_start", "batch_start", "batch_end", "epoch_end")
)


@dataclass(frozen=True)
class Position:
    """How far training has got."""

    epoch: int = 0
    batches: int = 0  # of this epoch, whose gradients have reached the weights
    total_batches: int = 0
    logged_steps: int = 0
    is_last: bool = False  # no batch of this epoch is left
    pending: Pending = "nothing"
    rewound: int = 0  # further batches that had run, but only into accumulated gradients
    inside_step: bool = False  # at no known point of a step that may have changed weights or buffers
    has_started: bool = False  # the hooks at this epoch's start have run, or have begun to
    metrics: dict[str, float] = field(default_factory=dict)  # as in `trainer.callback_metrics`
    partial_metrics: list[str] = field(default_factory=list)  # monitored, and reduced from what is not saved
    # Release 0.1.0 saved none of the following.
    moment: Moment | None = optional()
    is_in_step: bool = optional(False)  # `moment` lies in the step after the `rewound` ones
    # Whose end hooks are over: none's, those of an epoch that a stop has cut short, or on_train_end too.
    ended: Literal["nothing", "epoch", "run"] | None = optional()
    gradients: str | None = optional()  # a fingerprint, to compare with when `rewound` have run again
    fetched: int | None = optional()  # for `dataloader_iter`: the batches that `batches` steps have read
    most_read: list[int] | None = optional()  # by the epoch's first such step, and by any later one
    is_torn: bool = optional(False)  # after a step, and before its schedulers and hooks are through
    loses_gradients: bool = optional(False)  # the user's own accumulation was under way
    has_other_weights: bool = optional(False)  # than at the start of the running validation

    @property
    def is_within_epoch(self) -> bool:
        return self.batches > 0 and not self.is_last

    @property
    def hook(self) -> str | None:
        return self.moment.hook if self.moment else None
