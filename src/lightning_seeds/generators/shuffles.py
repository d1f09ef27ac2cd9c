"""Tells from a function's bytecode whether it shuffles with a global generator that it does not seed."""

import dis
import functools
import types
from typing import Any

import torch

from lightning_seeds.generators.edges import bound_to
from lightning_seeds.generators.search import GLOBALS

_SHUFFLES = ("shuffle", "permutation", "sample", "randperm")
_SEEDS = ("seed", "manual_seed")


def _owner(value: Any, through: Any) -> str | None:
    if value is torch.randperm or value is torch.manual_seed:
        return "torch"
    if getattr(through, "__name__", None) == "numpy.random":
        return "numpy"
    return next((name for name, generator in GLOBALS.items() if bound_to(value) is generator), None)


@functools.lru_cache(maxsize=1024)
def global_shuffles(function: types.FunctionType) -> frozenset[str]:
    """The names of those generators."""
    shuffled, seeded = set(), set()
    value: Any = None
    for instruction in dis.get_instructions(function):
        through = value if isinstance(value, types.ModuleType) else None
        if instruction.opname == "LOAD_GLOBAL":
            value, through = function.__globals__.get(instruction.argval), None
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and through:
            value = getattr(through, instruction.argval, None)
        else:
            value = None
        if value is not None and instruction.argval in _SHUFFLES:
            shuffled.add(_owner(value, through))
        elif value is not None and instruction.argval in _SEEDS:
            seeded.add(_owner(value, through))
    if any(isinstance(names, tuple) and "generator" in names for names in function.__code__.co_consts):
        seeded.add("torch")
    return frozenset(name for name in shuffled - seeded if name)
