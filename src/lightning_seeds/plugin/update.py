"""Makes the ranks draw alike while they update the weights, so that replicas stay equal.

A step starts on the rank's own stream, for dropout and noise. From the end of backward on, an optimizer that
rounds at random, or noise on gradients or weights, must give each replica the same result.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_seeds.plugin.model import ModelStream

_WAITING = threading.local()  # `.update` is the Update whose hooks wait for a forward pass in this thread


def _on_forward(module: torch.nn.Module, inputs: Any) -> None:
    """A plain function, since a copy of the module copies its hooks."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    if update := getattr(_WAITING, "update", None):
        update.draw_apart()


def _entry_points(module: torch.nn.Module, is_root: bool = True) -> Iterator[torch.nn.Module]:
    """The modules that a step may call: the root, its children, and the members of containers."""
    is_container = isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict))
    if not (is_container or isinstance(module, torch.jit.ScriptModule)):
        yield module
    for child in module.children() if is_root or is_container else ():
        yield from _entry_points(child, is_root=False)


class Update:
    """Switches the model's stream within a training step. `run` is Lightning's own method each time."""

    def __init__(self, trainer: Any, model: Callable[[], ModelStream]) -> None:
        self._trainer, self._model = trainer, model
        self._stepped: set[int] = set()
        self._in_manual_step = False
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def draw_apart(self) -> None:
        self._stop_waiting()
        self._model().draw_apart()

    def _draw_alike(self) -> None:
        self._model().draw_alike()
        if self._in_manual_step and not self._hooks:  # the step may go on to another forward pass
            modules = _entry_points(self._trainer.lightning_module)
            self._hooks = [module.register_forward_pre_hook(_on_forward) for module in modules]
            _WAITING.update = self

    def _stop_waiting(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        _WAITING.update = None

    def optimization(self, run: Callable[[], Any]) -> Any:
        """Around all that a batch does to the weights. An optimizer may draw before it calls its closure."""
        self._draw_alike()
        result = run()
        self._draw_alike()
        self._model().part_what_the_user_parted()
        return result

    def training_step(self, run: Callable[[], Any]) -> Any:
        self._stepped.clear()
        self._in_manual_step = not self._trainer.lightning_module.automatic_optimization
        self.draw_apart()
        try:
            return run()
        finally:
            self._in_manual_step = False
            self._stop_waiting()

    def after_backward(self, run: Callable[[], Any]) -> Any:
        """`run` calls the `on_after_backward` hooks."""
        self._draw_alike()
        return run()

    def optimizer_step(
        self, step: Callable[..., Any], optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        is_manual = self._in_manual_step

        def seeded_closure() -> Any:
            if is_manual:
                self.draw_apart()
            result = closure()
            self._draw_alike()
            return result

        self._draw_alike()
        result = step(optimizer, seeded_closure, *args, **kwargs)
        self._stepped.add(id(optimizer))
        if is_manual and len(self._stepped) < len(self._trainer.optimizers):
            self.draw_apart()  # the next optimizer's turn begins, as with the latents of a GAN
        return result
