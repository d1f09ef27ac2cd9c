"""Seeds one training step as a Trainer would, for a plain or Fabric loop and for a replay."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lightning_seeds.errors import Warner
from lightning_seeds.generators.modules import MODULES
from lightning_seeds.generators.registry import package_of
from lightning_seeds.generators.settings import Settings
from lightning_seeds.keys.tree import check_seed
from lightning_seeds.loading.loader import process_layout
from lightning_seeds.loading.torch_private import wrapped_module
from lightning_seeds.plugin.seeding.model import ModelStream


def _users_own(model: torch.nn.Module) -> torch.nn.Module:
    """The model beneath the wrappers of DDP, `torch.compile` and Fabric, which would change its paths."""
    is_theirs = package_of(type(model)) in ("torch", "lightning", "lightning_fabric")
    return _users_own(inner) if is_theirs and (inner := wrapped_module(model)) is not None else model


@contextlib.contextmanager
def seeded_step(
    settings: Settings, rank: int, epoch: int, step: int, model: torch.nn.Module, datamodule: object = None
) -> Iterator[ModelStream]:
    """Seed the generators for one training step, and put them back afterwards."""
    device = next((weight.device for weight in model.parameters()), torch.device("cpu"))
    other = None if device.type in ("cpu", "cuda") else device
    stream = ModelStream(_users_own(model), datamodule, other, settings, rank, {}, Warner(rank))
    stream.warn_of_search()
    with stream.saved(), stream.at("train", epoch, "step", step=step):
        yield stream
        stream.after_step()


@contextlib.contextmanager
def _optimizers_drawing_alike(stream: ModelStream) -> Iterator[None]:
    """An optimizer that draws must do so alike on all ranks, or their weights would part. See update.py."""
    # A Trainer has made one such switch before its step begins, and the seeds count the switches.
    stream.draw_alike(even_by_rank=True)
    stream.draw_apart()
    running = []  # One optimizer's `step` may call another's, or that of its base class.

    def apart(closure: Callable[[], Any]) -> Callable[[], Any]:
        """A closure runs the forward pass, which draws on the rank's own stream."""

        def run() -> Any:
            stream.draw_apart()
            loss = closure()
            stream.draw_alike(even_by_rank=True)
            return loss

        return run

    def before(optimizer: object, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        running.append(optimizer)
        stream.draw_alike(even_by_rank=True)
        if callable(options.get("closure")):
            return args, {**options, "closure": apart(options["closure"])}
        if len(args) > 1 and callable(args[1]):  # The first is the optimizer itself.
            return (args[0], apart(args[1]), *args[2:]), options
        return None

    def after(*_: object) -> None:
        running.pop()
        if not running:
            stream.draw_apart()

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


@contextlib.contextmanager
def seed_step(
    seed: int | str, *, epoch: int, step: int, model: torch.nn.Module | None = None, rank: int | None = None
) -> Iterator[None]:
    """Give one step of a plain or Fabric loop the draws that it would get from a Trainer with this seed.

    Dropout and noise then differ by rank and by step, and are the same again after a restart. The generators
    are put back at the end of the block.

        for step, batch in enumerate(loader):
            with seed_step(42, epoch=epoch, step=step, model=model):
                model(batch).backward()
                optimizer.step()

    Args:
        step: The batch's number within the epoch, from 0. After a resume within an epoch, count on from
            `loader.state_dict()["batches"]`.
        model: Pass it if it holds generators of its own, or is on a device other than a CPU or a CUDA GPU.
        rank: The data-parallel rank, by default that of torch.distributed.
    """
    own_rank, size = process_layout()
    rank = check_seed(own_rank if rank is None else rank, "The rank")
    epoch, step = check_seed(epoch, "The epoch"), check_seed(step, "The step")
    MODULES.refresh()
    parts = Settings(check_seed(seed)), rank, epoch, step, torch.nn.Module() if model is None else model
    with (
        seeded_step(*parts) as stream,
        _optimizers_drawing_alike(stream) if size > 1 else contextlib.nullcontext(),
    ):
        yield
