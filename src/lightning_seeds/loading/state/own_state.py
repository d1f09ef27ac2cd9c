"""Helpers for datasets and loaders that keep their own position, in `state_dict` and `load_state_dict`."""

import copy
import inspect
from typing import Any

from lightning_seeds.errors import SeedError


def has_own_state(dataset: Any) -> bool:
    """Whether it has both methods, and its `state_dict` can be called with no arguments."""
    if not callable(getattr(type(dataset), "load_state_dict", None)):
        return False
    try:
        inspect.signature(dataset.state_dict).bind()
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def load_own_state(owner: Any, state: Any) -> None:
    try:
        owner.load_state_dict(copy.deepcopy(state))
    except (LookupError, TypeError) as error:
        raise SeedError(
            f"The saved state of {type(owner).__name__} is damaged, or is that of other code: its "
            f"load_state_dict raised {error!r}. Resume from another checkpoint."
        ) from error
