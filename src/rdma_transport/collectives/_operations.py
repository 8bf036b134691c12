"""The collectives, on tensors of any kind. Each checks its arguments and picks an algorithm.

A root is a position in the group.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import rdma_transport as rt
from rdma_transport.collectives import _algorithms, _group
from rdma_transport.collectives._call import Call
from rdma_transport.collectives._kernels import OPERATIONS, Reducer, coincide, overlap
from rdma_transport.collectives._signatures import sign, sign_call
from rdma_transport.collectives._staging import Array, readable

_BARRIER = sign("barrier")
_ALL_FITTED = sign("the end of all_to_all")


@functools.cache
def _make_reducer(op: str, dtype: np.dtype[Any]) -> Reducer:
    return Reducer(op, dtype.name)


def _reducer(op: object, dtype: np.dtype[Any]) -> Reducer:
    if not isinstance(op, str) or op not in OPERATIONS:
        raise rt.ConfigError(f"op must be one of {', '.join(OPERATIONS)}, not {op!r:.80}")
    return _make_reducer(str(op), dtype)


def _name_root(call: Call, root: int) -> str:
    if not 0 <= root < call.group.size:
        raise rt.ConfigError(f"the root must be from 0 to {call.group.size - 1}, not {root}")
    return call.group.names[root]


def _show(array: Array) -> str:
    return f"{array.dtype.name} {array.shape}"


def check_fit(array: Array, like: Array, role: str, times: int = 1) -> Array:
    """Returns it flat, if it has `times` as many elements as `like`, of the same dtype."""
    if array.dtype != like.dtype or array.size != times * like.size:
        wanted = f"{times} times {_show(like)}" if times > 1 else _show(like)
        raise rt.TensorMismatchError(f"{role} is {_show(array)}, which does not fit {wanted}")
    return array.ravel()


def _check_count(call: Call, tensors: Sequence[Any], role: str) -> None:
    if len(tensors) != call.group.size:
        raise rt.ConfigError(
            f"{role} must have a tensor for each of {call.group.size} members, not {len(tensors)}"
        )


def split(array: Array, count: int) -> list[Array]:
    """Along the first axis. If that does not divide evenly, the first parts are one longer."""
    each, extra = divmod(len(array), count)
    edges = [each * index + min(index, extra) for index in range(count + 1)]
    return [array[start:stop] for start, stop in itertools.pairwise(edges)]


# ---- Reductions ----


def _reduce_small(call: Call, signature: bytes, values: Array, op: str) -> None:
    # Partial results travel in a tree, and must not be rounded to 16 bits on the way.
    if call.group.size > _group.FAN_OUT and values.dtype.name in ("float16", "bfloat16"):
        wide = values.astype(np.float32)
        call.agree(signature, wide, _reducer(op, wide.dtype))
        with np.errstate(all="ignore"):
            values[...] = wide
    else:
        call.agree(signature, values, _make_reducer(op, values.dtype))


def _all_reduce(call: Call, name: str, values: Array, shape: object, op: str) -> None:
    reducer = _reducer(op, values.dtype)
    signature = sign_call(name, values.dtype, shape, f" by {op}")
    group = call.group
    if values.nbytes <= _algorithms.SMALL:
        _reduce_small(call, signature, values, op)
    elif group.size > 1:
        parts = split(values.ravel(), group.size)
        everyone = range(group.size)
        _algorithms.reduce_parts(call, signature, reducer, parts, parts[group.position], everyone)


def all_reduce(call: Call, tensor: Any, op: str) -> None:
    values = call.target(tensor, True)
    _all_reduce(call, "all_reduce", values, values.shape, op)


def all_reduce_together(call: Call, tensors: Sequence[Any], op: str) -> None:
    arrays = [call.target(tensor, True) for tensor in tensors]
    if len({array.dtype for array in arrays}) != 1:
        raise rt.ConfigError("a coalesced all_reduce takes one tensor or more, all of one dtype")
    joined = np.concatenate([array.ravel() for array in arrays])
    _all_reduce(call, "coalesced all_reduce", joined, tuple(it.shape for it in arrays), op)
    ends = itertools.accumulate(array.size for array in arrays)
    for array, end in zip(arrays, ends, strict=True):
        array.ravel()[:] = joined[end - array.size : end]


def reduce(call: Call, tensor: Any, op: str, root: int) -> None:
    group = call.group
    is_root = group.position == root
    values = call.target(tensor, True) if is_root else readable(tensor)
    reducer = _reducer(op, values.dtype)
    detail = f" by {op} to {_name_root(call, root)}"
    signature = sign_call("reduce", values.dtype, values.shape, detail)
    if values.nbytes <= _algorithms.SMALL:
        _reduce_small(call, signature, values if is_root else values.copy(), op)
    elif group.size > 1:
        parts = split(values.ravel(), group.size)
        out = parts[root] if is_root else None
        _algorithms.reduce_parts(call, signature, reducer, parts, out, [root])


def reduce_scatter(call: Call, tensors: Sequence[Any], out: Any, op: str) -> None:
    """The tensors may differ in shape, but alike on every member."""
    _check_count(call, tensors, "the input")
    arrays = [readable(tensor) for tensor in tensors]
    me = call.group.position
    result = check_fit(call.target(out), arrays[me], "the output")
    if any(array.dtype != result.dtype for array in arrays):
        raise rt.TensorMismatchError("the parts of the input differ in dtype")
    reducer = _reducer(op, result.dtype)
    shapes = tuple(array.shape for array in arrays)
    signature = sign_call("reduce_scatter", result.dtype, shapes, f" by {op}")
    parts = [array.ravel() for array in arrays]
    if call.group.size == 1:
        result[:] = parts[0]
        return
    at_risk = parts[:me] + parts[me + 1 :] if coincide(parts[me], result) else parts
    if overlap(at_risk, [result]):
        parts = [part.copy() for part in parts]
    _algorithms.reduce_parts(call, signature, reducer, parts, result)


# ---- Movements ----


def barrier(call: Call) -> None:
    call.agree(_BARRIER)


def broadcast(call: Call, tensor: Any, root: int) -> None:
    detail = f" from {_name_root(call, root)}"
    values = readable(tensor) if call.group.position == root else call.target(tensor)
    signature = sign_call("broadcast", values.dtype, values.shape, detail)
    _algorithms.relay(call, signature, values.ravel(), root)


def all_gather(call: Call, tensor: Any, outs: Sequence[Any]) -> None:
    """The members' tensors may differ in size, if `outs` says so alike on every member."""
    _check_count(call, outs, "the output")
    source = readable(tensor)
    targets = [call.target(out).ravel() for out in outs]
    check_fit(targets[call.group.position], source, "this member's part of the output")
    if any(target.dtype != source.dtype for target in targets):
        raise rt.TensorMismatchError("the parts of the output differ in dtype")
    sizes = tuple((target.size,) for target in targets)
    signature = sign_call(
        "all_gather", source.dtype, sizes if len(set(sizes)) > 1 else source.shape
    )
    _algorithms.exchange(call, signature, [source.ravel()] * len(outs), [*targets])


