"""Finds the variables whose values differ between ranks."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import rdma_transport as rt
import rdma_transport.tensorflow as rtf


def _checksums(*arrays: Any) -> Any:
    return np.array([zlib.crc32(np.ravel(it).view(np.uint8).data) for it in arrays], np.int64)


def differing(variables: Sequence[Any], name: str, endpoint: rt.Endpoint) -> Any:
    """A collective. Returns a boolean for each variable, the same on every rank."""
    mine = tf.numpy_function(_checksums, [tf.convert_to_tensor(it) for it in variables], tf.int64)
    highest, lowest = rtf.all_reduce([mine, -mine], "max", name=name, endpoint=endpoint)
    return tf.not_equal(highest, -lowest)


def check_equal(variables: Sequence[Any], endpoint: rt.Endpoint) -> None:
    """A collective. Ranks that start from different weights would never come together."""
    problem = (
        "the ranks start from different weights. Give fit() the callback "
        "rdma_transport.keras.Synchronize(), or call broadcast_variables before the first step"
    )
    unequal = tf.reduce_any(differing(variables, "the first step's weights", endpoint))
    if tf.executing_eagerly() and unequal:
        raise rt.ConfigError(problem)
    with tf.control_dependencies([tf.debugging.Assert(~unequal, [problem])]):
        # The step's own collective comes after this one, and so after the assertion.
        rtf.all_reduce(0.0, name="the first step", endpoint=endpoint)


def reconcile(variables: Sequence[Any], name: str, endpoint: rt.Endpoint) -> None:
    """A collective. Where variables differ, floats get their mean and others rank 0's values."""
    flags = differing(variables, name, endpoint).numpy()
    unequal = [variable for variable, flag in zip(variables, flags, strict=True) if flag]
    if floats := [it for it in unequal if tf.as_dtype(it.dtype).is_floating]:
        means = rtf.all_reduce(floats, "mean", name=name, endpoint=endpoint)
        for variable, mean in zip(floats, means, strict=True):
            variable.assign(mean)
    if others := [it for it in unequal if not tf.as_dtype(it.dtype).is_floating]:
        rtf.broadcast_variables(others, name=name, endpoint=endpoint)
