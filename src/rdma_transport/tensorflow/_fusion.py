"""Packs arrays into one buffer for each dtype, so that each dtype takes one collective."""

import collections
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rdma_transport as rt

Array = NDArray[Any]

# TensorFlow adopts an array that is aligned to this, and copies any other.
_ALIGNMENT = 64
# From this size, a new buffer's page faults cost more than keeping one.
_POOLED = 256 << 10

_idle: collections.deque[Array] = collections.deque(maxlen=4)


def _forget_buffers() -> None:
    global _idle
    _idle = collections.deque(maxlen=_idle.maxlen)


os.register_at_fork(after_in_child=_forget_buffers)


def allocate(size: int) -> Array:
    return np.empty(size, np.uint8)


def _take_idle(size: int) -> Array | None:
    for _ in range(len(_idle)):
        try:
            buffer = _idle.popleft()
        except IndexError:
            break
        if size <= buffer.size <= 2 * size:
            return buffer
        _idle.append(buffer)
    return None


def borrow(size: int) -> Array:
    """Registered bytes, which go back to a pool when the last view of them is dropped."""
    if size < _POOLED:
        return allocate(size)
    buffer = _take_idle(size)
    if buffer is None:
        buffer = rt.empty(size, np.uint8)
    # The memoryview makes `lease`, and not `buffer`, the base of every later view.
    lease = np.frombuffer(buffer.data, np.uint8, size)
    weakref.finalize(lease, _idle.append, buffer)
    return lease


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def fuse(arrays: Sequence[Array], get: Callable[[int], Array]) -> tuple[list[Array], list[Array]]:
    """Copies the arrays into `get(bytes)`. Returns a flat array for each dtype, and the copies."""
    memory = get(sum(_padded(array.nbytes) for array in arrays))
    by_dtype: dict[np.dtype[Any], list[int]] = {}
    for index, array in enumerate(arrays):
        by_dtype.setdefault(array.dtype, []).append(index)

    buffers, copies, offset = [], list(arrays), 0
    for dtype, indices in by_dtype.items():
        first = offset
        for index in indices:
            array = arrays[index]
            end = offset + array.nbytes
            copies[index] = memory[offset:end].view(dtype).reshape(array.shape)
            copies[index][...] = array
            offset = _padded(end)
            if end < offset:
                memory[end:offset] = 0
        buffers.append(memory[first:offset].view(dtype))
    return buffers, copies
