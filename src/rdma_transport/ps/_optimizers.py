"""Optimizers that use the gradient as their only scratch space, and so allocate nothing."""

import abc
import math
from collections.abc import Callable, Mapping

import numpy as np

import rdma_transport as rt
from rdma_transport.ps._checks import real
from rdma_transport.ps._layout import Array

LearningRate = float | Callable[[int], float]


class Optimizer(abc.ABC):
    """An update that treats each element by itself, so that tensors can be cut anywhere."""

    # The names of the arrays of state that it needs for each parameter. They start at zero.
    slots: tuple[str, ...] = ()

    @abc.abstractmethod
    def update(
        self, name: str, step: int, param: Array, grad: Array, state: Mapping[str, Array]
    ) -> None:
        """Changes `param` and `state` in place. It may overwrite `grad`.

        The arrays are one flat block of the tensor `name`, and `step` counts from 0. A step can be
        undone and run again, so whatever must last belongs in `state`.
        """


class _Scheduled(Optimizer):
    def __init__(self, lr: LearningRate) -> None:
        self._lr = lr if callable(lr) else real("lr", lr)
        self._latest = (-1, 0.0)

    def _rate(self, step: int) -> float:
        if not callable(self._lr):
            return self._lr
        latest = self._latest
        if latest[0] != step:
            latest = self._latest = (step, real(f"lr({step})", self._lr(step)))
        return latest[1]

    def _show(self, rest: str) -> str:
        return (
            f"{type(self).__name__}(lr={'<by step>' if callable(self._lr) else self._lr}, {rest})"
        )


class SGD(_Scheduled):
    """As `torch.optim.SGD`. `lr` may be a function of the step."""

    def __init__(self, lr: LearningRate = 1e-3, momentum: float = 0.0) -> None:
        super().__init__(lr)
        self._momentum = real("momentum", momentum)
        if self._momentum:
            self.slots = (*self.slots, "momentum_buffer")

    def __repr__(self) -> str:
        return self._show(f"momentum={self._momentum}")

    def update(
        self, name: str, step: int, param: Array, grad: Array, state: Mapping[str, Array]
    ) -> None:
        direction = grad
        if self._momentum:
            direction = state["momentum_buffer"]
            direction *= self._momentum
            direction += grad
        param -= np.multiply(direction, self._rate(step), out=grad)


class Adam(_Scheduled):
    """As `torch.optim.Adam`. `lr` may be a function of the step."""

    slots: tuple[str, ...] = ("exp_avg", "exp_avg_sq")

    def __init__(
        self, lr: LearningRate = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8
    ) -> None:
        super().__init__(lr)
        try:
            first, second = betas
        except (TypeError, ValueError):
            raise rt.ConfigError(f"betas must be two numbers, not {betas!r:.80}") from None
        self._betas = real("betas[0]", first, below=1), real("betas[1]", second, below=1)
        self._eps = real("eps", eps)

    def __repr__(self) -> str:
        return self._show(f"betas={self._betas}, eps={self._eps}")

    def update(
        self, name: str, step: int, param: Array, grad: Array, state: Mapping[str, Array]
    ) -> None:
        first, second = self._betas
        average, squares = state["exp_avg"], state["exp_avg_sq"]
        grad *= 1 - first
        average *= first
        average += grad
        grad *= math.sqrt(1 - second) / (1 - first)
        squares *= second
        squares += np.square(grad, out=grad)

        # Both bias corrections are folded into scalars, which saves passes over the block.
        root_of_correction = math.sqrt(1 - second ** (step + 1))
        np.sqrt(squares, out=grad)
        grad += self._eps * root_of_correction
        np.divide(average, grad, out=grad)
        grad *= self._rate(step) * root_of_correction / (1 - first ** (step + 1))
        param -= grad


def check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"the optimizer must be a ps.Optimizer, such as ps.Adam(), not {optimizer!r:.80}"
        )
    slots: object = optimizer.slots
    if not (
        isinstance(slots, tuple | list)
        and all(isinstance(slot, str) and slot.isidentifier() for slot in slots)
        and len(set(slots)) == len(slots)
    ):
        raise rt.ConfigError(f"slots must be a tuple of distinct identifiers, not {slots!r:.80}")


def describe_optimizer(optimizer: Optimizer) -> str:
    """What can be compared between servers."""
    kind = repr(optimizer) if isinstance(optimizer, _Scheduled) else type(optimizer).__name__
    return f"{kind} with slots {sorted(optimizer.slots)}"
