"""`all_reduce` and `broadcast_variables`, for eager code and `tf.function`s."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

import rdma_transport as rt
from rdma_transport import collectives
from rdma_transport.tensorflow import _host, _host_op
from rdma_transport.tensorflow._agreement import Team
from rdma_transport.tensorflow._fusion import Array

_Peers = Iterable[str | int]
_LINEAR = ("sum", "mean")

# The pairs of operation and dtype that have passed `_check_reduction`.
_reducible: set[tuple[str, Any]] = set()


def _unconverted(function: Callable[[], Any]) -> Any:
    """Calls it with AutoGraph off, which would rewrite this library's source for nothing."""
    import tensorflow as tf

    try:
        return tf.autograph.experimental.do_not_convert(function)()
    except rt.TransportError as error:
        # AutoGraph, in the caller, would otherwise replace it with a StagingError.
        vars(error)["ag_pass_through"] = True
        raise


def _team(endpoint: rt.Endpoint | None, group: _Peers | None, timeout: float | None) -> Team:
    endpoint = rt.init() if endpoint is None else endpoint
    if not isinstance(endpoint, rt.Endpoint):
        raise rt.ConfigError(f"endpoint must be an Endpoint, not {endpoint!r:.80}")
    if isinstance(group, str | bytes) or not isinstance(group, Iterable | None):
        raise rt.ConfigError(f"a group must be a list of names or ranks, not {group!r:.80}")
    return Team(endpoint, None if group is None else tuple(group), timeout)


def _title(function: str, name: str | None) -> str:
    if not isinstance(name, str | None):
        raise rt.ConfigError(f"a name must be text, not {name!r:.80}")
    return function if name is None else f"{function} for {name}"


def _convert(value: Any) -> Any:
    """Returns a tensor of numbers, an `IndexedSlices` or None."""
    import tensorflow as tf

    if isinstance(value, tf.SparseTensor | tf.RaggedTensor):
        raise TypeError(f"a {type(value).__name__} must be made dense for a collective")
    if value is None or isinstance(value, tf.IndexedSlices):
        return value
    tensor = tf.convert_to_tensor(value)
    if not (tensor.dtype.is_numeric or tensor.dtype.is_bool):
        raise TypeError(f"a collective takes numbers, not a tensor of {tensor.dtype.name}")
    return tensor


def _check_reduction(team: Team, values: Sequence[Any], op: str) -> None:
    """A reduction with no other member raises now what would be an `OpError` in a graph."""
    import tensorflow as tf

    alone = Team(team.endpoint, (team.endpoint.rank,), None).options
    for dtype in {value.dtype for value in values if value is not None}:
        if not isinstance(op, str) or (op, dtype) not in _reducible:
            collectives.all_reduce(np.zeros(1, dtype.as_numpy_dtype), op, **alone)
            _reducible.add((op, dtype))
    for value in values:
        if isinstance(value, tf.IndexedSlices) and op not in _LINEAR:
            raise rt.ConfigError(f"IndexedSlices are reduced by sum or mean, not by {op}")
        if isinstance(value, tf.IndexedSlices) and value.dense_shape is None:
            raise rt.ConfigError("IndexedSlices need a dense_shape to be reduced")


def _reduce(
    team: Team, title: str, values: Sequence[Any], op: str, origin: Any, token: Any
) -> tuple[Any, list[Any]]:
    """Returns the call's number and results. `origin` is the forward call's number, or -1."""
    import tensorflow as tf

    # The host sees nothing for None, one array for a tensor, and three for IndexedSlices.
    parts = [
        [it.values, tf.cast(it.indices, tf.int64), tf.cast(it.dense_shape, tf.int64)]
        if isinstance(it, tf.IndexedSlices)
        else ([] if it is None else [it])
        for it in values
    ]
    counts = [len(part) for part in parts]
    inputs = [origin, *(tensor for part in parts for tensor in part)]

    def assemble(arrays: Iterator[Array], count: int) -> _host.Value:
        if count == 3:
            return _host.Slices(next(arrays), next(arrays), next(arrays))
        return next(arrays) if count else None

    def on_host(arrays: list[Array]) -> list[Array]:
        remaining = iter(arrays)
        # TensorFlow may run the backward passes of nested functions in any order. With the forward
        # call's number, members that differ in that get an error and not a wrong sum.
        forward = int(next(remaining))
        call = f"{title} by {op}" + (f" (call {forward})" if forward >= 0 else "")
        given = [assemble(remaining, count) for count in counts]
        with team.lock:
            number, results = _host.all_reduce(team, call, given, op)
        flat = [np.array(number, np.int64)]
        for result in results:
            if result is not None:
                flat += result if isinstance(result, _host.Slices) else [result]
        return flat

    def restore(value: Any, outputs: Iterator[Any]) -> Any:
        if isinstance(value, tf.IndexedSlices):
            rows, indices, _ = next(outputs), next(outputs), next(outputs)
            rows.set_shape(tf.TensorShape([None]).concatenate(value.values.shape[1:]))
            indices.set_shape([None])
            return tf.IndexedSlices(rows, tf.cast(indices, value.indices.dtype), value.dense_shape)
        tensor = next(outputs)
        tensor.set_shape(value.shape)
        return tensor

    outputs = iter(_host_op.run(on_host, inputs, token))
    return next(outputs), [None if value is None else restore(value, outputs) for value in values]