def gather(call: Call, tensor: Any, outs: Sequence[Any], root: int) -> None:
    source = readable(tensor)
    signature = sign_call("gather", source.dtype, source.shape, f" to {_name_root(call, root)}")
    sources: list[Array | None] = [None] * call.group.size
    targets = sources.copy()
    sources[root] = source.ravel()
    if call.group.position == root:
        _check_count(call, outs, "the output")
        targets = [check_fit(call.target(out), source, "a part of the output") for out in outs]
    _algorithms.exchange(call, signature, sources, targets)


def scatter(call: Call, tensors: Sequence[Any], out: Any, root: int) -> None:
    target = call.target(out)
    signature = sign_call("scatter", target.dtype, target.shape, f" from {_name_root(call, root)}")
    sources: list[Array | None] = [None] * call.group.size
    targets = sources.copy()
    targets[root] = target.ravel()
    if call.group.position == root:
        _check_count(call, tensors, "the input")
        sources = [check_fit(readable(it), target, "a part of the input") for it in tensors]
    _algorithms.exchange(call, signature, sources, targets)


def all_to_all_evenly(call: Call, source: Array, target: Array) -> None:
    """Both have the same shape, with as many rows for each member."""
    size = call.group.size
    signature = sign_call("all_to_all", source.dtype, source.shape)
    _algorithms.exchange(call, signature, [*split(source, size)], [*split(target, size)])


def all_to_all(call: Call, tensors: Sequence[Any], outs: Sequence[Any] | None) -> list[Any]:
    """Each pair of members has a shape of its own. Without `outs`, the results are new arrays."""
    _check_count(call, tensors, "the input")
    sources = [readable(tensor) for tensor in tensors]
    targets: list[Array | None] = [None] * len(sources)
    if outs is not None:
        _check_count(call, outs, "the output")
        arrays = [call.target(out) for out in outs]
        mine, home = sources[call.group.position], arrays[call.group.position]
        if (mine.dtype, mine.shape) != (home.dtype, home.shape):
            raise rt.TensorMismatchError(
                f"{call.group.name} sends itself {_show(mine)}, but expects {_show(home)}"
            )
        targets = [*arrays]
    _algorithms.exchange(call, sign("all_to_all of lists"), [*sources], targets, outs is None)
    # Only a receiver can tell that a part does not fit, and the others must hear of it.
    call.agree(_ALL_FITTED)
    return targets if outs is None else list(outs)
