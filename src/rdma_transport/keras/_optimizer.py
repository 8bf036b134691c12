"""Makes an optimizer's `apply` average the gradients first."""

import contextvars
import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

import rdma_transport as rt
from rdma_transport.keras import _gradients, _replicas

# True while an optimizer applies averaged gradients, so that one inside it does not average again.
_averaged = contextvars.ContextVar("averaged", default=False)


class _AveragingApply:
    """Replaces `apply` on one optimizer. The class stays Keras's, so any program can load it."""

    def __init__(self, optimizer: Any, endpoint: rt.Endpoint | None) -> None:
        self._optimizer = optimizer
        self._endpoint = endpoint

    @property
    def endpoint(self) -> rt.Endpoint:
        return self._endpoint or rt.init()

    def __call__(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        plain = functools.partial(type(self._optimizer).apply, self._optimizer)
        self.run(self._optimizer, plain, grads, trainable_variables)

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def run(self, optimizer: Any, plain: Any, gradients: Sequence[Any], variables: Any) -> None:
        if _averaged.get() or not len(gradients) or (endpoint := self.endpoint).size == 1:
            plain(gradients, variables)
            return
        # Keras has no public name for the variables that an optimizer was built on.
        variables = list(optimizer._trainable_variables if variables is None else variables)
        if len(gradients) != len(variables):
            raise ValueError(
                f"apply has {len(gradients)} gradients for {len(variables)} variables. Pass the "
                "variables too, or build the optimizer on them"
            )
        if not optimizer.built:
            with keras.name_scope(optimizer.name):
                optimizer.build(variables)
            optimizer.built = True

        def apply(means: list[Any], variables: list[Any]) -> None:
            token = _averaged.set(True)
            try:
                plain(means, variables)
            finally:
                _averaged.reset(token)

        first = tf.equal(optimizer.iterations, 0)
        tf.cond(first, lambda: _replicas.check_equal(variables, endpoint), lambda: None)
        _gradients.average_and_apply(apply, gradients, variables, optimizer.variables, endpoint)


def _find_apply(optimizer: Any) -> _AveragingApply | None:
    if isinstance(optimizer.apply, _AveragingApply):
        return optimizer.apply
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return _find_apply(optimizer.inner_optimizer)
    return None


def endpoint_of(optimizer: Any) -> rt.Endpoint | None:
    """None unless the optimizer averages its gradients."""
    found = _find_apply(optimizer)
    return found.endpoint if found else None


@functools.cache
def _average_before_loss_scaling() -> None:
    """Makes a LossScaleOptimizer around one of ours average before it looks for an overflow.

    Otherwise one rank would skip a step that the others take. `compile` adds one by default.
    """
    scaler = keras.optimizers.LossScaleOptimizer
    plain = scaler.apply

    @functools.wraps(plain)
    def apply(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if found := _find_apply(self.inner_optimizer):
            found.run(self, functools.partial(plain, self), grads, trainable_variables)
        else:
            plain(self, grads, trainable_variables)

    scaler.apply = tf.autograph.experimental.do_not_convert(apply)


def DistributedOptimizer(optimizer: Any, *, endpoint: rt.Endpoint | None = None) -> Any:
    """Makes the optimizer average gradients over all ranks before it uses them, and returns it.

    It is changed in place and keeps its state. `endpoint` is by default the process's own, which
    is not started before the first step.
    """
    if isinstance(optimizer, str | dict):
        optimizer = keras.optimizers.get(optimizer)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError(f"give a Keras 3 optimizer or its name, not {optimizer!r:.80}")
    if not isinstance(endpoint, rt.Endpoint | None):
        raise rt.ConfigError(f"endpoint must be an Endpoint, not {endpoint!r:.80}")
    _average_before_loss_scaling()
    optimizer.apply = _AveragingApply(optimizer, endpoint)
    return optimizer
