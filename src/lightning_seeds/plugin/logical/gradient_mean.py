"""Averages the gradients of a device's micro-batches in the weights' own `grad`, where DDP reduces them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


class GradientMean:
    """Sums the micro-batches' gradients, and divides the sum at the end.

    Dividing each loss instead would be simpler. But then a hook that clips a gradient, or a `backward` that
    adds a term of its own, would see other values than on a real rank.
    """

    def __init__(self, ranks_per_device: int, weights: Callable[[], Iterable[Tensor]]) -> None:
        self._ranks_per_device, self._weights = ranks_per_device, weights
        self._aside: list[tuple[Tensor, Tensor]] = []
        self._is_open = False

    def _gradients(self) -> list[tuple[Tensor, Tensor]]:
        return list({id(w): (w, w.grad) for w in self._weights() if w.grad is not None}.values())

    def set_aside(self) -> None:
        """Take the gradients off the weights before a later micro-batch's step.

        The step may call `zero_grad`, as adversarial training does, which must not clear those of earlier
        micro-batches.
        """
        for weight, gradient in self._gradients():
            self._aside.append((weight, gradient))
            weight.grad = None

    @torch.no_grad()
    def _put_back(self) -> None:
        while self._aside:
            weight, gradient = self._aside.pop()
            weight.grad = gradient if weight.grad is None else gradient.add_(weight.grad)

    def backward(self, run: Callable[[], None]) -> None:
        """Run a micro-batch's backward, which adds its gradients to the sum."""
        self._open()
        without_gradient = {id(weight): weight for weight in self._weights() if weight.grad is None}
        run()
        # Autograd makes a weight's first gradient its `grad` without a copy. If it comes from a CUDA graph,
        # the next micro-batch writes to the same memory.
        for weight in without_gradient.values():
            if weight.grad is not None:
                weight.grad = weight.grad.clone()

    @torch.no_grad()
    def _open(self) -> None:
        self._put_back()
        # Gradients from earlier batches of an accumulation are already averaged. They are scaled up here,
        # since `finish` divides them again.
        for _, gradient in () if self._is_open else self._gradients():
            gradient.mul_(self._ranks_per_device)
        self._is_open = True

    @torch.no_grad()
    def finish(self) -> None:
        """Turn the sum into the mean, after the last micro-batch."""
        self._put_back()
        for _, gradient in self._gradients() if self._is_open else ():
            gradient.div_(self._ranks_per_device)
        self._is_open = False
