"""Averages gradients over the ranks and applies them, also where some ranks have none."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

import rdma_transport as rt
import rdma_transport.tensorflow as rtf

Apply = Callable[[list[Any], list[Any]], object]


def _placeholder(variable: Any) -> Any:
    """Zeros for a missing gradient. As slices, they suit dense and sparse ones on other ranks."""
    shape = tuple(variable.shape)
    if not shape:
        return tf.zeros((), variable.dtype)
    rows = tf.zeros((0, *shape[1:]), variable.dtype)
    return tf.IndexedSlices(rows, tf.zeros(0, tf.int64), tf.constant(shape, tf.int64))


def _average(
    gradients: Sequence[Any], variables: Sequence[Any], endpoint: rt.Endpoint
) -> tuple[list[Any], Any]:
    """Also returns, for each variable, the share of the ranks that had a gradient for it."""
    given = [
        _placeholder(variable) if gradient is None else gradient
        for gradient, variable in zip(gradients, variables, strict=True)
    ]
    present = tf.constant([it is not None for it in gradients], tf.float32)
    *means, shares = rtf.all_reduce([*given, present], "mean", name="gradients", endpoint=endpoint)

    # A float8 layer's "gradients" are the next values of its scales, which follow the largest.
    scales = {
        index: tf.convert_to_tensor(given[index])
        for index, variable in enumerate(variables)
        if getattr(variable, "overwrite_with_gradient", False)
    }
    if scales:
        for index, scale in rtf.all_reduce(scales, "max", name="scales", endpoint=endpoint).items():
            means[index] = scale
    return means, shares


def average_and_apply(
    apply: Apply,
    gradients: Sequence[Any],
    variables: list[Any],
    state: Sequence[Any],
    endpoint: rt.Endpoint,
) -> None:
    """A variable that no rank has a gradient for is skipped. `state` is the optimizer's."""
    means, shares = _average(gradients, variables, endpoint)
    missing = [index for index, gradient in enumerate(gradients) if gradient is None]

    def apply_where(present: Sequence[Any], means: Sequence[Any]) -> None:
        apply([it if flag else None for it, flag in zip(means, present, strict=True)], variables)

    def apply_eagerly(shares: Any, *means: Any) -> None:
        apply_where(shares.numpy() > 0, means)

    def as_traced() -> None:
        apply_where([gradient is not None for gradient in gradients], means)

    def as_found() -> None:
        # A graph holds updates for a fixed set of variables, and this set is known only now.
        done = tf.py_function(apply_eagerly, [shares, *means], [])
        # These writes make later ops wait for the ones that the graph cannot see.
        with tf.control_dependencies([done]):
            for variable in (*variables, *state):
                variable.assign(variable)

    # Weight decay and the count of steps need no gradient, but must not change if averaging fails.
    with tf.control_dependencies([shares]):
        if not missing:
            as_traced()
        elif tf.executing_eagerly():
            apply_eagerly(shares, *means)
        elif len(missing) == len(gradients):
            as_found()
        else:
            tf.cond(tf.reduce_any(tf.gather(shares, missing) > 0), as_found, as_traced)
