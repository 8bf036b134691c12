"""For libraries built on this one: any tensor's values on the host, and how a program ends."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rdma_transport import _arguments
from rdma_transport._errors import TensorMismatchError
from rdma_transport._exit import is_failure
from rdma_transport._mirror import Mirror
from rdma_transport._tensors import DEAD
from rdma_transport._torch_tensors import note_write

__all__ = ["copy_from_numpy", "is_failure", "to_numpy"]


def _mirror(tensor: Any, writing: bool, timeout: float | None) -> Mirror:
    if tensor is DEAD or isinstance(tensor, Mapping):
        raise TypeError("give one tensor, not DEAD or a mapping")
    return Mirror(
        tensor, writing, math.inf if timeout is None else _arguments.check_timeout(timeout)
    )


def to_numpy(tensor: Any, *, timeout: float | None = None) -> NDArray[Any]:
    """The values of one tensor that could be sent, to be read. It copies only where it must.

    For a tensor on a GPU, it first waits at most `timeout` for the work on the tensor's stream.
    """
    mirror = _mirror(tensor, False, timeout)
    return mirror.read() if mirror.on_host is None else mirror.on_host


def copy_from_numpy(array: NDArray[Any], out: Any, *, timeout: float | None = None) -> None:
    """Fills one tensor that could be a receive's `out`. It waits as `to_numpy` does."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"give a NumPy array to copy, not a {type(array).__name__}")
    mirror = _mirror(out, True, timeout)
    array = to_numpy(array)
    if (array.dtype, array.shape) != (mirror.dtype, mirror.shape):
        raise TensorMismatchError(
            f"the array is {array.dtype} of shape {array.shape}, "
            f"but out is {mirror.dtype} of shape {mirror.shape}"
        )
    if mirror.on_host is None:
        mirror.write(np.ascontiguousarray(array))
    else:
        np.copyto(mirror.on_host, array)
    note_write(out)