def _reduce_with_gradient(
    team: Team, title: str, values: Sequence[Any], op: str, origin: Any, token: Any
) -> list[Any]:
    """The gradient reuses `token`: that of a branch or loop may use only the forward's tensors."""
    import tensorflow as tf

    sparse = any(isinstance(value, tf.IndexedSlices) for value in values)

    def components(values: Sequence[Any]) -> list[Any]:
        return [it for it in tf.nest.flatten(values, expand_composites=True) if it is not None]

    def with_components(tensors: Iterable[Any]) -> list[Any]:
        new = iter(tensors)
        flat = tf.nest.flatten(values, expand_composites=True)
        flat = [None if it is None else next(new) for it in flat]
        return list(tf.nest.pack_sequence_as(values, flat, expand_composites=True))

    def forward(*inputs: Any) -> tuple[list[Any], Callable[..., list[Any]]]:
        given = with_components(inputs)
        number, results = _reduce(team, title, given, op, tf.cast(origin, tf.int64), token)
        outputs = components(results)

        def backward(*upstream: Any) -> list[Any]:
            if sparse or op not in _LINEAR:
                raise rt.ConfigError(f"{title} has a gradient only for dense tensors' sum or mean")
            gradients = [
                (tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient))
                if output.dtype.is_floating or output.dtype.is_complex
                else None
                for gradient, output in zip(upstream, outputs, strict=True)
            ]
            return _reduce_with_gradient(
                team, f"the gradient of {title}", gradients, op, number, token
            )

        return outputs, backward

    return with_components(tf.custom_gradient(forward)(*components(values)))


def all_reduce(
    tensors: Any,
    op: str = "sum",
    *,
    name: str | None = None,
    endpoint: rt.Endpoint | None = None,
    group: _Peers | None = None,
    timeout: float | None = None,
) -> Any:
    """Returns the reduction over all members of a tensor, or of each in a list, tuple or dict.

    An entry may be an `IndexedSlices`, or None on every member. `name` must be the same on all,
    and appears in errors. The other arguments are those of `rdma_transport.collectives`.
    """
    arguments = (tensors, op, name, endpoint, group, timeout)
    return _unconverted(functools.partial(_all_reduce, *arguments))


def _all_reduce(tensors: Any, op: str, name: str | None, *members: Any) -> Any:
    import tensorflow as tf

    team, title = _team(*members), _title("all_reduce", name)
    values = [_convert(value) for value in tf.nest.flatten(tensors)]
    if all(value is None for value in values):
        raise rt.ConfigError(f"{title} was given no tensor")
    _check_reduction(team, values, op)
    if team.endpoint.size > 1:
        values = _reduce_with_gradient(team, title, values, op, -1, _host_op.token())
    return tf.nest.pack_sequence_as(tensors, values)


def broadcast_variables(
    variables: Iterable[Any],
    root: str | int | None = None,
    *,
    name: str | None = None,
    endpoint: rt.Endpoint | None = None,
    group: _Peers | None = None,
    timeout: float | None = None,
) -> None:
    """Gives TensorFlow's or Keras's variables the values of the root, by default the first member.

    The other arguments are those of `all_reduce`.
    """
    arguments = (variables, root, name, endpoint, group, timeout)
    _unconverted(functools.partial(_broadcast_variables, *arguments))


def _broadcast_variables(
    variables: Any, root: str | int | None, name: str | None, *members: Any
) -> None:
    team, title = _team(*members), _title("broadcast_variables", name)
    variables = [variables] if hasattr(variables, "assign") else list(variables)
    if not variables:
        raise rt.ConfigError(f"{title} was given no variable. Has the model been built?")
    for variable in variables:
        if not hasattr(variable, "assign"):
            raise TypeError(f"{title} takes variables, not a {type(variable).__name__}")
    values = [_convert(variable) for variable in variables]
    if team.endpoint.size == 1:
        collectives.broadcast(np.zeros(1), root, **team.options)
        return

    def on_host(arrays: list[Array]) -> list[Array]:
        with team.lock:
            return _host.broadcast(team, title, arrays, root)

    results = _host_op.run(on_host, values, _host_op.token())
    for variable, value, result in zip(variables, values, results, strict=True):
        result.set_shape(value.shape)
        variable.assign(result)
