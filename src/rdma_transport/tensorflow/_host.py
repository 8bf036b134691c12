"""The part of `all_reduce` and `broadcast_variables` that runs on NumPy arrays."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rdma_transport import collectives
from rdma_transport.tensorflow import _fusion
from rdma_transport.tensorflow._agreement import Entry, Team, agree
from rdma_transport.tensorflow._fusion import Array


class Slices(NamedTuple):
    """A `tf.IndexedSlices`: some rows of a tensor of `shape`. An index may be repeated."""

    values: Array
    indices: Array
    shape: Array


Value = Array | Slices | None

# NumPy takes microseconds to name a dtype.
_name_of = functools.cache(str)


def _describe(value: Value) -> Entry | None:
    if value is None:
        return None
    if isinstance(value, Slices):
        return Entry(_name_of(value.values.dtype), tuple(value.shape.tolist()), True)
    return Entry(_name_of(value.dtype), value.shape, False)


def _densify(value: Array | Slices) -> Array:
    if not isinstance(value, Slices):
        return value
    dense = np.zeros(value.shape.tolist(), value.values.dtype)
    np.add.at(dense, value.indices, value.values)
    return dense


def _gather(team: Team, size: int, slices: Slices, op: str) -> Slices:
    """Repeated rows stay apart, as they are in the gradient of one large batch."""
    values, indices = (
        np.concatenate(collectives.all_to_all([array] * size, **team.options))
        for array in (slices.values, slices.indices)
    )
    if op == "mean":
        values /= size
    return Slices(values, indices, slices.shape)


def all_reduce(team: Team, call: str, values: Sequence[Value], op: str) -> tuple[int, list[Value]]:
    """Returns the call's number, and a result of each input's kind. The inputs are not written."""
    size, number, sparse = agree(team, call, [_describe(value) for value in values])
    dense = {i: _densify(it) for i, it in enumerate(values) if it is not None and not sparse[i]}
    buffers, copies = _fusion.fuse(list(dense.values()), _fusion.borrow)
    for buffer in buffers:
        collectives.all_reduce(buffer, op, **team.options)
    reduced = dict(zip(dense, copies, strict=True))

    results: list[Value] = []
    for index, value in enumerate(values):
        if not isinstance(value, Slices):
            results.append(reduced.get(index))
        elif sparse[index]:
            results.append(_gather(team, size, value, op))
        else:
            rows = np.arange(len(reduced[index]), dtype=np.int64)
            results.append(Slices(reduced[index], rows, value.shape))
    return number, results


def broadcast(
    team: Team, call: str, arrays: Sequence[Array], root: str | int | None
) -> list[Array]:
    agree(team, call, [_describe(array) for array in arrays])
    buffers, copies = _fusion.fuse(arrays, _fusion.allocate)
    for buffer in buffers:
        collectives.broadcast(buffer, root, **team.options)
    return copies
