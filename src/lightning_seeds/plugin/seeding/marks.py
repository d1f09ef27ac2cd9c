"""What a run leaves behind, so that the next one in the process can be told from it.

In stock Lightning a second `fit` differs from the first, since the first has moved torch's generator on, and
equals it if the program has seeded again. We put the generators back after a run, so that history is missing.
In its place a run leaves two marks, neither of which changes a draw:

- One in torch's generator, which any seeding erases. A digest of the generator's state at the next `fit` is
  that run's number, and becomes its `run` stream.
- One in the environment, which only `seed_everything` erases. The first `fit` after that has no `run` stream,
  and neither has a later one that finds torch's generator as that one did.
"""

import os
import random
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from lightning.fabric.utilities.seed import reset_seed

from lightning_seeds.keys.digest import digest

# `seed_everything` writes "0" or "1" here, and Lightning reads it with `int`. The mark is a leading zero.
_VARIABLE = "PL_SEED_WORKERS"
# In torch's state, the low three bytes of the Mersenne Twister's first word. That word is handed out as soon
# as it is made, and the next refill reads its top bit alone.
_UNUSED_BYTES = slice(24, 27)


def current_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def set_state(state: bytes | bytearray) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def state_after(seed: int) -> bytes:
    return torch.Generator().manual_seed(seed).get_state().numpy().tobytes()


def number_of(state: bytes) -> int:
    return int.from_bytes(digest(state)[:4], "little")


@dataclass(frozen=True)
class Start:
    """How the program has left the generators when it calls the Trainer."""

    state: bytes  # of torch's generator
    seed: int  # the last that torch was given
    is_first: bool  # no fit has run since `seed_everything`
    first_number: int | None  # otherwise, the number of the first that has
    others: tuple[Any, Any]  # the states of Python's and NumPy's generators

    latest_first_number: ClassVar[int | None] = None  # the same, as the process remembers it

    @classmethod
    def now(cls) -> "Start":
        is_first = len(os.environ.get(_VARIABLE, "")) < 2
        others = random.getstate(), np.random.get_state(legacy=False)
        return cls(current_state(), torch.initial_seed(), is_first, cls.latest_first_number, others)

    def put_back(self) -> None:
        set_state(self.state)
        random.setstate(self.others[0])
        np.random.set_state(self.others[1])


def before_launch(logical_ranks: int | None) -> Start:
    """DDP's launch puts the global generators back to the seed, so note them first.

    A device that stands for several ranks then does as those would, so that start hooks draw alike on any
    number of devices.
    """
    start = Start.now()
    if (logical_ranks or 1) > 1:
        reset_seed()
    return start


def leave(in_generator: int | None, first_number: int | None) -> None:
    """Leave each of the two marks, unless its value is None."""
    if in_generator is not None:
        state = bytearray(current_state())
        state[_UNUSED_BYTES] = digest(in_generator)[:3]
        set_state(state)
    if first_number is not None:
        os.environ[_VARIABLE] = f"0{int(os.environ.get(_VARIABLE, 0))}"
        Start.latest_first_number = first_number


class MarksForParent:
    """Under `ddp_spawn` and `ddp_fork` the program goes on in the parent process, where no hook runs.

    This travels there with `trainer.state`, and leaves the marks as it is unpickled.
    """

    def __init__(self, in_generator: int | None, first_number: int | None) -> None:
        self._marks = in_generator, first_number

    def __reduce__(self) -> Any:
        return leave, self._marks

    def __deepcopy__(self, memo: object) -> "MarksForParent":  # Lightning copies the state before it sends it
        return self
