"""Makes the ranks draw alike while they update the weights, so that their replicas stay equal.

A step starts on the rank's own stream, because dropout and input noise should differ by rank. From the end of
backward on, the ranks share a stream. An optimizer that rounds at random, or noise that is added to gradients
or weights, must give each replica the same result.

With manual optimisation, another forward pass may follow a backward within one step. Temporary forward hooks
see it start, and switch back to the rank's own stream.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lightning_seeds.generators.ref import GeneratorRef
from lightning_seeds.patching import Call
from lightning_seeds.plugin.core import SessionCore

# Its attribute `update` is the `Update` whose hooks wait for a forward pass in this thread.
_WAITING = threading.local()


def _on_forward(module: torch.nn.Module, inputs: object) -> None:
    """The forward hook. It is no bound method, because a deep copy of the module would copy its owner."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    if update := getattr(_WAITING, "update", None):
        update.begin_forward()


def _entry_points(module: torch.nn.Module, depth: int = 3) -> Iterator[torch.nn.Module]:
    """The modules that a step is likely to call, down to `self.model.encoder.layers[0]`."""
    if isinstance(module, torch.jit.ScriptModule):  # A scripted module takes no hooks.
        return
    is_container = isinstance(module, (torch.nn.ModuleList, torch.nn.ModuleDict))
    yield from () if is_container else (module,)
    for child in module.children() if depth else ():
        yield from _entry_points(child, depth - (not is_container))


class Update:
    """Switches the model's generators between the rank's own stream and the shared one.

    Each public method but `begin_forward` wraps one of Lightning's, which it gets as `run`.
    """

    def __init__(self, session: SessionCore) -> None:
        self._trainer, self._model, self._warn = session.trainer, session.model_stream, session.warn
        self._stepped: set[int] = set()  # These are the ids of the optimizers that this step has stepped.
        self._in_manual_step = False
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def _draw_apart(self) -> list[GeneratorRef]:
        self._stop_waiting()
        return self._model().draw_apart()

    def begin_forward(self) -> None:
        """Return to the rank's own stream, as a step with manual optimisation starts another forward pass."""
        for ref in self._draw_apart()[:1]:
            self._warn(
                f"training_step draws from {ref.path} between a backward and the next forward pass, where "
                "the ranks draw alike so that their weights stay equal. If those are inputs, such as a GAN's "
                f"latents, declare scopes={{{ref.path!r}: 'rank'}}. If they change gradients or weights, "
                "draw them from current_seeds('shared')."
            )

    def _draw_alike(self, *, in_optimizer: bool = False) -> None:
        # A manual step may draw its next inputs here. A user who has seeded by rank wants those to differ, so
        # such generators are switched only within the optimizer.
        is_automatic = self._trainer.lightning_module.automatic_optimization
        self._model().draw_alike(even_by_rank=in_optimizer or is_automatic)
        # The step may go on to another forward pass, so watch for one.
        if self._in_manual_step and not self._hooks:
            modules = _entry_points(self._trainer.lightning_module)
            self._hooks = [module.register_forward_pre_hook(_on_forward) for module in modules]
            _WAITING.update = self

    def _stop_waiting(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        _WAITING.update = None

    def optimization(self, run: Callable[[], Any], *_: object) -> Any:
        """Wraps all that a batch does to the weights.

        It starts on the shared stream, since an optimizer may draw before it calls the closure that runs the
        step.
        """
        self._draw_alike()
        result = run()
        self._draw_alike()
        self._model().draw_apart(only_by_rank=True)
        return result

    def training_step(self, run: Callable[[], Any], *_: object) -> Any:
        """Run the user's step on the rank's own stream."""
        self._stepped.clear()
        self._in_manual_step = not self._trainer.lightning_module.automatic_optimization
        self._draw_apart()
        try:
            return run()
        finally:
            self._in_manual_step = False
            self._stop_waiting()

    def after_backward(self, run: Callable[[], Any], *_: object) -> Any:
        """Switch to the shared stream before `run` calls the `on_after_backward` hooks."""
        self._draw_alike()
        return run()

    def optimizer_step(self, run: Call, optimizer: Any, closure: Callable[[], Any], *args: Any) -> Any:
        """Run an optimizer on the shared stream, and the closure that it calls on the rank's own."""
        is_manual = self._in_manual_step

        def seeded_closure() -> Any:
            if is_manual:
                self._draw_apart()
            result = closure()
            self._draw_alike(in_optimizer=True)
            return result

        self._draw_alike(in_optimizer=True)
        result = run.func(optimizer, seeded_closure, *args, **run.keywords)
        self._stepped.add(id(optimizer))
        if is_manual and len(self._stepped) < len(self._trainer.optimizers):
            # The part for the next optimizer begins, and may draw inputs such as a GAN's latents.
            self._draw_apart()
        elif is_manual:
            self._model().draw_apart(only_by_rank=True)
            self._model().forget_draws()
        return result
