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
# These are the low three bytes of the Mersenne Twister's first word, within torch's state. Changing them
# changes no draw: that word is handed out as soon as it is made, and the next refill reads only its top bit.
_UNUSED_BYTES = slice(24, 27)


def current_state() -> bytes:
    return torch.get_rng_state().numpy().tobytes()


def set_state(state: bytes | bytearray) -> None:
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def state_after(seed: int) -> bytes:
    """The state that torch's generator has right after `manual_seed(seed)`."""
    return torch.Generator().manual_seed(seed).get_state().numpy().tobytes()


def number_of(state: bytes) -> int:
    """The number of a run that finds torch's generator in `state`."""
    return int.from_bytes(digest(state)[:4], "little")


@dataclass(frozen=True)
class Start:
    """How the program has left the generators when it calls the Trainer."""

    state: bytes  # This is the state of torch's generator.
    seed: int  # This is the last seed that torch was given.
    is_first: bool  # No fit has run since `seed_everything`.
    first_number: int | None  # If one has, this is the number of the first.
    others: tuple[Any, Any]  # These are the states of Python's and NumPy's generators.

    # The process keeps `first_number` here from one run to the next.
    latest_first_number: ClassVar[int | None] = None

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
    """Record the global generators, before DDP's launch resets them to the seed.

    Under logical ranks they are then reset here too. One device has no such launch, and the start hooks must
    draw alike on any number of devices.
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
    """Carries the marks to the parent process of `ddp_spawn` or `ddp_fork`.

    The program goes on in the parent, where no hook of ours runs. Lightning sends `trainer.state` back there,
    so this object travels in it, and leaves the marks as it is unpickled.
    """

    def __init__(self, in_generator: int | None, first_number: int | None) -> None:
        self._marks = in_generator, first_number

    def __reduce__(self) -> Any:
        return leave, self._marks

    # Lightning copies the state before it sends it, which must not leave the marks yet.
    def __deepcopy__(self, memo: object) -> "MarksForParent":
        return self
