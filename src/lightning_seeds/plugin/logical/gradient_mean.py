"""Averages the gradients of a device's turns in the weights' own `grad`, where DDP then reduces them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


class GradientMean:
    """Each turn's backward gets the loss of a real rank, and the sum is divided at the end. So it does not
    matter whether a hook clips a gradient, or `backward` adds a term of its own.
    """

    def __init__(self, ranks_per_device: int, weights: Callable[[], Iterable[Tensor]]) -> None:
        self._ranks_per_device, self._weights = ranks_per_device, weights
        self._aside: list[tuple[Tensor, Tensor]] = []
        self._is_open = False

    def _gradients(self) -> list[tuple[Tensor, Tensor]]:
        return list({id(w): (w, w.grad) for w in self._weights() if w.grad is not None}.values())

    def set_aside(self) -> None:
        """Before a further turn's step, which may call `zero_grad` as an adversarial attack does."""
        for weight, gradient in self._gradients():
            self._aside.append((weight, gradient))
            weight.grad = None

    @torch.no_grad()
    def _put_back(self) -> None:
        while self._aside:
            weight, gradient = self._aside.pop()
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)

    @torch.no_grad()
    def before_backward(self) -> None:
        self._put_back()
        for _, gradient in () if self._is_open else self._gradients():  # an accumulation goes on
            gradient.mul_(self._ranks_per_device)
        self._is_open = True

    @torch.no_grad()
    def finish(self) -> None:
        self._put_back()
        for _, gradient in self._gradients() if self._is_open else ():
            gradient.div_(self._ranks_per_device)
        self._is_open = False
