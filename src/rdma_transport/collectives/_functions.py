"""The public functions. Arguments are checked inside the call, so the others hear of a fault."""

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

import rdma_transport as rt
from rdma_transport.collectives import _operations
from rdma_transport.collectives._call import Call
from rdma_transport.collectives._directory import find
from rdma_transport.collectives._staging import Array, readable

_Tensor = TypeVar("_Tensor")
_Peers = Iterable[str | int]


def all_reduce(
    tensor: _Tensor,
    op: str = "sum",
    *,
    endpoint: rt.Endpoint | None = None,
    group: _Peers | None = None,
    timeout: float | None = None,
) -> _Tensor:
    """Replaces the tensor with the reduction of every member's, and returns it.

    `op` is "sum", "mean", "min", "max", "product", "and", "or" or "xor".
    """
    Call(find(endpoint, group)[1], "all_reduce", timeout).run(_operations.all_reduce, tensor, op)
    return tensor


def reduce(
    tensor: _Tensor,
    op: str = "sum",
    *,
    root: str | int | None = None,
    endpoint: rt.Endpoint | None = None,
    group: _Peers | None = None,
    timeout: float | None = None,
) -> _Tensor:
    """As `all_reduce`, but only the root's tensor changes. The root is by default the first."""
    directory, found = find(endpoint, group)
    Call(found, "reduce", timeout).run(
        lambda call: _operations.reduce(call, tensor, op, directory.position(found, root))
    )
    return tensor


def broadcast(
    tensor: _Tensor,
    root: str | int | None = None,
    *,
    endpoint: rt.Endpoint | None = None,
    group: _Peers | None = None,
    timeout: float | None = None,
) -> _Tensor:
    """Replaces the tensor with the root's, and returns it. The root is by default the first."""
    directory, found = find(endpoint, group)
    Call(found, "broadcast", timeout).run(
        lambda call: _operations.broadcast(call, tensor, directory.position(found, root))
    )
    return tensor


def all_gather(
    tensor: Any,
    *,
    out: Any = None,
    endpoint: rt.Endpoint | None = None,
    group: _Peers | None = None,
    timeout: float | None = None,
) -> Any:
    """Returns every member's tensor, stacked along a new first axis, in `out` or a NumPy array."""
    result = Call(find(endpoint, group)[1], "all_gather", timeout).run(_all_gather, tensor, out)
    return result if out is None else out


def reduce_scatter(
    tensor: Any,
    op: str = "sum",
    *,
    out: Any = None,
    endpoint: rt.Endpoint | None = None,
    group: _Peers | None = None,
    timeout: float | None = None,
) -> Any:
    """Returns this member's rows of the reduction, as `numpy.array_split` would share them out."""
    call = Call(find(endpoint, group)[1], "reduce_scatter", timeout)
    result = call.run(_reduce_scatter, tensor, op, out)
    return result if out is None else out


def all_to_all(
    tensor: Any,
    *,
    out: Any = None,
    endpoint: rt.Endpoint | None = None,
    group: _Peers | None = None,
    timeout: float | None = None,
) -> Any:
    """Sends each member an equal share of the rows, and returns the shares that they sent.

    Given a list with a tensor of any shape for each member, it returns such a list.
    """
    result = Call(find(endpoint, group)[1], "all_to_all", timeout).run(_all_to_all, tensor, out)
    return result if out is None else out


def barrier(
    *,
    endpoint: rt.Endpoint | None = None,
    group: _Peers | None = None,
    timeout: float | None = None,
) -> None:
    """Returns once every member has called it."""
    Call(find(endpoint, group)[1], "barrier", timeout).run(_operations.barrier)


def _result(call: Call, out: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    result = np.empty(shape, dtype) if out is None else call.target(out)
    if (result.shape, result.dtype) != (shape, dtype):
        raise rt.TensorMismatchError(
            f"the result is {dtype.name} {shape}, but out is {result.dtype.name} {result.shape}"
        )
    return result


def _with_rows(tensor: Any) -> Array:
    source = readable(tensor)
    if not source.ndim:
        raise rt.ConfigError("a 0-d tensor has no rows to share out")
    return source


def _all_gather(call: Call, tensor: Any, out: Any) -> Array:
    source, size = readable(tensor), call.group.size
    result = _result(call, out, (size, *source.shape), source.dtype)
    _operations.all_gather(call, source, _operations.split(result, size))
    return result


def _reduce_scatter(call: Call, tensor: Any, op: str, out: Any) -> Array:
    parts = _operations.split(_with_rows(tensor), call.group.size)
    mine = parts[call.group.position]
    result = _result(call, out, mine.shape, mine.dtype)
    _operations.reduce_scatter(call, parts, result, op)
    return result


def _all_to_all(call: Call, tensor: Any, out: Any) -> Any:
    if isinstance(tensor, list | tuple):
        if not isinstance(out, list | tuple | None):
            raise TypeError("with a list of tensors, out must be a list too")
        return _operations.all_to_all(call, tensor, out)
    source = _with_rows(tensor)
    if len(source) % call.group.size:
        raise rt.ConfigError(
            f"{len(source)} rows cannot be shared equally by {call.group.size} members; "
            "give a list of tensors"
        )
    result = _result(call, out, source.shape, source.dtype)
    _operations.all_to_all_evenly(call, source, result)
    return result
