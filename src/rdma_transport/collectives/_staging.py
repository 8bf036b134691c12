"""The one place where tensors become dense arrays in host memory, and are written back."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rdma_transport._core import as_array

Array = NDArray[Any]
WriteBack = Callable[[], object]


def _is_plain(array: Array) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def _native(array: Array) -> np.dtype[Any]:
    return array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")


def readable(tensor: Any) -> Array:
    """Its values, dense, aligned and in native byte order: a view if that can be."""
    array = as_array(tensor, False)
    return array if _is_plain(array) else array.astype(_native(array), order="C")


def writable(tensor: Any, keep: bool) -> tuple[Array, WriteBack | None]:
    """Likewise. A copy has the values only with `keep`, and comes with a way to write it back."""
    array = as_array(tensor, True)
    if _is_plain(array):
        return array, None
    dtype = _native(array)
    copy = array.astype(dtype, order="C") if keep else np.empty(array.shape, dtype)
    return copy, functools.partial(np.copyto, array, copy)
