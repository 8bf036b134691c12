"""Runs a function of NumPy arrays as an op, in the order in which the program made such ops."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rdma_transport import ConfigError, interop
from rdma_transport.tensorflow._fusion import Array

# The name of each graph's latest op. The op itself would keep its graph alive.
_latest: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


@functools.cache
def _token_variable() -> Any:
    """A variable that every op writes.

    TensorFlow orders branches, loops and nested functions only by the variables that they share.
    """
    import tensorflow as tf

    with tf.init_scope(), tf.device("CPU:0"):
        return tf.Variable(0.0, trainable=False, name="rdma_transport_order")


def token() -> Any:
    """The variable's handle, as a tensor of the graph that is being traced."""
    import tensorflow as tf

    _check_context()
    return tf.convert_to_tensor(_token_variable().handle)


def _check_context() -> None:
    import tensorflow as tf

    if tf.distribute.has_strategy():
        raise ConfigError("rdma_transport's collectives cannot run under a tf.distribute strategy")
    if tf.executing_eagerly():
        return
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise ConfigError("rdma_transport's collectives run eagerly or in a tf.function, not in v1")
    if tf.__internal__.get_enclosing_xla_context() is not None:
        raise ConfigError(
            "XLA cannot compile rdma_transport's collectives. Call them outside the function that "
            "has jit_compile=True, or give Keras's compile() jit_compile=False"
        )


def run(
    function: Callable[[list[Array]], list[Array]], tensors: Sequence[Any], token: Any
) -> list[Any]:
    """`function` must not write its arrays, and returns as many, of the same dtypes.

    In a graph, the results have no static shape.
    """
    import tensorflow as tf

    if tf.executing_eagerly():
        with tf.device("CPU:0"):
            arrays = [interop.to_numpy(tf.identity(tensor)) for tensor in tensors]
        return [tf.convert_to_tensor(array) for array in function(arrays)]

    def call(*arrays: Any) -> Any:
        results = function([np.asarray(array) for array in arrays])
        return results[0] if len(results) == 1 else results

    # The graph of a tape's backward pass gets no automatic control dependencies.
    graph = tf.compat.v1.get_default_graph()
    earlier = [graph.get_operation_by_name(_latest[graph])] if graph in _latest else []
    write_token = functools.partial(tf.raw_ops.AssignAddVariableOp, resource=token, value=0.0)
    dtypes = [tensor.dtype for tensor in tensors]
    with tf.control_dependencies(earlier):
        started = write_token()
    with tf.control_dependencies([started]):
        results = tf.numpy_function(call, list(tensors), dtypes, name="rdma_transport")
    results = tf.nest.flatten(results)
    with tf.control_dependencies(results):
        _latest[graph] = write_token().name
    return list(results)
